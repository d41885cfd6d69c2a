"""Renders a chat, in the spelling of tool calls and reasoning that its template understands."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from itertools import count, product
from typing import Any, NamedTuple

from easydel.infra.etils.notices import warn_once

from . import sandbox
from .marks import CLOSE, OPEN, Message, shown

REASONING = ("reasoning_content", "thinking", "reasoning")
_TAG = re.compile(r"</?[\w:|]+>|\[/?[A-Z]+\]")
# Inside a tag, this hides it from the template. The rendered text is without it.
_HIDDEN = "zq7hide"
_EMPTY_THOUGHT = re.compile(rf"(?:<think>\s*)?</think>\s*(?=(?:{OPEN.format(0)})?<{_HIDDEN}think>)")
_AROUND = OPEN.format(0), CLOSE.format(0)

Probe = tuple[list[Message], bool]  # a chat, and whether its {% generation %} tags are marked


class Rendering(NamedTuple):
    messages: list[Message]  # as the template was given them
    text: str
    lost_calls: Collection[int] = ()  # the messages with a call whose name or arguments the template doesn't write
    probed: str | None = None  # the text of `adapt`'s probe, where it could be had in the same request


class Renderer:
    def __init__(self, source: str, variables: Mapping[str, Any], date: str | None, rules: int):
        self.source, self.variables, self.date, self.rules = source, variables, date, rules

    def run(self, messages: list[Message], tools: Any = None, prompt: bool = False, tags: bool = False) -> str:
        """The chat exactly as given. With `tags`, marks stand where the template has `{% generation %}` tags."""
        return self._run([(messages, tags)], tools, prompt, self._needs_parts)[0]

    def _run(self, chats: list[Probe], tools: Any, prompt: bool, parts: bool) -> list[str]:
        shared = {"documents": None, **self.variables, "add_generation_prompt": prompt}
        shared["tools"] = tools or shared.get("tools", tools)
        renderings = []
        for messages, tags in chats:
            if parts:
                messages = [m | {"content": as_parts(m["content"])} if "content" in m else m for m in messages]
            renderings.append(shared | {"messages": messages, "_around_generation": _AROUND if tags else ("", "")})
        texts = sandbox.run(self.source, renderings, self.date)
        return [_revealed(text) if self.rules > 1 and _HIDDEN in text else text for text in texts]

    def attempt(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        """As `run`, but empty if the template refuses."""
        try:
            return self.run(messages, tools, prompt)
        except ValueError:
            return ""

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates for images read only lists of parts, and render a string as nothing."""

        def shows(content: Any) -> bool:
            try:
                return "zq7" in self._run([([{"role": "user", "content": content}], False)], None, False, False)[0]
            except ValueError:
                return False

        return not shows("zq7") and shows(as_parts("zq7"))

    def adapt(
        self,
        messages: list[Message],
        tools: Any,
        prompt: bool = False,
        whole: int | None = None,
        closer: str = "",
        probe: Callable[[list[Message]], Probe] | None = None,
    ) -> Rendering:
        """The reply numbered `whole` keeps its reasoning, and each call keeps the `closer` that ends its turn."""
        if self.rules > 1:
            messages = list(map(_with_reasoning_aliases, messages))
        if not any(message.get("tool_calls") for message in messages):
            chats = [(messages, False), *([probe(messages)] if probe else [])]
            text, *probed = self._run(chats, tools, prompt, self._needs_parts)
            made = Rendering(messages, text, (), *probed)
        elif self.rules > 1:
            made = self._with_calls(messages, tools, prompt, closer)
        else:
            made = self._with_calls_of_edition_1(messages, tools, prompt)
        if self.rules > 1 and whole is not None and (reply := self._restored(made.messages, tools, whole)):
            messages = [*made.messages[:whole], reply, *made.messages[whole + 1 :]]
            return Rendering(messages, self.run(messages, tools, prompt), made.lost_calls)
        return made

    def _with_calls(self, messages: list[Message], tools: Any, prompt: bool, closer: str) -> Rendering:
        """The first spelling in which the template writes every call; failing that, the first that it accepts."""
        strings = [call["arguments"] for call in calls_of(messages) if isinstance(call.get("arguments"), str)]
        garbled = [form for text in strings for form in (json.dumps(text, ensure_ascii=False), "{" + text + "}")]
        accepted, refusal = [], ValueError()
        for chat in _spellings(messages):
            filled = [message | {"content": message.get("content") or ""} for message in chat]
            try:
                text = self.run(chat, tools, prompt)
            except ValueError as error:
                refusal = error if chat == filled else refusal
                continue
            if closer and chat != filled and text.count(closer) < self.attempt(filled, tools, prompt).count(closer):
                continue  # Some templates forget to end a turn that has no content.
            made, is_garbled = Rendering(chat, text, self._lost_calls(chat, tools)), any(g in text for g in garbled)
            if not is_garbled and not made.lost_calls:
                return made
            accepted.append((is_garbled, made))
        if not accepted:
            raise refusal
        return min(accepted, key=lambda one: one[0])[1]

    def _lost_calls(self, messages: list[Message], tools: Any) -> set[int]:
        owners: list[int] = []

        def mark(index: int) -> str:
            owners.append(index)
            return OPEN.format(len(owners) - 1)

        def marked(call: dict[str, Any], index: int) -> dict[str, Any]:
            call, arguments = call | {"name": f"{call.get('name')}{mark(index)}"}, _decoded(call).get("arguments")
            if not isinstance(arguments, dict):
                return call
            arguments = arguments | {"zq7": mark(index)}
            return call | {"arguments": json.dumps(arguments) if isinstance(call["arguments"], str) else arguments}

        chat = [_map_calls(message, lambda call, n=n: marked(call, n)) for n, message in enumerate(messages)]
        seen = shown(text) if (text := self.attempt(chat, tools)) else range(len(owners))
        return {index for number, index in enumerate(owners) if number not in seen}

    def _with_calls_of_edition_1(self, messages: list[Message], tools: Any, prompt: bool) -> Rendering:
        if "tool_calls" not in self.source:
            warn_once("The chat template leaves tool calls out. Set model.chat_template to one that renders them.")
        strings = [call["arguments"] for call in calls_of(messages) if isinstance(call.get("arguments"), str)]
        decoded = [_map_calls(message, _decoded) for message in messages]
        filled = [[message | {"content": message["content"] or ""} for message in chat] for chat in (messages, decoded)]
        for chat in (messages, decoded, filled[0]):
            text = self.attempt(chat, tools, prompt)
            if text and not any(json.dumps(arguments, ensure_ascii=False) in text for arguments in strings):
                return Rendering(chat, text)
        return Rendering(filled[1], self.run(filled[1], tools, prompt))

    @cached_property
    def _own_tags(self) -> re.Pattern[str]:
        """The tags that the template may cut a reply at, such as `</think>`."""
        tags = set(_TAG.findall(self.source))
        tags |= {"<think>"} if "</think>" in tags else set()
        return re.compile("({})".format("|".join(map(re.escape, sorted(tags))) or "(?!)"))

    def with_word_marks(self, message: Message, numbers: Iterator[int]) -> Message:
        """A mark ends the message's reasoning, and each stretch of its words between the template's own tags."""

        def mark(text: str) -> str:
            end = len(text.rstrip())
            return text[:end] + OPEN.format(next(numbers)) + text[end:] if end else text

        def mark_pieces(text: str) -> str:
            return "".join(piece if n % 2 else mark(piece) for n, piece in enumerate(self._own_tags.split(text)))

        thought = message.get(REASONING[0])
        marked = dict.fromkeys(REASONING, mark(thought)) if isinstance(thought, str) else {}
        return _map_text(message, mark_pieces) | {key: text for key, text in marked.items() if key in message}

    def _restored(self, messages: list[Message], tools: Any, index: int) -> Message | None:
        """Templates drop the reasoning of past replies, and some take the reply that is to be learnt for a past one."""
        reply = messages[index]
        thought, words = reply.get(REASONING[0]), text_of(reply)
        thought = thought.strip() if isinstance(thought, str) else ""
        if not thought and not self._own_tags.search(words):
            return None
        probe = [*messages[:index], self.with_word_marks(reply, numbers := count()), *messages[index + 1 :]]
        text, total = self.attempt(probe, tools), next(numbers)
        if not text or not (lost := set(range(total)) - shown(text)):
            return None
        if thought and 0 in lost and "</think>" in self.source and "</think>" not in words:
            reply = {key: value for key, value in reply.items() if key not in REASONING}
            content, block = reply.get("content") or "", f"<think>\n{thought}\n</think>\n\n"
            reply["content"] = as_parts(block) + content if isinstance(content, list) else block + content
        return _map_text(reply, lambda text: self._own_tags.sub(lambda tag: tag[0][0] + _HIDDEN + tag[0][1:], text))


