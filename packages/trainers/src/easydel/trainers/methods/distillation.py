"""Learning from a teacher: its next-token distribution on given text or on samples, or the text that it writes."""

import logging
from abc import abstractmethod
from functools import partial
from typing import Self, TypeVar

import jax

from easydel.core.hypergraph import HyperGraph, MetricNode
from easydel.infra.base_module import Features, GenerativeModule
from easydel.infra.elarge_model.methods.distillation import (
    DistillationSettings,
    GKDSettings,
    OnPolicyDistillationSettings,
    PromptedSettings,
    SampledSettings,
    SeqKDSettings,
)
from easydel.trainers.data.batching.packing import generator
from easydel.trainers.data.kinds.base import IGNORED
from easydel.trainers.job import Job
from easydel.trainers.methods import teachers
from easydel.trainers.methods.base import Batch, Method, Term, Terms
from easydel.trainers.methods.divergences import chunked_sums, jensen_shannon, kl_and_cross_entropy
from easydel.trainers.methods.replies import Author, Replies, Sampling
from easydel.trainers.methods.scoring import flat_rows, score

logger = logging.getLogger(__name__)

Softened = DistillationSettings | OnPolicyDistillationSettings
Sampled = TypeVar("Sampled", bound=SampledSettings)


class Distillation(Method[DistillationSettings, GenerativeModule]):
    """`alpha` T² KL(teacher ‖ student) at temperature T, plus (1 - `alpha`) cross-entropy (Hinton et al., 2015)."""

    guide = "teacher_model"

    @property
    def weights(self) -> dict[str, float]:
        return _softened_weights(self.settings)

    def before_loading(self, job: Job[Self]) -> None:
        teacher = teachers.teacher_tokenizer(job)
        if why := teachers.mismatch(job.tokenizer, teacher):
            if job.tokenizer.rules > 2:
                raise ValueError(why)
            logger.warning("%s", why)  # Earlier releases started such runs, and they may go on.
        elif self.settings.alpha:
            teachers.warn_of_other_ends(job.tokenizer, teacher.stop_ids)

    def consult(self, guide: GenerativeModule, batch: Batch) -> Features:
        return guide.features(**flat_rows(batch))

    def terms(self, model: GenerativeModule, batch: Batch, guidance: Features) -> Terms:
        return _softened_terms(self.settings, model, batch, guidance)


class _OnSamples(Method[Sampled, GenerativeModule]):
    """A method whose rows get their replies from the student or the teacher, just before each step."""

    guide = "teacher_model"
    dropout = False
    metrics: tuple[str, ...] = ("completion_length",)
    learns_teachers_end = True
    """Whether the loss draws the student to the teacher's end token, even where its own is another."""

    @abstractmethod
    def author(self, step: int | None) -> Author | None:
        """Who writes the replies of a training step or, for None, of an evaluation. None keeps the data's."""

    @abstractmethod
    def sampling(self) -> Sampling: ...

    def before_loading(self, job: Job[Self]) -> None:
        teacher = teachers.teacher_tokenizer(job)
        if why := teachers.mismatch(job.tokenizer, teacher):
            raise ValueError(why)
        self._teachers_ends = teacher.stop_ids
        if self.learns_teachers_end:
            teachers.warn_of_other_ends(job.tokenizer, teacher.stop_ids)

    def add_host_nodes(self, graph: HyperGraph, job: Job[Self]) -> str:
        graph.add("replies", Replies(job, self.settings, self.author, self.sampling(), self._teachers_ends))
        return "replies"


class OnPolicyDistillation(_OnSamples[OnPolicyDistillationSettings]):
    """`distillation`'s loss on the student's own samples. No gradient goes through the sampling."""

    @property
    def weights(self) -> dict[str, float]:
        return _softened_weights(self.settings)

    def author(self, step: int | None) -> Author:
        return "teacher" if self.settings.generate_with_teacher else "student"

    def sampling(self) -> Sampling:
        return _sampling(self.settings)

    def consult(self, guide: GenerativeModule, batch: Batch) -> Features:
        return guide.features(**flat_rows(batch))

    def terms(self, model: GenerativeModule, batch: Batch, guidance: Features) -> Terms:
        values, balance = _softened_terms(self.settings, model, batch, guidance)
        return Terms(values | {"completion_length": _completion_length(batch)}, balance)


class SeqKD(_OnSamples[SeqKDSettings]):
    """Cross-entropy on what the teacher writes (Kim and Rush, 2016). The step never runs the teacher."""

    dropout = True
    metrics = ("perplexity", "completion_length")
    learns_teachers_end = False

    def author(self, step: int | None) -> Author:
        return "teacher"

    def sampling(self) -> Sampling:
        return _sampling(self.settings)

    def terms(self, model: GenerativeModule, batch: Batch, guidance: None) -> Terms:
        logprobs, balance = score(model, batch)
        term = -logprobs.sum(), _count(batch)
        return Terms({"objective": term, "perplexity": term, "completion_length": _completion_length(batch)}, balance)


class GKD(_OnSamples[GKDSettings]):
    """Generalized Jensen-Shannon, on the student's samples for a share of the steps (Agarwal et al., 2024)."""

    def author(self, step: int | None) -> Author | None:
        settings = self.settings
        if step is None:  # Text that training doesn't change, if there is any, so that evaluations compare.
            on_policy = settings.lmbda == 1
        else:
            on_policy = generator(settings.seed, "on policy", step).random() < settings.lmbda
        return "student" if on_policy else "teacher" if settings.seq_kd else None

    def sampling(self) -> Sampling:
        """As in TRL, the temperature shapes the samples and not the loss."""
        return Sampling(self.settings.temperature, 0, 1.0)

    def add_host_nodes(self, graph: HyperGraph, job: Job[Self]) -> str:
        graph.add("on_policy", MetricNode(lambda node, x: float(self.author(node.step) == "student")), tags="train")
        return super().add_host_nodes(graph, job)

    def consult(self, guide: GenerativeModule, batch: Batch) -> Features:
        return guide.features(**flat_rows(batch))

    def terms(self, model: GenerativeModule, batch: Batch, guidance: Features) -> Terms:
        def losses(student: jax.Array, teacher: jax.Array, targets: jax.Array) -> jax.Array:
            return jensen_shannon(student, teacher, self.settings.beta)[None]

        student = model.features(**flat_rows(batch))
        (total,) = chunked_sums(losses, student, guidance, batch["targets"], model.runtime.precision)
        values = {"objective": (total, _count(batch)), "completion_length": _completion_length(batch)}
        return Terms(values, student.aux_loss)


def _softened_weights(settings: Softened) -> dict[str, float]:
    return {"kl": settings.alpha * settings.temperature**2, "cross_entropy": 1 - settings.alpha}


def _softened_terms(settings: Softened, model: GenerativeModule, batch: Batch, teacher: Features) -> Terms:
    student, count = model.features(**flat_rows(batch)), _count(batch)
    losses = partial(kl_and_cross_entropy, temperature=settings.temperature)
    kl, cross_entropy = chunked_sums(losses, student, teacher, batch["targets"], model.runtime.precision)
    return Terms({"kl": (kl, count), "cross_entropy": (cross_entropy, count)}, student.aux_loss)


def _sampling(settings: PromptedSettings) -> Sampling:
    return Sampling(settings.temperature_sampling, settings.top_k, settings.top_p, settings.num_generations_per_prompt)


def _count(batch: Batch) -> jax.Array:
    return (batch["targets"] != IGNORED).sum()


def _completion_length(batch: Batch) -> Term:
    return _count(batch), (batch["targets"] != IGNORED).any(-1).sum()
