"""A reply's text, as its tokens arrive."""

from collections.abc import Sequence

from easydel.infra.base_module.text import Tokenizer

_CONTEXT = 4  # tokens, which is enough for any one character


class TextStream:
    """Gives whole characters, and holds back what may be the start of a stop string. With no tokenizer, none."""

    def __init__(self, tokenizer: Tokenizer | None, before: Sequence[int], stops: Sequence[str], special: bool) -> None:
        self.stopped = False
        self._tokenizer, self._stops, self._skip = tokenizer, stops, not special
        self._context = list(before[-_CONTEXT:])  # A token's text can depend on the one before it.
        while tokenizer and tokenizer.decode(self._context).startswith("\ufffd"):
            del self._context[0]  # With SentencePiece, part of a character would spoil all the bytes that follow it.
        self._unread: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        self._unread.append(token)
        text = self._decode()
        if not text or text.endswith("\ufffd"):
            return ""
        self._context, self._unread = self._unread, []
        return self._release(text)

    def finish(self) -> str:
        return "" if self.stopped else self._release(self._decode()) + self._held

    def _decode(self) -> str:
        if self._tokenizer is None:
            return ""
        decode = self._tokenizer.backend.decode
        before, after = decode(self._context, self._skip), decode(self._context + self._unread, self._skip)
        return after[len(before) :] if after.startswith(before) else decode(self._unread, self._skip)

    def _release(self, new: str) -> str:
        text, self._held = self._held + new, ""
        if found := [(text.index(stop) + len(stop), text.index(stop)) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)[1]]
        for start in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self._held = text[:start], text[start:]
                break
        return text
