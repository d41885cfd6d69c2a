"""How each family writes a tool call. A reader raises ValueError for a text that is not one."""

import re
import secrets
import string
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from . import strict_json

Schemas = Mapping[str, Any]  # of each tool's parameters, by its name
Found = tuple[list[tuple[Any, Any]], str]  # each call's name and arguments, and the text after the last

_QUOTE = re.compile(r'\\.|(")', re.DOTALL)
_GAP = re.compile(r"[\s;]*(?=[{\[])")
_XML_BOUND = re.compile(r"<parameter=|</parameter>|</function>")
_XML_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"([^<>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_ATOM = re.compile(r"""'((?:[^'\\]|\\.)*+)'?|"(?:[^"\\]|\\.)*+"?|True|False|None""", re.DOTALL)
_AS_JSON = {"True": "true", "False": "false", "None": "null", "\\'": "'", '"': '\\"'}
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def _in_string(text: str, inside: bool) -> bool:
    return inside ^ (_QUOTE.findall(text).count('"') % 2 == 1)


def _in_parameter(text: str, inside: bool) -> bool:
    return bounds[-1] == "<parameter=" if (bounds := _XML_BOUND.findall(text)) else inside


@dataclass(frozen=True)
class Syntax:
    read: Callable[[str, Schemas], Found]
    opener: str = ""
    closer: str = ""  # with none, a call runs to the next marker or to the reply's end
    inner: tuple[str, ...] = ()  # markers between a call's parts
    hidden: tuple[str, ...] = ()  # control tokens, even where the tokenizer doesn't call them special
    bare: bool = False  # a reply that begins with "{" may be a call
    in_value: Callable[[str, bool], bool] = _in_string  # after more text; there a marker is only text
    id_form: tuple[str, int] = ("call_", 24)

    def new_id(self) -> str:
        prefix, length = self.id_form
        return prefix + "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))


def _objects(text: str, schemas: Schemas) -> Found:
    """{"name": ..., "arguments" or "parameters": ...}: one, several in a row, or a list."""
    calls, end = [], 0
    while gap := _GAP.match(text, end):
        value, end = strict_json.read(text, gap.end())
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict) or call.keys() - {"name", "arguments", "parameters", "type", "id"}:
                raise ValueError("not a call")
            arguments = call.get("arguments", call.get("parameters", {}))
            calls.append((call.get("name"), strict_json.loads(arguments) if isinstance(arguments, str) else arguments))
    return calls, text[end:]


def _named(*forms: str) -> Callable[[str, Schemas], Found]:
    """Each form is a pattern for what comes before the arguments, whose one group is the name."""
    heads = [re.compile(rf"\s*{form}\s*(?=\{{|\Z)") for form in forms]

    def read(text: str, schemas: Schemas) -> Found:
        if not (head := next(filter(None, (form.match(text) for form in heads)), None)):
            return _objects(text, schemas)
        arguments, end = strict_json.read(text, head.end())
        return [(head[1], arguments)], text[end:].removeprefix("\n```" if "```" in head[0] else "")

    return read


def _xml(text: str, schemas: Schemas) -> Found:
    if not (function := _XML_FUNCTION.match(text)):
        return _objects(text, schemas)
    before, *parameters = re.split(r"(?:^|(?<=</parameter>))\s*<parameter=", function[2])
    found = [match for parameter in parameters if (match := _XML_PARAMETER.fullmatch(parameter.rstrip()))]
    if before.strip() or len(found) < len(parameters) or any("\n<parameter=" in one[2] for one in found):
        raise ValueError("not a call")
    schema = schemas.get(function[1])
    arguments = {one[1]: _typed(one[2], set(_types(_at(schema, "properties", one[1]), schema))) for one in found}
    return [(function[1], arguments)], text[function.end() :]


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _types(schema: Any, root: Any) -> Iterator[str]:
    """The JSON types that a schema names, through its alternatives and references."""
    pending, seen = [schema], set()
    while pending:
        if not isinstance(schema := pending.pop(), Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield from map(str, _listed(schema.get("type", [])))
        values = [schema["const"]] if "const" in schema else _listed(schema.get("enum", []))
        yield from (_TYPES.get(type(value), "string") for value in values)
        pending += [one for key in ("anyOf", "oneOf", "allOf") for one in _listed(schema.get(key, []))]
        if str(schema.get("$ref")).startswith("#"):
            pending.append(_at(root, *schema["$ref"].split("/")[1:]))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_json(atom: re.Match[str]) -> str:
    """Some templates print a value as Python does, and their models have learnt to."""
    if atom[1] is None:
        return _AS_JSON.get(atom[0], atom[0])
    return '"' + _QUOTE.sub(lambda found: _AS_JSON.get(found[0], found[0]), atom[1]) + '"'


def _typed(text: str, types: set[str]) -> Any:
    """XML doesn't quote strings, so only the schema tells 7 from "7"."""
    try:
        value = strict_json.loads(_PYTHON_ATOM.sub(_as_json, text))
    except ValueError:
        return text
    if isinstance(value, str):
        return text
    return value if "string" not in types or _TYPES[type(value)] in types else text


_BEGIN, _END, _SEP, *_AROUND = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("call begin", "call end", "sep", "calls begin", "calls end")
)
_NAME = r"([\w.:-]+)"

HERMES = Syntax(_objects, "<tool_call>", "</tool_call>")
XML = Syntax(_xml, "<tool_call>", "</tool_call>", in_value=_in_parameter)
LLAMA = Syntax(_objects, "<|python_tag|>", hidden=("<|python_tag|>",), bare=True)
MISTRAL = Syntax(
    _named(rf"{_NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?"),
    "[TOOL_CALLS]",
    inner=("[CALL_ID]", "[ARGS]"),
    hidden=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    id_form=("", 9),  # Its templates refuse any other.
)
DEEPSEEK = Syntax(
    _named(rf"function{_SEP}{_NAME}\s*```(?:json)?", _NAME + _SEP),  # V3 and R1, then V3.1
    _BEGIN,
    _END,
    inner=(_SEP,),
    hidden=(_BEGIN, _END, _SEP, *_AROUND),
)
HARMONY = Syntax(
    _named(rf"functions\.{_NAME}"),
    closer="<|call|>",
    hidden=tuple(f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")),
)
