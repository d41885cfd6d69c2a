"""Opens text however it was saved: compressed or not, in any Unicode encoding or Windows-1252, with any line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import zstandard

from easydel.infra.etils.notices import warn_once

MAX_ROW_CHARACTERS = 8 * 2**20
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters; split it into several"
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

_SAMPLE_BYTES = 2**18
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


class _Zstd(io.RawIOBase):
    """zstandard's own reader takes a file that is cut short for a whole one."""

    def __init__(self, path: Path):
        self._file = path.open("rb")
        self._frame: Any = None
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            between_frames = self._frame is None or self._frame.eof
            data = (self._frame and between_frames and self._frame.unused_data) or self._file.read(2**12)
            if not data:
                if between_frames:
                    return 0
                raise EOFError("the file ends in the middle of a frame")
            if between_frames:
                self._frame = zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
            self._ready = memoryview(self._frame.decompress(data))
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda path: io.BufferedReader(_Zstd(path)),
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Compression is recognised by content, whatever the file is called."""
    with path.open("rb") as file:
        start = file.read(8)
    opener = next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), None)
    try:
        with opener(path) if opener else path.open("rb") as file:
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zstandard.ZstdError) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None


class TextFile:
    """Decoded text. Undecodable bytes are kept as surrogates for `mend`, so that an error can name their line."""

    def __init__(self, path: Path):
        self.path = path
        with open_bytes(path) as file:
            sample = file.read(_SAMPLE_BYTES)
        self._encoding = self._detect(sample)
        self._codec = "utf-8" if self._encoding == "ascii" else self._encoding
        self.sample = io.TextIOWrapper(io.BytesIO(sample), self._codec, "replace").read()

    def _detect(self, sample: bytes) -> str:
        """The encoding, or "ascii" if the sample doesn't tell."""
        for mark, encoding in _BYTE_ORDER_MARKS.items():
            if sample.startswith(mark):
                return encoding
        even, odd = sample[:4096:2].count(0), sample[1:4096:2].count(0)
        if max(even, odd) > 8 * min(even, odd) + min(len(sample), 4096) // 16:
            return "utf-16-be" if even > odd else "utf-16-le"
        if sample.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF")) or even + odd > 32:
            raise ValueError(f"{self.path} is not a text file; unpack an archive, or save a workbook as CSV")
        if sample.isascii():
            return "ascii"
        text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample, len(sample) < _SAMPLE_BYTES)
        undecoded = len(_UNDECODED.findall(text))
        if 2 * undecoded <= len(text) - len(text.encode("ascii", "ignore")):
            return "utf-8"
        # Western text has its accents in ones and twos. Whole words of them mean some other code page.
        if 2 * sum(map(len, re.findall(rb"[\x80-\xff]{4,}", sample))) > undecoded:
            raise ValueError(f"{self.path} is not in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
        self._warn()
        return "cp1252"

    def _warn(self) -> None:
        warn_once(f"{self.path} is not UTF-8; reading it as Windows-1252.")

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        with open_bytes(self.path) as file:
            try:
                yield io.TextIOWrapper(file, self._codec, "surrogateescape")
            except UnicodeDecodeError as error:
                raise ValueError(f"{self.path} is damaged or cut short: {error}") from None

    def mend(self, text: str) -> str:
        if text.isascii() or not _UNDECODED.search(text):
            return text
        if self._encoding != "ascii":
            raise ValueError(
                f"the row has bytes that are not {self._encoding}, unlike the rest; save the file as UTF-8"
            )
        self._warn()
        return text.encode("utf-8", "surrogateescape").decode("cp1252")

    def lines(self) -> Iterator[str | ValueError]:
        """Each line with its "\\n", or what is wrong with it."""
        with self.open() as file:
            while line := file.readline(MAX_ROW_CHARACTERS + 1):
                if len(line) > MAX_ROW_CHARACTERS and line[-1] != "\n":
                    yield ValueError(TOO_LONG)
                    while line and line[-1] != "\n":
                        line = file.readline(MAX_ROW_CHARACTERS)
                    continue
                try:
                    # Files joined with `cat` have a byte-order mark at each seam.
                    yield self.mend(line).removeprefix("\ufeff")
                except ValueError as error:
                    yield error
