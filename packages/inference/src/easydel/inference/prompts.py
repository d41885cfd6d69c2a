"""Turns a chat in OpenAI's form into a prompt, through the model's own template."""

import re
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from easydel.infra.base_module.text import Tokenizer
from easydel.infra.base_module.text.sandbox import TemplateLimitError
from easydel.infra.base_module.text.template import Message
from easydel.infra.etils.notices import warn_once

from .params import Prompt
from .parsers import strict_json

if TYPE_CHECKING:
    from .images import ChatImages

MAX_MESSAGES = 4096
# Fields of a message that would change the reply. Any other that is unknown is ignored, since clients add their own.
UNSUPPORTED_FIELDS = ("audio", "function_call", "images", "partial", "prefix")

_ROLES = ("system", "developer", "user", "assistant", "tool")
_DEVELOPER = re.compile(r"""["']developer["']""")


class ChatPrompt(NamedTuple):
    prompt: Prompt
    text: str  # as the template wrote it, with one token for each image


class Prompts:
    """Several threads may share one."""

    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer
        self._sees = "vision_config" in tokenizer.model_config
        self._images: ChatImages | None = None
        self._loading = threading.Lock()

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> ChatPrompt:
        """The prompt after which the assistant replies. Raises ValueError for a chat that can't be one."""
        tools = [_tool(tool, f"tools[{n}]") for n, tool in enumerate(_list(tools, "tools"))] or None
        template = self._tokenizer.template(tools)
        if not 0 < len(messages := _list(messages, "messages")) <= MAX_MESSAGES:
            raise ValueError(f"messages must have from 1 to {MAX_MESSAGES} items, not {len(messages)}")
        sources: list[Any] = []
        chat = [self._message(message, f"messages[{n}]", sources) for n, message in enumerate(messages)]
        if not _DEVELOPER.search(template.source):
            chat = [message | {"role": "system"} if message["role"] == "developer" else message for message in chat]
        kwargs = _variables(chat_template_kwargs, template.source)
        try:
            text = template.with_kwargs(kwargs).render_prompt(chat, tools)
        except TemplateLimitError as error:  # Here it fails one request, not every row of a data set.
            raise ValueError(str(error)) from None
        expanded, inputs = self._load_images().prompt(text, sources) if sources else (text, {})
        # Unlike `encode`, this lets other threads run, such as the engine's.
        ids = self._tokenizer.backend.encode_batch_fast([expanded], add_special_tokens=False)[0].ids
        # A processor, unlike a tokenizer, adds the BOS that a template leaves out.
        if self._sees and tuple(ids[: len(before := self._tokenizer.affixes[0])]) != before:
            ids = [*before, *ids]
        return ChatPrompt(Prompt(ids, inputs), text)

    def _load_images(self) -> "ChatImages":
        with self._loading:  # transformers imports its parts lazily, which two threads can't do at once.
            if not self._images:
                try:
                    from .images import ChatImages

                    images = ChatImages(self._tokenizer, self._tokenizer.model_config)
                    _ = images.processor
                except ModuleNotFoundError as error:
                    raise ImportError(f"images need {error.name}; install easydel-inference[images]") from None
                self._images = images
            return self._images

    def _message(self, given: Any, where: str, sources: list[Any]) -> Message:
        given = _mapping(given, where)
        if not isinstance(role := given.get("role"), str) or role not in _ROLES:
            raise ValueError(f"{where}.role must be one of {', '.join(_ROLES)}, not {_shown(role)}")
        if unsupported := next(filter(given.get, UNSUPPORTED_FIELDS), None):
            raise ValueError(f"{where}.{unsupported} is not supported; a message has content and tool_calls")
        message: Message = {"role": role, "content": self._content(given.get("content"), f"{where}.content", sources)}
        for key in ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking"):
            if given.get(key) is not None:
                message[key] = _text(given[key], f"{where}.{key}")
        if calls := _list(given.get("tool_calls"), f"{where}.tool_calls"):
            if role != "assistant":
                raise ValueError(f"{where} has tool_calls, which only the assistant makes")
            message["tool_calls"] = [_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)]
        return message

    def _content(self, content: Any, where: str, sources: list[Any]) -> str | list[dict[str, str]]:
        """Adds to `sources` what each image is to be read from."""
        if content is None or isinstance(content, str):
            return _text(content or "", where)
        if not isinstance(content, list | tuple):
            raise ValueError(f"{where} must be text, null or a list of parts, not {_shown(content)}")
        parts = []
        for index, part in enumerate(content):
            part = _mapping(part, place := f"{where}[{index}]")
            if (kind := part.get("type")) in ("text", "refusal"):
                parts.append({"type": "text", "text": _text(part.get(kind), f"{place}.{kind}")})
            elif kind not in ("image_url", "image"):
                raise ValueError(f"{place}.type must be text or image_url, not {_shown(kind)}")
            elif not self._sees:
                raise ValueError(f"{place} is an image, but this model reads only text")
            else:
                source = next((part[key] for key in (kind, "url", "path") if key in part), None)
                sources.append(source.get("url") if isinstance(source, Mapping) else source)
                parts.append({"type": "image"})
        if self._sees and (len(parts) > 1 or parts == [{"type": "image"}]):
            return parts
        return "".join(part["text"] for part in parts)


