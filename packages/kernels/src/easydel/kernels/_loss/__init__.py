"""The output head fused with its log-softmax, so that the logits of a whole batch never exist."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import PartitionSpec as P
from jaxtyping import Bool, Float, Int

from easydel.infra.etils.axes import DEFAULT_RULES, Rules

from .. import _choice, _mesh
from .._arrays import check_softcap, known_values, wide
from .._device import current_device
from .._platform import offered, resolve_platform
from . import chunks
from .problem import IGNORED, Options
from .trial import HEADS, LossTrial


def linear_cross_entropy(
    hidden: Float[Array, "*tokens width"],
    weight: Float[Array, "vocabulary width"],
    labels: Int[Array, "*tokens"],
    *,
    softcap: float | None = None,
    chunk_size: int | None = None,
    platform: str | None = None,
    precision: PrecisionLike = None,
    interpret: bool = False,
    rules: Rules = DEFAULT_RULES,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The summed cross-entropy of `softcap(hidden @ weight.T)`, and the number of labels in the sum.

    Args:
        hidden: Products are formed in its type, and accumulate in float32.
        labels: Not shifted. -100 is ignored, at no cost. Any other id outside the vocabulary is an error,
            or makes the result NaN under `jit`.
        softcap: Squash logits to `softcap * tanh(logit / softcap)`.
        chunk_size: How many tokens' logits exist at once, before rounding to the device's tiles.
        platform: "jax", "pallas", "triton", or None to choose.
        precision: Of the matrix products, as in `jax.lax.dot`.
        interpret: Run Pallas kernels in their interpreter, on any device.
        rules: The mesh axes that each logical axis lies along, as a model's `runtime.rules` has them.

    Returns:
        Two float32 scalars. The count depends on `labels` alone.
    """
    name, options = _prepare(hidden, weight, labels, softcap, chunk_size, platform, precision, interpret, rules)
    count = jnp.sum(labels != IGNORED, dtype=jnp.float32)
    if not labels.size:
        return jnp.zeros((), wide(hidden)), count

    def local(
        hidden: Float[Array, "*tokens width"], weight: Float[Array, "vocabulary width"], labels: Int[Array, "*tokens"]
    ) -> Array:
        with _choice.scope("loss", name):
            return chunks.total_loss(hidden.reshape(labels.size, -1), weight, labels.ravel(), options)[None]

    tokens, vocabulary = _mesh.token_axes(labels.shape, rules), options.vocabulary_axes
    specs = P(*tokens), P(vocabulary), P(*tokens)
    shares = _mesh.on_shards(local, specs, P(sum(tokens, vocabulary)))(hidden, weight, jnp.asarray(labels, jnp.int32))
    return shares.sum() + jnp.where(_unknown(labels, len(weight)).any(), jnp.nan, 0), count


def token_logprobs(
    hidden: Float[Array, "*tokens width"],
    weight: Float[Array, "vocabulary width"],
    labels: Int[Array, "*tokens"],
    *,
    softcap: float | None = None,
    chunk_size: int | None = None,
    platform: str | None = None,
    precision: PrecisionLike = None,
    interpret: bool = False,
    rules: Rules = DEFAULT_RULES,
) -> Float[Array, "*tokens"]:
    """The log-probability of each label: float32, and 0 where the label is -100.

    The arguments are those of `linear_cross_entropy`. The backward pass forms the logits again, so that function
    is faster where only the sum is needed.
    """
    name, options = _prepare(hidden, weight, labels, softcap, chunk_size, platform, precision, interpret, rules)
    if not labels.size:
        return jnp.zeros(labels.shape, wide(hidden))

    def local(
        hidden: Float[Array, "*tokens width"], weight: Float[Array, "vocabulary width"], labels: Int[Array, "*tokens"]
    ) -> list[Array]:
        with _choice.scope("loss", name):
            results = chunks.statistics(hidden.reshape(labels.size, -1), weight, labels.ravel(), options)
        return [x.reshape(1, *labels.shape) for x in results]

    tokens, vocabulary = _mesh.token_axes(labels.shape, rules), options.vocabulary_axes
    specs = P(*tokens), P(vocabulary), P(*tokens)
    lse, picked = _mesh.on_shards(local, specs, P(vocabulary, *tokens))(hidden, weight, jnp.asarray(labels, jnp.int32))
    logprobs = jnp.where(labels == IGNORED, 0, picked.sum(0) - jax.nn.logsumexp(lse, 0))
    return logprobs + jnp.where(_unknown(labels, len(weight)), jnp.nan, 0)


def _unknown(labels: Int[Array | np.ndarray, "*tokens"], vocabulary: int) -> Bool[Array | np.ndarray, "*tokens"]:
    return (labels != IGNORED) & ((labels < 0) | (labels >= vocabulary))


def _prepare(
    hidden: Float[Array, "*tokens width"],
    weight: Float[Array, "vocabulary width"],
    labels: Int[Array, "*tokens"],
    softcap: float | None,
    chunk_size: int | None,
    platform: str | None,
    precision: PrecisionLike,
    interpret: bool,
    rules: Rules,
) -> tuple[str, Options]:
    """Checks the arguments, and chooses the head."""
    if weight.ndim != 2 or not weight.size or hidden.shape != (*labels.shape, weight.shape[1]):
        raise ValueError(
            "The loss takes hidden [..., width], weight [vocabulary, width] and labels [...], "
            f"but they are {hidden.shape}, {weight.shape} and {labels.shape}."
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(f"labels must be integers, not {labels.dtype}.")
    if (ids := known_values(labels)) is not None and (unknown := ids[_unknown(ids, len(weight))]).size:
        raise ValueError(f"Label {unknown[0]} is outside the vocabulary of {len(weight)}. Only -100 is ignored.")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}.")
    check_softcap(softcap)
    device, token_axes = current_device(), sum(_mesh.token_axes(labels.shape, rules), ())
    vocabulary = _mesh.split(len(weight), rules, "vocab", taken=token_axes)
    heads = offered(resolve_platform(platform, device.backend, interpret), device.backend, HEADS)
    chunk_size = chunk_size or (512 if device.backend == "cpu" else 1024)
    tokens = labels.size // _mesh.shards(token_axes)
    trial = LossTrial(
        tokens=min(max(tokens, 1), 4 * chunk_size),  # More chunks only repeat the work.
        weight=(len(weight) // _mesh.shards(vocabulary), weight.shape[1]),
        dtype=hidden.dtype,
        precision=device.precision(hidden.dtype, precision),
        chunk_size=chunk_size,
        softcap=softcap,
        interpret=interpret,
    )
    name = _choice.choose(trial, heads)
    return name, trial.options(name, vocabulary)
