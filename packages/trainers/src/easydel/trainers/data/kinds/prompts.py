"""The kind of batch for methods that sample their own replies."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from easydel.trainers.data.chat.conversations import Chat, chat_of, pair_of, prompt_of
from easydel.trainers.data.chat.messages import holds_messages, messages_of
from easydel.trainers.data.chat.passages import as_text_chat, prompt_passage
from easydel.trainers.data.kinds.arrays import padded_text, validity
from easydel.trainers.data.kinds.base import Batch, Draft, Example
from easydel.trainers.data.kinds.spoken import Spoken, keep_end, too_long
from easydel.trainers.data.kinds.usage import needed
from easydel.trainers.data.sources.columns import CHAT, REPLY, SIDES, Columns, as_text, find, is_blank, unknown_columns
from easydel.trainers.data.sources.readers import Row


class Prompts(Spoken):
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
            draft = Draft([prompt_passage(self.tokenizer, chat)], used={*needed(self._asked, columns), *SIDES})
        # A number in JSON is text in CSV, and rewards should not depend on the format.
        answer = as_text(answer, "answer") if isinstance(answer, int | float) and not is_blank(answer) else answer
        spelt = row.values if self.limits.rules > 1 and isinstance(row.values, Mapping) else {}
        columns = {str(name): value for name, value in spelt.items()} | columns
        extra = json.loads(json.dumps(columns | {"prompt": prompt, "answer": answer}, default=str))
        return replace(draft, example=Example(extra=extra))

    def cause(self, draft: Draft, tokens: list[np.ndarray]) -> str:
        if self.limits.max_prompt_length:
            return too_long("prompts", "max_prompt_length", self.max_length)
        return (
            f"trainer.max_length leaves their prompts {self.max_length} tokens beside a completion; raise it, or set "
            "trainer.max_prompt_length"
        )

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        excess = len(tokens[0]) - self.max_length
        return [draft.example._replace(first=keep_end(self.tokenizer, tokens[0], excess), truncated=excess > 0)]

    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        return padded_text(rows, width, self.tokenizer.pad_id, left=True) | {
            "valid": validity(rows),
            "rows": [dict(row[0].extra) if row else {} for row in rows],
        }