def _revealed(text: str) -> str:
    return _EMPTY_THOUGHT.sub("", text).replace("<" + _HIDDEN, "<").replace("[" + _HIDDEN, "[")


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def calls_of(messages: list[Message]) -> list[dict[str, Any]]:
    return [call.get("function", call) for message in messages for call in message.get("tool_calls") or ()]


def _map_text(message: Message, change: Callable[[str], str]) -> Message:
    content = message.get("content")
    if isinstance(content, list):
        return message | {"content": [p | {"text": change(p["text"])} if "text" in p else p for p in content]}
    return message | {"content": change(content)} if isinstance(content, str) else message


def _map_calls(message: Message, change: Callable[..., dict[str, Any]]) -> Message:
    calls = message.get("tool_calls") or ()
    calls = [call | {"function": change(call["function"])} if "function" in call else change(call) for call in calls]
    return message | {"tool_calls": calls} if calls else message


def _decoded(call: dict[str, Any]) -> dict[str, Any]:
    try:
        return call | {"arguments": json.loads(call["arguments"])}
    except (KeyError, TypeError, ValueError):
        return call


def _encoded(call: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(call.get("arguments"), dict):
        return call
    return call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False, default=str)}


def _spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """Templates want arguments as an object or as JSON, and a call's lack of words as no key, as "" or as null.

    Null comes last, since some templates print it as "None".
    """
    given = [{key: value for key, value in message.items() if value is not None} for message in messages]
    tried = []
    blanks: list[Message] = [{}, {"content": ""}, {"content": None}]
    changes: list[Callable[..., dict[str, Any]]] = [dict, _decoded, _encoded]
    for blank, change in product(blanks, changes):
        chat = [
            _map_calls(m if m.get("content") else m | (blank if m.get("tool_calls") else {"content": ""}), change)
            for m in given
        ]
        if chat not in tried:
            tried.append(chat)
            yield chat


def _with_reasoning_aliases(message: Message) -> Message:
    """As in transformers, reasoning reaches a template under the two names that most of them read."""
    if len(message) > 2 and (given := [message[key] for key in REASONING if message.get(key) is not None]):
        return {"thinking": given[0], **message, "reasoning_content": given[0]}
    return message
