"""LLaMA-Factory's newer rows, which edition 3 of the data rules is the first to read."""

from collections.abc import Mapping
from typing import Any

from easydel.trainers.data.chat.messages import holds_messages, refuse_media
from easydel.trainers.data.sources.columns import SIDES, Columns, as_text, is_blank, objects, without_nulls


def with_sides(row: Columns) -> Columns:
    """`chosen_messages` and `rejected_messages` stand for a pair that the row lacks."""
    if "chosen_messages" in row and "rejected_messages" in row and all(is_blank(row.get(side)) for side in SIDES):
        return row | {side: row[f"{side}_messages"] for side in SIDES}
    return row


def with_usual_parts(values: Any) -> Any:
    """A row in which no message has a part written as {type, value}."""
    return {name: _cell(value) for name, value in values.items()} if isinstance(values, Mapping) else values


def _cell(value: Any) -> Any:
    if not holds_messages(value) or (isinstance(value, str) and "value" not in value):
        return value
    try:
        turns = objects(value, "messages")
    except ValueError:
        return value  # Whatever reads it will say why.
    return [_turn(turn) if _has_valued(turn) else turn for turn in turns] if any(map(_has_valued, turns)) else value


def _has_valued(turn: dict[str, Any]) -> bool:
    return isinstance(parts := turn.get("content"), list) and any(map(_is_valued, parts))


def _is_valued(part: Any) -> bool:
    return isinstance(part, dict) and part.get("text") is None and None not in (part.get("type"), part.get("value"))


def _turn(turn: dict[str, Any]) -> dict[str, Any]:
    """Reasoning and calls are among the parts, and become fields."""
    content, reasoning, calls = [], [], []
    for part in turn["content"]:
        if not _is_valued(part):
            content.append(part)
        elif part["type"] == "reasoning":
            reasoning.append(as_text(part["value"], "reasoning"))
        elif part["type"] == "tool_call":
            calls += objects(part["value"], "tool_call")
        else:
            rest = {key: value for key, value in part.items() if key != "value"}
            if "image" not in str(part["type"]):
                refuse_media(without_nulls(rest))
            content.append(rest | {"image" if "image" in str(part["type"]) else "text": part["value"]})
    turn = turn | {"content": content or ""}
    if reasoning:
        turn["reasoning_content"] = (turn.get("reasoning_content") or "") + "".join(reasoning)
    if calls:
        turn["tool_calls"] = [*objects(turn.get("tool_calls") or [], "tool_calls"), *calls]
    return turn
