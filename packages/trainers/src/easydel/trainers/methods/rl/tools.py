"""The functions that a model may call while it is sampled, and the tokens that give it their results."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from easydel.inference.parsers import Content, Reasoning, ToolCall, reply_format
from easydel.infra.base_module.text.template import ChatTemplate
from easydel.infra.factory.hub import Json
from easydel.trainers.data import Tokenizer
from easydel.trainers.data.chat.conversations import Chat, prompt_of
from easydel.trainers.data.chat.passages import template_for
from easydel.trainers.data.kinds.markup import Markup
from easydel.trainers.importing import imported
from easydel.trainers.methods.rl.awaiting import settled

_MARK = "the0argument"
_FAILURES = (Exception, SystemExit)  # A tool that runs the model's code, or parses its arguments, may exit.
_CURE = "Set model.chat_template to one that has tools."


class Tools:
    def __init__(self, functions: Sequence[Callable[..., Any] | str], tokenizer: Tokenizer) -> None:
        found = [imported(one, "trainer.tools") if isinstance(one, str) else one for one in functions]
        self._schemas = [_schema(function) for function in found]
        self._functions = {schema["function"]["name"]: one for schema, one in zip(self._schemas, found, strict=True)}
        if len(self._functions) < len(found):
            raise ValueError("trainer.tools has two functions of one name, which the model couldn't tell apart.")
        self._tokenizer, self._format, self._markup = tokenizer, reply_format(tokenizer), Markup(tokenizer)
        if not tokenizer.has_template or self._format.name == "plain":
            raise ValueError(f"trainer.tools needs a chat template that writes tool calls, and this has none. {_CURE}")
        added = tokenizer.backend.get_added_tokens_decoder().values()
        self._control = _any_of([token.content for token in added if token.special])
        self._ends = _any_of([tokenizer.decode([end], skip_special_tokens=False) for end in tokenizer.stop_ids])

        row, name = {"prompt": "?"}, next(iter(self._functions))
        if name not in tokenizer.decode(listing := self.prompt(row)):
            raise ValueError(f"The chat template doesn't show the model its tools. {_CURE}")
        if _MARK[::-1] not in tokenizer.decode(self.answer(row, [_result(_call(name, {}), _MARK[::-1])])):
            raise ValueError(f"The chat template leaves out a tool's result. {_CURE}")
        self.overhead = max(0, len(listing) - len(tokenizer.encode_prompt("?")))  # tokens that a prompt gains

    def prompt(self, row: Json) -> list[int]:
        """The row's prompt with the tools listed, in place of any that the row has."""
        chat, template = self._chat(row)
        return self._encoded(template.render_prompt(chat.messages, self._schemas))

    def reply(self, prompt: Sequence[int], ids: Sequence[int]) -> Json:
        """What the model wrote, as a message."""
        opening, text = (self._tokenizer.decode(part, skip_special_tokens=False) for part in (prompt[-16:], ids))
        parser = self._format.parser(opening, self._schemas)
        pieces = parser.feed(text) + parser.finish()
        content, thought = (
            "".join(one.text for one in pieces if isinstance(one, kind)) for kind in (Content, Reasoning)
        )
        calls = [_call(one.name, json.loads(one.arguments)) for one in pieces if isinstance(one, ToolCall)]
        fields = {"reasoning_content": thought, "tool_calls": calls}
        return {"role": "assistant", "content": content} | {key: value for key, value in fields.items() if value}

    def run(self, replies: Sequence[Json]) -> list[list[tuple[Json, bool]]]:
        """For each call of each reply, its result as a message and whether it failed. Async tools run together."""
        calls = [call for reply in replies for call in reply["tool_calls"]]
        outcomes = iter(settled([self._attempt(**call["function"]) for call in calls]))
        return [[self._message(call, next(outcomes)) for call in reply["tool_calls"]] for reply in replies]

    def answer(self, row: Json, results: Sequence[Json]) -> list[int]:
        """What the template puts between the end of a turn that calls tools and the start of the next reply.

        It is cut from a short chat, since the model's own tokens must stay as it drew them.
        """
        asking = {"role": "assistant", "content": "", "tool_calls": [_call(results[0]["name"], {"a": _MARK})]}
        chat: list[Json] = [{"role": "user", "content": "?"}, asking, *results]
        text = self._chat(row)[1].render(chat, self._schemas, prompt=True)
        if _MARK not in text or not (end := self._ends.search(text, text.index(_MARK))):
            raise ValueError(f"The chat template leaves out a tool call, or the token that ends its turn. {_CURE}")
        return self._encoded(text[end.end() :])

    def _chat(self, row: Json) -> tuple[Chat, ChatTemplate]:
        if isinstance(row["prompt"], str) and self._markup.is_rendered(row["prompt"]):
            raise ValueError("trainer.tools can't be listed in a prompt that is already rendered: give its messages.")
        chat = prompt_of({key: row.get(key) for key in ("prompt", "system", "system_prompt", "chat_template_kwargs")})
        assert chat is not None
        return chat, template_for(self._tokenizer, chat._replace(tools=self._schemas))

    def _encoded(self, text: str) -> list[int]:
        return self._tokenizer.backend.encode(text, add_special_tokens=False).ids

    def _attempt(self, name: str, arguments: Json) -> Any:
        try:
            if name not in self._functions:
                raise LookupError(f"there is no tool {name}")
            result = self._functions[name](**arguments)
        except _FAILURES as error:
            return error
        return _caught(result) if inspect.isawaitable(result) else result

    def _message(self, call: Json, outcome: Any) -> tuple[Json, bool]:
        failed = isinstance(outcome, _FAILURES)
        text = str({"error": f"{type(outcome).__name__}: {outcome}"} if failed else outcome)
        # A result stays text: it can't end a turn or open one.
        text = self._control.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)
        return _result(call, text.encode(errors="replace").decode()), failed


async def _caught(awaitable: Any) -> Any:
    try:
        return await awaitable
    except _FAILURES as error:
        return error


def _call(name: str, arguments: Json) -> Json:
    """Mistral's templates want an id of nine characters."""
    return {"id": "call00000", "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(call: Json, text: str) -> Json:
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": text}


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")


def _schema(function: Any) -> Json:
    from transformers.utils import chat_template_utils as reader  # It takes a second to import.

    if not inspect.isroutine(function):
        raise ValueError(f"trainer.tools: {function!r} is not a function.")
    try:
        return reader.get_json_schema(function)
    except (reader.DocstringParsingException, reader.TypeHintParsingException) as error:
        needs = "type hints, and a docstring that describes each argument under `Args:`"
        raise ValueError(f"trainer.tools: {function.__name__} needs {needs}. {error}") from None
