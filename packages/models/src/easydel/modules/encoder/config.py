"""The parts of config.json that encoder families share."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self, cast

from easydel.infra.base_module import ModelConfig
from easydel.infra.factory.hub import Json

from .network import EncoderSpec


class EncoderConfig(ModelConfig):
    """An encoder whose sizes have BERT's names. The defaults are those of BERT-base, which most others kept."""

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12

    def encoder_spec(self, **options: Any) -> EncoderSpec:
        sizes = self.hidden_size, self.num_hidden_layers, self.num_attention_heads, self.intermediate_size
        return EncoderSpec.classic(*sizes, self.hidden_act, self.layer_norm_eps, **options)


class CompositeConfig(ModelConfig):
    """A config with one for each of two towers inside it."""

    vision_class: ClassVar[type[ModelConfig]]
    text_config: ModelConfig = None  # type: ignore[assignment]
    vision_config: ModelConfig = None  # type: ignore[assignment]

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        self.text_config = self.read_text_config(cast(Json, self.text_config or {}))
        self.vision_config = self.read_vision_config(cast(Json, self.vision_config or {}))

    def read_text_config(self, values: dict[str, Any]) -> ModelConfig:
        raise NotImplementedError

    def read_vision_config(self, values: dict[str, Any]) -> ModelConfig:
        return self.vision_class(**values)

    @classmethod
    def with_overrides(cls, values: Json, overrides: Json) -> Self:
        """An override of a tower's config changes only the keys that it names."""
        towers = {}
        for name in overrides.keys() & {"text_config", "vision_config"}:
            if not isinstance(overrides[name], Mapping):
                raise ValueError(f"{name} must be a mapping of the keys to change, not {overrides[name]!r}")
            tower = getattr(cls(**values), name)
            towers[name] = tower.with_overrides(tower.to_dict(), overrides[name]).to_dict()
        return super().with_overrides(values, {**overrides, **towers})

    def exported(self) -> dict[str, Any]:
        towers = {"text_config": self.text_config.exported(), "vision_config": self.vision_config.exported()}
        # transformers loads a tower in its own dtype, if it has one, whatever the weights were saved in.
        for tower in towers.values():
            tower.pop("dtype", None)
            tower.pop("torch_dtype", None)
        return super().exported() | towers
