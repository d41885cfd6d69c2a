"""What the kinds of batch for a decoder share: prompts that are in the template already, and cuts to a limit."""

from collections.abc import Collection
from typing import Any

import numpy as np

from easydel.infra.base_module.text import Tokenizer
from easydel.trainers.data.chat.messages import holds_messages, messages_of
from easydel.trainers.data.chat.passages import Passage
from easydel.trainers.data.kinds.base import TARGET, Draft, Kind, ids_of
from easydel.trainers.data.kinds.usage import FOR_TEMPLATE
from easydel.trainers.data.sources.columns import CHAT, PROMPT, REPLY, SIDES, Columns, as_text, find, is_blank

NO_TARGET = "they have no text or reply to learn from"


def has_target(tokens: np.ndarray) -> bool:
    return len(tokens) > 1 and bool(tokens[1:].max() >= TARGET)


def keep_end(tokenizer: Tokenizer, tokens: np.ndarray, excess: int) -> np.ndarray:
    """Cut from the start, where a prompt matters least, but keep BOS."""
    if excess <= 0:
        return tokens
    kept = int(tuple(ids_of(tokens[:1])) == tokenizer.bos)
    return np.concatenate([tokens[:kept], tokens[kept + excess :]])


def too_long(parts: str, key: str, limit: int | None) -> str:
    return f"their {parts} don't fit in trainer.{key}, {limit} tokens; raise it"


class Spoken(Kind):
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
        replies = [name for name in (*REPLY, *SIDES) if isinstance(columns.get(name), str) and self.limits.rules > 1]
        return columns | {name: self.markup.without_end(columns[name]) for name in replies}


def _reply_text(value: Any, name: str) -> str | None:
    """None for more than one reply's words."""
    if not holds_messages(value):
        return as_text(value, name)
    first, *rest = messages_of(value, name)
    plain = not rest and first["role"] == "assistant" and len(first) == 2 and isinstance(first["content"], str)
    return first["content"] if plain else None
