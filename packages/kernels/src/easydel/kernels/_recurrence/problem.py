"""The one recurrence behind both operations. For each head, with a state S of [key_dim, value_dim]:

S = exp(log_decay) * S
S = S + outer(k, rate * (v - k @ S))    the delta rule; Mamba-2 writes rate * v
out = q @ S
"""

from typing import NamedTuple

from jax.lax import PrecisionLike
from jaxtyping import Array, Bool, Float

# The heads of a group share their queries and keys, so one product reads, or writes, all of their states.
State = Float[Array, "batch groups key_dim heads value_dim"]
Values = Float[Array, "batch length groups heads value_dim"]


class Tokens(NamedTuple):
    """A token with no decay and no rate leaves the state as it is."""

    q: Float[Array, "batch length groups key_dim"]
    k: Float[Array, "batch length groups key_dim"]
    v: Values
    log_decay: Float[Array, "batch length groups heads"]
    rate: Float[Array, "batch length groups heads"]
    restarts: Bool[Array, "batch length"]  # The state is emptied before these.


class Options(NamedTuple):
    delta: bool
    precision: PrecisionLike
    chunk: int  # tokens that read one state
    span: int  # chunks whose inner values exist at once
