"""The kinds of batch for classifiers, encoder-decoders, and models that match images with captions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.chat.conversations import chat_of
from easydel.trainers.data.chat.messages import holds_messages
from easydel.trainers.data.chat.passages import Passage, as_text_chat, joined, template_for, text_passage
from easydel.trainers.data.kinds.arrays import pad, padded_text, round_up, validity
from easydel.trainers.data.kinds.base import IGNORED, NO_TOKENS, Batch, Draft, Example, Kind, ids_of
from easydel.trainers.data.kinds.inputs import ImageInput, MediaInput, filled_text, media_input
from easydel.trainers.data.kinds.labels import (
    SINGLE,
    Head,
    declared_problem,
    label_column,
    notes_of,
    read_class,
    read_label,
)
from easydel.trainers.data.kinds.text_pairs import PairFrame, pair_columns
from easydel.trainers.data.kinds.usage import needed
from easydel.trainers.data.sources.columns import LABEL, PROMPT, REPLY, TEXT, Columns, as_text, find, unknown_columns
from easydel.trainers.data.sources.readers import Row

SOURCES = ("source", "document", "article")


class Encoded(Kind):
    """A kind whose input is text or media, as the model's config tells."""

    media: MediaInput | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.media = media_input(self.tokenizer, self.hf_config)
        self.reads_files = self.media is not None
        positions = self.hf_config.get("max_position_embeddings")
        if not self.hf_config.get("is_encoder_decoder"):  # T5's positions are relative: its n_positions is no limit.
            positions = positions or self.hf_config.get("n_positions")
        if positions and "roberta" in self.hf_config.get("model_type", ""):  # Its positions start after the pad id.
            positions -= self.hf_config.get("pad_token_id", 1) + 1
        self._positions, self.max_length = positions, min(self.max_length, positions or self.max_length)

    def survey(self, notes: Mapping[str, set[Any]]) -> None:
        if self.media:
            _ = self.media.processor  # Fail now, and import in this thread rather than in those that prefetch.

    @property
    def media_columns(self) -> Sequence[str]:
        return self.media.columns if self.media else ()

    def cause(self, draft: Draft, tokens: list[np.ndarray]) -> str:
        if draft.example.truncated:
            return "their recordings are longer than the model can hear; cut them into pieces"
        if self.max_length < self.limits.max_length or self.max_length == self._positions:
            return f"they don't fit in the model's {self.max_length} positions, whatever trainer.max_length is"
        return super().cause(draft, tokens)

    def measure(self, lengths: np.ndarray) -> np.ndarray:
        return lengths[:, 0]

    def _with_text(self, example: Example, tokens: np.ndarray) -> Example:
        """A text that is cut keeps what the tokenizer ends it with: encoders rely on that."""
        suffix, truncated = len(self.tokenizer.affixes[1]), len(tokens) > self.max_length
        kept = np.delete(tokens, slice(self.max_length - suffix, len(tokens) - suffix)) if truncated else tokens
        return example._replace(first=kept, truncated=truncated)

    def inputs(self, rows: list[list[Example]], width: int) -> Batch:
        return self.media.collate(rows) if self.media else padded_text(rows, width, self.tokenizer.pad_id)


