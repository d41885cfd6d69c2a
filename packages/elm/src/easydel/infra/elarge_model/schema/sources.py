"""The rules for one of `mixture.informs`."""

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
    for fault in source_faults(source, path):
        (found.errors if fault.path == path and not source.type else found.cautions).append(fault)
    trained, held_out = ((split or "").replace(" ", "") for split in (source.split, source.eval_split))
    overlaps = held_out and (held_out.partition("[")[0] or "train") == (trained or "train")
    if overlaps and source.eval_files is None and not source.num_rows:
        cure = "leave them out with a split such as train[:90%]"
        found.caution(path, f"the rows of eval_split are trained on too; {cure}")
    if source.name and not _by_library(source):
        found.caution((*path, "name"), "has no effect: only a data set given as type has subsets")
    try:
        "".encode(source.encoding or "utf-8")
    except (LookupError, ValueError):
        found.error((*path, "encoding"), f"{source.encoding!r} is not an encoding; use a name such as utf-8 or cp1251")


def _by_library(source: InformSettings) -> bool:
    return bool(source.type) and str(source.type).lower() not in (*FILE_TYPES, "imagefolder", "audiofolder")