def _variables(kwargs: Any, source: str) -> dict[str, Any]:
    """Those that the template reads. A warning that named the others would be remembered for every new name."""
    given = {} if kwargs is None else _json(_mapping(kwargs, "chat_template_kwargs"), "chat_template_kwargs")
    known = {name: value for name, value in given.items() if name in _words(source)}
    if len(known) < len(given):
        warn_once("Some chats have chat_template_kwargs that the chat template doesn't read.")
    return known


@lru_cache(maxsize=16)
def _words(source: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", source))


def _tool(tool: Any, where: str) -> dict[str, Any]:
    tool = _mapping(tool, where)
    function = _function(tool, where)
    if function.get("parameters") is not None:
        _mapping(function["parameters"], f"{where}.function.parameters")
    return _json(tool, where)


def _call(call: Any, where: str) -> dict[str, Any]:
    call = _mapping(call, where)
    function, place = _function(call, where), f"{where}.function.arguments"
    if isinstance(arguments := function.get("arguments"), str) and arguments.strip():
        try:
            arguments = strict_json.loads(arguments)
        except ValueError as error:
            raise ValueError(f"{place} is not JSON: {error}") from None
    arguments = {} if arguments is None or arguments == "" else _json(_mapping(arguments, place), place)
    named = {} if call.get("id") is None else {"id": _text(call["id"], f"{where}.id")}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _function(holder: dict[str, Any], where: str) -> dict[str, Any]:
    """Of a tool or a call. Like templates, this takes one that lacks OpenAI's wrapping."""
    if (kind := holder.get("type", "function")) != "function":
        raise ValueError(f"{where}.type must be function, not {_shown(kind)}")
    function = _mapping(holder.get("function", holder), f"{where}.function")
    if not _text(function.get("name"), f"{where}.function.name"):
        raise ValueError(f"{where}.function.name is empty")
    return function


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{where} must be text, not {_shown(value)}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{where} has a lone surrogate, which is not a character") from None
    return value


def _mapping(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{where} must be an object, not {_shown(value)}")
    return dict(value)


def _list(value: Any, where: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple | None):
        raise ValueError(f"{where} must be a list, not {_shown(value)}")
    return value or ()


def _json(value: dict[str, Any], where: str) -> dict[str, Any]:
    try:
        strict_json.dumps(value)
    except ValueError as error:
        raise ValueError(f"{where} is not plain JSON: {error}") from None
    return value


def _shown(value: Any) -> str:
    return ascii(value[:40]) if isinstance(value, str) else "null" if value is None else type(value).__name__
