"""`sft` and `base`: supervised training, with the loss that the model's task calls for."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from easydel.kernels import linear_cross_entropy
from easydel.trainers.methods.base import Batch, Method, Terms, over_rows


def _inputs(batch: Batch) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key not in ("targets", "labels", "valid")}


class NextToken(Method):
    """Cross-entropy on the target tokens of a decoder, which may also look at an encoder or at images."""

    metrics = ("perplexity",)

    def terms(self, model: Any, batch: Batch, guidance: None) -> Terms:
        inputs = _inputs(batch)
        if "labels" in batch:
            targets = batch["labels"]
            inputs["decoder_input_ids"] = model.shift_right(targets)
        else:
            targets = batch["targets"]
        features = model.features(**inputs)
        term = linear_cross_entropy(
            features.hidden, features.weight, targets, softcap=features.softcap, **model.kernel_options
        )
        return Terms({"objective": term, "perplexity": term}, features.aux_loss)


class Classification(Method):
    """Cross-entropy on one label per text, image or sound."""

    metrics = ("accuracy",)

    def terms(self, model: Any, batch: Batch, guidance: None) -> Terms:
        output = model(**_inputs(batch))
        logits, labels, valid = output.logits.astype(jnp.float32), batch["labels"].clip(min=0), batch["valid"]
        values = {
            "objective": over_rows(optax.softmax_cross_entropy_with_integer_labels(logits, labels), valid),
            "accuracy": over_rows(logits.argmax(-1) == labels, valid),
        }
        return Terms(values, getattr(output, "aux_loss", None))


class Contrastive(Method):
    """Matches each image with its own text among those of the micro-batch, by the loss the model was made with."""

    metrics = ("accuracy",)

    def terms(self, model: Any, batch: Batch, guidance: None) -> Terms:
        logits = model(**_inputs(batch)).logits_per_image.astype(jnp.float32)
        valid = batch["valid"]
        real = (valid[:, None] * valid[None, :]) > 0
        masked = jnp.where(real, logits, -1e30)
        if model.contrastive_loss == "sigmoid":
            pairs = optax.sigmoid_binary_cross_entropy(logits, jnp.eye(len(valid)))
            losses = jnp.where(real, pairs, 0).sum(-1)
        else:
            losses = -(jax.nn.log_softmax(masked, 1) + jax.nn.log_softmax(masked, 0)).diagonal() / 2
        correct = masked.argmax(-1) == jnp.arange(len(valid))
        return Terms({"objective": over_rows(losses, valid), "accuracy": over_rows(correct, valid)})


BY_KIND: dict[str, type[Method]] = {
    "tokens": NextToken,
    "seq2seq": NextToken,
    "vision_chat": NextToken,
    "labelled": Classification,
    "image_text": Contrastive,
}
