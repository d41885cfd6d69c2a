"""From a config as written to the forms that other code reads. Only `resolve_task` may use the network."""

from copy import deepcopy
from typing import Any, Literal, cast

from easydel.infra.base_config import EasyDeLBaseConfigDict
from easydel.infra.factory import TaskType, registry
from easydel.infra.factory.inference import infer_task_from_hf_config

from .defaults import DEFAULTS
from .files.document import ConfigSource, tidied
from .problems import ConfigError, Problem
from .types import Config, ELMConfig
from .validation import inspect_config
from .values import coerce_dtype, layered, lookup, normalize_task, prune_nones

__all__ = ["materialize_base_config", "normalize", "resolve_task", "validate"]

_LENGTHS = ("mask_max_position_embeddings", "freq_max_position_embeddings")


def normalize(cfg: Config) -> ELMConfig:
    """A copy with `DEFAULTS` filled in, aliases renamed, and enums, dtypes and paths as text.

    It keeps the keys that it doesn't know, and the values that are wrong: `validate` finds those.

    Raises:
        ValueError: `model.name_or_path` is missing.
    """
    config = layered(deepcopy(DEFAULTS), tidied(cfg))
    if not lookup(config, "model.name_or_path"):
        raise ConfigError([Problem(("model", "name_or_path"), "is required")])
    length = next(filter(None, (lookup(config, f"base_config.values.{name}") for name in _LENGTHS)), None)
    if length and isinstance(config["esurge"], dict) and config["esurge"].get("max_model_len") is None:
        config["esurge"]["max_model_len"] = length
    return config


def validate(cfg_like: ConfigSource, *, lenient: bool = False) -> None:
    """Checks a mapping or a file, and logs one warning for the keys that have no effect.

    Unlike `resolve_config`, it also refuses what only building the model, or training it, would.

    With `lenient`, unknown keys are warnings too.

    Raises:
        ConfigError: a `ValueError` with every problem found.
    """
    inspect_config(cfg_like).judge(registry.model_types()).accept(lenient)


def resolve_task(cfg: Config) -> TaskType:
    """`model.task`; if that is unset or `AUTO_BIND`, the task that config.json shows; failing that, `CAUSAL_LM`."""
    config = normalize(cfg)
    model, loader = config["model"], config["loader"]
    if (task := normalize_task(model.get("task"))) and task is not TaskType.AUTO_BIND:
        return task
    access = {"revision": model.get("revision"), "token": loader.get("token"), "cache_dir": loader.get("cache_dir")}
    return infer_task_from_hf_config(model["name_or_path"], **prune_nones(access)) or TaskType.CAUSAL_LM


def materialize_base_config(cfg: Config, prefer: Literal["base", "sections"] = "base") -> EasyDeLBaseConfigDict:
    """`base_config.values` joined with what the other sections say about running the model. Unset keys are left out.

    Where both set a key, `prefer` picks the winner.
    """
    if prefer not in ("base", "sections"):
        raise ValueError(f"prefer is 'base' or 'sections', not {prefer!r}")
    config = normalize(cfg)
    format_ = lookup(config, "quantization.model.dtype") or lookup(config, "quantization.model")
    block_size = lookup(config, "quantization.block_size") or lookup(config, "quantization.model.group_size")
    sections: dict[str, Any] = {
        **dict.fromkeys(("attn_dtype", "kvdtype"), config["loader"]["dtype"]),
        **dict.fromkeys(_LENGTHS, config["esurge"].get("max_model_len")),
        "partition_axis": config["sharding"].get("partition_axis"),
        "platform": config["platform"].get("platform"),
        "backend": config["platform"].get("backend"),
        "quantization": {"model": format_, "block_size": block_size} if format_ else None,
    }
    base = config["base_config"]["values"]
    loser, winner = (sections, base) if prefer == "base" else (base, sections)
    values = {name: value for name, value in (*loser.items(), *winner.items()) if value is not None}
    for name in ("attn_dtype", "kvdtype"):
        values[name] = coerce_dtype(values.get(name)).name
    return cast(EasyDeLBaseConfigDict, values)
