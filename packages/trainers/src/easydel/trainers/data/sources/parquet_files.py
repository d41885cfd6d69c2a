"""A Parquet file in batches of bounded size. Each row group is measured before it is decoded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from easydel.trainers.data.sources.arrow_values import BATCH_ROWS, PIECE_BYTES, pieces
from easydel.trainers.data.sources.limits import LOOK_AHEAD_BYTES, check_arrow_rows, check_expansion


class ParquetReader:
    def __init__(self, path: Path, plain: Path, rules: int):
        self._path, self._plain, self._stored, self._expanded = path, plain, path.stat().st_size, 0
        self._file = self._open(arrow_extensions_enabled=True, page_checksum_verification=rules > 1)
        self.schema, metadata = self._file.schema_arrow, self._file.metadata
        self._groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        for index in range(metadata.num_row_groups):
            # At a column's damaged metadata `group.column` aborts the process, where reading no rows raises an error.
            next(self._file.reader.iter_batches(0, [index]), None)
        described = sum(chunk.total_compressed_size for group in self._groups for chunk in _chunks(group))
        self.undescribed_bytes = max(plain.stat().st_size - described - metadata.serialized_size, 0)

    def _open(self, **options: Any) -> pq.ParquetFile:
        return pq.ParquetFile(pa.OSFile(str(self._plain)), buffer_size=2**20, pre_buffer=False, **options)

    def batches(self) -> Iterator[pa.RecordBatch]:
        sizes: Any = map(self._batch_rows, range(len(self._groups)))
        for index, rows in enumerate(list(sizes) if self._stored <= LOOK_AHEAD_BYTES else sizes):
            missing = self._groups[index].num_rows
            for batch in self._file.iter_batches(rows, [index]):
                missing -= len(batch)
                for piece, size in pieces(batch):
                    check_arrow_rows(self._path, len(piece), size)
                    yield piece
            if missing:
                raise OSError(f"its row group {index} has another number of rows than its footer says")

    def _expand(self, rows: int, size: int) -> None:
        self._expanded += size
        check_expansion(self._path, self._stored, self._expanded)
        check_arrow_rows(self._path, rows, size)

    def _batch_rows(self, index: int) -> int:
        """How many of a row group's rows can be decoded at once."""
        group, before, most = self._groups[index], self._expanded, BATCH_ROWS
        if not group.num_rows:
            return most
        columns = list(zip(self._file.schema, _chunks(group), strict=True))
        sizes = (max(c.total_uncompressed_size, c.num_values * max(leaf.length, 8)) for leaf, c in columns)
        self._expand(group.num_rows, sum(sizes))
        for chunk in _chunks(group):
            for batch in self._shared_values(index, chunk):
                for piece, size in pieces(batch):
                    self._expand(len(piece), size)
                    most = min(most, len(piece)) if len(piece) < len(batch) or size > PIECE_BYTES / 2 else most
        return max(min(most, PIECE_BYTES * group.num_rows // (self._expanded - before + 1)), 1)

    def _shared_values(self, index: int, chunk: Any) -> Iterator[pa.RecordBatch]:
        """The start of a text column whose values may share their bytes, so that its stored size is no bound."""
        name, size = chunk.path_in_schema, max(chunk.total_uncompressed_size, 1)
        if chunk.physical_type != "BYTE_ARRAY" or chunk.num_values * size < 2**20:
            return
        options = {"metadata": self._file.metadata, "arrow_extensions_enabled": False}
        if any(encoding.startswith("DELTA") for encoding in chunk.encodings):
            if "DELTA_BYTE_ARRAY" in chunk.encodings or chunk.has_dictionary_page:
                yield from self._open(**options).iter_batches(max(4 * PIECE_BYTES // size, 1), [index], [name])
        elif any("DICTIONARY" in encoding for encoding in chunk.encodings):
            rows, held = min(2 * PIECE_BYTES * self._groups[index].num_rows // size + 1, 2**16), 0
            for batch in self._open(read_dictionary=[name], **options).iter_batches(rows, [index], [name]):
                yield batch
                # The reader's dictionary grows once the writer's was full, and from there values are stored whole.
                if 0 < held < (held := _dictionary_length(batch.column(0))):
                    return


def _chunks(group: Any) -> Iterator[Any]:
    return map(group.column, range(group.num_columns))


def _dictionary_length(array: Any) -> int:
    if isinstance(array, pa.StructArray):
        return _dictionary_length(array.field(0))
    return _dictionary_length(array.values) if hasattr(array, "values") else len(getattr(array, "dictionary", ()))
