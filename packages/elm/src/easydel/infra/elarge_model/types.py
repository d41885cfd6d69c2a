"""A config as the plain mappings that the seed API takes and returns. Its keys are declared in `schema`."""

from collections.abc import Mapping
from typing import Any, Required, TypedDict

from .schema import Settings
from .schema.keys import Key
from .schema.registry import catalog

__all__ = ["ELMConfig", "Key", "schema_keys"]

SectionMap = dict[str, Any]


class ELMConfig(TypedDict, total=False):
    """A whole config. After `resolve_config` every key is present."""

    model: Required[SectionMap]
    reference_model: SectionMap | None
    teacher_model: SectionMap | None
    reward_model: SectionMap | None
    loader: SectionMap
    sharding: SectionMap
    platform: SectionMap
    quantization: SectionMap
    base_config: SectionMap
    mixture: SectionMap
    trainer: SectionMap
    esurge: SectionMap
    serve: SectionMap
    eval: SectionMap
    actions: list[str | dict[str, Any]]
    format_version: int | None
    versions: dict[str, str] | None


Config = ELMConfig | Mapping[str, Any] | Settings


def schema_keys() -> dict[str, Key]:
    """Every key that holds a value of its own, by dotted path: `mixture.informs.split`, `trainer.lora.rank`.

    A key is read by the code that it names, unless it is marked `no_effect`, or is `read_as` another.
    """
    return {path: one.key for path, one in catalog().items() if not one.kind.sections() or one.key.choices}
