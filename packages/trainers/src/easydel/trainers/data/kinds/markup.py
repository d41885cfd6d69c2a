"""Recognises a model's own markup in a row's text: its chat template, its end tokens and its other control tokens."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from easydel.infra.base_module.text import Tokenizer
from easydel.trainers.data.chat.passages import Passage, completion_passage

_PROBE = "zq7probe"
_ROLES = ("system", "developer", "user", "assistant")
_TAG = re.compile(r"<[^<>\s]+>|\[/?\w+\]")

# Replies are meant to hold these, which some tokenizers count among their special tokens.
_IN_REPLIES = ("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>")


class _Frame(NamedTuple):
    """What a chat template writes around a user's words."""

    openers: tuple[str, ...] = ()  # the first mark of a chat
    tags: tuple[str, ...] = ()  # all those before the words
    closer: str = ""  # the first mark after the words
    lead: str = ""  # all that follows them, up to the reply


def _first_mark(text: str) -> str:
    """The first tag or, in a template of plain words, the first line."""
    tag = _TAG.match(text := text.strip())
    return tag[0] if tag else text.partition("\n")[0].strip()


def _openers(opening: str) -> list[str]:
    """Where the first tag takes a role, any role may come first, but the tag alone opens nothing."""
    mark = _first_mark(opening)
    if opening.lstrip().removeprefix(mark).startswith(_ROLES):
        return [mark + role for role in _ROLES]
    return [mark] if mark else []


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Markup:
    """`allowed` are the control tokens that a row may write."""

    def __init__(self, tokenizer: Tokenizer, allowed: Iterable[str] = ()):
        self._tokenizer, self._allowed = tokenizer, {*allowed, *_IN_REPLIES}

    @cached_property
    def _bos(self) -> str:
        return "".join(str(self._tokenizer.backend.id_to_token(token)) for token in self._tokenizer.bos)

    @cached_property
    def _ends(self) -> tuple[str, ...]:
        ids, added = list(self._tokenizer.eos), self._tokenizer.backend.get_added_tokens_decoder()
        with suppress(ValueError):  # Plain text doesn't need a sound template.
            ids = self._tokenizer.stop_ids
        return tuple(added[token].content for token in ids if token in added and added[token].content.strip())

    @cached_property
    def _controls(self) -> re.Pattern[str]:
        added = self._tokenizer.backend.get_added_tokens_decoder().values()
        special = {token.content for token in added if token.special and token.content.strip()}
        special -= set(self._tokenizer.special_tokens.unnamed)  # The user added those to write them.
        return _any_of({*special, *self._ends} - self._allowed)

    @cached_property
    def _frame(self) -> _Frame:
        openings, lead = [], ""
        for roles in (("system", "user"), ("user",)):
            with suppress(ValueError):  # There may be no template, or one that takes no system turn.
                messages = [{"role": role, "content": _PROBE} for role in roles]
                glue = self._tokenizer.template().render(messages, prompt=True).split(_PROBE)
                if len(glue) > 1:
                    openings += [glue[0], glue[0].lstrip().removeprefix(self._bos)]
                    lead = glue[-1].strip()
        openers = tuple(opener for opening in openings for opener in _openers(opening))
        return _Frame(openers, tuple(_TAG.findall("".join(openings))), _first_mark(lead), lead)

    def is_rendered(self, text: str, reply: str = "") -> bool:
        """Whether `text` is already in the chat template. One that only mentions a token of it is not.

        The assistant's header may open the `reply` rather than end the text.
        """
        frame, text = self._frame, text.strip()
        if not frame.lead:
            return False
        if text.removeprefix(self._bos).startswith(frame.openers) or text.startswith(frame.openers):
            return frame.closer in text[1:] or reply.lstrip().startswith(frame.closer)
        return text.endswith(frame.lead) and any(tag in text.removesuffix(frame.lead) for tag in frame.tags)

    def is_ended(self, text: str) -> bool:
        return text.rstrip().endswith(self._ends)

    def without_end(self, text: str) -> str:
        end = len(text)
        while True:
            stop = end
            while stop and text[stop - 1].isspace():
                stop -= 1
            if not (token := next((one for one in self._ends if text.endswith(one, 0, stop)), None)):
                return text[:end]
            end = stop - len(token)

    def without_affixes(self, text: str) -> str:
        return self.without_end(text).removeprefix(self._bos)

    def as_it_is(self, prompt: str, reply: str) -> Passage:
        """The two texts end to end, with EOS unless the reply has an end token of its own."""
        passage = completion_passage(self._tokenizer, prompt, reply)
        if self.is_ended(reply):
            return passage._replace(spans=[(len(prompt), len(passage.text.rstrip()))], after=())
        return passage

    def control_token(self, texts: Iterable[str]) -> str | None:
        return next((found[0] for text in texts if (found := self._controls.search(text))), None)

    def early_ends(self, reply: str) -> list[str]:
        """The end tokens in mid-reply."""
        body = self.without_end(reply)
        return [token for token in self._ends if token in body]
