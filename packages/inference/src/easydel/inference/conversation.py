"""`easydel chat`: a conversation in the terminal. Replies go to standard output, and all else to standard error."""

import contextlib
import io
import logging
import queue
import signal
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from easydel.infra.base_module.text import Tokenizer
from easydel.infra.etils.terminal import say

from .outputs import Delta
from .params import SamplingParams
from .parsers import Content, Piece, Reasoning, reply_format
from .prompts import ChatPrompt, Prompts

if TYPE_CHECKING:
    from .engine import eSurge

logger = logging.getLogger(__name__)

_REPLY_ROOM = 1024  # tokens that old exchanges give way to, or a quarter of a short context
_MORE_ROOM = "/reset starts afresh, and esurge.max_model_len=N gives a longer context"


class Conversation:
    """What has been said. Each prompt holds all of it, and the engine's prefix cache spares reading it again."""

    def __init__(self, tokenizer: Tokenizer, system: str | None = None) -> None:
        self.format = reply_format(tokenizer)
        self.exchanges: list[tuple[str, str]] = []
        self._prompts = Prompts(tokenizer)
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._prompt([], "Hello")  # A template may be missing, or refuse a system prompt.

    def prompt_for(self, question: str, context: int, room: int) -> ChatPrompt:
        """Forgets the oldest exchanges if a reply would have less than `room` tokens of the `context`."""
        if (length := len(self._prompt([], question).prompt.ids)) >= context:
            raise ValueError(
                f"That message makes a prompt of {length} tokens, and the context holds {context}, so it is left out. "
                "Shorten it, or start again with esurge.max_model_len=N."
            )
        before = len(self.exchanges)
        while len((prompt := self._prompt(self.exchanges, question)).prompt.ids) > context - room and self.exchanges:
            del self.exchanges[0]
        if lost := before - len(self.exchanges):
            oldest = f"{lost} oldest exchanges are" if lost > 1 else "oldest exchange is"
            logger.warning(f"The conversation has outgrown {context} tokens, so its {oldest} forgotten; {_MORE_ROOM}.")
        return prompt

    def _prompt(self, exchanges: list[tuple[str, str]], question: str) -> ChatPrompt:
        texts = [*(text for exchange in exchanges for text in exchange), question]
        turns = [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]
        return self._prompts.encode([*self._opening, *turns])


def talk(conversation: Conversation, engine: "eSurge", params: SamplingParams) -> int:
    """Answers each line of standard input. The status is 1 if piped input had a message that was refused."""
    refused, context = False, engine.max_model_len
    params = replace(params, skip_special_tokens=not conversation.format.special_tokens)
    longest = params.max_tokens or context
    with engine.running():
        for turn, line in enumerate(_lines()):
            if line.strip() == "/reset":
                conversation.exchanges.clear()
                logger.info("The conversation starts afresh.")
                continue
            try:
                prompt = conversation.prompt_for(line, context, min(longest, _REPLY_ROOM, context // 4))
            except ValueError as error:
                logger.error("%s", error)
                refused = True
                continue
            # With one seed for all, every reply would be drawn with the same random numbers.
            seed = None if params.seed is None else params.seed + turn
            own = replace(params, max_tokens=min(longest, context - len(prompt.prompt.ids)), seed=seed)
            conversation.exchanges.append((line, _reply(conversation, engine, prompt, own)))
    return int(refused and not sys.stdin.isatty())


def _lines() -> Iterator[str]:
    """Those that aren't blank. Only a terminal is prompted, and there Ctrl-C drops the line being typed."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # A stray byte then costs one message, not the conversation.
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin if line.strip())
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  It gives `input` line editing and history.
    logger.info("Ctrl-C stops a reply, /reset starts afresh, and Ctrl-D ends.")
    while True:
        try:
            line = input("> ")
        except (KeyboardInterrupt, EOFError) as key:
            say()
            if isinstance(key, EOFError):
                return
            continue
        if line.strip():
            yield line


def _reply(conversation: Conversation, engine: "eSurge", prompt: ChatPrompt, params: SamplingParams) -> str:
    """Shows a reply as it comes, until it ends or Ctrl-C stops it. Gives its content."""
    deltas: queue.SimpleQueue[Delta] = queue.SimpleQueue()
    parser, screen = conversation.format.parser(prompt.text, None), _Screen()
    request = engine.submit(prompt.prompt, params, deltas.put)
    before = signal.signal(signal.SIGINT, lambda *_: request.cancel())
    try:
        reason = None
        while reason is None:
            delta = deltas.get()
            screen.show(parser.feed(delta.text))
            reason = delta.finish_reason
    finally:
        signal.signal(signal.SIGINT, before)
    screen.show(parser.finish())
    screen.close()
    if reason == "error":
        raise engine.failure or ValueError(request.output.error)
    if reason == "length":
        full = len(prompt.prompt.ids) + len(request.output.outputs[0].token_ids) >= engine.max_model_len
        limit = f"the end of the context; {_MORE_ROOM}" if full else "--max-new-tokens"
        logger.warning(f"The reply was cut at {limit}.")
    return screen.content


class _Screen:
    """Sets reasoning apart from a reply's content."""

    def __init__(self) -> None:
        self.content = ""
        self._thinking = False

    def show(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self._think(isinstance(piece, Reasoning))
            if isinstance(piece, Reasoning):
                say(piece.text, end="", file=sys.stderr)
            else:
                text = piece.text if isinstance(piece, Content) else f"{piece.name}({piece.arguments})"
                say(text, end="")
                self.content += text

    def close(self) -> None:
        self._think(False)
        say()

    def _think(self, thinking: bool) -> None:
        if thinking != self._thinking:
            say("[thinking]" if thinking else "\n[done thinking]", file=sys.stderr)
            self._thinking = thinking
