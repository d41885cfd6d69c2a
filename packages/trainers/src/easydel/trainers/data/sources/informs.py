"""Chooses the source that an entry of `mixture.informs` describes."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.sources.data_sets import Datasets, is_saved_dataset
from easydel.trainers.data.sources.files import Files, expand
from easydel.trainers.data.sources.readers import FILE_TYPES
from easydel.trainers.data.sources.source import Objects, Source

_SPLIT = re.compile(r"([\w.-]*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


def _has_splits(data: Any) -> bool:
    paths = data if isinstance(data, list | tuple) else [data]
    return isinstance(data, Mapping) or any(
        isinstance(path, str | os.PathLike) and Path(path).expanduser().is_dir() for path in paths
    )


def open_source(
    inform: Mapping[str, Any], key: str, *, evaluation: bool = False, streaming: bool = False, token: str | None = None
) -> Source | None:
    """An inform's training rows, or its evaluation rows if it names any. Reads no data and uses no network."""
    own_files = evaluation and inform.get("eval_files") is not None
    if evaluation and not own_files and not inform.get("eval_split"):
        return None
    data = inform["eval_files"] if own_files else inform.get("data_files")
    asked = str(inform.get("eval_split" if evaluation else "split") or "train").replace(" ", "")
    kind, limit = inform.get("type"), None if evaluation else inform.get("num_rows")
    file_type = FILE_TYPES.get(str(kind).lower())
    by_library = kind is not None and not file_type and kind not in ("imagefolder", "audiofolder")
    if by_library and data is None:
        data = kind
    elif by_library and not own_files and kind not in ("huggingface", "hf"):
        raise ValueError(f"{key}.type is {kind!r}; with data_files it must be one of {', '.join(FILE_TYPES)}")
    if data is None:
        raise ValueError(f"{key} needs data_files, or a Hub data set's id as its type")
    trained = str(inform.get("split") or "train").replace(" ", "")
    same_split = (asked.partition("[")[0] or "train") == (trained.partition("[")[0] or "train")
    if evaluation and not own_files and same_split and "[" not in trained and not inform.get("num_rows"):
        warn_once(f"{key}: the rows of eval_split are trained on too; leave them out with a split such as train[:90%].")
    if by_library and not own_files and isinstance(data, str | os.PathLike):
        return _library_source(data, inform, asked, limit, streaming, token)

    if not (parsed := _SPLIT.fullmatch(asked)):
        raise ValueError(f"{key}: the split {asked!r} must look like train, train[:100] or train[90%:]")
    split, bounds = parsed[1] or "train", (parsed[2], parsed[3])
    name = f"{key}.{'eval_files' if own_files else 'data_files'}"
    if evaluation and not own_files:
        if not _has_splits(data) and not (same_split and any(bounds)):
            raise ValueError(f"{key}.eval_split: {name} has no splits; use a slice such as train[90%:], or eval_files")
    elif split != "train" and not _has_splits(data):
        warn_once(f"{name} has no splits, so the name {split!r} selects nothing in it.")
    if inform.get("name") and not by_library:
        warn_once(f"{key}.name has no effect: only a data set given as type has subsets.")
    if isinstance(data, Mapping):
        if split not in data:
            raise ValueError(f"{name} has no split {split!r}, only {', '.join(map(str, data))}")
        data = data[split]
    if type(data).__module__.startswith("datasets."):
        return Datasets(name, inform, bounds, limit, data, split, streaming and not evaluation)
    if isinstance(data, Iterator):
        raise ValueError(
            f"{name} is an iterator, which can be read only once; give a list or a datasets.IterableDataset"
        )
    if type(data).__name__ == "DataFrame":
        raise ValueError(f"{name} is a data frame; give its rows as a list of dicts")
    items = [data] if isinstance(data, str | os.PathLike) else list(data)
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        return Objects(name, inform, bounds, limit, items)
    if len(items) == 1 and (folder := Path(items[0]).expanduser()).is_dir() and is_saved_dataset(folder):
        return Datasets(str(items[0]), inform, bounds, limit, folder, split)
    paths = [path for item in items for path in expand(item, split, file_type)]
    return Files(", ".join(map(str, items)), inform, bounds, limit, paths, file_type)


def _library_source(
    location: str | os.PathLike[str],
    inform: Mapping[str, Any],
    split: str,
    limit: int | None,
    streaming: bool,
    token: str | None,
) -> Source:
    folder = Path(location).expanduser()
    if not folder.is_dir() and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(location)):
        raise FileNotFoundError(
            f"type {str(location)!r} is not a folder, a Hub id (owner/name) or one of {', '.join(FILE_TYPES)}"
        )
    bounds: tuple[str | None, str | None] = (None, None)
    # `datasets` slices only what it loads whole.
    if (streaming or is_saved_dataset(folder)) and (parsed := _SPLIT.fullmatch(split)):
        split, bounds = parsed[1], (parsed[2], parsed[3])
    return Datasets(
        str(location), inform, bounds, limit, folder if folder.is_dir() else str(location), split, streaming, token
    )
