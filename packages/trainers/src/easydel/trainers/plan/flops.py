"""Model FLOPs: the matrix products that the mathematics needs, whatever the kernels recompute or skip.

The compiler's own count won't do, since it takes the body of each loop once.
"""

import math
from typing import Any

import jax
from flax import nnx

from easydel.modules import lora
from easydel.modules.layers.attention import BaseAttention
from easydel.modules.layers.experts import MixtureOfExperts


def count(module: Any, which: nnx.filterlib.Filter) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(module, which)))


def row_flops(model: Any, length: int) -> tuple[int, int]:
    """Of the forward and of the backward pass over one row. Frozen weights cost no weight gradient."""
    every, trained = (_weight_products(model, which) for which in (nnx.Param, lora.trainable_filter(model)))
    attention = sum(_attention_products(part, length) for part in _parts(model, BaseAttention))
    return 2 * length * (every + attention), 2 * length * (every + trained + 2 * attention)


def _weight_products(model: Any, which: nnx.filterlib.Filter) -> int:
    """The weights that one token is multiplied by: the head, and all matrices but idle experts."""
    matrices = nnx.All(which, lambda _, weight: getattr(weight, "kind", None) == "matrix")
    total = count(model, matrices)
    for mixture in _parts(model, MixtureOfExperts):
        router = mixture.spec.router
        total -= count(mixture.experts, matrices) // router.experts * (router.experts - router.active)
    if hasattr(model, "generate"):  # Tied or not, the head is as large as the table of tokens.
        tables = nnx.state(model, nnx.All(which, lambda _, weight: getattr(weight, "kind", None) == "embedding"))
        total += max(
            (table.size for table in jax.tree.leaves(tables) if model.config.vocab_size in table.shape), default=0
        )
    return total


def _attention_products(attention: BaseAttention, length: int) -> int:
    """For one token, in all the layers of a stack: scores and the weighted sum, over the mean number of keys."""
    spec, (*layers, values, _) = attention.spec, attention.o_proj.kernel.get_value().shape
    return math.prod(layers) * (spec.heads * spec.head_dim + values) * length // (2 if spec.causal else 1)


def _parts(model: Any, kind: type) -> list[Any]:
    return [part for _, part in nnx.iter_modules(model) if isinstance(part, kind)]
