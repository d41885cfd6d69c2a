"""The kinds of batch for classifiers, encoder-decoders, and models that match images with captions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.chat.conversations import chat_of
from easydel.trainers.data.chat.messages import holds_messages
from easydel.trainers.data.chat.passages import Passage, as_text_chat, joined, template_for, text_passage
from easydel.trainers.data.kinds.arrays import pad, padded_text, round_up, validity
from easydel.trainers.data.kinds.base import IGNORED, NO_TOKENS, Batch, Draft, Example, Kind, ids_of
from easydel.trainers.data.kinds.inputs import ImageInput, MediaInput, filled_text, media_input
from easydel.trainers.data.kinds.usage import needed
from easydel.trainers.data.sources.columns import LABEL, PROMPT, REPLY, TEXT, Columns, as_text, find, unknown_columns
from easydel.trainers.data.sources.readers import Row

# Integer labels are class numbers unless they are too large for that, like years or postcodes.
_MOST_NUMBERED_CLASSES = 1000


class _Encoded(Kind):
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
        self.max_length = min(self.max_length, positions or self.max_length)

    def survey(self, notes: Mapping[str, set[Any]]) -> None:
        if self.media:
            _ = self.media.processor  # Fail now, and import in this thread rather than in those that prefetch.

    @property
    def media_columns(self) -> Sequence[str]:
        return self.media.columns if self.media else ()

    def cause(self, draft: Draft, tokens: list[np.ndarray]) -> str:
        if draft.example.truncated:
            return "their recordings are longer than the model can hear; cut them into pieces"
        if self.max_length < self.limits.max_length:
            return f"they don't fit in the model's {self.max_length} positions, whatever trainer.max_length is"
        return super().cause(draft, tokens)

    def measure(self, lengths: np.ndarray) -> np.ndarray:
        return lengths[:, 0]

    def _with_text(self, example: Example, tokens: np.ndarray) -> Example:
        """A text that is cut keeps what the tokenizer ends it with: encoders rely on that."""
        suffix, truncated = len(self.tokenizer.affixes[1]), len(tokens) > self.max_length
        kept = np.delete(tokens, slice(self.max_length - suffix, len(tokens) - suffix)) if truncated else tokens
        return example._replace(first=kept, truncated=truncated)

    def _inputs(self, rows: list[list[Example]], width: int) -> Batch:
        return self.media.collate(rows) if self.media else padded_text(rows, width, self.tokenizer.pad_id)


def _label(columns: Columns, name: str, row: Row) -> str:
    label = filled_text(columns, name).strip()
    if isinstance(columns[name], list) or re.fullmatch(r"-?\d*\.\d*[1-9]\d*", label):
        raise ValueError(f"{name!r} must be one class, by name or number, not {columns[name]!r}")
    if not (number := re.fullmatch(r"(-?\d+)(\.0*)?", label)):
        return label
    if row.classes and not 0 <= int(number[1]) < len(row.classes):
        raise ValueError(f"the label {label} is none of the data set's {len(row.classes)} classes")
    return row.classes[int(number[1])] if row.classes else number[1]


class Labelled(_Encoded):
    def draft(self, columns: Columns, row: Row) -> Draft:
        name = find(columns, LABEL)
        draft = self.media.draft(columns, row) if self.media else self._text(columns)
        if not name or not draft:
            raise unknown_columns(columns, f"{self.media.columns[0] if self.media else 'text'} and label")
        label = _label(columns, name, row)
        if self.label_names:
            self._index(label)
        example = draft.example._replace(extra={"label": label})
        used = {name, *(draft.used or ())}
        return replace(draft, example=example, notes={"label": label, "classes": row.classes}, used=used)

    def _text(self, columns: Columns) -> Draft | None:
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

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        return [self._with_text(draft.example, tokens[0]) if tokens else draft.example]

    def survey(self, notes: Mapping[str, set[Any]]) -> None:
        """Keep the model's classes where the labels fit them, so that its head stays of use."""
        super().survey(notes)
        id2label = self.hf_config.get("id2label") or {}
        own = [str(id2label[key]) for key in sorted(id2label, key=int)]
        count = self.hf_config.get("num_labels") or len(own)
        own = own if len(own) == count else [str(index) for index in range(count)]

        labels = {label.casefold(): label for label in sorted(notes.get("label", ()), reverse=True)}
        numbers = [int(label) for label in labels] if all(map(str.isdecimal, labels)) else []
        highest = max(numbers, default=_MOST_NUMBERED_CLASSES + count)
        named = [list(names) for names in (own, *sorted(notes.get("classes", ()))) if names]
        if fitting := [names for names in named if labels.keys() <= set(map(str.casefold, names))]:
            self.label_names = fitting[0]
        elif highest < count:
            self.label_names = own
        elif highest < _MOST_NUMBERED_CLASSES:
            self.label_names = [str(index) for index in range(max(highest + 1, 2))]
        else:
            self.label_names = [labels[key] for key in sorted(labels)]

        if not self.label_names:
            raise ValueError("a stream can't be searched for its labels; set model.extra_kwargs.id2label")
        if len(self.label_names) < 2:
            raise ValueError(f"the only class is {self.label_names[0]!r}, but a classifier needs two or more")
        if self.hf_config.get("num_labels") not in (None, len(self.label_names)):
            raise ValueError(f"the data has {len(self.label_names)} classes, but num_labels is {count}; remove it")
        self._indices = {str(index): index for index in range(len(self.label_names))}
        self._indices |= {name.casefold(): index for index, name in enumerate(self.label_names)}

    def _index(self, label: str) -> int:
        if label.casefold() not in self._indices:
            raise ValueError(f"the label {label!r} is none of the model's; set model.extra_kwargs.id2label")
        return self._indices[label.casefold()]

    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        labels = [self._index(row[0].extra["label"]) if row else 0 for row in rows]
        return self._inputs(rows, width) | {"labels": np.array(labels, np.int32), "valid": validity(rows)}


class Seq2Seq(_Encoded):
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
            names = find(columns, (*TEXT, "source", "document", "article")), find(columns, REPLY)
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
        return self._inputs(rows, width) | {"labels": pad(labels, self._label_width, IGNORED)}


class ImageText(_Encoded):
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
        text = f"a photo of a {_label(columns, name, row)}." if name in LABEL else filled_text(columns, name)
        return replace(draft, passages=[text_passage(self.tokenizer, text)], used=[name])

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        return [self._with_text(draft.example, tokens[0])]

    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        text = padded_text(rows, self.max_length if self._fixed else width, self.tokenizer.pad_id)
        if self._fixed:
            text["attention_mask"][:] = 1
        return text | self.media.collate(rows) | {"valid": validity(rows)}
