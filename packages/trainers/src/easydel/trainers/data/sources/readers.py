"""Reads the rows of one file, whatever its type, in bounded memory."""

import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from easydel.infra.elarge_model.schema.sources import FILE_TYPES
from easydel.infra.etils.text import SAMPLE_BYTES
from easydel.trainers.data.sources.columns import column_name, without_nulls
from easydel.trainers.data.sources.json_files import json_rows
from easydel.trainers.data.sources.tables import table_rows
from easydel.trainers.data.sources.text_files import (
    BYTE_ORDER_MARK,
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    Numbered,
    TextFile,
    open_bytes,
)

_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_COLUMNAR = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_LFS_POINTER = b"version https://git-lfs."


class Row(NamedTuple):
    where: str
    values: Any  # a dict of columns, or the ValueError that kept the row from being read
    folder: Path = Path()  # where relative paths of images and audio start
    classes: tuple[str, ...] = ()  # the names of integer labels, where the source has them


def read_file(path: Path, file_type: str | None, encoding: str | None, known: Collection[str]) -> Iterator[Row]:
    """`known` holds the column names by which to recognise a table's header."""
    with open_bytes(path) as file:
        start = file.read(SAMPLE_BYTES)
    if start.startswith(_LFS_POINTER):
        raise ValueError(f"{path} is a Git LFS pointer, not the data; fetch it with `git lfs pull`")
    # A .txt file, or one with an unknown ending, may hold anything.
    if not file_type and (file_type := named_type(path)) in (None, "text"):
        file_type = next((kind for magic, kind in _COLUMNAR.items() if start.startswith(magic)), None)
    if file_type in ("parquet", "arrow"):
        return _columnar(path, start, file_type)
    text, name, folder = TextFile(path, start, encoding), str(path), path.parent
    return (Row(f"{name}, line {number}", values, folder) for number, values in _text_rows(text, file_type, known))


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
            return json_rows(text, _suffix(text.path))
        case "csv":
            return table_rows(text, known)
        case "documents":
            with text.open() as file:
                content = file.read(MAX_ROW_CHARACTERS + 2).removeprefix(BYTE_ORDER_MARK)
            too_long = len(content) > MAX_ROW_CHARACTERS
            return [(1, ValueError(TOO_LONG)) if too_long else text.checked(1, content, {"text": content})]
    return ((n, {"text": line.removesuffix("\n")} if isinstance(line, str) else line) for n, line in text.lines())


def _columnar(path: Path, start: bytes, file_type: str) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet

    with open_bytes(path) as opened:
        file = opened if path.suffix.lower() not in _COMPRESSED_SUFFIXES else io.BytesIO(opened.read())
        try:
            if file_type == "parquet":
                parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                schema, batches = parquet.schema_arrow, parquet.iter_batches(batch_size=256)
            elif start.startswith(b"ARROW1"):
                table = pa.ipc.open_file(file)
                schema, batches = table.schema, map(table.get_batch, range(table.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
                schema = batches.schema
            described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
            features = described.get("info", {}).get("features", {})
            classes = class_names({name: dict(f).get("names") for name, f in features.items() if isinstance(f, dict)})
            slices = (batch.slice(first, 256) for batch in batches for first in range(0, len(batch), 256))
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
