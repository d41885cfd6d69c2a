"""Reads the rows of one file, in bounded memory."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.chat.rows import column_name, without_nulls
from easydel.trainers.data.sources.text_files import (
    COMPRESSED_SUFFIXES,
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    TextFile,
    open_bytes,
)


class Row(NamedTuple):
    where: str
    values: Any  # a dict of columns, or the ValueError that kept the row from being read
    folder: Path = Path()  # where relative paths of images and audio start
    classes: tuple[str, ...] = ()  # the names of integer labels, where the source has them


# A reader takes the column names worth looking for, and yields (line or row number, values).
_Numbered = Iterator[tuple[int, Any]]
_JSON = json.JSONDecoder(strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_WRAPPER = re.compile(r'\s*(\{\s*"(?:data|rows|records|items|examples|train)"\s*:\s*)?\[')
_HEADER_SEARCH_LINES = 30
_LFS_POINTER = b"version https://git-lfs."


def _json(path: Path, _: Collection[str]) -> _Numbered:
    text = TextFile(path)
    first, rest = (part.strip() for part in text.sample.lstrip().partition("\n")[::2])
    # Reading by line is the way that can go on after a syntax error, so it is used unless the first line rules it out.
    by_line = first.endswith("}") and rest if _suffix(path) == "json" else first != "{"
    if first.startswith("[") or not by_line:
        yield from _json_values(text)
        return
    for number, line in enumerate(text.lines(), 1):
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


def _json_values(text: TextFile) -> _Numbered:
    """The elements of an array, or values one after another. No row can be found after a syntax error."""
    with text.open() as file:
        buffer = file.read(2**18)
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
            try:
                source = buffer[position:end]
                yield line, value if (mended := text.mend(source)) is source else _JSON.decode(mended)
            except ValueError as error:
                yield line, error
            position = end


def _find_header(text: TextFile, known: Collection[str]) -> tuple[int, str, bool]:
    """The header is the early line that names most known columns: its index, its separator, and if spaces follow it."""
    best, first = ((-1, 0), 0, ",", False), None
    for index, line in enumerate(islice(io.StringIO(text.sample), _HEADER_SEARCH_LINES)):
        for separator in "\t,;|":
            cells = next(csv.reader([line.strip("\r\n\ufeff")], delimiter=separator, skipinitialspace=True), [])
            names = {column_name(cell) for cell in cells} - {""}
            score = len(names.intersection(known)), len(names)
            # Once a full row follows a header, a later line of known names is only data.
            if best[0][0] > score[0] and best[0][1] == score[1] > 1 and separator == best[2] and first == best[1]:
                return best[1:]
            if score[0] and first is None:
                first = index
            if names and score > best[0]:
                # One column has no separator, so none that its text holds may split it.
                spaced = line.count(separator + " ") == len(cells) - 1 > 0
                best = score, index, separator if len(cells) > 1 else "\x1f", spaced
    if first is not None and first < best[1]:
        warn_once(f"{text.path}: taking line {best[1] + 1} for the header, not line {first + 1}; rows start below it.")
    return best[1:]


def _table(path: Path, known: Collection[str]) -> _Numbered:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    text = TextFile(path)
    start, separator, spaced = _find_header(text, known)
    header: list[str] = []
    for number, cells in _records(text, start, separator, spaced):
        if isinstance(cells, ValueError):
            yield number, cells
        elif not header:
            header = [cell.strip() for cell in cells]
            names = [name for name in map(column_name, header) if name in known]
            if repeated := {name for name in names if names.count(name) > 1}:
                raise ValueError(f"{path}, line {number}: the header names {min(repeated)!r} twice")
        elif any(cell.strip() for cell in cells[len(header) :]):
            problem = f"{len(cells)} cells under a header of {len(header)}; quote any cell that holds {separator!r}"
            yield number, ValueError(problem)
        elif [cell.strip() for cell in cells] != header:
            yield (
                number,
                {name: cells[index] if index < len(cells) else None for index, name in enumerate(header) if name},
            )


def _records(text: TextFile, start: int, separator: str, spaced: bool) -> _Numbered:
    taken: list[str] = []
    problems: list[ValueError] = []

    def feed() -> Iterator[str]:
        for line in islice(text.lines(), start, None):
            if isinstance(line, ValueError):
                problems.append(line)
                line = "\n"
            taken.append(line)
            yield line

    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        number = start + reader.line_num + 1
        taken.clear()
        problems.clear()
        try:
            cells = next(reader, None)
            if cells is None:
                return
            yield number, problems[0] if problems else cells
        except csv.Error as error:
            if "field limit" in str(error):
                raise ValueError(f"{text.path}, line {number}: {TOO_LONG}, or close its quotation mark") from None
            if separator == "\t" and not problems:  # Many TSV files quote nothing, so a quotation mark is only text.
                yield from enumerate((line.rstrip("\n").split("\t") for line in taken), number)
            else:
                yield number, ValueError('a quoted cell is not closed properly; inside one, write " as ""')


def _lines(path: Path, _: Collection[str]) -> _Numbered:
    for number, line in enumerate(TextFile(path).lines(), 1):
        yield number, line if isinstance(line, ValueError) else {"text": line.removesuffix("\n")}


def _document(path: Path, _: Collection[str]) -> _Numbered:
    text = TextFile(path)
    with text.open() as file:
        content = file.read(MAX_ROW_CHARACTERS + 1)
    try:
        yield 1, ValueError(TOO_LONG) if len(content) > MAX_ROW_CHARACTERS else {"text": text.mend(content)}
    except ValueError as error:
        yield 1, error


def _columnar(path: Path, file_type: str) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet

    with open_bytes(path) as opened:
        file = opened if path.suffix.lower() not in COMPRESSED_SUFFIXES else io.BytesIO(opened.read())
        try:
            if file_type == "parquet":
                parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                schema, batches = parquet.schema_arrow, parquet.iter_batches(batch_size=256)
            elif _magic(path).startswith(b"ARROW1"):
                table = pa.ipc.open_file(file)
                schema, batches = table.schema, map(table.get_batch, range(table.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
                schema = batches.schema
            features = (
                json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
            )
            classes = class_names({name: dict(f).get("names") for name, f in features.items() if isinstance(f, dict)})
            slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
            for number, values in enumerate((values for part in slices for values in part.to_pylist()), 1):
                yield Row(f"{path}, row {number}", from_arrow(values), path.parent, classes)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{path} is not a whole {file_type.title()} file: {error}") from None


def from_arrow(values: dict[str, Any]) -> dict[str, Any]:
    return {name: without_nulls(value) for name, value in values.items()}


def class_names(names_by_column: dict[str, Any]) -> tuple[str, ...]:
    """The classes of a data set's label column."""
    named = {column_name(column): names for column, names in names_by_column.items() if names}
    return tuple(named.get("label") or (next(iter(named.values())) if len(named) == 1 else ()))


