"""Feed-forward blocks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from easydel.infra.base_module.dropout import Dropout
from easydel.infra.base_module.linear import GroupSizes, Linear
from easydel.infra.base_module.runtime import Runtime

Inner = Float[Array, "*rows mlp"]

_ACTIVATIONS: dict[str, Callable[[Inner], Inner]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "tanh": jnp.tanh,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}


def activation(name: str) -> Callable[[Inner], Inner]:
    """The function that transformers knows by this name."""
    if name not in _ACTIVATIONS:
        raise ValueError(f"The activation {name!r} in config.json is not among {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


@dataclass(frozen=True)
class MLPSpec:
    """`down(act(gate(x)) * up(x))`, or `down(act(up(x)))` if it is not gated."""

    hidden: int
    activation: str = "silu"
    gated: bool = True
    bias: bool = False
    fused: Literal["halves", "interleaved"] | None = None  # how one projection holds gate and up
    dropout: float = 0.0  # before the down projection

    def activate(self, gate: Inner, up: Inner) -> Inner:
        act = activation(self.activation)
        return act(gate) * up if self.gated else act(up)

    def build(self, width: int, runtime: Runtime, groups: int | None = None) -> "MLP":
        return MLP(self, width, runtime, groups)


class MLP(nnx.Module):
    """With `groups` it is that many experts, and takes rows as a grouped `Linear` does."""

    reads_distinct = True

    def __init__(self, spec: MLPSpec, width: int, runtime: Runtime, groups: int | None = None) -> None:
        activation(spec.activation)
        self.spec = spec
        linear = functools.partial(Linear, runtime=runtime, bias=spec.bias, groups=groups)
        if spec.fused:
            self.gate_up_proj = linear(width, 2 * spec.hidden, axes=("embed", "mlp"))
        else:
            self.gate_proj: Any = linear(width, spec.hidden, axes=("embed", "mlp")) if spec.gated else None
            self.up_proj = linear(width, spec.hidden, axes=("embed", "mlp"))
        self.down_proj = linear(spec.hidden, width, axes=("mlp", "embed"))
        self.dropout = Dropout(spec.dropout)

    def __call__(
        self,
        x: Float[Array, "*rows embed"],
        group_sizes: GroupSizes = None,
        factors: Float[Array, "*rows 1"] | None = None,
    ) -> Float[Array, "*rows embed"]:
        """`factors` multiply the output."""
        if self.spec.fused:
            both = self.gate_up_proj(x, group_sizes)
            gate, up = jnp.split(both, 2, -1) if self.spec.fused == "halves" else (both[..., ::2], both[..., 1::2])
        else:
            gate, up = self.gate_proj and self.gate_proj(x, group_sizes), self.up_proj(x, group_sizes)
        hidden = self.spec.activate(checkpoint_name(gate, "mlp_gate"), checkpoint_name(up, "mlp_up"))
        if factors is not None and not self.spec.bias:
            # Applied here, their gradient doesn't need the last product, which is then neither kept nor repeated.
            hidden, factors = hidden * factors, None
        y = checkpoint_name(self.down_proj(self.dropout(hidden), group_sizes), "mlp_down")
        return y if factors is None else (y * factors).astype(y.dtype)
