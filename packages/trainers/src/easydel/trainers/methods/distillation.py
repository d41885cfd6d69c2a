"""`distillation`: learning a teacher's softened next-token distribution (Hinton et al., 2015)."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from easydel.infra.base_module import Features, GenerativeModule
from easydel.infra.elarge_model.methods.distillation import DistillationSettings
from easydel.trainers.data.kinds.base import IGNORED
from easydel.trainers.methods.base import Batch, Method, Terms
from easydel.trainers.methods.scoring import flat_rows

_TOKENS_PER_CHUNK = 256


class Distillation(Method[DistillationSettings, GenerativeModule]):
    """`alpha` T² KL(teacher ‖ student) at temperature T, plus (1 - `alpha`) cross-entropy, per target token."""

    guide = "teacher_model"

    @property
    def weights(self) -> dict[str, float]:
        alpha, temperature = self.settings.alpha, self.settings.temperature
        return {"kl": alpha * temperature**2, "cross_entropy": 1 - alpha}

    def consult(self, guide: GenerativeModule, batch: Batch) -> Features:
        return guide.features(**flat_rows(batch))

    def terms(self, model: GenerativeModule, batch: Batch, guidance: Features) -> Terms:
        student, targets = model.features(**flat_rows(batch)), batch["targets"]
        kl, cross_entropy = _chunked_sums(
            student, guidance, targets, self.settings.temperature, model.runtime.precision
        )
        count = (targets != IGNORED).sum()
        return Terms({"kl": (kl, count), "cross_entropy": (cross_entropy, count)}, student.aux_loss)


def _chunked_sums(
    student: Features, teacher: Features, targets: jax.Array, temperature: float, precision: jax.lax.PrecisionLike
) -> jax.Array:
    """Both sums, a few positions of every row at a time. Rows stay whole, and so stay on their devices."""
    rows, length = targets.shape
    width = min(length, max(1, _TOKENS_PER_CHUNK * jax.device_count() // rows))
    # Targets go to the front of their row, which leaves the chunks behind them empty.
    order = jnp.argsort(targets == IGNORED, axis=1, stable=True)

    def chunks(array: jax.Array, fill: int = 0) -> jax.Array:
        array = jax.vmap(lambda row, positions: row[positions])(array, order)
        padding = [(0, 0), (0, -length % width)] + [(0, 0)] * (array.ndim - 2)
        return jnp.pad(array, padding, constant_values=fill).reshape(rows, -1, width, *array.shape[2:]).swapaxes(0, 1)

    def sums(student_hidden: jax.Array, teacher_hidden: jax.Array, labels: jax.Array) -> jax.Array:
        logits = replace(student, hidden=student_hidden).logits(precision)
        wanted = jax.nn.log_softmax(replace(teacher, hidden=teacher_hidden).logits(precision) / temperature)
        kl = (jnp.exp(wanted) * (wanted - jax.nn.log_softmax(logits / temperature))).sum(-1)
        is_label = labels[..., None] == jnp.arange(logits.shape[-1])
        cross_entropy = jax.nn.logsumexp(logits, -1) - jnp.where(is_label, logits, 0).sum(-1)
        return jnp.where(labels != IGNORED, jnp.stack([kl, cross_entropy]), 0).sum((1, 2))

    @jax.checkpoint
    def unless_empty(chunk: tuple[jax.Array, ...]) -> jax.Array:
        return jax.lax.cond((chunk[2] != IGNORED).any(), sums, lambda *_: jnp.zeros(2), *chunk)

    return jax.lax.map(unless_empty, (chunks(student.hidden), chunks(teacher.hidden), chunks(targets, IGNORED))).sum(0)
