"""/v1/completions: text that continues a prompt."""

import codecs
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from ..outputs import Delta, Logprob, RequestOutput
from ..params import Prompt
from .answer import Answer
from .errors import ApiError
from .model import Model
from .schema import CompletionRequest
from .spelling import Spelling, finite

_USUAL_TOKENS = 16  # OpenAI's default


class Completion(Answer):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: Model, content: Any):
        self._request = request = CompletionRequest.read(content)
        super().__init__(model, request)
        asked = request.sampling | {"logprobs": request.logprobs, "json_schema": request.response_format.constraint}
        asked["prompt_logprobs"] = request.logprobs if request.echo else None
        for prompt in request.prompt:
            ids = self._encode(prompt) if isinstance(prompt, str) else prompt
            self.work.append((Prompt(ids), model.params(asked, len(ids), "prompt", _USUAL_TOKENS)))
        self._echoes = [self._spell(prompt) for prompt in request.prompt] if request.echo else None
        self._tables: dict[int, _Table] = {}

    def _encode(self, text: str) -> list[int]:
        self.model.check_characters(len(text), "prompt")
        # Only the batch methods let go of the GIL, which the event loop and the engine need meanwhile.
        if ids := self.model.tokenizer.backend.encode_batch_fast([text])[0].ids or self.model.tokenizer.bos:
            return list(ids)
        raise ApiError("prompt: is empty, and this model has no token that begins a text", param="prompt")

    def _spell(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self.model.tokenizer.decode(prompt, skip_special_tokens=False)

    def choice(self, prompt: int, output: RequestOutput, delta: Delta) -> dict[str, Any] | None:
        index, text, rows = prompt * len(output.outputs) + delta.sample, delta.text, []
        if index not in self._tables:
            self._tables[index] = _Table(self.model.spelling)
            if self._echoes:
                text = self._echoes[prompt] + text
                if self._request.logprobs is not None:
                    rows = self._tables[index].of_prompt(self._echoes[prompt], output)
        rows += self._tables[index].of_reply(delta.logprobs)
        if not (text or rows or delta.finish_reason):
            return None
        columns = {name: [row[place] for row in rows] for place, name in enumerate(_Table.COLUMNS)}
        logprobs = None if self._request.logprobs is None else columns
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}


class _Table:
    """A row for each token of one choice, with its place in the choice's text."""

    COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

    def __init__(self, spelling: Spelling):
        self._spelling, self._offset = spelling, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of_prompt(self, text: str, output: RequestOutput) -> list[tuple[Any, ...]]:
        widths = [self._width(token) for token in output.prompt_token_ids]
        self._decoder.reset()
        self._offset = len(text)
        # Counted back from the end, since a tokenizer may put BOS or a space before the text.
        _, *offsets = accumulate(widths[:-1], initial=len(text) - sum(widths))
        rows = [self._row(one, max(0, offset)) for one, offset in zip(output.prompt_logprobs, offsets, strict=True)]
        return [(self._spelling.text(output.prompt_token_ids[0]), None, None, 0), *rows]

    def of_reply(self, logprobs: Sequence[Logprob]) -> list[tuple[Any, ...]]:
        rows = []
        for one in logprobs:
            rows.append(self._row(one, self._offset))
            self._offset += 0 if one.token_id in self._spelling.special else self._width(one.token_id)
        return rows

    def _width(self, token: int) -> int:
        return len(self._decoder.decode(self._spelling.bytes(token)))

    def _row(self, one: Logprob, offset: int) -> tuple[Any, ...]:
        top: dict[str, float] = {}
        for token, logprob in (*one.top.items(), (one.token_id, one.logprob)):
            top.setdefault(self._spelling.text(token), finite(logprob))
        return self._spelling.text(one.token_id), finite(one.logprob), top, offset
