"""An Arrow file or stream in batches of bounded size.

PyArrow decompresses a whole batch before it tells its size, so that is read from the format's own flatbuffers:
https://arrow.apache.org/docs/format/Columnar.html#serialization-and-interprocess-communication-ipc
"""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from struct import iter_unpack, unpack_from
from typing import Any, NamedTuple

import pyarrow as pa

from easydel.trainers.data.sources.arrow_values import BATCH_ROWS, pieces
from easydel.trainers.data.sources.limits import LOOK_AHEAD_BYTES, check_arrow_rows, check_expansion

_MAGIC = b"ARROW1"


class _Table(NamedTuple):
    """A flatbuffer's table, whose fields have the numbers that Arrow's Message.fbs and File.fbs give them."""

    data: pa.Buffer
    pointer: int = 0

    def _follow(self, pointer: int) -> int:
        return pointer + unpack_from("<I", self.data, pointer)[0]

    def field(self, number: int) -> int:
        """Where it is, or 0 if it is absent."""
        start = self._follow(self.pointer)
        layout = start - unpack_from("<i", self.data, start)[0]
        listed = 4 + 2 * number < unpack_from("<H", self.data, layout)[0]
        offset = unpack_from("<H", self.data, layout + 4 + 2 * number)[0] if listed else 0
        return offset and start + offset

    def table(self, number: int) -> "_Table":
        return _Table(self.data, self.field(number))

    def structs(self, number: int, words: int) -> list[tuple[int, ...]]:
        if not (pointer := self.field(number)):
            return []
        start = self._follow(pointer) + 4
        end = start + 8 * words * unpack_from("<I", self.data, start - 4)[0]
        return list(iter_unpack(f"<{words}q", memoryview(self.data)[start:end]))


def _unpacked_size(message: pa.Message) -> tuple[int, int]:
    """A message's rows, and the bytes that decompressing it takes."""
    if message.type not in ("record batch", "dictionary"):
        return 0, 0
    header = _Table(message.metadata).table(2)
    batch = header.table(1) if message.type == "dictionary" else header
    if not batch.field(3) or not batch.field(0):  # its compression and its length
        return 0, 0
    sizes = (unpack_from("<q", message.body, offset)[0] for offset, length in batch.structs(2, 2) if length)
    return unpack_from("<q", batch.data, batch.field(0))[0], sum(max(size, 0) for size in sizes)


class ArrowReader:
    def __init__(self, path: Path, plain: Path, rules: int):
        self._path, self._plain, self._stored, self._rules = path, plain, path.stat().st_size, rules
        self.undescribed_bytes = expanded = 0
        with pa.memory_map(str(plain)) as file:
            data = file.read_buffer()
            self._has_footer = data[: len(_MAGIC)] == _MAGIC
            for message in self._listed_messages(data) if self._has_footer else self._streamed_messages(data):
                rows, size = _unpacked_size(message)
                check_expansion(path, self._stored, expanded := expanded + size)
                check_arrow_rows(path, rows, size)
        self.schema = self._open().schema

    def _open(self) -> Any:
        return (pa.ipc.open_file if self._has_footer else pa.ipc.open_stream)(pa.OSFile(str(self._plain)))

    def _listed_messages(self, data: pa.Buffer) -> Iterator[pa.Message]:
        self._open()  # It checks the footer.
        end = len(data) - len(_MAGIC) - 4
        start = end - unpack_from("<i", data, end)[0]
        footer = _Table(data[start:end])
        blocks = footer.structs(2, 3) + footer.structs(3, 3)
        self.undescribed_bytes = max(start - sum(body for _, _, body in blocks), 0)
        return (pa.ipc.read_message(data[offset:]) for offset, _, _ in blocks)

    def _streamed_messages(self, data: pa.Buffer) -> Iterator[pa.Message]:
        file, end = pa.BufferReader(data), 0
        for message in pa.ipc.MessageReader.open_stream(file):
            end = file.tell()
            yield message
        if self._rules > 1 and file.tell() == end:
            raise OSError("the mark that ends a stream is missing, so it is cut short or its writer wasn't closed")
        if self._rules > 1 and file.tell() < len(data):
            raise ValueError(f"{self._path} has more after the end of its Arrow stream; keep joined files apart")

    def batches(self) -> Iterator[pa.RecordBatch]:
        if self._stored <= LOOK_AHEAD_BYTES:
            deque(self._pieces(), 0)
        for piece in self._pieces():
            yield from (piece.slice(first, BATCH_ROWS) for first in range(0, len(piece), BATCH_ROWS))

    def _pieces(self) -> Iterator[pa.RecordBatch]:
        file, expanded = self._open(), 0
        for batch in map(file.get_batch, range(file.num_record_batches)) if self._has_footer else file:
            batch.validate(full=self._rules > 1)  # Arrow trusts a file's offsets, and crashes on wrong ones.
            for piece, size in pieces(batch):
                check_expansion(self._path, self._stored, expanded := expanded + size)
                check_arrow_rows(self._path, len(piece), size)
                yield piece
