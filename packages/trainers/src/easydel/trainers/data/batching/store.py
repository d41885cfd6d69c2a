"""Tokenized examples on disk: written in one pass, and read through memory maps."""

import hashlib
import json
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from easydel.inference.host.cache import file_stamp
from easydel.trainers.data.batching.convert import Outcome
from easydel.trainers.data.batching.remarks import Remarks, overheard
from easydel.trainers.data.kinds.base import Example

# A file per column, so that planning an epoch touches only `lengths`.
_COLUMNS = {
    "tokens": "<u4",  # each example's two sequences, end to end
    "blobs": "u1",  # each example's extra values as a line of JSON, then its media
    "lengths": "<i4",  # [examples, 2]: of the two sequences
    "starts": "<i8",  # [examples + 1, 2]: in tokens and in blobs
    "opens": "?",  # [examples]: whether this is the first example of its row
    "keys": "<u8",  # [kept rows]: from what each says
    "numbers": "<i8",  # [kept rows]: of each in its source
}
_PROBLEMS_KEPT = 3


def tally(counts: Counter[str], outcome: Outcome) -> None:
    counts["rows"] += 1
    counts["skipped" if outcome.problem else "kept" if outcome.examples else "dropped"] += 1
    counts["examples"] += len(outcome.examples)
    counts["truncated"] += any(example.truncated for example in outcome.examples)


def write_store(folder: Path, source: str, outcomes: Iterable[Outcome]) -> None:
    counts: Counter[str] = Counter()
    notes: dict[str, set[Any]] = defaultdict(set)
    problems: list[str] = []
    content, remarks = hashlib.sha256(), Remarks()
    with ExitStack() as stack:
        said = stack.enter_context(overheard())
        files = {name: stack.enter_context((folder / name).open("wb")) for name in (*_COLUMNS, "watched")}
        files["starts"].write(struct.pack("<2q", 0, 0))
        tokens_end = blobs_end = 0
        for outcome in outcomes:
            tally(counts, outcome)
            remarks.add(outcome.where, outcome.remarks)
            if outcome.examples:
                files["keys"].write(struct.pack("<Q", outcome.key))
                files["numbers"].write(struct.pack("<q", counts["rows"] - 1))
            if outcome.problem and len(problems) < _PROBLEMS_KEPT:
                problems.append(outcome.problem)
            for path in outcome.draft.files:
                files["watched"].write(json.dumps([str(path.absolute()), file_stamp(path)]).encode() + b"\n")
            for name, value in outcome.draft.notes.items() if outcome.examples else ():
                notes[name].add(value)
            for index, (first, second, extra, media, _) in enumerate(outcome.examples):
                blob = b""
                if extra or media:
                    blob = b"".join([json.dumps([extra, list(map(len, media))]).encode(), b"\n", *media])
                tokens_end, blobs_end = tokens_end + len(first) + len(second), blobs_end + len(blob)
                for name, data in (
                    ("lengths", struct.pack("<2i", len(first), len(second))),
                    ("tokens", first.tobytes() + second.tobytes()),
                    ("blobs", blob),
                    ("starts", struct.pack("<2q", tokens_end, blobs_end)),
                    ("opens", b"\0" if index else b"\1"),
                ):
                    files[name].write(data)
                    content.update(data)
    record = {
        "counts": counts,
        "source": source,
        "problems": problems,
        "remarks": asdict(remarks),
        "said": said,
        "notes": {name: list(values) for name, values in notes.items()},
        "digest": content.hexdigest()[:32],
        "sizes": {name: (folder / name).stat().st_size for name in files},
    }
    (folder / "store.json").write_text(json.dumps(record))


def is_current(folder: Path) -> bool:
    """Whether the store is whole, and no image or audio file has changed since it was read."""
    try:
        sizes = json.loads((folder / "store.json").read_text())["sizes"]
        with (folder / "watched").open() as watched:
            unchanged = all(file_stamp(path) == stamp for path, stamp in map(json.loads, watched))
        return unchanged and all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


class Store:
    """The examples of one source, in its order. `digest` depends on them alone, not on how the source was saved."""

    def __init__(self, folder: Path, source: str | None = None):
        self._folder = folder.absolute()
        record = json.loads((folder / "store.json").read_text())

        def renamed(text: str) -> str:
            """The source may have had another name when it was read."""
            old = record["source"]
            return source + text[len(old) :] if source and text.startswith(old) else text

        self.counts: Counter[str] = Counter(record["counts"])
        self.problems: list[str] = list(map(renamed, record["problems"]))
        self.remarks = Remarks(**record["remarks"])
        for entry in (entry for details in self.remarks.found.values() for entry in details.values()):
            entry[1] = renamed(entry[1])
        self.said = list(map(renamed, record["said"]))  # the warnings of readers and templates
        self.digest: str = record["digest"]
        self.notes = {
            name: {tuple(v) if isinstance(v, list) else v for v in vs} for name, vs in record["notes"].items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._folder,)

    def __len__(self) -> int:
        return self.counts["examples"]

    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        paths = {name: self._folder / name for name in _COLUMNS}
        return {
            name: np.asarray(np.memmap(paths[name], dtype, "r")) if paths[name].stat().st_size else np.zeros(0, dtype)
            for name, dtype in _COLUMNS.items()
        }

    def lengths(self) -> Iterator[np.ndarray]:
        """[examples, 2], a block at a time."""
        with (self._folder / "lengths").open("rb") as file:
            while block := file.read(2**19):
                yield np.frombuffer(block, _COLUMNS["lengths"]).reshape(-1, 2)

    @property
    def opens(self) -> np.ndarray:
        return self._columns["opens"]

    @property
    def keys(self) -> np.ndarray:
        return self._columns["keys"]

    @property
    def numbers(self) -> np.ndarray:
        return self._columns["numbers"]

    def __getitem__(self, index: int) -> Example:
        if not 0 <= index < len(self):
            raise IndexError(index)
        start, blob_start, end, blob_end = self._columns["starts"][2 * index : 2 * index + 4]
        tokens, middle = self._columns["tokens"][start:end], self._columns["lengths"][2 * index]
        header, _, data = self._columns["blobs"][blob_start:blob_end].tobytes().partition(b"\n")
        extra, sizes = json.loads(header) if header else ({}, ())
        media = [data[begin:stop] for begin, stop in pairwise(accumulate(sizes, initial=0))]
        return Example(tokens[:middle], tokens[middle:], extra, media)
