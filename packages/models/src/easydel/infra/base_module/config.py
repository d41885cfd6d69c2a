"""The part of config.json that all families read alike."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any, ClassVar, Self

from easydel.infra.base_config import EasyDeLBaseConfig
from easydel.infra.factory.hub import Json

from .generation_settings import KEYS as GENERATION_KEYS
from .hf.source import Source
from .spelling import slips

_COMMON = {"architectures", "dtype", "torch_dtype", "quantization_config", "tokenizer_class"}
_ROTARY = """
type rope_type rope_theta partial_rotary_factor factor original_max_position_embeddings low_freq_factor high_freq_factor
short_factor long_factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate mrope_section
mrope_interleaved llama_4_scaling_beta
"""


def check_sizes(sizes: Mapping[str, Any]) -> None:
    """Each has the name that an error gives it."""
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise ValueError(f"{name} in config.json must be a positive integer, not {size!r}")


class ModelConfig(EasyDeLBaseConfig):
    """A config.json. A subclass gives, as class attributes, what transformers assumes for keys that are left out."""

    own_names: ClassVar[Mapping[str, str]] = {}  # for a common key, such as hidden_size, the family's spelling
    _unsaved: ClassVar[tuple[str, ...]] = ()  # attributes that are no keys of config.json
    initializer_range: float = 0.02
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    id2label: Mapping[Any, str] | None = None
    label2id: Mapping[str, int] | None = None
    problem_type: str | None = None

    def __init__(self, **values: Any) -> None:
        values = {self.own_names.get(key, key): value for key, value in values.items()}
        super().__init__(**values)
        vars(self).update({common: getattr(self, own) for common, own in self.own_names.items()})
        for key, value in values.items():
            default = getattr(type(self), key, None)
            if isinstance(default, int | float) and isinstance(value, str | Mapping):
                raise ValueError(f"{key} in config.json must be a value such as {default!r}, not {value!r}")

    def to_dict(self) -> Json:
        return {key: value for key, value in super().to_dict().items() if key not in (*self.own_names, *self._unsaved)}

    @property
    def num_labels(self) -> int:
        return len(self.id2label) if self.id2label else vars(self).get("num_labels", 2)

    @classmethod
    def with_overrides(cls, values: Json, overrides: Json) -> Self:
        known = {*values, *dir(cls), *cls.own_names}
        for key in overrides.keys() - known:
            hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(key, known, n=1))
            raise ValueError(f"A {cls.model_type} config has no key {key!r}.{hint}")
        # In one spelling, or an override could lose to the file's other one.
        merged = {cls.own_names.get(key, key): value for key, value in (*values.items(), *overrides.items())}
        if overrides.keys() & {"num_labels", "id2label"}:
            merged |= _label_maps(merged.get("id2label"), overrides)
            merged.pop("num_labels", None)
        return cls(**merged)

    def positive(self, key: str) -> Any:
        """The value of a key that something is divided by."""
        if not isinstance(value := getattr(self, key), int | float) or not value > 0:
            raise ValueError(f"{key} in config.json must be positive, not {value!r}")
        return value

    def require_causal(self) -> None:
        """For a network that reads only earlier tokens. With this key, transformers makes it read both ways."""
        if getattr(self, "is_causal", True) is False:
            raise ValueError(
                f"is_causal in config.json is false, but a {self.model_type} model here reads only earlier tokens; "
                "to accept that, override it with true"
            )

    def misspelt(self) -> Iterator[tuple[str, str]]:
        """Each key that nothing reads and that is probably a slip, by its path, with the key that was meant."""
        values = vars(self)
        towers = {name: value for name, value in values.items() if isinstance(value, ModelConfig)}
        classes = [type(config) for config in (self, *towers.values())]  # A tower's keys may be at the top level.
        known = {key for cls in classes for key in dir(cls) if key[0] != "_" and not callable(getattr(cls, key))}
        yield from slips(values, known - {"own_names"} | self.own_names.keys() | _COMMON | GENERATION_KEYS)
        for name in ("rope_scaling", "rope_parameters"):
            yield from _rope_slips(name, values.get(name))
        for name, tower in towers.items():
            yield from ((f"{name}.{key}", near) for key, near in tower.misspelt())

    def fit_checkpoint(self, source: Source | None) -> None:
        """Settles what only a checkpoint's tensors show. `source` is None if they are not to be read."""

    def exported(self) -> Json:
        """The values to write to config.json."""
        return self.to_dict()


def _rope_slips(path: str, rope: Any) -> Iterator[tuple[str, str]]:
    if isinstance(rope, Mapping):
        yield from ((f"{path}.{key}", near) for key, near in slips(rope, _ROTARY.split()))
        for kind, inner in rope.items():  # Some families have a set for each kind of layer.
            yield from _rope_slips(f"{path}.{kind}", inner)


def _label_maps(id2label: Mapping[Any, str] | None, overrides: Json) -> Json:
    names = [name for _, name in sorted((int(index), name) for index, name in (id2label or {}).items())]
    count = overrides.get("num_labels", len(names))
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"num_labels must be a positive integer, not {count!r}")
    if count != len(names):
        if "id2label" in overrides:
            raise ValueError(f"num_labels is {count}, but id2label names {len(names)} labels")
        names = [f"LABEL_{index}" for index in range(count)]
    return {
        "id2label": {str(index): name for index, name in enumerate(names)},
        "label2id": {name: index for index, name in enumerate(names)},
    }
