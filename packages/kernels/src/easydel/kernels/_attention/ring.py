"""Attention over a row that is split between devices: keys go round a ring, and no device ever holds them all.

Under the causal rule a row's end has the most work. So the tokens are first dealt out like cards, token t to device
t mod n (Brandon et al., "Striped Attention", 2023). Any two hands then meet in the same band of scores, give or take
one diagonal, so every device has equal work in every round, whatever the documents and the window.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Shaped

from .._arrays import Index, wide
from . import flash
from .problem import Mask, Operands, Options, PerQuery, Queries, Result


def attend(kernel: Any, axis: str, operands: Operands, mask: Mask, options: Options) -> Result:
    """Inside `shard_map`. The arrays are this device's stretch of a row, and `mask.offset` is the whole row's."""
    if not mask.causal:
        return flash.attend(_Ring(kernel, axis), operands, mask, options)
    size = jax.lax.axis_size(axis)

    def deal(x: Shaped[Array, "batch length ..."]) -> Array:
        by_device = x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(1, 2)
        return jax.lax.all_to_all(by_device, axis, 1, 1).reshape(x.shape)

    q, k, v, q_segments, kv_segments = jax.tree.map(deal, (*operands[:3], mask.q_segments, mask.kv_segments))
    dealt = Mask(q_segments, kv_segments, mask.offset, mask.window, mask.causal)
    out = flash.attend(_Ring(kernel, axis), operands._replace(q=q, k=k, v=v), dealt, options)
    by_device = jax.lax.all_to_all(out.reshape(len(out), size, -1, *out.shape[2:]), axis, 1, 1)
    return by_device.swapaxes(1, 2).reshape(out.shape)


@dataclass(frozen=True)
class _Ring:
    """A `flash.Kernel` made of another, which it runs once on each device's keys."""

    kernel: flash.Kernel
    axis: str

    def forward(self, operands: Operands, mask: Mask, options: Options) -> tuple[Result, PerQuery]:
        q, k, v, _, sinks = operands

        def meet(turn: Index, state: tuple) -> tuple:
            out, lse, keys = state
            part, own = self.kernel.forward(*self._problem(q, keys, mask, turn), options)
            total = jnp.logaddexp(lse, own)
            out = out * jnp.exp(lse - total).mT[..., None] + part * jnp.exp(own - total).mT[..., None]
            return out, total, self._passed_on(keys)

        lse = jnp.full((len(q), q.shape[2], q.shape[1]), jnp.finfo(wide(q)).min, wide(q))
        lse = lse if sinks is None else jnp.maximum(lse, sinks[:, None])
        start = jnp.zeros((*q.shape[:3], v.shape[3]), wide(q)), lse, (k, v, mask.kv_segments)
        out, lse, _ = jax.lax.fori_loop(0, jax.lax.axis_size(self.axis), meet, start)
        return out.astype(q.dtype), lse

    def backward(
        self, operands: Operands, mask: Mask, options: Options, d_out: Result, lse: PerQuery, delta: PerQuery
    ) -> Operands:
        q, k, v, _, _ = operands

        def meet(turn: Index, state: tuple) -> tuple:
            dq, dk, dv, keys = state
            part = self.kernel.backward(*self._problem(q, keys, mask, turn), options, d_out, lse, delta)
            # The keys' gradients travel with them, and are home again after the last turn.
            return dq + part.q, *self._passed_on((dk + part.k, dv + part.v)), self._passed_on(keys)

        start = *(jnp.zeros(x.shape, wide(x)) for x in (q, k, v)), (k, v, mask.kv_segments)
        dq, dk, dv, _ = jax.lax.fori_loop(0, jax.lax.axis_size(self.axis), meet, start)
        return Operands(dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None, None)

    def _passed_on(self, arrays: tuple) -> tuple:
        size = jax.lax.axis_size(self.axis)
        return jax.lax.ppermute(arrays, self.axis, [(device, (device + 1) % size) for device in range(size)])

    def _problem(self, q: Queries, keys: tuple, mask: Mask, turn: Index) -> tuple[Operands, Mask]:
        """Our queries with the keys that began `turn` devices back, and the mask in the indices of those two."""
        (k, v, kv_segments), size, ours = keys, jax.lax.axis_size(self.axis), jax.lax.axis_index(self.axis)
        theirs = (ours - turn) % size
        window: Array | int
        if mask.causal:  # Query a is token a * size + ours, and key b is token b * size + theirs.
            shift = mask.offset + ours - theirs
            offset, window = shift // size, shift // size - (shift - mask.window) // size
        else:
            offset, window = mask.offset + ours * q.shape[1] - theirs * k.shape[1], mask.window
        return Operands(q, k, v, None, None), Mask(mask.q_segments, kv_segments, offset, window, mask.causal)
