"""Recognises what a row holds, from its column names, and puts chats into one form."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from easydel.infra.base_module.text.template import Message, shared_length

Columns = dict[str, Any]

# Where a row has several columns of one group, the first one wins.
CHAT = ("messages", "conversations", "conversation")
PROMPT = ("prompt", "instruction", "question", "problem", "query", "input")
REPLY = ("completion", "output", "answer", "response", "solution", "target")
TEXT = ("text", "content", "sentence", "caption", "transcription", "transcript")
LABEL = ("label", "labels")
IMAGE = ("image", "images", "img", "image_path", "file_name")
AUDIO = ("audio", "audio_path", "file_name", "path")
MASK = ("loss_mask", "completion_mask", "assistant_masks")
# The columns that follow a prompt's own text, where they aren't just `input` and `context`.
_DETAILS = {"prompt": ("input",), "instruction": ("input", "context", "question")}
_OPTIONAL = ("system", "system_prompt", "input", "context", "history", "tools", "language")
KNOWN_COLUMNS = frozenset(
    (*CHAT, *PROMPT, *REPLY, *TEXT, *LABEL, *IMAGE, *AUDIO, *MASK, *_OPTIONAL, "chosen", "rejected", "input_ids")
)

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s+\{""", re.DOTALL)


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    context: int = 0  # how many of the first messages are only a prompt, whoever wrote them
    joint: str | None = None  # what joins the messages where there is no chat template; None if nothing can


@lru_cache(maxsize=4096)
def column_name(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip(" \t\r\n\xa0\ufeff\u200b").lower())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def columns_of(values: Any, renames: Mapping[str, str]) -> Columns:
    """A row under its canonical column names. `renames` may give each pair as old: new or as new: old."""
    if isinstance(values, ValueError):
        raise values
    if isinstance(values, str):
        values = {"text": values}
    if not isinstance(values, dict | Mapping):
        raise ValueError(f"a row must be an object with named columns, not {_describe(values)}")
    row = {column_name(name): value for name, value in values.items()}
    moved = {}
    for old, new in renames.items():
        if old in KNOWN_COLUMNS and new in row and (old not in row or new not in KNOWN_COLUMNS):
            old, new = new, old
        if old in row:
            moved[new] = row.pop(old)
        elif new not in row and new not in _OPTIONAL and old not in _OPTIONAL:
            raise ValueError(f"format_fields renames {old!r}, but the row's columns are {_listed(values)}")
    # A renamed column is the user's choice, and must not lose to another column of its group.
    for group in (CHAT, PROMPT[:-1], REPLY, TEXT) if moved else ():
        if any(name in moved for name in group):
            row = {name: value for name, value in row.items() if name not in group}
    return row | moved if moved else row


def find(row: Columns, names: Iterable[str]) -> str | None:
    """The first of `names` that the row has a value for, else the first that it has at all."""
    empty = None
    for name in names:
        if name in row:
            if not is_blank(row[name]):
                return name
            empty = empty or name
    return empty


def unknown_columns(row: Columns, accepted: str) -> ValueError:
    return ValueError(
        f"found the columns {_listed(row)}, but this kind of training needs {accepted}; "
        "name your own columns with format_fields or content_field"
    )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in names) or "(none)"


def _describe(value: Any) -> str:
    return "null" if value is None else f"{type(value).__name__} {str(value)[:40]!r}"


