"""Chooses the source that each entry of `mixture.informs` describes. It reads no data."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from easydel.infra.base_module.text import RULES
from easydel.infra.elarge_model import ConfigError, Settings
from easydel.infra.elarge_model.schema import InformSettings
from easydel.infra.elarge_model.schema.sources import FILE_TYPES, SPLIT, source_faults
from easydel.trainers.data.sources.columns import columns_of
from easydel.trainers.data.sources.data_sets import Datasets, is_saved_dataset
from easydel.trainers.data.sources.files import Files, expand
from easydel.trainers.data.sources.frames import FrameRows, is_frame
from easydel.trainers.data.sources.source import Objects, Source, warn_of_no_splits


def open_sources(settings: Settings, evaluation: bool = False) -> list[Source]:
    """Each inform's training rows, or the evaluation rows of those that name any."""
    if not settings.mixture.informs:
        raise ValueError("mixture.informs is empty; add an entry such as {data_files: train.jsonl}")
    for number, inform in enumerate(settings.mixture.informs):
        if faults := list(source_faults(inform, ("mixture", "informs", number))):
            raise ConfigError(faults)
    rules = settings.mixture.rules or RULES
    sources = [
        replace(_open(inform, f"mixture.informs[{number}]", evaluation, settings), rules=rules)
        for number, inform in enumerate(settings.mixture.informs)
        if not evaluation or inform.eval_files is not None or inform.eval_split
    ]
    for number, source in enumerate(() if evaluation else sources):
        if source.inform.revision and not (isinstance(source, Datasets) and source.on_hub):
            problem = f"only a data set on the Hub has revisions, and {source.name} is local; remove the key"
            raise ValueError(f"mixture.informs[{number}].revision: {problem}")
    return sources


def read_rows(settings: Settings) -> Iterator[dict[str, Any]]:
    """Each inform's training rows in turn, with the columns that `format_fields` renames."""
    for source in open_sources(settings):
        for row in source.rows():
            try:
                as_read = isinstance(row.values, dict) and not source.renames
                yield row.values if as_read else columns_of(row.values, source.renames)
            except ValueError as error:
                if not settings.mixture.skip_broken_rows:
                    raise ValueError(f"{row.where}: {error}") from None


def hub_commits(settings: Settings) -> dict[int, str]:
    """The commit that each inform on the Hub means now, by the inform's index, where that can be known."""
    sources = enumerate(open_sources(settings))
    return {number: source.commit for number, source in sources if isinstance(source, Datasets) and source.commit}


def _open(inform: InformSettings, key: str, evaluation: bool, settings: Settings) -> Source:
    own_files = evaluation and inform.eval_files is not None
    data: Any = inform.eval_files if own_files else inform.data_files
    trained = (inform.split or "train").replace(" ", "")
    asked, limit = ((inform.eval_split or "train").replace(" ", ""), None) if evaluation else (trained, inform.num_rows)
    if data is None or (inform.type in ("huggingface", "hf") and not own_files and isinstance(data, str | os.PathLike)):
        return _library_source(str(inform.type if data is None else data), inform, asked, limit, settings)

    if not (parsed := SPLIT.fullmatch(asked)):
        raise ValueError(f"{key}: the split {asked!r} must look like train, train[:100] or train[90%:]")
    split, bounds = parsed[1] or "train", (parsed[2], parsed[3])
    name = f"{key}.{'eval_files' if own_files else 'data_files'}"
    if evaluation and not own_files:
        if not _has_splits(data) and not (split == (trained.partition("[")[0] or "train") and any(bounds)):
            raise ValueError(f"{key}.eval_split: {name} has no splits; use a slice such as train[90%:], or eval_files")
    elif split != "train" and not _has_splits(data):
        warn_of_no_splits(name, split)
    if isinstance(data, Mapping):
        if split not in data:
            raise ValueError(f"{name} has no split {split!r}, only {', '.join(map(str, data))}")
        data = data[split]
    if type(data).__module__.startswith("datasets."):
        return Datasets(name, inform, bounds, limit, data, split, settings.mixture.streaming and not evaluation)
    if isinstance(data, Iterator):
        cure = "give a list or a datasets.IterableDataset"
        raise ValueError(f"{name} is an iterator, which can be read only once; {cure}")
    if is_frame(data):
        return Objects(name, inform, bounds, limit, FrameRows(name, data))
    if type(data).__name__ == "DataFrame":
        raise ValueError(f"{name} is a data frame, but not pandas'; give its rows as a list of dicts")
    items = [data] if isinstance(data, str | os.PathLike) else list(data)
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        return Objects(name, inform, bounds, limit, items)
    if len(items) == 1 and (folder := Path(items[0]).expanduser()).is_dir() and is_saved_dataset(folder):
        return Datasets(str(items[0]), inform, bounds, limit, folder, split)
    file_type = FILE_TYPES.get(str(inform.type).lower())
    paths = [path for item in items for path in expand(item, split, file_type)]
    return Files(", ".join(map(str, items)), inform, bounds, limit, paths, file_type)


def _library_source(name: str, inform: InformSettings, split: str, limit: int | None, settings: Settings) -> Source:
    folder, streaming = Path(name).expanduser(), settings.mixture.streaming
    if not folder.is_dir() and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        forms = f"a folder, a Hub id (owner/name) or one of {', '.join(FILE_TYPES)}"
        raise FileNotFoundError(f"type {name!r} is not {forms}")
    bounds: tuple[str | None, str | None] = (None, None)
    # `datasets` slices only what it loads whole.
    if (streaming or is_saved_dataset(folder)) and (parsed := SPLIT.fullmatch(split)):
        split, bounds = parsed[1], (parsed[2], parsed[3])
    location = folder if folder.is_dir() else name
    return Datasets(name, inform, bounds, limit, location, split, streaming, settings.loader.token)


def _has_splits(data: Any) -> bool:
    paths = data if isinstance(data, list | tuple) else [data]
    return isinstance(data, Mapping) or any(
        isinstance(path, str | os.PathLike) and Path(path).expanduser().is_dir() for path in paths
    )
