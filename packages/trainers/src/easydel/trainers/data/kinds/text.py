"""The kinds of batch that a decoder learns from: documents, preference pairs, judged replies and bare prompts."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from easydel.infra.base_module.text import Tokenizer
from easydel.trainers.data.chat.conversations import Chat, bare_pair_of, chat_of, pair_of, prompt_of
from easydel.trainers.data.chat.messages import holds_messages, is_message, messages_of
from easydel.trainers.data.chat.passages import Passage, as_text_chat, chat_passage, completion_passage, prompt_passage
from easydel.trainers.data.kinds.arrays import padded_text, token_rows, validity
from easydel.trainers.data.kinds.base import IGNORED, TARGET, Batch, Draft, Example, Kind, ids_of, is_target
from easydel.trainers.data.kinds.usage import FOR_TEMPLATE, needed
from easydel.trainers.data.sources.columns import (
    CHAT,
    LABEL,
    MASK,
    PROMPT,
    REPLY,
    TEXT,
    Columns,
    as_text,
    find,
    is_blank,
    structured,
    unknown_columns,
)
from easydel.trainers.data.sources.readers import Row

_PAIRS = "chosen and rejected (texts or lists of messages, with or without prompt)"
_SIDES = ("chosen", "rejected")
_NO_TARGET = "they have no text or reply to learn from"
_VERDICTS = {"true": 1, "1": 1, "1.0": 1, "yes": 1, "false": 0, "0": 0, "0.0": 0, "no": 0}


def _has_target(tokens: np.ndarray) -> bool:
    return len(tokens) > 1 and bool(tokens[1:].max() >= TARGET)


def _keep_end(tokenizer: Tokenizer, tokens: np.ndarray, excess: int) -> np.ndarray:
    """Cut from the start, where a prompt matters least, but keep BOS."""
    if excess <= 0:
        return tokens
    kept = int(tuple(ids_of(tokens[:1])) == tokenizer.bos)
    return np.concatenate([tokens[:kept], tokens[kept + excess :]])


def _too_long(parts: str, key: str, limit: int | None) -> str:
    return f"their {parts} don't fit in trainer.{key}, {limit} tokens; raise it"


def _integers(columns: Columns, name: str, length: int | None = None) -> np.ndarray:
    values = np.asarray(structured(columns[name], name))
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iub"):
        raise ValueError(f"{name!r} must be a list of integers")
    if length is not None and len(values) != length:
        raise ValueError(f"{name!r} has {len(values)} values, but 'input_ids' has {length}")
    return values.astype(np.int64)


class _Spoken(Kind):
    """Reads prompts and replies, which may have been through the chat template already. Edition 1 wraps them again."""

    def _rendered(self, columns: Columns, replies: Collection[str] = ()) -> Draft | None:
        """If the prompt is in the template: it and each of `replies`, or it alone, as they are."""
        name = find(columns, PROMPT)
        if self.limits.rules == 1 or not name or any(not is_blank(columns.get(chat)) for chat in CHAT):
            return None
        prompt, texts = columns[name], [_reply_text(columns[reply], reply) for reply in replies]
        if not isinstance(prompt, str) or holds_messages(prompt) or None in texts:
            return None
        said = list(map(str, texts))
        if not self.markup.is_rendered(prompt, *said[:1]):
            return None
        passages = [self.markup.as_it_is(prompt, text) for text in said]
        return Draft(
            passages or [Passage(prompt, before=self.tokenizer.affixes[0])],
            used={name, *replies, *FOR_TEMPLATE},
            searched=[token for text in said for token in self.markup.early_ends(text)],
        )

    def _rendered_exchange(self, columns: Columns) -> Draft | None:
        reply = find(columns, REPLY)
        draft = self._rendered(columns, [reply]) if reply and not is_blank(columns[reply]) else None
        if draft and is_blank(self._unended(columns)[str(reply)]):
            raise ValueError(f"{reply!r} is empty, but for its end token")
        return draft

    def _unended(self, columns: Columns) -> Columns:
        """The template ends a reply, so one that spells out its end token would have two."""
        replies = [name for name in (*REPLY, *_SIDES) if isinstance(columns.get(name), str) and self.limits.rules > 1]
        return columns | {name: self.markup.without_end(columns[name]) for name in replies}


def _reply_text(value: Any, name: str) -> str | None:
    """None for more than one reply's words."""
    if not holds_messages(value):
        return as_text(value, name)
    first, *rest = messages_of(value, name)
    plain = not rest and first["role"] == "assistant" and len(first) == 2 and isinstance(first["content"], str)
    return first["content"] if plain else None


