"""Reads the rows of one file, whatever its type, in bounded memory."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from easydel.infra.elarge_model.schema.sources import FILE_TYPES
from easydel.infra.etils.text import SAMPLE_BYTES
from easydel.trainers.data.sources.columns import column_name
from easydel.trainers.data.sources.compression import look_ahead, open_bytes
from easydel.trainers.data.sources.json_files import json_rows
from easydel.trainers.data.sources.limits import LOOK_AHEAD_BYTES, MAX_ROW_CHARACTERS, TOO_LONG, LimitError
from easydel.trainers.data.sources.tables import table_rows
from easydel.trainers.data.sources.text_files import BYTE_ORDER_MARK, Numbered, TextFile

_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_COLUMNAR = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_LFS_POINTER = b"version https://git-lfs."


class Row(NamedTuple):
    where: str
    values: Any  # a dict of columns, or the ValueError that kept the row from being read
    folder: Path = Path()  # where relative paths of images and audio start
    classes: tuple[str, ...] = ()  # the names of integer labels, where the source has them


def read_file(
    path: Path, file_type: str | None, encoding: str | None, known: Collection[str], rules: int
) -> Iterator[Row]:
    """`known` holds the column names by which to recognise a table's header."""
    look_ahead(path, rules)
    with open_bytes(path, rules) as file:
        start = file.read(SAMPLE_BYTES)
    if start.startswith(_LFS_POINTER):
        raise ValueError(f"{path} is a Git LFS pointer, not the data; fetch it with `git lfs pull`")
    # A .txt file, or one with an unknown ending, may hold anything.
    if not file_type and (file_type := named_type(path)) in (None, "text"):
        file_type = next((kind for magic, kind in _COLUMNAR.items() if start.startswith(magic)), None)
    if file_type in ("parquet", "arrow"):
        return _columnar(path, file_type, rules)
    text, name, folder = TextFile(path, start, encoding, rules), str(path), path.parent
    return (Row(f"{name}, line {number}", values, folder) for number, values in _text_rows(text, file_type, known))


def check_sizes(paths: Iterable[Path]) -> None:
    """Apply the limits to the smallest of the files that `datasets` may read. Other faults are for it to find."""
    room = LOOK_AHEAD_BYTES
    for size, path in sorted((path.stat().st_size, path) for path in paths if named_type(path)):
        if (room := room - size) < 0:
            return
        try:
            look_ahead(path, rules=1)
            if (file_type := named_type(path)) in ("parquet", "arrow"):
                next(_columnar(path, str(file_type), rules=1), None)
        except LimitError:
            raise
        except ValueError:
            pass


def named_type(path: Path) -> str | None:
    return FILE_TYPES.get(_suffix(path))


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED_SUFFIXES else path).suffix.lower()[1:]


def _text_type(sample: str, known: Collection[str]) -> str:
    if re.match(r'(\[\s*)?\{\s*"', sample):
        return "json"
    names = [column_name(cell.strip('"')) for cell in re.split(r"[\t,;]", sample.partition("\n")[0])]
    return "csv" if 2 * sum(name in known for name in names) > max(len(names) - 1, 2) else "text"


def _text_rows(text: TextFile, file_type: str | None, known: Collection[str]) -> Iterable[Numbered]:
    match file_type or _text_type(text.sample.lstrip(), known):
        case "json":
            return json_rows(text, _suffix(text.path), known)
        case "csv":
            return table_rows(text, known)
        case "documents":
            with text.open() as file:
                content = file.read(MAX_ROW_CHARACTERS + 2).removeprefix(BYTE_ORDER_MARK)
            too_long = len(content) > MAX_ROW_CHARACTERS
            return [(1, ValueError(TOO_LONG)) if too_long else text.checked(1, content, {"text": content})]
    return ((n, {"text": line.removesuffix("\n")} if isinstance(line, str) else line) for n, line in text.lines())


def _columnar(path: Path, file_type: str, rules: int) -> Iterator[Row]:
    from easydel.trainers.data.sources.columnar import columnar_rows  # PyArrow is slow to import.

    name, folder = str(path), path.parent
    for number, (values, names) in enumerate(columnar_rows(path, file_type, rules), 1):
        yield Row(f"{name}, row {number}", values, folder, names)
