"""`sft` and `base`: supervised training, with the loss that the model's task calls for."""

from collections.abc import Callable
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
import optax

from easydel.infra.base_module import EasyDeLBaseModule, GenerativeModule
from easydel.infra.elarge_model.methods.supervised import SupervisedSettings
from easydel.kernels import linear_cross_entropy
from easydel.modules.dual_encoder import DualEncoder
from easydel.modules.encoder_decoder import EncoderDecoder
from easydel.trainers.data.kinds.labels import REGRESSION
from easydel.trainers.methods.base import Batch, Method, Terms, over_rows
from easydel.trainers.methods.scoring import Classifier


class Supervised(Method[SupervisedSettings, EasyDeLBaseModule]):
    def __init__(self, settings: SupervisedSettings, kind: str) -> None:
        super().__init__(settings, kind)
        self._loss = _LOSSES.get(kind, _next_token)
        self.metrics = ("perplexity",) if self._loss is _next_token else ("accuracy",)

    def terms(self, model: EasyDeLBaseModule, batch: Batch, guidance: None) -> Terms:
        inputs = {key: value for key, value in batch.items() if key not in ("targets", "labels", "valid")}
        return self._loss(model, batch, inputs)


def _next_token(model: GenerativeModule, batch: Batch, inputs: Batch) -> Terms:
    """Cross-entropy on the target tokens of a decoder, which may also look at an encoder or at images."""
    if "labels" in batch:
        targets = batch["labels"]
        inputs = {**inputs, "decoder_input_ids": cast(EncoderDecoder, model).shift_right(targets)}
    else:
        targets = batch["targets"]
    features = model.features(**inputs)
    term = linear_cross_entropy(
        features.hidden, features.weight, targets, softcap=features.softcap, **model.kernel_options
    )
    return Terms({"objective": term, "perplexity": term}, features.aux_loss)


class _Configured(Classifier, Protocol):
    config: Any


def _classification(model: _Configured, batch: Batch, inputs: Batch) -> Terms:
    output = model(**inputs)
    losses, correct = judge_logits(output.logits, batch["labels"], model.config.problem_type)
    valid = batch["valid"]
    accuracy = (jnp.zeros(()), jnp.zeros(())) if correct is None else over_rows(correct, valid)
    return Terms({"objective": over_rows(losses, valid), "accuracy": accuracy}, getattr(output, "aux_loss", None))


def judge_logits(logits: jax.Array, labels: jax.Array, problem: str | None) -> tuple[jax.Array, jax.Array | None]:
    """Each row's loss, as transformers has it for this `problem_type`, and whether all of its classes are right."""
    logits = logits.astype(jnp.float32)
    if labels.ndim == 1:
        labels = labels.clip(min=0)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels), logits.argmax(-1) == labels
    if problem == REGRESSION:
        return optax.squared_error(logits, labels).mean(-1), None
    return optax.sigmoid_binary_cross_entropy(logits, labels).mean(-1), ((logits > 0) == (labels > 0.5)).all(-1)


def _contrastive(model: DualEncoder, batch: Batch, inputs: Batch) -> Terms:
    """Matches each image with its own text among those of the micro-batch, by the loss the model was made with."""
    logits, valid = model(**inputs).logits_per_image.astype(jnp.float32), batch["valid"]
    real = (valid[:, None] * valid[None, :]) > 0
    masked = jnp.where(real, logits, -1e30)
    if model.contrastive_loss == "sigmoid":
        pairs = optax.sigmoid_binary_cross_entropy(logits, jnp.eye(len(valid)))
        losses = jnp.where(real, pairs, 0).sum(-1)
    else:
        losses = -(jax.nn.log_softmax(masked, 1) + jax.nn.log_softmax(masked, 0)).diagonal() / 2
    correct = masked.argmax(-1) == jnp.arange(len(valid))
    return Terms({"objective": over_rows(losses, valid), "accuracy": over_rows(correct, valid)})


_LOSSES: dict[str, Callable[..., Terms]] = {"labelled": _classification, "image_text": _contrastive}
