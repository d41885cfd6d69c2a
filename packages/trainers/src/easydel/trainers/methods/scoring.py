"""What models say of whole batches. Log-probabilities come from the chunked kernels, which never form logits."""

from typing import NamedTuple, Protocol

import jax
import numpy as np

from easydel.infra.base_module import Features, GenerativeModule
from easydel.kernels import token_logprobs
from easydel.modules.decoder.tasks import DecoderModule, Logits
from easydel.trainers.data.kinds.base import IGNORED
from easydel.trainers.methods.base import Batch


class Scores(NamedTuple):
    logprobs: jax.Array
    """Shaped like the targets, and 0 where there is none."""
    balance: jax.Array | None


class Classifier(Protocol):
    def __call__(self, *args: jax.Array | np.ndarray, **inputs: jax.Array | np.ndarray) -> Logits: ...


def flat_rows(batch: Batch) -> dict[str, jax.Array]:
    """The model's inputs, with the two sides of a pair as neighbouring rows so that they stay on one device."""
    return {key: batch[key].reshape(-1, batch[key].shape[-1]) for key in ("input_ids", "segment_ids")}


def shared_rows(model: object, batch: Batch) -> dict[str, jax.Array]:
    """`flat_rows`, with the batch's `distinct` and `source` if the model can use them."""
    rows = flat_rows(batch)
    shares = (
        "source" in batch and isinstance(model, DecoderModule) and model.shares_prefixes(rows["input_ids"].shape[1])
    )
    return rows | {key: batch[key].reshape(-1, batch[key].shape[-1]) for key in ("distinct", "source") if shares}


def score(model: GenerativeModule, batch: Batch, temperature: float = 1.0) -> Scores:
    """The log-probability of each of the batch's `targets`."""
    features = model.features(**shared_rows(model, batch))
    return Scores(logprobs_of(model, features, batch["targets"], temperature), features.aux_loss)


def logprobs_of(model: GenerativeModule, features: Features, targets: jax.Array, temperature: float = 1.0) -> jax.Array:
    hidden, softcap = features.hidden, features.softcap
    if temperature != 1:
        # Dividing capped logits by T is the same as capping logits / T at cap / T.
        hidden, softcap = hidden / temperature, softcap and softcap / temperature
    logprobs = token_logprobs(
        hidden, features.weight, targets.reshape(hidden.shape[:-1]), softcap=softcap, **model.kernel_options
    )
    return logprobs.reshape(targets.shape)


def lengths(batch: Batch) -> jax.Array:
    """The number of targets in each sequence, and 1 for one that only pads the batch."""
    return (batch["targets"] != IGNORED).sum(-1).clip(min=1)
