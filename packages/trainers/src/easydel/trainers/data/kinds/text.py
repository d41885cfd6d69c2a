"""The kind of batch for supervised training of a decoder: chats, exchanges, plain text and ids."""

import numpy as np

from easydel.trainers.data.chat.conversations import chat_of
from easydel.trainers.data.chat.messages import holds_messages, is_message
from easydel.trainers.data.chat.passages import Passage, as_text_chat, chat_passage
from easydel.trainers.data.kinds.arrays import token_rows
from easydel.trainers.data.kinds.base import IGNORED, TARGET, Batch, Draft, Example, is_target
from easydel.trainers.data.kinds.spoken import NO_TARGET, Spoken, has_target
from easydel.trainers.data.kinds.usage import FOR_TEMPLATE
from easydel.trainers.data.sources.columns import (
    MASK,
    PROMPT,
    SIDES,
    TEXT,
    Columns,
    as_text,
    find,
    is_blank,
    structured,
    unknown_columns,
)
from easydel.trainers.data.sources.readers import Row


def _integers(columns: Columns, name: str, length: int | None = None) -> np.ndarray:
    values = np.asarray(structured(columns[name], name))
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iub"):
        raise ValueError(f"{name!r} must be a list of integers")
    if length is not None and len(values) != length:
        raise ValueError(f"{name!r} has {len(values)} values, but 'input_ids' has {length}")
    return values.astype(np.int64)


class Tokens(Spoken):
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
        if content_field in SIDES and (name := find(columns, PROMPT)):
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
        return [Example(whole[:limit], truncated=len(whole) > limit)] if has_target(whole[:limit]) else []

    def cause(self, draft: Draft, tokens: list[np.ndarray]) -> str:
        return super().cause(draft, tokens) if has_target(tokens[0] if tokens else draft.example.first) else NO_TARGET

    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        return token_rows([[example.first for example in row] for row in rows], width, self.tokenizer.pad_id)
