"""The type that an export stores its weights in."""

from collections.abc import Iterable, Iterator

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from easydel.infra.factory.hub import Json

from ..params import Buffer
from .packed import Tensor, is_quantizable
from .table import Entry, NamedWeights, entries, matches

Tensors = Iterator[tuple[str, np.ndarray]]
_WIDE = ("float32", "bfloat16", "float16")
_FP8 = jnp.float8_e4m3fn
# Image towers, and the narrow projections that give gates.
_KEPT_WIDE = (r"vis(ion|ual)\w*", "shared_expert_gate", "in_proj_(a|b|ba)")


def rounded(name: str, tensor: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    if tensor.dtype == dtype:
        return tensor
    with np.errstate(over="ignore"):
        result = tensor.astype(dtype)
    if np.isinf(result).sum() > np.isinf(tensor).sum():
        raise ValueError(f"{name} has values too large for {result.dtype.name}: export in bfloat16 or float32.")
    return result


class Precision:
    """Weights go to `dtype`. Buffers, such as the bias by which experts are chosen, stay in float32."""

    def __init__(self, model: NamedWeights, dtype: DTypeLike) -> None:
        self._own, self._dtype = jnp.dtype(model.runtime.param_dtype), jnp.dtype(dtype)

    def config(self) -> Json:
        """What config.json says of it."""
        return dict.fromkeys(("dtype", "torch_dtype"), self._dtype.name)

    def encode(self, entry: Entry, name: str, tensor: np.ndarray) -> Tensors:
        stays = tensor.dtype != self._own or (not entry.linear and isinstance(entry.variable, Buffer))
        yield name, tensor if stays else rounded(name, tensor, self._dtype)


class Float8(Precision):
    """compressed-tensors' FP8_DYNAMIC: projections in e4m3 with a scale for each output, and the rest in bfloat16."""

    def __init__(self, model: NamedWeights, carried: Iterable[Tensor]) -> None:
        super().__init__(model, jnp.bfloat16)
        in_layers = (entry for entry in entries(model) if entry.indices and is_quantizable(entry))
        chosen = [entry for entry in in_layers if not matches(_KEPT_WIDE, entry.template)]
        for entry in chosen:
            if not entry.transposed or len(entry.stored_shape(entry.shape)) != 2:
                raise ValueError(
                    f"A {model.config.model_type} model can't be exported in fp8: compressed-tensors holds linear "
                    f"layers, and {entry.template.replace('{}', 'N')} is not stored as one. Export it in bfloat16."
                )
        self._chosen = {entry.template for entry in chosen}
        table = model.weight_table
        others = (entry for entry in entries(model) if entry.template not in self._chosen)
        shapes = {name: entry.stored_shape(entry.shape) for entry in others for _, name in entry.tensors()}
        names = _matrices(shapes | {tensor.name: tensor.shape for tensor in carried})
        self._ignored = sorted({"lm_head", *(spelling for name in names for spelling in (name, table.module(name)))})

    def config(self) -> Json:
        kind = {"type": "float", "num_bits": 8, "symmetric": True}
        group = {
            "targets": ["Linear"],
            "weights": kind | {"strategy": "channel", "dynamic": False},
            "input_activations": kind | {"strategy": "token", "dynamic": True},
        }
        quantization = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
        layout = {"format": "float-quantized", "config_groups": {"group_0": group}, "ignore": self._ignored}
        return super().config() | {"quantization_config": quantization | layout}

    def encode(self, entry: Entry, name: str, tensor: np.ndarray) -> Tensors:
        if entry.template not in self._chosen:
            yield from super().encode(entry, name, tensor)
            return
        values, largest = tensor.astype(np.float32), float(jnp.finfo(_FP8).max)
        # Readers hold a scale in the model's dtype, so the codes are made with the rounded one.
        scales = (np.abs(values).max(1, keepdims=True) / largest).clip(np.finfo(np.float32).tiny).astype(self._dtype)
        yield name, (values / scales.astype(np.float32)).clip(-largest, largest).astype(_FP8)
        yield f"{name}_scale", scales


def precision_for(model: NamedWeights, dtype: DTypeLike | None, carried: Iterable[Tensor] = ()) -> Precision:
    """None is the parameter dtype. `carried` are written beside the weights, as they are."""
    dtype = model.runtime.param_dtype if dtype is None else _FP8 if dtype == "fp8" else dtype
    if (name := jnp.dtype(dtype).name) == jnp.dtype(_FP8).name:
        return Float8(model, carried)
    if name not in _WIDE and dtype != model.runtime.param_dtype:
        raise ValueError(f"An export's dtype is {', '.join(_WIDE)} or fp8, not {name}.")
    return Precision(model, dtype)


def _matrices(shapes: dict[str, tuple[int, ...]]) -> list[str]:
    """The modules that transformers may make linear layers of, such as routers."""
    names = (name for name, shape in shapes.items() if len(shape) == 2 and name.endswith(".weight"))
    return [name.removesuffix(".weight") for name in names]
