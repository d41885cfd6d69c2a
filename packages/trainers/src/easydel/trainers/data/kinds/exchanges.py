"""A prompt and its reply to a row, for a method that may have another reply written in its place."""

from dataclasses import replace

import numpy as np

from easydel.trainers.data.chat.conversations import chat_of
from easydel.trainers.data.kinds.arrays import token_rows
from easydel.trainers.data.kinds.base import Batch, Draft, Example
from easydel.trainers.data.kinds.preferences import Pairs
from easydel.trainers.data.kinds.text import Tokens
from easydel.trainers.data.sources.columns import Columns, unknown_columns
from easydel.trainers.data.sources.readers import Row

_WANTED = (
    "a prompt with its reply: messages that end with the assistant's, or prompt and completion. With no replies, set "
    "trainer.lmbda: 1 or trainer.seq_kd: true"
)


class Exchanges(Pairs):
    """Only a chat's last reply is the target. Of a pair, the chosen one is."""

    def select(self, columns: Columns, content_field: str) -> Columns:
        return Tokens(self.tokenizer, self.limits, self.hf_config).select(columns, content_field)

    def draft(self, columns: Columns, row: Row) -> Draft:
        if draft := self._pair(columns) or self._rendered_exchange(columns):
            return replace(draft, passages=draft.passages[:1])
        chat = chat_of(self._unended(columns))
        if not chat or chat.messages[-1]["role"] != "assistant":
            raise unknown_columns(columns, _WANTED)
        return self._last_reply(chat, columns)

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        return [Example(cut, truncated=len(cut) < len(tokens[0])) for cut in self._cut(tokens)]

    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        return token_rows([[example.first for example in row] for row in rows], width, self.tokenizer.pad_id)
