"""Calls that `tool_choice` demands. The reply is held to a JSON Schema, so this works in any model's format."""

from collections.abc import Sequence
from typing import Any

from ..parsers import Content, Piece, ToolCall, strict_json
from ..parsers.calls import MISTRAL
from .schema import Function

_NO_ARGUMENTS = {"additionalProperties": False}


def calls_schema(functions: Sequence[Function], several: bool) -> dict[str, Any]:
    """Of one call of any of `functions`, or of a list of such calls."""
    call = {"anyOf": [_call_schema(function, index) for index, function in enumerate(functions)]}
    return {"type": "array", "items": call, "minItems": 1} if several else call


def _call_schema(function: Function, index: int) -> dict[str, Any]:
    # With an id of its own, the schema is still the root of its references, such as "#/$defs/Address".
    arguments = {"$id": f"urn:tool:{index}", **(function.parameters or _NO_ARGUMENTS), "type": "object"}
    properties = {"name": {"const": function.name}, "arguments": arguments}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


class ForcedParser:
    """Reads a reply that followed a schema, and so has none of its model's own markers."""

    def __init__(self, calls: bool):
        self._calls = calls
        self._held: list[str] = []

    def feed(self, text: str) -> list[Piece]:
        if not self._calls:
            return [Content(text)]
        self._held.append(text)
        return []

    def finish(self) -> list[Piece]:
        try:
            found = strict_json.loads(text := "".join(self._held))
            return [
                # Every template takes Mistral's ids, and Mistral's take no other.
                ToolCall(MISTRAL.new_id(), call["name"], strict_json.dumps(call["arguments"]))
                for call in (found if isinstance(found, list) else [found])
            ]
        except ValueError:  # It was cut off.
            return [Content(text)]
