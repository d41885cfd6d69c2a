"""Turns an entry of `mixture.informs` into rows: from files, from the `datasets` library, or from Python."""

import glob
import hashlib
import os
import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from easydel.infra.etils.notices import note_once, warn_once
from easydel.trainers.data.cache import digest, file_digest
from easydel.trainers.data.chat.rows import KNOWN_COLUMNS, column_name, is_blank
from easydel.trainers.data.sources.readers import FILE_TYPES, Row, class_names, from_arrow, named_type, read_file

_MEDIA_COLUMNS = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff"), "image"),
    **dict.fromkeys((".wav", ".flac", ".ogg", ".opus", ".mp3"), "audio"),
}
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SPLIT = re.compile(r"([\w.-]*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_NOT_DATA = re.compile(r"[._]|~\$|(readme|license|dataset_infos?)(\.|$)", re.IGNORECASE)

# Where a reading has got to, as JSON. `Source.rows` starts from it and keeps it up to date.
Position = dict[str, Any]


@dataclass
class Source(ABC):
    """One split of one inform."""

    name: str
    inform: Mapping[str, Any]
    bounds: tuple[str | None, str | None] = (None, None)
    limit: int | None = None

    @abstractmethod
    def _content(self, memory: Path) -> Any:
        """JSON that changes whenever the rows do."""

    @abstractmethod
    def _read(self, position: Position) -> Iterator[Row]: ...

    @cached_property
    def renames(self) -> dict[str, str]:
        return {column_name(old): column_name(new) for old, new in (self.inform.get("format_fields") or {}).items()}

    @cached_property
    def content_field(self) -> str | None:
        name = self.inform.get("content_field")
        return self.renames.get(column_name(name), column_name(name)) if name else None

    @property
    def folders(self) -> list[str]:
        """Where the rows' relative paths start."""
        return [os.getcwd()]

    def digest(self, memory: Path) -> str:
        return digest([self._content(memory), self.bounds, self.limit, self.renames, self.content_field])

    def rows(self, position: Position | None = None) -> Iterator[Row]:
        position = {} if position is None else position
        start, stop = self._range
        rows = filter(_has_values, self._read(position))
        while stop is None or position.get("seen", 0) < stop:
            if (row := next(rows, None)) is None:
                return
            position["seen"] = position.get("seen", 0) + 1
            if position["seen"] > start:
                yield row

    @cached_property
    def _range(self) -> tuple[int, int | None]:
        relative = any(bound and (bound[0] == "-" or bound[-1] == "%") for bound in self.bounds)
        total = sum(map(_has_values, self._read({}))) if relative else 0

        def index(bound: str) -> int:
            offset = round(int(bound[:-1]) * total / 100) if bound[-1] == "%" else int(bound)
            return max(total + offset, 0) if bound[0] == "-" else offset

        start = index(self.bounds[0] or "0")
        stops = [index(self.bounds[1]) if self.bounds[1] else None, None if self.limit is None else start + self.limit]
        return start, min((stop for stop in stops if stop is not None), default=None)


def _has_values(row: Row) -> bool:
    return not all(map(is_blank, row.values.values())) if isinstance(row.values, dict) else not is_blank(row.values)


def _rows_digest(rows: Iterable[Row]) -> str:
    content = hashlib.sha256()
    for row in rows:
        content.update(pickle.dumps((row.values, row.classes)))
    return content.hexdigest()


def _from(position: Position, rows: Iterable[Row]) -> Iterator[Row]:
    for row in islice(rows, position.setdefault("row", 0), None):
        position["row"] += 1
        yield row


@dataclass
class _Files(Source):
    paths: list[Path] = field(default_factory=list)
    file_type: str | None = None

    @property
    def folders(self) -> list[str]:
        return [*super().folders, *sorted({str(path.parent.resolve()) for path in self.paths})]

    def _content(self, memory: Path) -> Any:
        # Images and audio are watched by the store, like those that a table names.
        return self.file_type, [str(p) if _is_media(p) else (named_type(p), file_digest(p, memory)) for p in self.paths]

    def _read(self, position: Position) -> Iterator[Row]:
        known = KNOWN_COLUMNS | {*self.renames, *self.renames.values(), self.content_field or "text"}
        while position.setdefault("file", 0) < len(self.paths):
            path = self.paths[position["file"]]
            if column := _MEDIA_COLUMNS.get(path.suffix.lower()):
                yield from _from(
                    position, [Row(str(path), {column: path.name, "label": path.parent.name}, path.parent)]
                )
            else:
                yield from _from(position, read_file(path, self.file_type, known))
            position.update(file=position["file"] + 1, row=0)


@dataclass
class _Objects(Source):
    """A list of rows."""

    items: Any = ()

    def _content(self, memory: Path) -> Any:
        return _rows_digest(self.rows())

    def _read(self, position: Position) -> Iterator[Row]:
        rows = (Row(f"{self.name}, row {number}", _with_lists(item)) for number, item in enumerate(self.items, 1))
        return _from(position, rows)


def _with_lists(value: Any) -> Any:
    """pandas gives a list of messages as an array of objects."""
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
        return [_with_lists(item) for item in value]
    return value


@dataclass
class _Datasets(Source):
    """A `datasets` object, or the Hub id or folder from which to load one."""

    location: Any = None
    split: str = "train"
    streaming: bool = False
    token: str | None = None

    def _content(self, memory: Path) -> Any:
        if isinstance(self.location, Path):
            files = {str(p.relative_to(self.location)): file_digest(p, memory) for p in _walk(self.location, True)}
            return files, self.inform.get("name"), self.split
        if isinstance(self.location, str) and self._revision:
            return self.location, self._revision, self.inform.get("name"), self.split
        fingerprint = getattr(self._dataset, "_fingerprint", None)
        # A stream may be endless, so it is known by its start.
        return fingerprint or _rows_digest(islice(self.rows(), 100 if self.streaming else None))

    @cached_property
    def _revision(self) -> str | None:
        """The Hub's current commit. Without the Hub, `datasets` may still have a copy."""
        from huggingface_hub import dataset_info

        try:
            return dataset_info(self.location, token=self.token, timeout=10).sha
        except Exception:  # The Hub's errors share no base class with its HTTP client's.
            return None

    @cached_property
    def _dataset(self) -> Any:
        import datasets

        dataset = self.location
        try:
            if isinstance(dataset, Path) and _is_saved_dataset(dataset):
                dataset = datasets.load_from_disk(str(dataset))
            elif isinstance(dataset, Path | str):
                hub = {"revision": self._revision, "token": self.token} if isinstance(dataset, str) else {}
                dataset = datasets.load_dataset(
                    str(dataset), self.inform.get("name"), split=self.split, streaming=self.streaming, **hub
                )
        except Exception as error:  # Each of its file readers has errors of its own.
            raise ValueError(f"the data set {self.name} can't be loaded: {error.__cause__ or error}") from None
        if isinstance(dataset, Mapping):
            if self.split not in dataset:
                raise ValueError(f"{self.name} has no split {self.split!r}, only {', '.join(dataset)}")
            dataset = dataset[self.split]
        # A format such as "pandas" changes the type of every value. A transform ("custom") is the user's own rows.
        if isinstance(dataset, datasets.Dataset) and dataset.format["type"] not in (None, "custom"):
            dataset = dataset.with_format(None)
        # We decode media ourselves: `datasets` needs torch for audio.
        for column, feature in (dataset.features or {}).items():
            if isinstance(feature, datasets.Image | datasets.Audio):
                dataset = dataset.cast_column(column, type(feature)(decode=False))
        return dataset

    def _read(self, position: Position) -> Iterator[Row]:
        dataset = self._dataset
        classes = class_names({name: getattr(f, "names", None) for name, f in (dataset.features or {}).items()})
        done = position.setdefault("row", 0)
        if stream := hasattr(dataset, "state_dict"):
            dataset = dataset.with_format(None)  # A copy, so that two readings don't share a position.
            if "state" in position:
                dataset.load_state_dict(position["state"])
        elif done:
            dataset = dataset.select(range(done, len(dataset))) if done < len(dataset) else ()
        for values in dataset:
            position["row"] += 1
            if stream:
                position["state"] = dataset.state_dict()
            yield Row(f"{self.name}, row {position['row']}", from_arrow(values), classes=classes)


def _is_media(path: Path) -> bool:
    return path.suffix.lower() in _MEDIA_COLUMNS


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def _walk(folder: Path, everything: bool = False) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        found += [Path(parent, name) for name in names if everything or not _NOT_DATA.match(name)]
    return sorted(found)


def _folder_files(folder: Path, split: str, file_type: str | None) -> list[Path]:
    """A folder's files of `split`, if their names or those of their subfolders tell; otherwise all of them."""
    paths = _walk(folder)
    if file_type == "documents":
        return [path for path in paths if not _is_media(path)]
    tables = [path for path in paths if named_type(path) and file_type in (None, named_type(path))]
    media = [path for path in paths if _is_media(path)]
    if len(media) >= len(tables) and all(named_type(path) == "text" for path in tables):
        tables = media

    def splits(path: Path) -> set[str]:
        relative = path.relative_to(folder)
        words = re.findall("[a-z]+", ("".join(relative.parts[:-2][:1]) if _is_media(path) else str(relative)).lower())
        named = re.search(rf"(^|/){re.escape(split)}([-./]|$)", relative.as_posix())
        return {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS} | ({split} if named else set())

    wanted = _SPLIT_WORDS.get(split, split)
    chosen = [path for path in tables if wanted in splits(path)]
    if not chosen and wanted == "train":
        chosen = [path for path in tables if not splits(path)]
    if not chosen:
        missing = f"files of the split {split!r}" if tables else "data files"
        raise FileNotFoundError(f"the folder {folder} has no {missing}")
    if left_out := len(tables) - len(chosen):
        note_once(f"{folder}: {len(chosen)} files are the split {split!r}; leaving out {left_out} others.")
    return chosen


def _expand(pattern: str | os.PathLike[str], split: str, file_type: str | None) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.is_dir():
        return _folder_files(path, split, file_type)
    if path.exists():
        return [path]
    if matches := [match for match in sorted(map(Path, glob.glob(str(path), recursive=True))) if match.is_file()]:
        return matches
    if "://" in str(pattern):
        raise FileNotFoundError(f"{pattern}: data_files takes local files; download it, or give a Hub id as type")
    hint = "; a Hub data set's id goes in type" if re.fullmatch(r"[\w-]+/[\w-]+", str(pattern)) else ""
    raise FileNotFoundError(f"no data file matches {pattern} (the working folder is {Path.cwd()}){hint}")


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
        return _Datasets(name, inform, bounds, limit, data, split, streaming and not evaluation)
    if isinstance(data, Iterator):
        raise ValueError(
            f"{name} is an iterator, which can be read only once; give a list or a datasets.IterableDataset"
        )
    if type(data).__name__ == "DataFrame":
        raise ValueError(f"{name} is a data frame; give its rows as a list of dicts")
    items = [data] if isinstance(data, str | os.PathLike) else list(data)
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        return _Objects(name, inform, bounds, limit, items)
    if len(items) == 1 and (folder := Path(items[0]).expanduser()).is_dir() and _is_saved_dataset(folder):
        return _Datasets(str(items[0]), inform, bounds, limit, folder, split)
    paths = [path for item in items for path in _expand(item, split, file_type)]
    return _Files(", ".join(map(str, items)), inform, bounds, limit, paths, file_type)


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
    if (streaming or _is_saved_dataset(folder)) and (parsed := _SPLIT.fullmatch(split)):
        split, bounds = parsed[1], (parsed[2], parsed[3])
    return _Datasets(
        str(location), inform, bounds, limit, folder if folder.is_dir() else str(location), split, streaming, token
    )