_READERS: dict[str, Callable[[Path, Collection[str]], _Numbered]] = {
    "json": _json,
    "csv": _table,
    "text": _lines,
    "documents": _document,
}
# What `type` may say, and what a file's name may end in.
FILE_TYPES = {
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **dict.fromkeys(("text", "txt"), "text"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    "documents": "documents",
}


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower()[1:]


def _magic(path: Path, size: int = 8) -> bytes:
    with open_bytes(path) as file:
        return file.read(size)


def named_type(path: Path) -> str | None:
    return FILE_TYPES.get(_suffix(path))


def _infer_type(path: Path, known: Collection[str]) -> str:
    """By name, except that a .txt file or one with an unknown ending may hold anything."""
    if (named := named_type(path)) not in (None, "text"):
        return named
    for magic, file_type in ((b"PAR1", "parquet"), (b"ARROW1", "arrow"), (b"\xff\xff\xff\xff", "arrow")):
        if _magic(path).startswith(magic):
            return file_type
    sample = TextFile(path).sample.lstrip()
    if re.match(r'(\[\s*)?\{\s*"', sample):
        return "json"
    names = [column_name(cell.strip('"')) for cell in re.split(r"[\t,;]", sample.partition("\n")[0])]
    return "csv" if 2 * sum(name in known for name in names) > max(len(names) - 1, 2) else "text"


def read_file(path: Path, file_type: str | None, known: Collection[str]) -> Iterator[Row]:
    """`known` holds the column names by which to recognise a table's header."""
    if _magic(path, len(_LFS_POINTER)) == _LFS_POINTER:
        raise ValueError(f"{path} is a Git LFS pointer, not the data; fetch it with `git lfs pull`")
    file_type = file_type or _infer_type(path, known)
    if file_type not in _READERS:
        return _columnar(path, file_type)
    name, folder = str(path), path.parent
    return (Row(f"{name}, line {number}", values, folder) for number, values in _READERS[file_type](path, known))
