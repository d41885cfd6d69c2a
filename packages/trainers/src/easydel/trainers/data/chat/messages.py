"""Puts a message into one form, whoever's spelling it has."""

import json
import re
from typing import Any

from easydel.infra.base_module.text.template import Message
from easydel.trainers.data.sources.columns import (
    Columns,
    as_text,
    column_name,
    is_blank,
    listed,
    objects,
    without_nulls,
)

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}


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
            raise ValueError(f"a message needs role and content, or from and value, but has {listed(turn)}")
        raise ValueError(f"the role {speaker!r} is unknown; use system, user, assistant or tool")
    if len(turn) == 2 and isinstance(content, str) and speaker != "function_call":
        return {"role": role, "content": content}

    extra = {key: value for key, value in turn.items() if key not in ("from", "value") and value is not None}
    calls = extra.pop("tool_calls", None) or extra.pop("function_call", None)
    if speaker == "function_call":
        calls, content = content, ""
    if calls:
        calls = objects(calls, "tool_calls")
        extra["tool_calls"] = [call if "function" in call else {"type": "function", "function": call} for call in calls]
        if not all(isinstance(call["function"], dict) and "name" in call["function"] for call in extra["tool_calls"]):
            raise ValueError("a tool call needs a name")
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return extra | {"role": role, "content": None if calls and content is None else _content(content)}


def messages_of(value: Any, name: str) -> list[Message]:
    if is_blank(value) or not (turns := objects(value, name)):
        raise ValueError(f"{name!r} is empty")
    return [_message(turn) for turn in turns]


def is_message(row: Columns) -> bool:
    return isinstance(role := row.get("role"), str) and role in _ROLES


def holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return re.match(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", value) is not None
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, dict) and ("role" in first or "from" in first)
