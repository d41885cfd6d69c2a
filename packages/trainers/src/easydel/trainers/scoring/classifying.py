"""Predictions that are classes or numbers, from one forward pass."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit, softmax

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.modules.dual_encoder import DualEncoder
from easydel.trainers.data.kinds.base import Batch, Draft, Example
from easydel.trainers.data.kinds.labels import MULTI, SINGLE, Head, label_column, read_class
from easydel.trainers.data.kinds.tasks import ImageText, Labelled, caption_for
from easydel.trainers.data.sources.columns import LABEL, TEXT, Columns, as_text, find, is_blank, lacking
from easydel.trainers.data.sources.readers import Row
from easydel.trainers.methods.supervised import judge_logits
from easydel.trainers.scoring.predictor import Answer, Predictor, Subject, compiled_for
from easydel.trainers.scoring.rows import Reading, Selection

_TEXTS_AT_ONCE = 64


class _Forward(Predictor):
    subject: Subject

    def answers(self, model: EasyDeLBaseModule, start: int = 0, spend: bool = False) -> Iterator[Answer]:
        size = self.subject.batch_size(self.reading, model)
        for window in self.reading.windows(self.reading.items(start), size):
            usable, answers = [item for item in window if item.examples], {}
            for numbers, rows, width in self.reading.batches([item.examples[0] for item in usable], size):
                for number, fields in zip(numbers, self._run(model, rows, width), strict=False):
                    row, (example,), _ = usable[number]
                    answers[number] = Answer(row, prompt=example.extra.get("prompt") or row.where, **fields)
            ordered = (answers[number] for number in range(len(usable)))
            yield from (next(ordered) if item.examples else Answer(item.row, problem=item.problem) for item in window)

    @abstractmethod
    def _run(self, model: Any, rows: list[list[Example]], width: int) -> Iterator[dict[str, Any]]:
        """The fields of each row's `Answer`."""


class _Inputs(Labelled):
    """Its labels are the model's, and are read only if `referenced`."""

    keeps_columns = True
    referenced = False

    def draft(self, columns: Columns, row: Row) -> Draft:
        if not (draft := self.draft_input(columns, row)):
            raise lacking(columns, f"the input is in {self.media.columns[0] if self.media else 'text'}")
        if self.referenced and not label_column(columns):
            raise lacking(columns, "a score needs the right answer, in label")
        draft = self.with_label(draft, columns, row) if self.referenced else draft
        extra = {**draft.example.extra, "prompt": "\n".join(passage.text for passage in draft.passages)}
        return replace(draft, example=draft.example._replace(extra=extra))


