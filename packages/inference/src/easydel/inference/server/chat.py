"""/v1/chat/completions: the assistant's next message."""

from collections.abc import Sequence
from typing import Any

from ..outputs import Delta, Logprob, RequestOutput
from ..parsers import Content, Parser, Piece, Reasoning, ToolCall
from . import wire
from .answer import Answer
from .errors import ApiError
from .forced import ForcedParser, calls_schema
from .model import Model
from .schema import ChatRequest
from .spelling import finite


class Chat(Answer):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: Model, content: Any):
        self._request = request = ChatRequest.read(content)
        super().__init__(model, request)
        offered = [] if request.tool_choice.type == "none" else request.tools
        tools = [tool.model_dump(exclude_none=True) for tool in offered]
        must_call = request.tool_choice.type in ("required", "function")
        if tools and not must_call and model.format.name == "plain":
            message = "tools: this model has no format for calls; set tool_choice to 'required' or a function"
            raise ApiError(message, param="tools")
        variables = self._variables(tools)
        size = sum(message.characters for message in request.messages) + len(wire.encode([tools, variables]))
        model.check_characters(size, "messages")
        messages = [message.model_dump(exclude_none=True) for message in request.messages]
        prompt, text = model.prompts.encode(messages, tools, variables)

        schema = self._calls_schema() if must_call else request.response_format.constraint
        asked = request.sampling | {
            "logprobs": request.top_logprobs if request.logprobs else None,
            "json_schema": schema,
            "skip_special_tokens": bool(schema) or not model.format.special_tokens,
        }
        params = model.params(asked, len(prompt.ids), "messages")
        self.work.append((prompt, params))
        parsers = [ForcedParser(must_call) if schema else model.format.parser(text, tools) for _ in range(params.n)]
        self._replies = [_Reply(parser, request.parallel_tool_calls, request.stream) for parser in parsers]

    def _variables(self, tools: list[dict[str, Any]]) -> dict[str, Any]:
        variables = self._request.chat_template_kwargs
        if (effort := self._request.reasoning_effort) is None:
            return variables
        if "reasoning_effort" not in self.model.tokenizer.template(tools).source:
            raise ApiError("reasoning_effort: this model's chat template does not read it", param="reasoning_effort")
        return variables | {"reasoning_effort": effort}

    def _calls_schema(self) -> dict[str, Any]:
        request, named = self._request, self._request.tool_choice.function
        functions = [tool.function for tool in request.tools if not named or tool.function.name == named.name]
        return calls_schema(functions, several=request.parallel_tool_calls and not named)

    def choice(self, prompt: int, output: RequestOutput, delta: Delta) -> dict[str, Any] | None:
        reply = self._replies[delta.sample]
        message = reply.read(delta)
        if not (message or delta.logprobs or delta.finish_reason):
            return None
        return {
            "index": delta.sample,
            "delta" if self.stream else "message": message,
            "logprobs": {"content": self._scores(delta.logprobs)} if self._request.logprobs else None,
            "finish_reason": "tool_calls" if reply.calls and delta.finish_reason == "stop" else delta.finish_reason,
        }

    def _scores(self, logprobs: Sequence[Logprob]) -> list[dict[str, Any]]:
        spelling = self.model.spelling

        def score(token: int, logprob: float) -> dict[str, Any]:
            return {"token": spelling.text(token), "logprob": finite(logprob), "bytes": list(spelling.bytes(token))}

        return [
            score(one.token_id, one.logprob) | {"top_logprobs": [score(*other) for other in one.top.items()]}
            for one in logprobs
        ]


class _Reply:
    """One sample's message, as far as it has come."""

    def __init__(self, parser: Parser | ForcedParser, parallel: bool, stream: bool):
        self._parser, self._parallel, self._stream = parser, parallel, stream
        self._begun, self.calls = False, 0

    def read(self, delta: Delta) -> dict[str, Any]:
        """The fields that `delta` adds to."""
        pieces = self._parser.feed(delta.text) + (self._parser.finish() if delta.finish_reason else [])
        calls, content = self._calls(pieces), _joined(pieces, Content)
        message: dict[str, Any] = {} if self._begun else {"role": "assistant", "content": None if calls else ""}
        self._begun = True
        reasoning = _joined(pieces, Reasoning)
        # Clients are split: DeepSeek's name is `reasoning_content`, and vLLM's and OpenRouter's is `reasoning`.
        fields = {"content": content, "reasoning_content": reasoning, "reasoning": reasoning, "tool_calls": calls}
        return message | {name: value for name, value in fields.items() if value}

    def _calls(self, pieces: Sequence[Piece]) -> list[dict[str, Any]]:
        calls = []
        for piece in pieces:
            if isinstance(piece, ToolCall) and (self._parallel or not self.calls):
                call = {
                    "id": piece.id,
                    "type": "function",
                    "function": {"name": piece.name, "arguments": piece.arguments},
                }
                calls.append({"index": self.calls, **call} if self._stream else call)
                self.calls += 1
        return calls


def _joined(pieces: Sequence[Piece], kind: type[Content] | type[Reasoning]) -> str:
    return "".join(piece.text for piece in pieces if isinstance(piece, kind))
