"""The kinds of batch for preferences: a chosen and a rejected reply, or one reply with its verdict."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from easydel.trainers.data.chat.conversations import Chat, bare_pair_of, chat_of, pair_of
from easydel.trainers.data.chat.passages import as_text_chat, chat_passage, completion_passage
from easydel.trainers.data.kinds.arrays import token_rows, validity
from easydel.trainers.data.kinds.base import Batch, Draft, Example, is_target
from easydel.trainers.data.kinds.spoken import NO_TARGET, Spoken, has_target, keep_end, too_long
from easydel.trainers.data.kinds.usage import needed
from easydel.trainers.data.sources.columns import LABEL, SIDES, Columns, find, unknown_columns
from easydel.trainers.data.sources.readers import Row

_PAIRS = "chosen and rejected (texts or lists of messages, with or without prompt)"
_VERDICTS = {"true": 1, "1": 1, "1.0": 1, "yes": 1, "false": 0, "0": 0, "0.0": 0, "no": 0}


class Pairs(Spoken):
    """A chosen and a rejected reply to one prompt. Only those replies are targets, not the prompt's earlier ones."""

    def select(self, columns: Columns, content_field: str) -> Columns:
        raise ValueError("content_field names one column, but this training reads several; use format_fields")

    def _pair(self, columns: Columns) -> Draft | None:
        if any(side not in columns for side in SIDES):
            return None
        if draft := self._rendered(columns, SIDES):
            return draft
        if pair := pair_of(self._unended(columns)):
            passages = [chat_passage(self.tokenizer, as_text_chat(chat)) for chat in pair]
            return Draft(passages, used=needed(pair_of, columns, SIDES))
        if not (texts := bare_pair_of(columns)):
            return None
        join = self.markup.as_it_is if self.limits.rules > 1 else partial(completion_passage, self.tokenizer)
        searched = () if self.markup.is_rendered(*texts[:2]) else None
        return Draft([join(texts[0], text) for text in texts[1:]], used=SIDES, searched=searched)

    def _last_reply(self, chat: Chat, columns: Columns) -> Draft:
        chat = as_text_chat(chat._replace(context=chat.context or len(chat.messages) - 1))
        return Draft([chat_passage(self.tokenizer, chat)], used=needed(chat_of, columns))

    def draft(self, columns: Columns, row: Row) -> Draft:
        if not (draft := self._pair(columns)):
            raise unknown_columns(columns, _PAIRS, "format_fields")
        return draft

    def _cut(self, sides: list[np.ndarray]) -> list[np.ndarray]:
        """All sides lose the same part of the prompt. Empty if a side is left with no target."""
        if not all(map(has_target, sides)):
            return []
        prompts = [int(is_target(side).argmax()) for side in sides]
        excess = max(min(prompts) - (self.limits.max_prompt_length or min(prompts)), 0)
        completion = self.limits.max_completion_length or self.max_length
        cut = [
            keep_end(self.tokenizer, side[: prompt + completion], excess)[: self.max_length]
            for side, prompt in zip(sides, prompts, strict=True)
        ]
        if self.limits.whole_replies and any(len(a) + excess < len(b) for a, b in zip(cut, sides, strict=True)):
            return []
        return cut if all(map(has_target, cut)) else []

    def cause(self, draft: Draft, tokens: list[np.ndarray]) -> str:
        if not all(map(has_target, tokens)):
            return NO_TARGET
        limits, prompts = self.limits, [int(is_target(side).argmax()) for side in tokens]
        prompt = min(*prompts, limits.max_prompt_length or max(prompts))
        reply = max(len(side) - start for side, start in zip(tokens, prompts, strict=True))
        if prompt + min(reply, limits.max_completion_length or reply) > self.max_length:
            cause = super().cause(draft, tokens)
            if limits.whole_replies:
                return f"a reply is scored at its last token, and {cause}"
            if prompt >= self.max_length:
                return (
                    f"their prompts leave no room for a reply in trainer.max_length, {self.max_length} tokens; raise "
                    "it, or cut the prompts with trainer.max_prompt_length"
                )
            return cause
        if reply > (limits.max_completion_length or reply):
            return too_long("replies", "max_completion_length", limits.max_completion_length)
        return too_long("prompts", "max_prompt_length", limits.max_prompt_length)

    def all_dropped(self) -> str:
        whole = f"none has both replies whole within {self.max_length} tokens; raise trainer.max_length"
        return whole if self.limits.whole_replies else super().all_dropped()

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        sides = self._cut(tokens)
        return [Example(sides[0], sides[1], truncated=sum(map(len, sides)) < sum(map(len, tokens)))] if sides else []

    def _sides(self, row: list[Example]) -> tuple[np.ndarray, np.ndarray]:
        return row[0].first, row[0].second

    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        sides = [
            documents for row in rows for documents in ([[side] for side in self._sides(row)] if row else [[], []])
        ]
        flat = token_rows(sides, width, self.tokenizer.pad_id)
        return {name: array.reshape(len(rows), 2, width) for name, array in flat.items()} | {"valid": validity(rows)}


class Unpaired(Pairs):
    """A prompt (first), a completion (second) and whether that is desirable."""

    def draft(self, columns: Columns, row: Row) -> Draft:
        if draft := self._pair(columns):
            return replace(draft, example=Example(extra={"labels": [1, 0]}))
        name, draft = find(columns, LABEL), self._rendered_exchange(columns)
        if not draft and (chat := chat_of(self._unended(columns))):
            draft = self._last_reply(chat, columns)
        if not name or not draft:
            raise unknown_columns(
                columns, f"prompt, completion and label (true or false), or {_PAIRS}", "format_fields"
            )
        if (verdict := _VERDICTS.get(str(columns[name]).strip().lower())) is None:
            raise ValueError(f"{name!r} must be true or false, not {columns[name]!r}")
        return replace(draft, example=Example(extra={"labels": [verdict]}), used={*(draft.used or ()), name})

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        examples = []
        for whole, label in zip(tokens, draft.example.extra["labels"], strict=True):
            for side in self._cut([whole]):
                prompt = int(is_target(side).argmax())
                examples.append(Example(side[:prompt], side[prompt:], {"label": label}, (), len(side) < len(whole)))
        draft.notes = {"completion_length": max((len(example.second) for example in examples), default=0)}
        return examples

    def survey(self, notes: Mapping[str, set[Any]]) -> None:
        self._longest_completion = max(notes.get("completion_length", [self.max_length]))

    def measure(self, lengths: np.ndarray) -> np.ndarray:
        """A prompt may be given any row's completion."""
        return np.minimum(lengths[:, 0] + self._longest_completion, self.max_length)

    def couple(self, rows: list[list[int]]) -> list[list[int]]:
        real = [row for row in rows if row]  # Padding comes last.
        return [row + real[index - 1] for index, row in enumerate(real)] + rows[len(real) :]

    def _sides(self, row: list[Example]) -> tuple[np.ndarray, np.ndarray]:
        own, other = (np.concatenate([row[0].first, example.second])[: self.max_length] for example in row)
        return own, other

    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        labels = [row[0].extra["label"] if row else 0 for row in rows]
        return super().collate(rows, width) | {"label": np.array(labels, np.int32)}
