"""A request, and each of its samples on the way from prompt to reply."""

import hashlib
import logging
import threading
from array import array
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from llguidance import LLMatcher

from .grammar import cause
from .outputs import CompletionOutput, Delta, FinishReason, Logprob, RequestOutput
from .params import SamplingParams
from .text import TextStream

logger = logging.getLogger(__name__)

Listener = Callable[[Delta], None]


class Context(NamedTuple):
    """What a runner has made of a prompt's other inputs."""

    data: Any = None
    digest: bytes = b""  # Equal tokens with other images are another prefix.
    blocks: tuple[range, ...] = ()  # tokens that see one another, so that one step must read them all

    def stop(self, read: int, wanted: int) -> int:
        """Where a chunk ends: at `wanted`, unless that cuts a block. Then it ends before the block, or is the block."""
        cut = next((block for block in self.blocks if block.start < wanted < block.stop), None)
        return wanted if cut is None else cut.start if read < cut.start else cut.stop


class Request:
    """`output` grows as the engine works, and is up to date before the listener hears of a change."""

    def __init__(self, ids: list[int], context: Context, params: SamplingParams, listener: Listener | None) -> None:
        self.context, self.params, self._listener = context, params, listener
        self.output = RequestOutput(ids, [CompletionOutput(index) for index in range(params.n)])
        self.cancelled = False
        self.on_cancel: Callable[[], None] = lambda: None
        self._unfinished, self._ended = params.n, threading.Event()

    @property
    def done(self) -> bool:
        return not self._unfinished

    @property
    def unscored(self) -> int:
        """The place in the prompt of the next token to score."""
        return self.params.prompt_logprobs_from + len(self.output.prompt_logprobs)

    @property
    def needs_scores(self) -> bool:
        return self.params.prompt_logprobs is not None and self.unscored < len(self.output.prompt_token_ids)

    def cancel(self) -> None:
        """Its samples end with "abort" before the engine's next step, and their pages are freed."""
        self.cancelled = True
        self.on_cancel()

    def result(self) -> RequestOutput:
        """Waits for the end."""
        self._ended.wait()
        return self.output

    def deliver(self, delta: Delta) -> None:
        output = self.output.outputs[delta.sample]
        output.text += delta.text
        output.token_ids += delta.token_ids
        output.logprobs += delta.logprobs
        output.finish_reason = delta.finish_reason
        self._unfinished -= delta.finish_reason is not None
        try:
            if self._listener:
                self._listener(delta)
        except BaseException:  # It must not stop the other requests.
            logger.exception("A request's listener failed, so the request is cancelled.")
            self._listener = None
            self.cancel()
        if self.done:
            self._ended.set()


class Sample:
    """One sequence of a request."""

    def __init__(
        self,
        request: Request,
        index: int,
        seed: int,
        limit: int,
        stop_ids: Collection[int],
        text: TextStream,
        matcher: LLMatcher | None,
    ) -> None:
        self.request, self.params, self.index, self.seed = request, request.params, index, seed
        self._stop_ids, self._text, self.matcher = stop_ids, text, matcher
        self.tokens = array("i", request.output.prompt_token_ids)
        self.prompt_length = len(self.tokens)
        self.span = self.prompt_length - (limit == 0)  # the length at which the prompt counts as read
        self.end = self.prompt_length + limit
        self.finished = False
        self.pending = 0  # tokens that the device has been asked for, and that the host has not yet read
        self.row = 0  # of the newest of those, in its batch
        # The scheduler's part.
        self.slot = -1
        self.read = 0  # tokens whose keys are in the cache, or on their way there
        self.tables: list[list[int]] = []  # for each pool
        self.digests: list[bytes] = []
        self.remembered = 0  # blocks

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def needs_last_token(self) -> bool:
        """Whether the host must know a token before the next can be asked for."""
        return self.matcher is not None or self.params.penalizes

    def digest_blocks(self, block: int, salt: bytes) -> None:
        for start in range(len(self.digests) * block, len(self.tokens) - block + 1, block):
            before = self.digests[-1] if self.digests else salt + self.request.context.digest
            self.digests.append(hashlib.sha256(before + self.tokens[start : start + block].tobytes()).digest())

    def accept(self, token: int, logprob: Logprob | None) -> Delta:
        self.tokens.append(token)
        ends = token in self._stop_ids
        text = "" if ends else self._text.add(token)
        if self.matcher is not None:
            self.matcher.consume_token(token)
            if self.matcher.is_error():
                return self.ending("error", f"The JSON Schema can't be followed: {cause(self.matcher)}")
            ends |= self.matcher.is_stopped()
        delta = Delta(self.index, text, [token], [logprob] if logprob else [])
        if ends or self._text.stopped or len(self.tokens) == self.end:
            text += self._text.finish()
            return delta._replace(text=text, finish_reason="stop" if ends or self._text.stopped else "length")
        return delta

    def ending(self, reason: FinishReason, error: str | None = None) -> Delta:
        self.request.output.error = self.request.output.error or error
        return Delta(self.index, self._text.finish(), [], [], reason)
