"""Model FLOPs: the matrix products that the mathematics needs, whatever the kernels recompute or skip.

The compiler's own count won't do, since it takes the body of each loop once.
"""

import jax
from flax import nnx

from .stack import Stack


class Counted(nnx.Module):
    """A block whose work is not just one product of each token with each of its matrices."""

    def extra_weights(self, which: nnx.filterlib.Filter) -> int:
        """How many more of the weights `which` multiply a token, or fewer, in all the layers that it holds."""
        return 0

    def mixing_flops(self, length: int) -> int:
        """What one layer spends beside its matrices, for each token of a row, in the forward pass."""
        return 0


def weights(module: nnx.Module, which: nnx.filterlib.Filter, kind: str) -> list[jax.Array]:
    return jax.tree.leaves(nnx.state(module, nnx.All(which, lambda _, weight: getattr(weight, "kind", None) == kind)))


def weight_flops(model: nnx.Module, which: nnx.filterlib.Filter) -> int:
    """Of one token's products with the weights `which`."""
    extra = sum(part.extra_weights(which) for _, part in nnx.iter_modules(model) if isinstance(part, Counted))
    return 2 * (sum(matrix.size for matrix in weights(model, which, "matrix")) + extra)


def mixing_flops(module: nnx.Module, length: int) -> int:
    if isinstance(module, Stack):
        return sum(mixing_flops(module.runs[run], length) for run, _ in module.places())
    own = module.mixing_flops(length) if isinstance(module, Counted) else 0
    return own + sum(
        mixing_flops(child, length) for _, child in nnx.iter_children(module) if isinstance(child, nnx.Module)
    )
