"""The rules for one of `mixture.informs`."""

import re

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


def check_source(source: InformSettings, path: KeyPath, found: Findings) -> None:
    by_library = bool(source.type) and str(source.type).lower() not in (*FILE_TYPES, "imagefolder", "audiofolder")
    # A DataFrame has no truth value.
    has_files = bool(source.data_files) if isinstance(source.data_files, str | list | None) else True
    if not by_library and not has_files:
        found.error(path, "needs data_files, or a data set's id as its type")
    if by_library and has_files and source.type not in ("huggingface", "hf"):
        found.error((*path, "type"), f"is {source.type!r}; with data_files it must be one of {', '.join(FILE_TYPES)}")
    trained, held_out = ((split or "").replace(" ", "") for split in (source.split, source.eval_split))
    for name, split in (("split", trained), ("eval_split", held_out)):
        if not by_library and not SPLIT.fullmatch(split):
            found.error((*path, name), f"{split!r} must look like train, train[:100] or train[90%:]")
    overlaps = held_out and (held_out.partition("[")[0] or "train") == (trained or "train")
    if overlaps and source.eval_files is None and not source.num_rows:
        cure = "leave them out with a split such as train[:90%]"
        found.cautions.append(Problem(path, f"the rows of eval_split are trained on too; {cure}"))
    if source.name and not by_library:
        found.cautions.append(Problem((*path, "name"), "has no effect: only a data set given as type has subsets"))
    try:
        "".encode(source.encoding or "utf-8")
    except (LookupError, ValueError):
        found.error((*path, "encoding"), f"{source.encoding!r} is not an encoding; use a name such as utf-8 or cp1251")
