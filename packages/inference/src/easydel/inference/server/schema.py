"""The fields of a request. Each is honoured, known to be harmless, or refused by name."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ..params import MAX_LOGPROBS
from ..parsers import strict_json
from ..prompts import MAX_MESSAGES, UNSUPPORTED_FIELDS
from .errors import ApiError
from .limits import MAX_SAMPLES, MAX_TOOLS

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # Otherwise a million bad items would make a million errors.


class Fields(BaseModel):
    """A JSON object, in which null is the same as leaving a field out."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    harmless: ClassVar[tuple[str, ...]] = ()  # can't change the reply
    neutral: ClassVar[dict[str, Any]] = {}  # unsupported, but for the value that asks for nothing

    @classmethod
    def read(cls, content: Any) -> Self:
        try:
            return cls.model_validate(content)
        except ValidationError as errors:
            error = errors.errors(include_input=False)[0]
        path, cause = list(error["loc"]), error.get("ctx", {}).get("error")
        if isinstance(cause, _FieldError):
            path.append(cause.field[:60])
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:]
        raise ApiError(f"{param or 'the body'}: {cause or error['msg']}", param=param or None)

    @model_validator(mode="before")
    @classmethod
    def _select(cls, content: Any) -> dict[str, Any]:
        if not isinstance(content, dict):
            raise ValueError("must be an object")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        given = {name: value for name, value in content.items() if value is not None}
        for name, value in given.items():
            if name not in known and not cls._can_ignore(name, value):
                raise _FieldError(name, "this server does not support it")
        return given

    @classmethod
    def _can_ignore(cls, name: str, value: Any) -> bool:
        return name in cls.harmless or value == cls.neutral.get(name)


class _FieldError(ValueError):
    def __init__(self, field: str, message: str):
        super().__init__(message)
        self.field = field


class Tagged(Fields):
    """Its `type` names the one other field that it has."""

    type: str

    @model_validator(mode="after")
    def _check_tag(self) -> Self:
        wanted = {self.type} & type(self).model_fields.keys()
        for name in wanted ^ (self.model_fields_set - {"type"}):
            raise _FieldError(name, f"{'is needed' if name in wanted else 'has no place'} with the type {self.type!r}")
        return self


class StreamOptions(Fields):
    harmless = ("include_obfuscation",)
    include_usage: bool = False


class JsonSchema(Fields):
    harmless = ("name", "description", "strict")  # The schema is always enforced.
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Tagged):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @property
    def constraint(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        return (self.json_schema and self.json_schema.definition) or {"type": "object"}


class Sampling(Fields):
    """Keywords of `SamplingParams`, which checks their ranges."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[Any, Any] | None = None
    seed: int | None = None
    n: int | None = None
    stop: Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias")
    @classmethod
    def _by_id(cls, biases: dict[str, Any]) -> dict[int, Any]:
        if not all(token.isdecimal() and len(token) <= 10 for token in biases):
            raise ValueError("its keys must be token ids")
        return {int(token): bias for token, bias in biases.items()}

    @property
    def sampling(self) -> dict[str, Any]:
        return {name: value for name in Sampling.model_fields if (value := getattr(self, name)) is not None}


class Generation(Sampling):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")


class CompletionRequest(Generation):
    harmless = ("user",)
    neutral: ClassVar = {"best_of": 1, "suffix": ""}
    prompt: list[Any]  # of texts, or of lists of ids
    echo: bool = False
    logprobs: int | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, prompt: Any) -> list[Any]:
        prompts = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
        if len(prompts) > MAX_SAMPLES:
            raise ValueError(f"a request may have at most {MAX_SAMPLES} prompts")
        for one in prompts:
            if not (isinstance(one, str) or (isinstance(one, list) and set(map(type, one)) == {int})):
                raise ValueError("must be a text, a list of token ids, or a list of either")
            if isinstance(one, list) and not 0 <= min(one) <= max(one) < 2**31:
                raise ValueError("has an id outside the vocabulary")
        return prompts


class ImageUrl(Fields):
    harmless = ("detail",)  # The model's processor decides the size.
    url: str

    @field_validator("url")
    @classmethod
    def _check_inline(cls, url: str) -> str:
        if not url.startswith("data:"):
            raise ValueError("this server fetches no URL and opens no file; send the image as a base64 data: URL")
        return url


class Part(Tagged):
    harmless = ("cache_control", "prompt_cache_breakpoint")
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None


class Named(Fields):
    name: str = Field(min_length=1, max_length=256)


class CalledFunction(Named):
    harmless = ("parsed_arguments",)
    arguments: str

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_text(cls, arguments: Any) -> Any:
        return strict_json.dumps(arguments) if isinstance(arguments, dict) else arguments


class Call(Fields):
    harmless = ("index",)
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[Part] = Field(default_factory=list)
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    tool_calls: Items[Call] | None = None
    tool_call_id: str | None = None

    @classmethod
    def _can_ignore(cls, name: str, value: Any) -> bool:
        return not (value and name in UNSUPPORTED_FIELDS)

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("must be a text or a list of parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role != "assistant" and not self.content:
            raise _FieldError("content", f"is needed with the role {self.role!r}")
        return self

    @property
    def characters(self) -> int:
        """Of all but its images."""
        calls = [text for call in self.tool_calls or () for text in (call.id, *dict(call.function).values())]
        thought = max(self.reasoning_content or "", self.reasoning or "", self.thinking or "", key=len)  # often copies
        texts = [self.name, thought, self.tool_call_id, *calls]
        return sum(len(text) for text in (*texts, *(part.text for part in self.content)) if text)


class Function(Named):
    harmless = ("strict",)  # Forced calls always follow the schema, and others are never constrained.
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Fields):
    harmless = ("cache_control",)
    type: Literal["function"]
    function: Function


class ToolChoice(Tagged):
    type: Literal["auto", "none", "required", "function"]
    function: Named | None = None


class ChatRequest(Generation):
    harmless = (
        *("metadata", "prediction", "safety_identifier", "service_tier", "store", "user"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    neutral: ClassVar = {"functions": [], "modalities": ["text"], "verbosity": "medium"}
    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Items[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _as_object(cls, choice: Any) -> Any:
        return {"type": choice} if isinstance(choice, str) else choice

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.max_completion_tokens is not None:
            if self.max_tokens not in (None, self.max_completion_tokens):
                raise _FieldError("max_tokens", "differs from max_completion_tokens; send only one")
            self.max_tokens = self.max_completion_tokens
        if self.top_logprobs and not self.logprobs:
            raise _FieldError("top_logprobs", "needs logprobs to be true")
        choice, names = self.tool_choice, {tool.function.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise _FieldError("tools", "two have the same name")
        if (choice.type == "required" and not names) or (choice.function and choice.function.name not in names):
            raise _FieldError("tool_choice", "asks for a tool that is not in tools")
        if choice.type == "auto" and names and self.response_format.constraint:
            raise _FieldError("response_format", "would rule out every call; with tools, set tool_choice to 'none'")
        return self
