"""Finds the rows in JSON text, each with its line, which streaming parsers don't tell."""

import json
import re
from collections.abc import Iterator

from easydel.trainers.data.sources.text_files import BYTE_ORDER_MARK, MAX_ROW_CHARACTERS, TOO_LONG, Numbered, TextFile

_JSON = json.JSONDecoder(strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_WRAPPER = re.compile(r'\s*(\{\s*"(?:data|rows|records|items|examples|train)"\s*:\s*)?\[')


def json_rows(text: TextFile, suffix: str) -> Iterator[Numbered]:
    first, rest = (part.strip() for part in text.sample.lstrip().partition("\n")[::2])
    # Reading by line is the way that can go on after a syntax error, so it is used unless the first line rules it out.
    by_line = first.endswith("}") and rest if suffix == "json" else first != "{"
    if first.startswith("[") or not by_line:
        yield from _json_values(text)
        return
    for number, line in text.lines():
        if isinstance(line, ValueError):
            yield number, line
        elif line := line.strip():
            try:
                yield number, _JSON.decode(line.removesuffix(","))
            except (ValueError, RecursionError) as error:
                yield number, ValueError(_json_problem(error))


def _json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "not valid JSON (nested too deeply)" if isinstance(error, RecursionError) else f"not valid JSON ({error})"


def _json_values(text: TextFile) -> Iterator[Numbered]:
    """The elements of an array, or values one after another. No row can be found after a syntax error."""
    with text.open() as file:
        buffer = file.read(2**18).removeprefix(BYTE_ORDER_MARK)
        array = _WRAPPER.match(buffer)
        line, counted, position = 1, 0, array.end() if array else 0
        while True:
            position = _BETWEEN_VALUES.match(buffer, position).end()  # type: ignore[union-attr]
            line, counted = line + buffer.count("\n", counted, position), position
            if array and buffer.startswith("]", position):
                if not array[1] and (buffer[position + 1 :] + file.read(2**18)).strip():
                    raise ValueError(f"{text.path}, line {line}: there is more text after the end of the JSON array")
                return
            try:
                value, end = _JSON.raw_decode(buffer, position)
            except (ValueError, RecursionError) as error:
                rest = len(buffer) - position
                # A value that the end of the buffer cuts off fails there, or at the start of its open string.
                cut_off = isinstance(error, json.JSONDecodeError) and (
                    error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
                )
                if cut_off and rest > MAX_ROW_CHARACTERS:
                    raise ValueError(f"{text.path}, line {line}: {TOO_LONG}") from None
                if cut_off and (more := file.read(max(rest, 2**18))):
                    buffer, position, counted = buffer[position:] + more, 0, 0
                    continue
                if not rest and not array:
                    return
                line += buffer.count("\n", position, getattr(error, "pos", position))
                problem = _json_problem(error) if rest else "the file ends before its JSON array does"
                raise ValueError(f"{text.path}, line {line}: {problem}") from None
            yield text.checked(line, buffer[position:end], value)
            position = end
