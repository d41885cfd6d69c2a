"""What a request asks of the engine, and the envelope in which the engine's work goes back."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from ..outputs import Delta, RequestOutput
from ..params import Prompt, SamplingParams
from .model import Model
from .schema import Generation


class Answer(ABC):
    """A subclass is made from the model and the request's JSON, off the event loop, and fills `work`."""

    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: Model, request: Generation):
        model.check_name(request.model)
        self.model, self.stream, self._reports_usage = model, request.stream, request.stream_options.include_usage
        self.work: list[tuple[Prompt, SamplingParams]] = []
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model.name}

    @property
    def samples(self) -> int:
        return sum(params.n for _, params in self.work)

    @abstractmethod
    def choice(self, prompt: int, output: RequestOutput, delta: Delta) -> dict[str, Any] | None:
        """What `delta` adds to its choice, if anything. Without `stream`, it is the sample's only one."""

    def whole(self, outputs: Sequence[RequestOutput]) -> dict[str, Any]:
        choices = [
            self.choice(prompt, output, Delta(one.index, one.text, one.token_ids, one.logprobs, one.finish_reason))
            for prompt, output in enumerate(outputs)
            for one in output.outputs
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": _usage(outputs)}

    def chunks(self, outputs: Sequence[RequestOutput], deltas: Sequence[tuple[int, Delta]]) -> list[dict[str, Any]]:
        """One for each choice, since many clients read only a chunk's first."""
        choices = (self.choice(prompt, outputs[prompt], delta) for prompt, delta in deltas)
        return [self._chunk([choice]) for choice in choices if choice]

    def last_chunks(self, outputs: Sequence[RequestOutput]) -> list[dict[str, Any]]:
        return [self._chunk([], _usage(outputs))] if self._reports_usage else []

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None = None) -> dict[str, Any]:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        return chunk | {"usage": usage} if self._reports_usage else chunk


def _usage(outputs: Sequence[RequestOutput]) -> dict[str, Any]:
    read = sum(len(output.prompt_token_ids) for output in outputs)
    written = sum(len(one.token_ids) for output in outputs for one in output.outputs)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(output.cached_tokens for output in outputs)},
    }
