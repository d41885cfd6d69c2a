"""The output head for TPUs: three tiled products, with the softmax and its gradient fused into them.

The vocabulary's last block may hang over the end of the weight, where reads give garbage and writes are dropped.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float

from .._arrays import Index, cap, cap_gradient, dividing_block, even_block, pallas_precision
from .problem import Gradients, Hidden, Labels, Options, PerToken, Softmax, Weight


class _Grid:
    """Blocks along t (tokens), v (vocabulary) and w (width), visited in `order`: its last letter changes fastest."""

    def __init__(self, order: str, hidden: Hidden, weight: Weight, options: Options) -> None:
        (tokens, width), self.vocabulary = hidden.shape, len(weight)
        self.order, self.options = order, options
        self.precision = pallas_precision(hidden.dtype, options.precision)
        self.block = {
            "t": dividing_block(tokens, 512, 16),
            "v": even_block(self.vocabulary, 512, 128),
            "w": dividing_block(width, 1024, 128),
            "1": 1,
        }
        sizes = {"t": tokens, "v": self.vocabulary, "w": width}
        self.steps = {axis: pl.cdiv(size, self.block[axis]) for axis, size in sizes.items()}

    def call(self, kernel: Callable[..., None], layouts: str, outputs: list[ShapeDtypeStruct], **settings: Any) -> Any:
        """`layouts` names the two axes of each array as einsum does, with 1 for a single column."""

        def spec(axes: str) -> pl.BlockSpec:
            def index(*steps: Index) -> tuple[Array | int, ...]:
                return tuple(0 if axis == "1" else steps[self.order.index(axis)] for axis in axes)

            return pl.BlockSpec(tuple(self.block[axis] for axis in axes), index)

        in_specs, out_specs = ([spec(axes) for axes in side.split(",")] for side in layouts.split("->"))
        return pl.pallas_call(
            kernel,
            outputs,
            grid=tuple(self.steps[axis] for axis in self.order),
            in_specs=in_specs,
            out_specs=out_specs,
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary", "arbitrary")),
            interpret=self.options.interpret,
            name=kernel.__name__,
            **settings,
        )

    def step(self, axis: str) -> Array:
        return pl.program_id(self.order.index(axis))

    def ids(self, shape: tuple[int, ...], axis: int) -> Array:
        """The vocabulary id of each element of the current block."""
        return self.step("v") * self.block["v"] + jax.lax.broadcasted_iota(jnp.int32, shape, axis)

    def dot(self, a: Float[Array, "_ _"], b: Float[Array, "_ _"], b_axis: int = 0) -> Array:
        axes = ((1,), (b_axis,)), ((), ())
        return jax.lax.dot_general(a.astype(b.dtype), b, axes, self.precision, preferred_element_type=jnp.float32)

    def d_logits(self, labels: Any, logits: Any, lse: Any, d_lse: Any, d_picked: Any) -> Array:
        ids = self.ids(logits.shape, 1)
        gradient = d_lse[...] * jnp.exp(logits[...] - lse[...]) + jnp.where(ids == labels[...], d_picked[...], 0)
        return jnp.where(ids < self.vocabulary, cap_gradient(gradient, logits[...], self.options.softcap), 0)


def forward(hidden: Hidden, weight: Weight, labels: Labels, options: Options) -> tuple[PerToken, PerToken, Array]:
    grid = _Grid("tvw", hidden, weight, options)

    def loss_statistics(hidden: Any, weight: Any, labels: Any, peak: Any, total: Any, picked: Any, logits: Any) -> None:
        ids, first = grid.ids(logits.shape, 1), grid.step("w") == 0

        @pl.when(first & (grid.step("v") == 0))
        def start_tokens() -> None:
            peak[...] = jnp.full(peak.shape, -jnp.inf, jnp.float32)
            total[...] = picked[...] = jnp.zeros(peak.shape, jnp.float32)

        logits[...] = jnp.where(first, 0, logits[...]) + grid.dot(hidden[...], weight[...], b_axis=1)

        @pl.when(grid.step("w") == grid.steps["w"] - 1)
        def finish_block() -> None:
            real = ids < grid.vocabulary
            logits[...] = block = jnp.where(real, cap(logits[...], options.softcap), -jnp.inf)
            new_peak = jnp.maximum(peak[...], block.max(1, keepdims=True))
            total[...] = total[...] * jnp.exp(peak[...] - new_peak) + jnp.exp(block - new_peak).sum(1, keepdims=True)
            picked[...] += jnp.where(real & (ids == labels[...]), block, 0).sum(1, keepdims=True)
            peak[...] = new_peak

    outputs = [
        ShapeDtypeStruct((len(labels), size), jnp.float32) for size in (1, 1, 1, grid.steps["v"] * grid.block["v"])
    ]
    kernel = grid.call(loss_statistics, "tw,vw,t1->t1,t1,t1,tv", outputs)
    peak, total, picked, logits = kernel(hidden, weight, labels[:, None])
    return (peak + jnp.log(total))[:, 0], picked[:, 0], logits


def backward(hidden: Hidden, weight: Weight, softmax: Softmax, d_weight: Weight | None, options: Options) -> Gradients:
    by_token, by_id = _Grid("twv", hidden, weight, options), _Grid("vwt", hidden, weight, options)

    def loss_d_hidden(weight: Any, *refs: Any) -> None:
        *softmax, d_hidden = refs
        rows = jnp.where(by_token.ids(weight.shape, 0) < by_token.vocabulary, weight[...].astype(jnp.float32), 0)
        part = by_token.dot(by_token.d_logits(*softmax), rows.astype(weight.dtype))
        d_hidden[...] = jnp.where(by_token.step("v") == 0, 0, d_hidden[...]) + part

    def loss_d_weight(before: Any, hidden: Any, *refs: Any) -> None:
        *softmax, after = refs
        part = by_id.dot(by_id.d_logits(*softmax).T, hidden[...])
        after[...] = jnp.where(by_id.step("t") == 0, before[...], after[...]) + part

    columns = [x.reshape(len(hidden), -1) for x in softmax]
    if d_weight is not None:
        outputs = [ShapeDtypeStruct(weight.shape, jnp.float32)]
        kernel = by_id.call(loss_d_weight, "vw,tw,t1,tv,t1,t1,t1->vw", outputs, input_output_aliases={0: 0})
        (d_weight,) = kernel(d_weight, hidden, *columns)
    kernel = by_token.call(loss_d_hidden, "vw,t1,tv,t1,t1,t1->tw", [ShapeDtypeStruct(hidden.shape, jnp.float32)])
    return kernel(weight, *columns)[0], d_weight
