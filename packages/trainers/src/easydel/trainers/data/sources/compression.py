"""Gives a data file's bytes, compressed or not: all of them, and no more than it may expand to."""

import bz2
import io
import lzma
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from easydel.inference.host.cache import naming_full_disk
from easydel.trainers.data.sources.limits import check_expansion

_BLOCK = 2**16
_STORED_AHEAD = 4 * 2**20  # of the stored file: a stream must start at once
_LENIENT: dict[type, Any] = {bz2.BZ2File: bz2.BZ2Decompressor, lzma.LZMAFile: lzma.LZMADecompressor}


def _streams(stored: IO[bytes], decompressor: Any) -> Iterator[bytes]:
    """Python's own readers of bzip2 and xz end without a word at anything that isn't a whole stream."""
    stream, data = None, b""
    while True:
        if (not stream or stream.needs_input) and not (data := data or stored.read(_BLOCK)):
            if stream:
                raise EOFError("it ends in the middle of a stream")
            return
        if stream or (data := data.lstrip(b"\0")):  # Zeros may pad a stream.
            stream = stream or decompressor()
            yield stream.decompress(data, _BLOCK)
            stream, data = (None, stream.unused_data) if stream.eof else (stream, b"")


class _Expanded(io.RawIOBase):
    def __init__(self, path: Path, stored: IO[bytes], blocks: Iterator[bytes]):
        self.stored, self._path, self._blocks = stored, path, filter(None, blocks)
        self._ready, self._size = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._ready:
            try:
                self._ready = memoryview(next(self._blocks, b""))
            except Exception as error:  # Each decompressor has errors of its own.
                problem = f"is damaged or cut short, or has something else after its compressed data: {error}"
                raise ValueError(f"{self._path} {problem}") from None
            self._size += len(self._ready)
            check_expansion(self._path, self.stored.tell(), self._size)
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count


@contextmanager
def open_bytes(path: Path, rules: int) -> Iterator[io.BufferedReader]:
    """Compression is recognised by content: xopen would trust the name, so it gets a file that has none."""
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as stored:
        skippable = stored.peek(4)[1:4] == b"\x2a\x4d\x18"  # pzstd starts with a frame that xopen doesn't know.
        with xopen(stored, "rb", threads=0, format="zst" if skippable else None) as file:
            if file is stored:
                yield stored
            elif rules > 1 and type(file) in _LENIENT:
                yield io.BufferedReader(_Expanded(path, stored, _streams(stored, _LENIENT[type(file)])), _BLOCK)
            else:
                yield io.BufferedReader(_Expanded(path, stored, iter(lambda: file.read(_BLOCK), b"")), _BLOCK)


def look_ahead(path: Path, rules: int) -> None:
    """Meet the limit on expansion now: parsing and tokenizing rows up to it would take minutes."""
    with open_bytes(path, rules) as file:
        while isinstance(file.raw, _Expanded) and file.raw.stored.tell() < _STORED_AHEAD and file.read(2**20):
            pass


@contextmanager
def unpacked(path: Path, rules: int) -> Iterator[Path]:
    """The file itself or, if it is compressed, a plain copy in which a reader can seek."""
    with open_bytes(path, rules) as file:
        if not isinstance(file.raw, _Expanded):
            yield path
            return
        with tempfile.TemporaryDirectory(prefix="easydel-") as folder:
            copy = Path(folder, "unpacked")
            with naming_full_disk(Path(folder).parent, f"set TMPDIR, or unpack {path}"), copy.open("wb") as plain:
                shutil.copyfileobj(file, plain)
            yield copy