class Classifier(_Forward):
    def __init__(self, subject: Subject, rows: Selection, referenced: bool) -> None:
        self.subject, self._kind = subject, subject.kind(_Inputs)
        self._kind.head = self._head = Head.of_model(subject.hf_config)
        self._kind.referenced, self.classes = referenced, self._head.names
        self.reading = Reading(self._kind, rows, subject.settings.mixture.skip_broken_rows)
        self._forward = compiled_for(self._judge)

    def _judge(self, model: Any, inputs: Batch, labels: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
        logits = model(**inputs).logits.astype(jnp.float32)
        return logits, None if labels is None else judge_logits(logits, labels, self._head.problem)[0]

    def _run(self, model: Any, rows: list[list[Example]], width: int) -> Iterator[dict[str, Any]]:
        labels = self._kind.labels(rows) if self._kind.referenced else None
        logits, losses = self._forward(model, self._kind.inputs(rows, width), labels)
        for index, scores in enumerate(logits.astype(float)):
            fields = self._predicted(scores)
            if labels is not None and losses is not None:
                fields |= {"reference": self._meant(labels[index]), "loss": float(losses[index])}
            yield fields

    def _predicted(self, logits: np.ndarray) -> dict[str, Any]:
        if self._head.problem == SINGLE:
            return {"prediction": self._meant(logits.argmax()), "probability": softmax(logits).max().item()}
        if self._head.problem == MULTI:
            return {"prediction": self._meant(logits > 0), "probability": expit(logits[logits > 0]).tolist()}
        return {"prediction": self._meant(logits)}

    def _meant(self, label: Any) -> Any:
        """The reverse of `Head.encode`."""
        if self._head.problem == SINGLE:
            return self._head.names[label]
        if self._head.problem == MULTI:
            return [self._head.names[index] for index in np.flatnonzero(label > 0.5)]
        return label.item() if label.size == 1 else label.tolist()


class _Images(ImageText):
    """Gathers what the images may show: each label or caption, with the text that stands for it."""

    keeps_columns = True
    referenced = False
    choices: dict[str, str]

    def draft(self, columns: Columns, row: Row) -> Draft:
        if not (draft := self.media.draft(columns, row)):
            raise lacking(columns, "the input is in image")
        if not (name := find(columns, (*TEXT, *LABEL))) or is_blank(columns[name]):
            if self.referenced:
                raise lacking(columns, "a score needs the right answer, in label or text")
            return replace(draft, used=())
        reference = read_class(columns, name, row) if name in LABEL else as_text(columns[name], name)
        if self.referenced and self.choices and reference not in self.choices:
            raise ValueError(f"{reference!r} is none of eval.labels")
        notes = {"choice": (reference, caption_for(reference) if name in LABEL else reference)}
        return replace(draft, example=draft.example._replace(extra={"reference": reference}), notes=notes, used=())

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        return [draft.example]

    def survey(self, notes: Mapping[str, set[Any]]) -> None:
        super().survey(notes)
        self.choices = self.choices or dict(sorted(notes.get("choice", ())))
        if len(self.choices) < 2:
            raise ValueError("This model chooses among texts, and the data has fewer than two: set eval.labels.")

    def texts(self, size: int) -> Iterator[Batch]:
        """The choices, in batches of that many rows."""
        rows = [[self._with_text(Example(), np.array(self.tokenizer.encode(text)))] for text in self.choices.values()]
        for first in range(0, len(rows), size):
            yield self.text_inputs((rows[first : first + size] + rows[:1] * size)[:size], self.max_length)


class Matcher(_Forward):
    """Zero-shot: each image gets the likeliest of `eval.labels`, or of all the labels or captions in the data."""

    classes: list[str]

    def __init__(self, subject: Subject, rows: Selection, referenced: bool) -> None:
        self.subject, self._kind = subject, subject.kind(_Images)
        self._kind.referenced = referenced
        self._kind.choices = {label: caption_for(label) for label in subject.settings.eval.labels}
        self.reading = Reading(self._kind, rows, subject.settings.mixture.skip_broken_rows)
        self.classes = list(self._kind.choices)
        self._embed = compiled_for(lambda model, texts: _unit(model.get_text_features(**texts).pooler_output))
        self._match = compiled_for(_match)

    def answers(self, model: EasyDeLBaseModule, start: int = 0, spend: bool = False) -> Iterator[Answer]:
        embedded = [self._embed(model, texts) for texts in self._kind.texts(_TEXTS_AT_ONCE)]
        self._texts = np.concatenate(embedded)[: len(self.classes)]
        return super().answers(model, start)

    def _run(self, model: DualEncoder, rows: list[list[Example]], width: int) -> Iterator[dict[str, Any]]:
        shares = self._match(model, self._kind.media.collate(rows)["pixel_values"], self._texts)
        for (example,), (best, share) in zip(filter(None, rows), zip(*shares, strict=True), strict=False):
            reference = example.extra.get("reference")
            yield {"prediction": self.classes[best], "probability": float(share), "reference": reference}


def _match(model: DualEncoder, pixels: jax.Array, texts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each image's likeliest text, and its probability."""
    images = _unit(model.get_image_features(pixels).pooler_output)
    logits = model.score(jnp.matmul(images, texts.T, precision="highest"))
    shares = jax.nn.sigmoid(logits) if model.contrastive_loss == "sigmoid" else jax.nn.softmax(logits)
    return logits.argmax(-1), shares.max(-1)


def _unit(embeddings: Any) -> jax.Array:
    embeddings = embeddings.astype(jnp.float32)
    return embeddings / jnp.linalg.norm(embeddings, axis=-1, keepdims=True).clip(min=1e-10)
