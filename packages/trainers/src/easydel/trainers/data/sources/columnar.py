"""The rows of a Parquet or Arrow file."""

import json
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from easydel.trainers.data.sources.arrow_files import ArrowReader
from easydel.trainers.data.sources.arrow_values import arrow_rows, class_names
from easydel.trainers.data.sources.compression import unpacked
from easydel.trainers.data.sources.parquet_files import ParquetReader

_DAMAGE = pa.ArrowException, OSError, EOFError, UnicodeError, OverflowError, struct.error, json.JSONDecodeError


def columnar_rows(path: Path, file_type: str, rules: int) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """Each row's values, and the names of the classes."""
    with unpacked(path, rules) as plain:
        try:
            reader = (ParquetReader if file_type == "parquet" else ArrowReader)(path, plain, rules)
            if rules > 1:
                _check_whole(path, plain, reader)
            described = json.loads((reader.schema.metadata or {}).get(b"huggingface", b"{}"))
            features = described.get("info", {}).get("features", {})
            classes = class_names(features, rules)
            for batch in reader.batches():
                yield from ((values, classes) for values in arrow_rows(batch, rules))
        except _DAMAGE as error:
            raise ValueError(f"{path} is not a whole {file_type.title()} file: {error}") from None


def _check_whole(path: Path, plain: Path, reader: ParquetReader | ArrowReader) -> None:
    names = reader.schema.names
    if len(set(names)) < len(names):
        raise ValueError(f"{path} has two columns named {max(names, key=names.count)!r}; rename one")
    # Of files joined with `cat`, the last one's footer would be taken to describe the first one's data.
    with pa.memory_map(str(plain)) as file:
        if re.search(b"PAR1PAR1|ARROW1ARROW1", file.read_buffer(reader.undescribed_bytes + 8)):
            raise ValueError(f"{path} is several files joined together; keep them apart, and name them with a glob")