def structured(value: Any, name: str) -> Any:
    """A list or an object, which a table's cell holds as JSON, or as pandas prints a list of dicts."""
    if isinstance(value, str):
        try:
            if re.match(r"\s*\[\s*\{\s*'", value):
                # An array of dicts is printed with no commas between them.
                return ast.literal_eval(_STRING_OR_GAP.sub(lambda match: match[1] or "}, {", value.strip()))
            return json.loads(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise ValueError(f"{name!r} must be a list or hold one as JSON, not {_describe(value)}") from None
    return value.tolist() if hasattr(value, "tolist") else value


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if is_blank(value):
        raise ValueError(f"{name!r} is missing")
    if isinstance(value, list | tuple):
        # These may be alternative answers, words, or a whole column, and none of those can be run together.
        if len(value) > 1 and not any(isinstance(part, dict) for part in value):
            raise ValueError(f"{name!r} must be one text, not a list of {len(value)} values; join them or choose one")
        return "".join(as_text(part, name) for part in value)
    if isinstance(value, dict) and value.get("text") is not None:
        return as_text(value["text"], name)
    if isinstance(value, dict) and "image" in str(value.get("type")):
        raise ValueError(f"{name!r} holds an image, which this model can't read")
    if isinstance(value, dict | bytes):
        raise ValueError(f"{name!r} must be text, not {_describe(value)}")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column every key that any of them has, with null where it had none."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return [without_nulls(item) for item in value] if nested else value


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = structured(value, name)
    objects = [structured(item, name) for item in (value if isinstance(value, list | tuple) else [value])]
    if not all(isinstance(item, dict) for item in objects):
        raise ValueError(f"{name!r} must be a list of objects, not {_describe(value)}")
    return objects


def _content(value: Any) -> Any:
    """Text, or a list of parts if an image is among them."""
    if isinstance(value, list):
        parts = [part if isinstance(part, dict) else {"type": "text", "text": part} for part in without_nulls(value)]
        if any("image" in str(part.get("type")) for part in parts):
            return [
                p if "image" in str(p.get("type")) else {"type": "text", "text": as_text(p, "content")} for p in parts
            ]
        value = parts
    return as_text(value, "content")


def _message(turn: dict[str, Any]) -> Message:
    speaker, content = turn.get("role") or turn.get("from"), turn.get("content", turn.get("value"))
    role = _ROLES.get(speaker := column_name(str(speaker)))
    if role is None:
        if "role" not in turn and "from" not in turn:
            raise ValueError(f"a message needs role and content, or from and value, but has {_listed(turn)}")
        raise ValueError(f"the role {speaker!r} is unknown; use system, user, assistant or tool")
    if len(turn) == 2 and isinstance(content, str) and speaker != "function_call":
        return {"role": role, "content": content}

    extra = {key: value for key, value in turn.items() if key not in ("from", "value") and value is not None}
    calls = extra.pop("tool_calls", None) or extra.pop("function_call", None)
    if speaker == "function_call":
        calls, content = content, ""
    if calls:
        calls = _objects(calls, "tool_calls")
        extra["tool_calls"] = [call if "function" in call else {"type": "function", "function": call} for call in calls]
        if not all(isinstance(call["function"], dict) and "name" in call["function"] for call in extra["tool_calls"]):
            raise ValueError("a tool call needs a name")
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return extra | {"role": role, "content": None if calls and content is None else _content(content)}


def _messages(value: Any, name: str) -> list[Message]:
    if is_blank(value) or not (turns := _objects(value, name)):
        raise ValueError(f"{name!r} is empty")
    return [_message(turn) for turn in turns]


def is_message(row: Columns) -> bool:
    return isinstance(role := row.get("role"), str) and role in _ROLES


def holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return re.match(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", value) is not None
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, dict) and ("role" in first or "from" in first)


def _turns(row: Columns, name: str, role: str) -> list[Message]:
    """A column that is either one speaker's words or a list of messages."""
    if holds_messages(row[name]):
        return _messages(row[name], name)
    return [{"role": role, "content": as_text(row[name], name)}]


def _filled(row: Columns, name: str) -> str:
    if is_blank(row[name]):
        raise ValueError(f"{name!r} is empty")
    return name


def _chat(row: Columns, messages: list[Message], joint: str | None = None) -> Chat:
    """Add the row's system prompt and tools."""
    system = row.get("system") or row.get("system_prompt")
    if not is_blank(system) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": as_text(system, "system")}, *messages]
    tools = None if is_blank(row.get("tools")) else _objects(row["tools"], "tools")
    if tools and "conversations" in row:  # ShareGPT lists bare functions.
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return Chat(messages, tools or None, 0, joint)


def prompt_of(row: Columns) -> Chat | None:
    """The prompt column as a chat that awaits a reply."""
    if not (name := find(row, PROMPT)):
        return None
    messages = _turns(row, _filled(row, name), "user")
    if holds_messages(row[name]):
        return _chat(row, messages)
    for detail in _DETAILS.get(name, ("input", "context")):
        if detail != name and not is_blank(row.get(detail)):
            text = as_text(row[detail], detail)
            if name != "prompt" or text not in messages[0]["content"]:  # A prompt may be built from the other columns.
                messages[0]["content"] += "\n\n" + text
    history = [] if is_blank(row.get("history")) else structured(row["history"], "history")
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise ValueError("'history' must be a list of [prompt, reply] pairs")
    earlier = [
        {"role": role, "content": as_text(text, "history")}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    # A completion continues its prompt; an answer starts a new line.
    return _chat(row, earlier + messages, "" if name == "prompt" else "\n")


def _answered(prompt: Chat, reply: list[Message]) -> Chat:
    return Chat(prompt.messages + reply, prompt.tools, len(prompt.messages), prompt.joint)


def chat_of(row: Columns) -> Chat | None:
    """A whole conversation: a column of messages, or a prompt with its reply."""
    name = find(row, CHAT)
    if name and not is_blank(row[name]):
        chat, reply = _chat(row, _messages(row[name], name)), find(row, ("completion", "response"))
        if reply and not is_blank(row[reply]) and chat.messages[-1]["role"] != "assistant":
            return _answered(chat, _turns(row, reply, "assistant"))
        return chat
    reply, text = find(row, REPLY), find(row, TEXT)
    # A table that mixes shapes leaves the other shapes' columns empty.
    if text and not is_blank(row[text]) and all(is_blank(row.get(column)) for column in (*PROMPT, *REPLY)):
        return None
    if reply and (prompt := prompt_of(row)):
        return _answered(prompt, _turns(row, _filled(row, reply), "assistant"))
    if name:
        raise ValueError(f"{name!r} is empty")
    return None


def pair_of(row: Columns) -> tuple[Chat, Chat] | None:
    """The chosen and the rejected conversation, which share their first `context` messages."""
    if "chosen" not in row or "rejected" not in row:
        return None
    chosen, rejected = (_turns(row, name, "assistant") for name in ("chosen", "rejected"))
    prompt: Chat | None
    if chosen[0]["role"] != "assistant":  # Each side repeats the prompt.
        shared = shared_length(chosen[:-1], rejected[:-1])
        if not shared:
            raise ValueError("'chosen' and 'rejected' must begin with the same prompt")
        prompt, chosen, rejected = _chat(row, chosen[:shared]), chosen[shared:], rejected[shared:]
    elif (name := find(row, CHAT)) and not is_blank(row[name]):
        prompt = _chat(row, _messages(row[name], name))
    else:
        prompt = prompt_of(row)
    return (_answered(prompt, chosen), _answered(prompt, rejected)) if prompt else None


def bare_pair_of(row: Columns) -> tuple[str, str, str] | None:
    """Two whole texts with no prompt column, as (the words they begin with, the rest of each)."""
    if "chosen" not in row or "rejected" not in row or holds_messages(row["chosen"]):
        return None
    chosen, rejected = (as_text(row[_filled(row, name)], name) for name in ("chosen", "rejected"))
    shared = chosen[: shared_length(chosen, rejected)]
    cut = max(shared.rfind(" "), shared.rfind("\n") + 1, 0)
    return shared[:cut], chosen[cut:], rejected[cut:]