class Labelled(Encoded):
    """A text, two texts, an image or a recording, with its label. Editions 1 and 2 know only one text and one class."""

    head: Head | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._problem = declared_problem(self.hf_config) if self.limits.rules > 2 else SINGLE
        self._has_types = self.limits.rules > 2 and (self.hf_config.get("type_vocab_size") or 0) > 1

    def draft(self, columns: Columns, row: Row) -> Draft:
        if not (draft := self.draft_input(columns, row)) or not label_column(columns):
            raise unknown_columns(columns, f"{self.media.columns[0] if self.media else 'text'} and label")
        return self.with_label(draft, columns, row)

    def with_label(self, draft: Draft, columns: Columns, row: Row) -> Draft:
        name = str(label_column(columns))
        label = read_label(columns, name, row, self.head.problem if self.head else self._problem)
        if self.head:
            self.head.encode(label)
        example, notes = draft.example._replace(extra={"label": label}), notes_of(label) | {"classes": row.classes}
        return replace(draft, example=example, notes=notes, used={name, *(draft.used or ())})

    def draft_input(self, columns: Columns, row: Row) -> Draft | None:
        if self.media:
            return self.media.draft(columns, row)
        if self.limits.rules > 2 and (pair := pair_columns(columns)):
            return Draft([Passage(filled_text(columns, name)) for name in pair], used=pair)
        name = find(columns, TEXT)
        if not name and (chat := chat_of(columns)):
            if self.tokenizer.has_template:
                template = template_for(self.tokenizer, chat) if self.limits.rules > 1 else self.tokenizer.template()
                passage = Passage(template.render(as_text_chat(chat).messages, chat.tools))
            else:
                passage = text_passage(self.tokenizer, joined(as_text_chat(chat)))
            return Draft([passage], used=needed(chat_of, columns))
        name = name or find(columns, PROMPT)
        return Draft([text_passage(self.tokenizer, filled_text(columns, name))], used=[name]) if name else None

    @cached_property
    def _frame(self) -> PairFrame:
        return PairFrame.of(self.tokenizer)

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        if len(tokens) < 2:
            return [self._with_text(draft.example, tokens[0]) if tokens else draft.example]
        ids, boundary, truncated = self._frame.join(tokens[0], tokens[1], self.max_length)
        return [Example(ids, extra={**draft.example.extra, "boundary": boundary}, truncated=truncated)]

    def survey(self, notes: Mapping[str, set[Any]]) -> None:
        super().survey(notes)
        self.head = (self.head or Head.fitting(notes, self.hf_config, self._problem)).reading(notes)
        self.label_names, self.problem_type = self.head.names, self.head.problem
        self.findings = [f"labels: {self.head.summary}"]

    def inputs(self, rows: list[list[Example]], width: int) -> Batch:
        batch = super().inputs(rows, width)
        if self._has_types:
            boundaries = np.array([(row[0].extra.get("boundary") if row else None) or width for row in rows])
            batch["token_type_ids"] = batch["attention_mask"] * (np.arange(width) >= boundaries[:, None])
        return batch

    def labels(self, rows: list[list[Example]]) -> np.ndarray:
        assert self.head is not None
        return np.stack([self.head.encode(row[0].extra["label"]) if row else self.head.blank for row in rows])

    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        return self.inputs(rows, width) | {"labels": self.labels(rows), "valid": validity(rows)}


