"""What a gated delta net and Mamba-2 share: a convolution, then for each head a matrix that decays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from easydel.infra.base_module.config import check_sizes
from easydel.infra.base_module.params import param
from easydel.infra.base_module.runtime import Runtime

from .convolution import Channels, Convolution, Recent
from .mixer import Mixer, Where
from .mlp import activation
from .state import FixedState

Gates = Float[Array, "batch length heads"]
State = tuple[Recent, Float[Array, "batch heads key_dim value_dim"]]


class RecurrentMixer(Mixer):
    """Consecutive heads share a group's query and key. A subclass adds the projections and `extend`."""

    def __init__(self, spec: Any, runtime: Runtime, conv_bias: bool = False) -> None:
        check_sizes({"A mixer's number of heads": spec.heads, "A mixer's number of groups": spec.groups})
        check_sizes({"A mixer's key size": spec.key_dim, "A mixer's head size": spec.value_dim})
        if spec.heads % spec.groups:
            raise ValueError(f"config.json: {spec.heads} recurrent heads can't form {spec.groups} equal groups")
        activation(spec.activation)
        self.spec = spec
        self.runtime = runtime
        self.key_width, self.value_width = spec.groups * spec.key_dim, spec.heads * spec.value_dim
        self.conv1d = Convolution(2 * self.key_width + self.value_width, spec.taps, runtime, conv_bias)
        self.A_log = param((spec.heads,), runtime, init=_first_rates)
        self.dt_bias = param((spec.heads,), runtime, kind="bias", init=_first_steps)
        self.state = self.conv1d.state, FixedState((spec.heads, spec.key_dim, spec.value_dim), jnp.float32, ("heads",))

    def convolved(self, x: Channels, recent: Recent, where: Where) -> tuple[Channels, Recent]:
        y, recent = self.conv1d(x, recent, where)
        return activation(self.spec.activation)(y).astype(x.dtype), recent

    def steps(self, logits: Gates) -> Gates:
        """How much time each token takes."""
        return jax.nn.softplus(logits.astype(jnp.float32) + self.dt_bias[...])

    @property
    def rates(self) -> Float[Array, " heads"]:
        """The logarithm of what a unit of time leaves of each head's state."""
        return -jnp.exp(self.A_log[...].astype(jnp.float32))

    def scan_options(self, state: jax.Array, where: Where) -> dict[str, Any]:
        options = {"precision": self.runtime.precision, "rules": self.runtime.rules}
        return options | {"state": where.inherited(state), "segment_ids": where.documents}


def _first_rates(shape: tuple[int, ...]) -> np.ndarray:
    return np.log(np.linspace(1, 16, shape[0]))


def _first_steps(shape: tuple[int, ...]) -> np.ndarray:
    """With those rates, the heads start out remembering from one token to a thousand."""
    return np.log(np.expm1(np.geomspace(1e-3, 1e-1, shape[0])))
