"""The formats of an export, and the types that each can hold."""

from typing import Any, NamedTuple, Self

EXPORT_DTYPES = {
    **dict.fromkeys(("fp32", "float32", "f32"), "fp32"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    **dict.fromkeys(("fp16", "float16", "f16"), "fp16"),
    **dict.fromkeys(("fp8", "float8"), "fp8"),
    "q8_0": "q8_0",
}
_WIDE = ("fp32", "bf16", "fp16")
EXPORT_FORMATS = {"hf": (*_WIDE, "fp8"), "adapter": _WIDE, "gguf": (*_WIDE, "q8_0")}


class ExportForm(NamedTuple):
    format: str = "hf"
    dtype: str | None = None  # None is the type that the weights were held in.

    @classmethod
    def of(cls, format: str, dtype: str | None) -> Self:
        """From any spelling of a pair that exists."""
        if (held := EXPORT_FORMATS.get(format := format.lower())) is None:
            raise ValueError(f"An export's format is one of {', '.join(EXPORT_FORMATS)}, not {format!r}.")
        if dtype is not None and EXPORT_DTYPES.get(dtype.lower()) not in held:
            raise ValueError(
                f"The dtype of an export in the format {format} is one of {', '.join(held)}, not {dtype!r}."
            )
        return cls(format, dtype and EXPORT_DTYPES[dtype.lower()])

    @classmethod
    def configured(cls, trainer: Any) -> Self:
        """From the `trainer` section of a config's settings."""
        return cls.of(trainer.built_in("export_format"), trainer.built_in("export_dtype"))