class Tokens(_Spoken):
    """Documents with targets. Chats are cut at the length limit; where every token is a target, text is split."""

    packs = True

    def select(self, columns: Columns, content_field: str) -> Columns:
        value = columns[content_field]
        if holds_messages(value):
            beside = ("system", "tools", *(("system_prompt", *FOR_TEMPLATE) if self.limits.rules > 1 else ()))
            kept = {name: columns[name] for name in beside if name in columns}
            opened = chat_of(kept | {"messages": value})
            if opened and opened.messages[0]["role"] == "assistant" and "prompt" in columns:
                return kept | {"prompt": columns["prompt"], "completion": value}
            return kept | {"messages": value}
        if content_field in ("chosen", "rejected") and (name := find(columns, PROMPT)):
            return {name: columns[name], "completion": value}
        return {"input_ids" if isinstance(value, list) and value and isinstance(value[0], int) else "text": value}

    def draft(self, columns: Columns, row: Row) -> Draft:
        if not is_blank(columns.get("input_ids")):
            used = "input_ids", "labels", "attention_mask", *MASK
            return Draft(example=Example(self._given_tokens(columns)), used=used)
        if draft := self._rendered_exchange(columns):
            if not self.limits.assistant_only_loss:
                draft.passages = [draft.passages[0]._replace(spans=None)]
            return draft
        if chat := chat_of(self._unended(columns)):
            return Draft([chat_passage(self.tokenizer, as_text_chat(chat), self.limits.assistant_only_loss)])
        if name := find(columns, TEXT):
            if is_blank(columns[name]):
                return Draft()
            if name == "content" and is_message(columns):
                raise ValueError('the row is one message; give each chat a row of its own, as {"messages": [...]}')
            text = as_text(columns[name], name)
            ended = self.limits.rules > 1 and self.markup.is_ended(text)
            passage = Passage(text, None, self.tokenizer.affixes[0], () if ended else self.tokenizer.eos)
            searched = () if self.markup.is_rendered(text) else None
            return Draft([passage], notes={"plain": True}, used=[name], searched=searched)
        raise unknown_columns(
            columns,
            "one of: messages; conversations (ShareGPT); instruction, input and output (Alpaca); prompt and "
            "completion; question and answer; text; input_ids",
        )

    def _given_tokens(self, columns: Columns) -> np.ndarray:
        ids = _integers(columns, "input_ids")
        if (outside := ids[(ids < 0) | (ids >= self.vocabulary)]).size:
            raise ValueError(f"the id {outside[0]} is outside the model's vocabulary of {self.vocabulary}")
        names = [name for name in ("labels", "attention_mask", *MASK) if not is_blank(columns.get(name))]
        masks = {name: _integers(columns, name, len(ids)) for name in names}
        if "labels" in masks:
            if ((masks["labels"] != IGNORED) & (masks["labels"] != ids)).any():
                raise ValueError("'labels' must repeat 'input_ids', unshifted, with -100 where there is no loss")
            masks["labels"] = masks["labels"] != IGNORED
        targets = np.all([np.ones_like(ids), *masks.values()], axis=0)
        return (ids.astype(np.uint32) | targets * TARGET)[masks.get("attention_mask", np.ones_like(ids)) != 0]

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        whole, limit = tokens[0] if tokens else draft.example.first, self.max_length
        if len(whole) > limit and ("plain" in draft.notes or (not tokens and is_target(whole[1:]).all())):
            cuts = list(range(limit, len(whole), limit))
            cuts[-1] -= len(whole) - cuts[-1] == 1 < limit - 1  # A piece of one token would have nothing to predict.
            return [Example(piece) for piece in np.split(whole, cuts)]
        return [Example(whole[:limit], truncated=len(whole) > limit)] if _has_target(whole[:limit]) else []

    def cause(self, draft: Draft, tokens: list[np.ndarray]) -> str:
        return super().cause(draft, tokens) if _has_target(tokens[0] if tokens else draft.example.first) else _NO_TARGET

    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        return token_rows([[example.first for example in row] for row in rows], width, self.tokenizer.pad_id)


class Pairs(_Spoken):
    """A chosen and a rejected reply to one prompt. Only those replies are targets, not the prompt's earlier ones."""

    def select(self, columns: Columns, content_field: str) -> Columns:
        raise ValueError("content_field names one column, but this training reads several; use format_fields")

    def _pair(self, columns: Columns) -> Draft | None:
        if any(side not in columns for side in _SIDES):
            return None
        if draft := self._rendered(columns, _SIDES):
            return draft
        if pair := pair_of(self._unended(columns)):
            passages = [chat_passage(self.tokenizer, as_text_chat(chat)) for chat in pair]
            return Draft(passages, used=needed(pair_of, columns, _SIDES))
        if not (texts := bare_pair_of(columns)):
            return None
        join = self.markup.as_it_is if self.limits.rules > 1 else partial(completion_passage, self.tokenizer)
        searched = () if self.markup.is_rendered(*texts[:2]) else None
        return Draft([join(texts[0], text) for text in texts[1:]], used=_SIDES, searched=searched)

    def draft(self, columns: Columns, row: Row) -> Draft:
        if not (draft := self._pair(columns)):
            raise unknown_columns(columns, _PAIRS)
        return draft

    def _cut(self, sides: list[np.ndarray]) -> list[np.ndarray]:
        """All sides lose the same part of the prompt. Empty if a side is left with no target."""
        if not all(map(_has_target, sides)):
            return []
        prompts = [int(is_target(side).argmax()) for side in sides]
        excess = max(min(prompts) - (self.limits.max_prompt_length or min(prompts)), 0)
        completion = self.limits.max_completion_length or self.max_length
        cut = [
            _keep_end(self.tokenizer, side[: prompt + completion], excess)[: self.max_length]
            for side, prompt in zip(sides, prompts, strict=True)
        ]
        if self.limits.whole_replies and any(len(a) + excess < len(b) for a, b in zip(cut, sides, strict=True)):
            return []
        return cut if all(map(_has_target, cut)) else []

    def cause(self, draft: Draft, tokens: list[np.ndarray]) -> str:
        if not all(map(_has_target, tokens)):
            return _NO_TARGET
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
            return _too_long("replies", "max_completion_length", limits.max_completion_length)
        return _too_long("prompts", "max_prompt_length", limits.max_prompt_length)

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
            chat = as_text_chat(chat._replace(context=chat.context or len(chat.messages) - 1))
            draft = Draft([chat_passage(self.tokenizer, chat)], used=needed(chat_of, columns))
        if not name or not draft:
            raise unknown_columns(columns, f"prompt, completion and label (true or false), or {_PAIRS}")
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


