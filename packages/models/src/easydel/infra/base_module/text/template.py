"""Renders chats with a model's Jinja template, and finds the assistant's replies in the result."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from easydel.infra.etils.notices import warn_once

Message = dict[str, Any]
Span = tuple[int, int]

# Plain letters and digits, so that they pass through a template's trimming and JSON escaping unchanged.
_OPEN, _CLOSE = "zq7mark{}open", "zq7mark{}shut"
_MARK = re.compile(r"zq7mark(\d+)(open|shut)")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_WORD = re.compile(r"<[^<>]*>|\w+|.", re.DOTALL)
_NOT_FOUND = (
    "the assistant's replies can't be found in the chat template's output; put {% generation %} and "
    "{% endgeneration %} around them in model.chat_template, or set trainer.assistant_only_loss: false"
)


RULES = 2
"""The newest edition of the rules by which rows become ids. A run keeps the edition that it began with."""


class TemplateOptions(NamedTuple):
    kwargs: Mapping[str, Any] = {}
    date: str | None = None  # as YYYY-MM-DD; None is today
    rules: int = RULES


class _Namespace(jinja2.utils.Namespace):
    """Jinja's namespace answers for any attribute, so a template must not plant Python's special names in one."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a template may not set {name!r}")
        super().__setitem__(name, value)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@cache
