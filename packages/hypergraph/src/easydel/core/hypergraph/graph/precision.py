"""Mixed precision: the compute type, and a dynamic loss scale for float16."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arguments import whole_number

_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "fp32": "float32", "f32": "float32"}


def compute_dtype(dtype: Any) -> np.dtype:
    try:
        found = jnp.dtype("bfloat16" if dtype is None else _ALIASES.get(dtype, dtype))
    except TypeError:
        found = None
    if found is None or found.name not in _ALIASES.values():
        raise ValueError(f"autocast_dtype must be bfloat16, float16 or float32, not {dtype!r}")
    return found


def cast_floats(tree: Any, dtype: Any) -> Any:
    def cast(leaf: Any) -> Any:
        return leaf.astype(dtype) if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(cast, tree)


class GradScaler:
    """Scales the loss so that small float16 gradients survive.

    A step whose gradient overflows is skipped and multiplies the scale by `backoff_factor`; `growth_interval` good
    steps in a row multiply it by `growth_factor`.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not (init_scale > 0 and growth_factor > 1 and 0 < backoff_factor < 1):
            raise ValueError(
                "a GradScaler needs init_scale > 0, growth_factor > 1 and 0 < backoff_factor < 1, "
                f"not {init_scale}, {growth_factor} and {backoff_factor}"
            )
        self.growth_factor, self.backoff_factor, self.enabled = growth_factor, backoff_factor, enabled
        self.growth_interval = whole_number("growth_interval", growth_interval)
        self.load_state_dict({"scale": init_scale, "good_steps": 0})

    def get_scale(self) -> float:
        return float(self.state[0]) if self.enabled else 1.0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": float(self.state[0]), "good_steps": int(self.state[1])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state: tuple[Any, Any] = np.float32(state["scale"]), np.int32(state["good_steps"])

    def advance(self, state: tuple[jax.Array, jax.Array], finite: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale, good_steps = state[0], jnp.where(finite, state[1] + 1, 0)
        due, grown = good_steps >= self.growth_interval, scale * self.growth_factor
        scale = jnp.where(finite, jnp.where(due & jnp.isfinite(grown), grown, scale), scale * self.backoff_factor)
        return scale, jnp.where(due, 0, good_steps)