class Prompts(_Spoken):
    """Prompts to sample from, each with its row for the reward functions.

    A batch's `rows` has a dict for each row (empty for padding), which holds:

    - every column under its normalised name, after `format_fields`: `gold_answer`;
    - from edition 2 on, every column also as the file spells it: `Gold Answer`. Where the two names meet, the
      normalised one wins;
    - `prompt`, in the form that the row gave it: a str for a column of text (with any `input` or `context` after it),
      and a list of `{role, content}` for a chat, without its last reply;
    - `answer`: the reply column or the chat's last reply, else None.
    """

    bucketed = False
    keeps_columns = True

    def __post_init__(self) -> None:
        super().__post_init__()
        room = self.max_length - (self.limits.max_completion_length or (self.max_length + 1) // 2)
        self.max_length = self.limits.max_prompt_length or room
        if self.max_length < 1:
            raise ValueError("trainer.max_completion_length leaves no room for a prompt within trainer.max_length")

    def select(self, columns: Columns, content_field: str) -> Columns:
        prompt, kept = columns[content_field], {name: value for name, value in columns.items() if name not in CHAT}
        if self.limits.rules > 2 and holds_messages(prompt):
            *asked, last = messages_of(prompt, content_field)
            if asked and last["role"] == "assistant":  # A whole chat, whose last reply is to be written anew.
                prompt, kept = asked, kept if find(kept, REPLY) else {"answer": last["content"]} | kept
        return kept | {"prompt": prompt}

    def _asked(self, columns: Columns) -> tuple[Chat | None, Any]:
        """The chat up to the reply, and that reply if the chat has it."""
        chat = None if find(columns, CHAT) else prompt_of(columns)
        if chat or not (whole := (pair_of(columns) or [chat_of(columns)])[0]):
            return chat, None
        answered = whole.messages[-1]["role"] == "assistant"
        end = whole.context or len(whole.messages) - answered
        return whole._replace(messages=whole.messages[:end]), whole.messages[-1]["content"] if answered else None

    def draft(self, columns: Columns, row: Row) -> Draft:
        answer = columns.get(find(columns, ("answer", *REPLY)) or "answer")
        prompt: Any
        if draft := self._rendered(columns):
            prompt = draft.passages[0].text
        else:
            chat, reply = self._asked(columns)
            if not chat or not chat.messages:
                raise unknown_columns(columns, "prompt, question, instruction or messages")
            chat, answer = as_text_chat(chat), reply if answer is None else answer
            prompt = chat.messages if chat.joint is None else chat.messages[-1]["content"]
            draft = Draft([prompt_passage(self.tokenizer, chat)], used={*needed(self._asked, columns), *_SIDES})
        # A number in JSON is text in CSV, and rewards should not depend on the format.
        answer = as_text(answer, "answer") if isinstance(answer, int | float) and not is_blank(answer) else answer
        spelt = row.values if self.limits.rules > 1 and isinstance(row.values, Mapping) else {}
        columns = {str(name): value for name, value in spelt.items()} | columns
        extra = json.loads(json.dumps(columns | {"prompt": prompt, "answer": answer}, default=str))
        return replace(draft, example=Example(extra=extra))

    def cause(self, draft: Draft, tokens: list[np.ndarray]) -> str:
        if self.limits.max_prompt_length:
            return _too_long("prompts", "max_prompt_length", self.max_length)
        return (
            f"trainer.max_length leaves their prompts {self.max_length} tokens beside a completion; raise it, or set "
            "trainer.max_prompt_length"
        )

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        excess = len(tokens[0]) - self.max_length
        return [draft.example._replace(first=_keep_end(self.tokenizer, tokens[0], excess), truncated=excess > 0)]

    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        return padded_text(rows, width, self.tokenizer.pad_id, left=True) | {
            "valid": validity(rows),
            "rows": [dict(row[0].extra) if row else {} for row in rows],
        }
