"""The rules for one of `mixture.informs`."""

import os
import re
from collections.abc import Iterator

from ..problems import Findings, KeyPath, Problem
from .sections import InformSettings

FILE_TYPES = {
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **dict.fromkeys(("text", "txt"), "text"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    "documents": "documents",
}
MOST_ROWS = 10**18
SPLIT = re.compile(r"([\w.-]*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


def source_faults(source: InformSettings, path: KeyPath) -> Iterator[Problem]:
    """Why a source can't be opened, as far as its keys show."""
    by_library = _by_library(source)
    # A DataFrame has no truth value.
    has_files = bool(source.data_files) if isinstance(source.data_files, str | list | None) else True
    if not by_library and not has_files:
        yield Problem(path, "needs data_files, or a data set's id as its type")
    if by_library and has_files and source.type not in ("huggingface", "hf"):
        yield Problem((*path, "type"), f"is {source.type!r}; with data_files it must be one of {', '.join(FILE_TYPES)}")
    for name, split in (("split", source.split), ("eval_split", source.eval_split)):
        if split and not by_library and not SPLIT.fullmatch(split.replace(" ", "")):
            yield Problem((*path, name), f"{split!r} must look like train, train[:100] or train[90%:]")


def check_source(source: InformSettings, path: KeyPath, found: Findings) -> None:
    """A source that names nothing is an error. Its other faults stop only what reads the data."""
    for fault in list(source_faults(source, path)) or _file_faults(source, path):
        (found.errors if fault.path == path and not source.type else found.obstacles).append(fault)
    if source.revision and not _by_library(source):
        found.error((*path, "revision"), "only a data set on the Hub has revisions; remove the key")
    if source.num_rows and source.num_rows > MOST_ROWS:
        found.error((*path, "num_rows"), f"is above the limit of {MOST_ROWS:,}")
    overlaps = source.eval_split and _split_name(source.eval_split) == (source.split or "train").replace(" ", "")
    if overlaps and source.eval_files is None and not source.num_rows:
        cure = "leave them out with a split such as train[:90%]"
        found.caution(path, f"the rows of eval_split are trained on too; {cure}")
    if source.name and not _by_library(source):
        found.caution((*path, "name"), "has no effect: only a data set given as type has subsets")
    try:
        "".encode(source.encoding or "utf-8")
    except (LookupError, ValueError):
        found.error((*path, "encoding"), f"{source.encoding!r} is not an encoding; use a name such as utf-8 or cp1251")


def _file_faults(source: InformSettings, path: KeyPath) -> Iterator[Problem]:
    """What the names of its files show. None of them is opened, or need be there."""
    if _by_library(source):
        if source.data_files is None and re.fullmatch(r"[\w-]+", name := str(source.type)) and not os.path.isdir(name):
            yield Problem((*path, "type"), f"{name!r} is not a folder, a Hub id (owner/name) or a file format")
        return
    for key in ("data_files", "eval_files"):
        if any("://" in name for name in _names(getattr(source, key))):
            yield Problem((*path, key), "takes local files; download them, or give a Hub id as type")
    if isinstance(source.eval_files, str | list) and not source.eval_files:
        yield Problem((*path, "eval_files"), "is empty; name a file, or leave it out")
    trained, held_out = (_split_name(split) for split in (source.split, source.eval_split))
    wanted = [("split", "data_files", trained)]
    if source.eval_files is not None or source.eval_split:
        wanted.append(("eval_split", "data_files" if source.eval_files is None else "eval_files", held_out))
    for key, holder, split in wanted:
        if isinstance(files := getattr(source, holder), dict):
            if split not in files:
                yield Problem((*path, key), f"{holder} has no split {split!r}, only {', '.join(files)}")
        elif (key, holder) == ("eval_split", "data_files") and _are_files(_names(files)):
            bounds = (source.eval_split or "").partition("[")[2].strip(" :]")
            if split != trained or not bounds:
                yield Problem((*path, key), "data_files has no splits; use a slice such as train[90%:], or eval_files")


def _split_name(split: str | None) -> str:
    return (split or "").replace(" ", "").partition("[")[0] or "train"


def _names(files: object) -> list[str]:
    return [name for name in (files if isinstance(files, list) else [files]) if isinstance(name, str)]


def _are_files(names: list[str]) -> bool:
    def is_file(name: str) -> bool:
        return bool(FILE_TYPES.keys() & name.lower().split(".")[1:]) and not os.path.isdir(os.path.expanduser(name))

    return bool(names) and all(map(is_file, names))


def _by_library(source: InformSettings) -> bool:
    return bool(source.type) and str(source.type).lower() not in (*FILE_TYPES, "imagefolder", "audiofolder")
