"""Adam with both moments in 8 bits, by blocks (after Dettmers et al., 2022).

A block is a run of up to 256 values along a weight's last axis, with one scale for each moment. The first moment is
`scale * sign * (code / 127) ** 2` and the second `scale * (code / 255) ** 4`, so both resolve gradients down to about
1e-4 of the block's largest. Rounding is stochastic: the second moment moves by a thousandth in a step, and would never
leave the nearest code. Scales are powers of two, so they seldom change, and a value that stays is not rounded again.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from easydel.core.hypergraph import rounding_noise

BLOCK = 256


class Moments(NamedTuple):
    """Each field but `step` has an array for each weight, by name."""

    step: jax.Array
    mu: dict[str, jax.Array]
    mu_scale: dict[str, jax.Array]
    nu: dict[str, jax.Array]
    nu_scale: dict[str, jax.Array]


class _Format(NamedTuple):
    """Values are `scale * (code / top) ** (2 ** squarings)`, and no code is below `least`."""

    dtype: Any
    top: int
    squarings: int
    least: int

    def decode(self, codes: jax.Array, scales: jax.Array) -> jax.Array:
        level = codes.astype(jnp.float32)
        return jnp.sign(level) * self._value(level) * _per_element(scales, codes.shape)

    def encode(self, x: jax.Array, uniform: jax.Array) -> tuple[jax.Array, jax.Array]:
        largest = _blocks(abs(x)).max(-1)
        scales = jax.lax.bitcast_convert_type(
            jax.lax.bitcast_convert_type(largest, jnp.int32) + 0x7FFFFF >> 23 << 23, jnp.float32
        )
        share = root = abs(x) * _per_element(1 / jnp.maximum(scales, jnp.finfo(jnp.float32).tiny), x.shape)
        for _ in range(self.squarings):
            root = jnp.sqrt(root)
        below = jnp.floor(root * self.top)
        low, high = self._value(below), self._value(below + 1)
        level = (below + (share > low + uniform * (high - low))).clip(self.least, self.top)
        return jnp.where(x < 0, -level, level).astype(self.dtype), scales

    def _value(self, level: jax.Array) -> jax.Array:
        return (level * (1 / self.top)) ** (2**self.squarings)


_FIRST = _Format(jnp.int8, 127, 1, 0)
# The root of its least value is twice the first moment's least, so a gradient too small for both makes no large step.
_SECOND = _Format(jnp.uint8, 255, 2, 3)


def _block_size(shape: tuple[int, ...]) -> int:
    """A power of two that divides the last axis if there is a large one, so that blocks seldom straddle devices."""
    width = shape[-1] if shape else 1
    return min(width & -width, BLOCK) if width % 64 == 0 else min(width, BLOCK)


def _blocks(x: jax.Array) -> jax.Array:
    size, x = _block_size(x.shape), jnp.atleast_1d(x)
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)]).reshape(*x.shape[:-1], -1, size)


def _per_element(scales: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.repeat(scales, _block_size(shape), -1)[..., : shape[-1] if shape else 1].reshape(shape)


def scale_by_adam_8bit(b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> optax.GradientTransformation:
    """Takes a flat dict of arrays. The direction comes from the moments before they are rounded."""

    def init(weights: Any) -> Moments:
        def codes(dtype: Any) -> dict[str, jax.Array]:
            return {name: jnp.zeros(weight.shape, dtype) for name, weight in weights.items()}

        scales = {name: jnp.zeros(_blocks(weight).shape[:-1], jnp.float32) for name, weight in weights.items()}
        return Moments(jnp.zeros((), jnp.int32), codes(_FIRST.dtype), scales, codes(_SECOND.dtype), scales)

    def update(gradients: Any, state: Any, weights: Any = None) -> tuple[Any, Moments]:
        new, directions = Moments(state.step + 1, {}, {}, {}, {}), {}
        for name, gradient in gradients.items():
            mu = b1 * _FIRST.decode(state.mu[name], state.mu_scale[name]) + (1 - b1) * gradient
            nu = b2 * _SECOND.decode(state.nu[name], state.nu_scale[name]) + (1 - b2) * jnp.square(gradient)
            directions[name] = mu / (1 - b1**new.step) / (jnp.sqrt(nu / (1 - b2**new.step)) + eps)
            noise = rounding_noise(gradient.shape, new.step, f"moments of {name}")
            halves = [(half.astype(jnp.float32) + 0.5) / 2**16 for half in (noise >> 16, noise & 0xFFFF)]
            new.mu[name], new.mu_scale[name] = _FIRST.encode(mu, halves[0])
            new.nu[name], new.nu_scale[name] = _SECOND.encode(nu, halves[1])
        return directions, new

    return optax.GradientTransformation(init, update)