class Seq2Seq(Encoded):
    """Text or speech in (first, or media), text out (second)."""

    dropped_because = "every recording is longer than the model can hear; cut them into pieces"

    def __post_init__(self) -> None:
        super().__post_init__()
        limit = self.limits.max_completion_length or self.limits.max_length
        self._label_width = min(limit, self.hf_config.get("max_target_positions") or limit)

    def select(self, columns: Columns, content_field: str) -> Columns:
        value = columns[content_field]
        return columns | {"text" if self.media else "messages" if holds_messages(value) else "prompt": value}

    def draft(self, columns: Columns, row: Row) -> Draft:
        if self.media:
            name, draft = find(columns, (*TEXT, *REPLY)), self.media.draft(columns, row)
            if not name or not draft:
                raise unknown_columns(columns, "audio and text")
            passage = self._transcript(as_text(columns[name], name), columns)
            return replace(draft, passages=[passage], used=[name, "language"])
        summarized = "summary" in columns and not find(columns, REPLY)
        if summarized:
            columns = columns | {"target": columns["summary"]}
        chat = chat_of(columns)
        if chat and len(chat.messages) > 1 and as_text_chat(chat).messages[-1]["role"] == "assistant":
            source, target = joined(chat._replace(messages=chat.messages[:-1])), chat.messages[-1]["content"] or ""
            used = needed(chat_of, columns)
        else:
            names = find(columns, (*TEXT, *SOURCES)), find(columns, REPLY)
            if not names[0] or not names[1]:
                raise unknown_columns(columns, "prompt and completion, question and answer, or source and target")
            source, target = filled_text(columns, names[0]), filled_text(columns, names[1])
            used = {names[0], names[1]}
        ending = self.tokenizer.affixes[1] or self.tokenizer.eos
        passages = [text_passage(self.tokenizer, source), Passage(target, None, self.tokenizer.affixes[0], ending)]
        return Draft(passages, used=used | {"summary"} if summarized else used)

    def cause(self, draft: Draft, tokens: list[np.ndarray]) -> str:
        if draft.example.truncated or (not self.media and len(tokens[0]) > self.max_length):
            return super().cause(draft, tokens)
        key = "max_completion_length" if self.limits.max_completion_length else "max_length"
        limit = getattr(self.limits, key)
        if (positions := self.hf_config.get("max_target_positions") or limit) < limit:
            return f"their targets don't fit in the decoder's {positions} positions"
        return f"their targets don't fit in trainer.{key}, {limit} tokens; raise it"

    def _transcript(self, text: str, columns: Columns) -> Passage:
        """Labels begin as generation does, less the start token, which the model adds."""
        generation, prefix = self.tokenizer.generation_config, self.tokenizer.affixes[0]
        if languages := generation.get("is_multilingual") and generation.get("lang_to_id"):
            given = columns.get("language") or generation.get("language")
            if not given:
                warn_once("Rows with no language column are taken to be English.")
            code = re.split("[-_]", str(given or "en").strip("<|> ").lower())[0]
            if f"<|{code}|>" not in languages:
                raise ValueError(f"the language {given!r} is none of the model's codes, such as en or de")
            task = generation["task_to_id"][generation.get("task") or "transcribe"]
            prefix = languages[f"<|{code}|>"], task, generation["no_timestamps_token_id"]
        start = self.hf_config.get("decoder_start_token_id")
        return Passage(text, None, prefix[1:] if prefix[:1] == (start,) else prefix, self.tokenizer.eos)

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        if draft.example.truncated:  # The transcript would tell of speech that the model doesn't hear.
            return []
        example, labels = draft.example if self.media else self._with_text(draft.example, tokens[0]), tokens[-1]
        draft.notes = {"label_length": min(len(labels), self._label_width)}
        truncated = example.truncated or len(labels) > self._label_width
        return [example._replace(second=labels[: self._label_width], truncated=truncated)]

    def survey(self, notes: Mapping[str, set[Any]]) -> None:
        super().survey(notes)
        self._label_width = min(self._label_width, round_up(max(notes.get("label_length", [self._label_width])), 16))

    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        labels = [ids_of(row[0].second if row else NO_TOKENS) for row in rows]
        return self.inputs(rows, width) | {"labels": pad(labels, self._label_width, IGNORED)}


def caption_for(label: str) -> str:
    return f"a photo of a {label}."


class ImageText(Encoded):
    """An image and its caption. A label stands in for a missing caption."""

    bucketed = False
    media: ImageInput

    def __post_init__(self) -> None:
        super().__post_init__()
        self.media, self.reads_files = ImageInput(self.tokenizer), True
        # SigLIP reads its text at the last position and was trained with no mask, so padding is part of its input.
        self._fixed = self.hf_config.get("model_type") == "siglip"
        positions = self.hf_config.get("text_config", {}).get("max_position_embeddings", 64 if self._fixed else 77)
        self.max_length = positions if self._fixed else min(self.max_length, positions)

    def draft(self, columns: Columns, row: Row) -> Draft:
        name, draft = find(columns, (*TEXT, *LABEL)), self.media.draft(columns, row)
        if not name or not draft:
            raise unknown_columns(columns, "image, and text or label")
        text = caption_for(read_class(columns, name, row)) if name in LABEL else filled_text(columns, name)
        return replace(draft, passages=[text_passage(self.tokenizer, text)], used=[name])

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        return [self._with_text(draft.example, tokens[0])]

    def text_inputs(self, rows: list[list[Example]], width: int) -> Batch:
        text = padded_text(rows, self.max_length if self._fixed else width, self.tokenizer.pad_id)
        if self._fixed:
            text["attention_mask"][:] = 1
        return text

    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        return self.text_inputs(rows, width) | self.media.collate(rows) | {"valid": validity(rows)}
