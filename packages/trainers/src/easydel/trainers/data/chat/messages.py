"""Puts a message into one form, whoever's spelling it has."""

import json
import re
from collections.abc import Sized
from typing import Any

from easydel.infra.base_module.text.template import Message, is_untrained
from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.sources.columns import (
    MESSAGES_AS_TEXT,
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
_MEDIA_KEY = re.compile(r"(input_)?(image|img|video|audio|attachment)s?(_url|_path|_data)?")
_MEDIA_TYPE = re.compile(r".*(video|audio|file|document).*")
_TEXT_TYPES = (None, "text", "input_text", "output_text")


class _Flattened(dict[str, Any]):
    """A message whose content was a list of parts. `parts` are those that became plain text, as the row has them."""

    parts: list[dict[str, Any]]


def refuse_media(holder: dict[str, Any]) -> None:
    """`holder` is a message, or a part of one that is not an image."""
    keys = [str(key) for key, value in holder.items() if not (isinstance(value, Sized) and len(value) == 0)]
    if names := [*filter(_MEDIA_TYPE.fullmatch, [str(holder.get("type"))]), *filter(_MEDIA_KEY.fullmatch, keys)]:
        raise ValueError(
            f"a message holds {listed(names[:1])}, which is media that can't be read; a chat may hold only "
            'text and, for a vision-language model, parts with "type": "image"'
        )


def check_messages(messages: list[Message]) -> None:
    """Refuses, or warns of, what messages hold that no template would be given."""
    for message in messages:
        parts = message.parts if isinstance(message, _Flattened) else []
        for holder in [message, *parts] if parts or len(message) > 2 else ():
            refuse_media(holder)
        if message["role"] == "assistant" and (message.get("train_detail") or any(map(is_untrained, parts))):
            raise ValueError('a reply is trained on whole or not at all; mark all of it with "weight": 0, or none')
        for part in parts:
            if part.get("type") not in _TEXT_TYPES:
                warn_once(f"Parts of the type {listed([part['type']])} in a message's content are taken as its words.")
            for key in part.keys() - {"type", "text"}:
                warn_once(f"{listed([key])} in a part of a message's content is ignored.")


def _text_parts(value: Any) -> list[dict[str, Any]]:
    parts = without_nulls(value if isinstance(value, list) else [value])
    return [part for part in parts if isinstance(part, dict) and "image" not in str(part.get("type"))]


def _content(value: Any) -> Any:
    """Text, or a list of parts if an image is among them."""
    for part in _text_parts(value):
        if "text" not in part:
            refuse_media(part)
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
    message = extra | {"role": role, "content": None if calls and content is None else _content(content)}
    if parts := _text_parts(content):
        message = _Flattened(message)
        message.parts = parts
    return message


def messages_of(value: Any, name: str) -> list[Message]:
    if is_blank(value) or not (turns := objects(value, name)):
        raise ValueError(f"{name!r} is empty")
    return [_message(turn) for turn in turns]


def is_message(row: Columns) -> bool:
    return isinstance(role := row.get("role"), str) and role in _ROLES


def holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return MESSAGES_AS_TEXT.match(value) is not None
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, dict) and ("role" in first or "from" in first)