def _compile(source: str, mark_generation: bool) -> jinja2.Template:
    """The dialect is that of transformers, which takes seconds to import."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **style: json.dumps(
        value, ensure_ascii=ensure_ascii, **style
    )
    sandbox.filters["generation"] = lambda text: _OPEN.format(0) + text + _CLOSE.format(0) if mark_generation else text
    sandbox.globals.update(
        raise_exception=_refuse,
        strftime_now=datetime.now().strftime,
        namespace=_Namespace,
        dict=lambda *args, **kwargs: dict(*args, **kwargs),
    )
    source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endfilter" if tag[2] else "filter generation") + tag[3], source)
    try:
        template = sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template has a syntax error on line {error.lineno}: {error.message}") from None
    template.globals = dict(template.globals)  # Every rendering copies them, which is slow for Jinja's ChainMap.
    return template


class _Frame(NamedTuple):
    """What a template writes around a reply, learnt from one sample chat."""

    lead: str  # from the end of a user's words to the start of the reply
    header: str  # the part of `lead` that opens the assistant's turn
    closer: str  # ends the last turn; may be empty
    ending: re.Pattern[str]  # group 1 matches any end of a turn


class ChatTemplate:
    """`variables` are the tokenizer's named tokens, `added` its indivisible ones and `stops` those that end a reply."""

    def __init__(
        self,
        source: str,
        variables: Mapping[str, str],
        added: Collection[str],
        stops: Collection[str],
        options: TemplateOptions | None = None,
    ):
        self.options = options or TemplateOptions()
        _compile(source, False)
        self.source, self._variables, self._added, self._stops = source, variables, added, stops
        self._tagged = _GENERATION_TAG.search(source) is not None

    @property
    def uses_date(self) -> bool:
        """Whether the text may depend on `options.date`."""
        return "strftime_now" in self.source

    @property
    def end_of_turn(self) -> str:
        try:
            return self._frame.closer
        except ValueError:
            return ""

    def render(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        """The chat as text; with `prompt`, followed by the opening of the assistant's turn."""
        return self._adapt(messages, tools, prompt)[1]

    def render_replies(self, messages: list[Message], tools: Any = None, context: int = 0) -> tuple[str, list[Span]]:
        """The chat as text, and where each reply after the first `context` messages lies, with its end of turn.

        A reply with `"weight": 0`, as in OpenAI's fine-tuning files, is left out too.
        """
        messages, text = self._adapt(messages, tools, False)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        skipped = {n for n, index in enumerate(turns) if index < context or messages[index].get("weight") == 0}
        spans = self._tagged_replies(messages, tools, text) if self._tagged else []
        if not spans or (skipped and len(spans) != len(turns)):
            spans = self._inferred_replies(messages, tools, text, turns)
        return text, [span for n, span in enumerate(spans) if n not in skipped]

    def _run(self, messages: list[Message], tools: Any = None, prompt: bool = False, tags: bool = False) -> str:
        if self._needs_parts:
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        try:
            return _compile(self.source, tags).render(
                self._variables, messages=messages, tools=tools, documents=None, add_generation_prompt=prompt
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"the chat template refuses this chat: {error}") from None

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates for images read only lists of parts, and render a string as nothing."""

        def shows(content: Any) -> bool:
            try:
                messages = [{"role": "user", "content": content}]
                return "zq7" in _compile(self.source, False).render(self._variables, messages=messages)
            except Exception:
                return False

        return not shows("zq7") and shows(as_parts("zq7"))

    def _adapt(self, messages: list[Message], tools: Any, prompt: bool) -> tuple[list[Message], str]:
        """Render the chat as given, unless the template trips over tool calls in the OpenAI spelling."""
        calls = [call.get("function", call) for message in messages for call in message.get("tool_calls", ())]
        if not calls:
            return messages, self._run(messages, tools, prompt)
        if "tool_calls" not in self.source:
            warn_once("The chat template leaves tool calls out. Set model.chat_template to one that renders them.")
        quoted = [json.dumps(c["arguments"], ensure_ascii=False) for c in calls if isinstance(c.get("arguments"), str)]
        decoded = [_with_decoded_arguments(message) for message in messages]
        filled = [[message | {"content": message["content"] or ""} for message in chat] for chat in (messages, decoded)]
        for attempt in (messages, decoded, filled[0]):
            try:
                text = self._run(attempt, tools, prompt)
            except ValueError:
                continue
            if not any(arguments in text for arguments in quoted):  # They would be JSON inside a JSON string.
                return attempt, text
        return filled[1], self._run(filled[1], tools, prompt)

    @cached_property
    def _frame(self) -> _Frame:
        chat = [{"role": role, "content": _OPEN.format(0)} for role in ("user", "assistant") * 2]
        glue = re.split(_OPEN.format(0), self._run(chat), flags=re.IGNORECASE)
        if len(glue) < 5:
            raise ValueError(_NOT_FOUND)
        bare, prompt = (self._run(chat[:1], prompt=flag).rpartition(_OPEN.format(0))[2] for flag in (False, True))
        lead = glue[-4] if prompt == bare else prompt
        middle, last = glue[-3].strip(), glue[-1].strip()
        closer, inner = (max(filter(text.startswith, self._added), key=len, default="") for text in (last, middle))
        closer = closer or last[: shared_length(middle, last)].strip()
        endings = sorted({closer, closer and inner, *self._stops} - {""}, key=lambda text: (-len(text), text))
        either = "|".join(map(re.escape, endings)) or "(?!)"
        header = lead[_agreement(lead, bare, 0) :]
        header = header[: _agreement(header, glue[-4], len(lead) - len(header))]
        return _Frame(lead, header, closer, re.compile(rf"((?:{either})+)(?:\s+(?:{either}))*"))

    def _tagged_replies(self, messages: list[Message], tools: Any, text: str) -> list[Span]:
        """Trust the template's own tags, though authors differ on whether the turn's frame goes inside them."""
        positions = [position for _, _, position in _marks(self._run(messages, tools, tags=True), text)]
        spans = list(zip(positions[::2], positions[1::2], strict=False))
        try:
            frame = self._frame
        except ValueError:
            return spans
        for index, (start, end) in enumerate(spans):
            start += len(frame.header) if text.startswith(frame.header, start) else 0
            if ending := frame.ending.match(text, end) or _last(frame.ending, text, start, end):
                end = end if text[ending.end() : end].strip() else ending.end(1)
            spans[index] = start, end
        return spans

    def _inferred_replies(self, messages: list[Message], tools: Any, text: str, turns: list[int]) -> list[Span]:
        """Replies are what lies between the other speakers' words, less the template's frame.

        One more rendering, with those words marked, locates them all. Comparing renderings of ever longer prefixes
        would take quadratic time, and fail on templates that rewrite earlier turns.
        """
        frame = self._frame
        marked = [_with_marks(message, index) for index, message in enumerate(messages)]
        try:
            found = _marks(self._run(marked, tools), text)
        except ValueError:
            found = []
        opens = {index: position for index, edge, position in reversed(found) if edge == "open"}
        shuts = {index: position for index, edge, position in found if edge == "shut"}
        opens[len(messages)] = len(text)
        leads = {} if tools else {"user": frame.lead}

        spans, end = [], 0
        for turn in turns:
            speaker = messages[turn - 1]["role"] if turn else "assistant"
            if speaker == "assistant":
                start = text.find(frame.header, end) + len(frame.header)
                if start < end + len(frame.header):
                    raise ValueError(_NOT_FOUND)
            elif turn - 1 in shuts:
                if speaker not in leads:
                    leads[speaker] = _MARK.split(self._run(marked[:turn], tools, prompt=True))[-1]
                start = _past_space(text, shuts[turn - 1]) if leads[speaker].strip() else shuts[turn - 1]
                start += _agreement(leads[speaker].lstrip(), text, start)
            else:
                start = _prefix_length(self._run(messages[:turn], tools, prompt=True), text)
            limit = opens.get(turn + 1)
            ending = frame.ending.search(text, start) if limit is None else _last(frame.ending, text, start, limit)
            if ending and (limit is not None or frame.closer):
                end = ending.end(1)
            else:
                end = _prefix_length(self._run(messages[: turn + 1], tools).rstrip(), text)
            spans.append((start, max(start, end)))
        return spans


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the start that both have."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _with_decoded_arguments(message: Message) -> Message:
    def decode(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": decode(call["function"])}
        try:
            return call | {"arguments": json.loads(call["arguments"])}
        except (KeyError, TypeError, ValueError):
            return call

    return message | {"tool_calls": list(map(decode, message["tool_calls"]))} if "tool_calls" in message else message


def _with_marks(message: Message, index: int) -> Message:
    """Marks go inside any outer white space, which a template may trim."""

    def mark(text: str) -> str:
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        return text[:start] + _OPEN.format(index) + text[start:end] + _CLOSE.format(index) + text[max(start, end) :]

    content = message["content"]
    if message["role"] == "assistant" or (message["role"] == "system" and index == 0):
        return message
    if isinstance(content, str):
        return message | {"content": mark(content)}
    if isinstance(content, list) and content and "text" in content[-1]:
        return message | {
            "content": [part | {"text": mark(part["text"])} if "text" in part else part for part in content]
        }
    return message


def _marks(marked: str, text: str) -> list[tuple[int, str, int]]:
    """Each mark's message, edge, and position in `text`; none if marking changed anything else."""
    parts = _MARK.split(marked)
    if "".join(parts[::3]) != text:
        return []
    return list(zip(map(int, parts[1::3]), parts[2::3], accumulate(map(len, parts[::3])), strict=False))


def _agreement(lead: str, text: str, position: int) -> int:
    """How far `text` goes on from `position` as `lead` does, in whole words and tags."""
    if text.startswith(lead, position):
        return len(lead)
    end = position
    for word in _WORD.findall(lead):
        if not text.startswith(word, end):
            break
        end += len(word)
    return end - position


def _past_space(text: str, position: int) -> int:
    while text[position : position + 1].isspace():
        position += 1
    return position


def _last(pattern: re.Pattern[str], text: str, start: int, end: int) -> re.Match[str] | None:
    return max(pattern.finditer(text, start, end), key=re.Match.start, default=None)


def _prefix_length(prefix: str, text: str) -> int:
    if not text.startswith(prefix):
        raise ValueError(_NOT_FOUND)
    return len(prefix)
