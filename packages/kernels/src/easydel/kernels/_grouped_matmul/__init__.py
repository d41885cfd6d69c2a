"""The matrix product of a mixture of experts."""

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import PartitionSpec as P
from jaxtyping import Float, Int

from easydel.infra.etils.axes import DEFAULT_RULES, Rules

from .. import _choice, _mesh
from .._arrays import known_values
from .._device import current_device
from .._platform import resolve_platform
from . import back_ends
from .problem import Rows, Sizes, Weights
from .trial import GroupedTrial


def grouped_matmul(
    x: Float[Array, "rows k"],
    weights: Float[Array, "groups k n"],
    group_sizes: Int[Array, "groups"],
    *,
    platform: str | None = None,
    precision: PrecisionLike = None,
    interpret: bool = False,
    float8: bool = False,
    rules: Rules = DEFAULT_RULES,
) -> Float[Array, "rows n"]:
    """Multiply the first `group_sizes[0]` rows of `x` by `weights[0]`, the next run by `weights[1]`, and so on.

    Args:
        x: Sorted by group. The result has its type.
        group_sizes: Rows past their sum give zeros.
        platform: "jax", "pallas", "triton", or None to choose.
        precision: Of the matrix products, as in `jax.lax.dot`.
        interpret: Run Pallas kernels in their interpreter, on any device.
        float8: Round the operands as `float8_matmul` does.
        rules: The mesh axes that each logical axis lies along, as a model's `runtime.rules` has them.
    """
    if x.ndim != 2 or group_sizes.ndim != 1 or weights.shape[:-1] != (len(group_sizes), x.shape[1]):
        raise ValueError(
            "grouped_matmul takes x [rows, k], weights [groups, k, n] and group_sizes [groups], "
            f"but they are {x.shape}, {weights.shape} and {group_sizes.shape}."
        )
    if not jnp.issubdtype(group_sizes.dtype, jnp.integer):
        raise ValueError(f"group_sizes must be integers, not {group_sizes.dtype}.")
    if (sizes := known_values(group_sizes)) is not None and (sizes.sum() > len(x) or (sizes < 0).any()):
        raise ValueError(f"group_sizes {sizes.tolist()} must be counts that sum to at most the {len(x)} rows of x.")
    device = current_device()
    platform, precision = resolve_platform(platform, device.backend, interpret), device.precision(x.dtype, precision)
    if not x.size or not weights.size:
        return jnp.zeros((len(x), weights.shape[2]), x.dtype)

    # Each device takes a range of the rows, and of those only the ones whose experts it holds.
    experts = _mesh.split(len(weights), rules, "expert")
    rows = _mesh.split(len(x), rules, "batch", "sequence", taken=experts)
    columns = _mesh.split(weights.shape[2], rules, "mlp", taken=experts + rows)

    def multiply(x: Rows, weights: Weights, sizes: Sizes) -> Array:
        trial = GroupedTrial(len(x), weights.shape, x.dtype, precision, interpret, float8)
        name = _choice.choose(trial, back_ends.candidates(weights.shape, trial.options, platform))
        with _choice.scope(trial.operation, name):
            return back_ends.multiply(name, x, weights, sizes, trial.options)

    def local(x: Rows, weights: Weights, starts: Sizes, ends: Sizes) -> Array:
        starts, ends = (jnp.clip(edge - _mesh.shard_index(rows) * len(x), 0, len(x)) for edge in (starts, ends))
        if not experts:
            return multiply(x, weights, ends - starts)[None]
        return jnp.roll(multiply(jnp.roll(x, -starts[0], 0), weights, ends - starts), starts[0], 0)[None]

    ends = jnp.cumsum(group_sizes, dtype=jnp.int32)
    specs = P(rows), P(experts, None, columns), P(experts), P(experts)
    mapped = _mesh.on_shards(local, specs, P(experts, rows, columns))
    return mapped(x, weights.astype(x.dtype), ends - group_sizes.astype(jnp.int32), ends).sum(0)
