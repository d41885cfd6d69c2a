"""The one class behind every projection."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from easydel import kernels

from .params import Init, Kind, param
from .runtime import Runtime

Inputs = Float[Array, "*rows inputs"]
Outputs = Float[Array, "*rows outputs"]
Kernel = Float[Array, "*stacked inputs outputs"]
GroupSizes = Int[Array, " experts"] | None


class Linear(nnx.Module):
    """`x @ kernel + bias`, with `kernel` as [inputs, outputs]; with `groups`, one such map per expert.

    `adapter` may hold a module whose `adapter(x, group_sizes)` is added to the output, and whose `delta()` is the
    same change as a kernel. `quantized` may hold a `QuantizedKernel`, which stands in for `kernel`.
    In a stack, all of their arrays lead with the layer axis, and then with the expert axis.
    In a head over the vocabulary, `rows` may hold `TokenRows` in place of an `adapter`.

    `hf_name` is the module's name in a checkpoint, with a `{}` for each range of `hf_indices` (layers, experts).
    """

    adaptable = True  # False where PEFT would load an adapter and then not apply it

    def __init__(
        self,
        inputs: int,
        outputs: int,
        runtime: Runtime,
        *,
        bias: bool = False,
        axes: tuple[str | None, str | None] = ("embed", None),
        groups: int | None = None,
        kind: Kind = "matrix",
        init: Init = "normal",
    ) -> None:
        experts, expert_axis = ((groups,), ("expert",)) if groups else ((), ())
        self.runtime = runtime
        self.groups = groups
        self.hf_name = ""
        self.hf_indices: tuple[range, ...] = ()
        self.kernel: Any = param(
            (*experts, inputs, outputs), runtime, kind=kind, axes=(*expert_axis, *axes), init=init, stacked=len(experts)
        )
        self.bias: Any = nnx.data(None)
        if bias:
            self.bias = param(
                (*experts, outputs), runtime, kind="bias", axes=(*expert_axis, None), init="zeros", stacked=len(experts)
            )
        self.adapter: Any = nnx.data(None)
        self.quantized: Any = nnx.data(None)
        self.rows: Any = nnx.data(None)

    def __call__(self, x: Inputs, group_sizes: GroupSizes = None) -> Outputs:
        """With `groups`, `x` is [rows, inputs], sorted by expert, and `group_sizes` counts each expert's rows."""
        dtype = self.runtime.dtype
        x = x.astype(dtype)
        if self.quantized is None:
            y = multiply(x, self._dense(dtype), group_sizes, self.runtime, self.runtime.float8 and not self.is_head)
        else:
            y = self.quantized.format.multiply(x, self.quantized, group_sizes, self.runtime)
        if self.rows is not None:
            y = y.at[..., self.rows.ids[...]].set(self.rows.products(x, self.rows.values[...]))
        if self.bias is not None:
            bias = self.bias[...].astype(dtype)
            y += bias if group_sizes is None else jnp.repeat(bias, group_sizes, axis=0, total_repeat_length=len(x))
        return y if self.adapter is None else y + self.adapter(x, group_sizes).astype(dtype)

    @property
    def is_head(self) -> bool:
        """Whether it gives logits, over a task's labels or over the vocabulary."""
        return self.quantized is None and (self.kernel.head or self.kernel.kind == "embedding")

    def as_head(self, x: Inputs) -> tuple[Float[Array, "*rows width"], Float[Array, "outputs width"]]:
        """`hidden` and `weight` such that `hidden @ weight.T` is the output, bias aside. An adapter widens both."""
        kernel = self._dense(self.runtime.param_dtype)
        if self.rows is not None:
            return self.rows.as_head(x, kernel.T)
        if self.adapter is None:
            return x, kernel.T
        return jnp.concatenate([x, self.adapter.narrow(x)], -1), jnp.concatenate([kernel, self.adapter.b[...]]).T

    def merged(self) -> Kernel:
        """The kernel in the parameter dtype: dequantized, and with the adapter folded in."""
        dtype = self.runtime.param_dtype
        if self.rows is not None:
            return self.rows.merged(self._dense(dtype).T).T
        if self.adapter is None:
            return self._dense(dtype)
        return (self._dense(jnp.float32) + self.adapter.delta()).astype(dtype)

    def merged_at(self, position: tuple[int, ...]) -> Kernel:
        """`merged()[position]`, in the memory of that part alone: a widened stack may be larger than the device."""
        return _merged_at(self, position)

    def _dense(self, dtype: DTypeLike) -> Kernel:
        return self.kernel.get_value().astype(dtype) if self.quantized is None else self.quantized.dequantize(dtype)


@jax.jit
def _merged_at(linear: Linear, position: tuple[int, ...]) -> Kernel:
    return jax.tree.map(lambda array: array[position], linear).merged()


def multiply(x: Inputs, matrix: Kernel, group_sizes: GroupSizes, runtime: Runtime, float8: bool = False) -> Outputs:
    """`x @ matrix`; with `group_sizes`, each run of rows by its own expert's matrix."""
    if group_sizes is not None:
        return kernels.grouped_matmul(x, matrix, group_sizes, float8=float8, **runtime.kernel_options)
    if runtime.decoding and x.size == len(matrix) and not x.size % 2 and runtime.mesh is None and runtime.on_cpu:
        # XLA gives one row to one core, which can't fill the memory's bandwidth. Two halves take a third less time.
        halves = jnp.matmul(x.reshape(2, 1, -1), matrix.reshape(2, -1, matrix.shape[1]), precision=runtime.precision)
        return halves.sum(0).reshape(*x.shape[:-1], -1)
    # One row axis: XLA then takes the weight gradient as a plain product, with no transposed copy.
    product = kernels.float8_matmul if float8 else functools.partial(jnp.matmul, precision=runtime.precision)
    return product(x.reshape(-1, x.shape[-1]), matrix).reshape(*x.shape[:-1], -1)


def einsum_float32(
    subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."], precision: jax.lax.PrecisionLike = None
) -> Float[Array, "..."]:
    """A product of operands in `a`'s dtype whose result is not rounded to that dtype."""
    precision = kernels.current_device().precision(a.dtype, precision)

    def product(dtype: DTypeLike) -> Callable[[jax.Array, jax.Array], jax.Array]:
        options: dict[str, Any] = {"precision": precision, "preferred_element_type": jnp.float32}
        return lambda a, b: jnp.einsum(subscripts, a.astype(dtype), b.astype(dtype), **options)

    if a.dtype == jnp.float32:
        return product(a.dtype)(a, b)
    # XLA's CPU runtime lacks most products from 16 bits to 32. Widening first gives the same values.
    return jax.lax.platform_dependent(a, b.astype(a.dtype), cpu=product(jnp.float32), default=product(a.dtype))
