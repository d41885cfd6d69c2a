"""Rows from local files, and the files that a glob or a folder stands for."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from easydel.inference.host.cache import file_digest
from easydel.infra.etils.notices import note_once, warn_once
from easydel.trainers.data.sources.columns import KNOWN_COLUMNS
from easydel.trainers.data.sources.readers import Row, named_type, read_file
from easydel.trainers.data.sources.source import Position, Source, rows_from, warn_of_no_splits

_MEDIA_COLUMNS = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff"), "image"),
    **dict.fromkeys((".wav", ".flac", ".ogg", ".opus", ".mp3"), "audio"),
}
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_NOT_DATA = re.compile(r"[._]|~\$|(readme|license|dataset_infos?)(\.|$)", re.IGNORECASE)


@dataclass
class Files(Source):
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
        if self.content_field in ("content", "value"):  # Then an array of messages is an array of rows.
            known |= {"role"}
        while position.setdefault("file", 0) < len(self.paths):
            path = self.paths[position["file"]]
            if column := _MEDIA_COLUMNS.get(path.suffix.lower()):
                row = Row(str(path), {column: path.name, "label": path.parent.name}, path.parent)
                yield from rows_from(position, [row])
            else:
                yield from rows_from(position, read_file(path, self.file_type, self.inform.encoding, known, self.rules))
            position.update(file=position["file"] + 1, row=0)


def _is_media(path: Path) -> bool:
    return path.suffix.lower() in _MEDIA_COLUMNS


def walk(folder: Path, everything: bool = False) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        found += [Path(parent, name) for name in names if everything or not _NOT_DATA.match(name)]
    return sorted(found)


def _folder_files(folder: Path, split: str, file_type: str | None) -> list[Path]:
    """A folder's files of `split`, if their names or those of their subfolders tell; otherwise all of them."""
    paths = walk(folder)
    if file_type == "documents":  # A document's name may hold any word.
        if split != "train":
            warn_of_no_splits(folder, split)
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
    if unknown := [path.name for path in paths if not named_type(path) and not _is_media(path)]:
        warn_once(
            f"{folder}: leaving out {len(unknown)} files of no known type, such as {unknown[0]}; a glob reads any."
        )
    return chosen


def expand(pattern: str | os.PathLike[str], split: str, file_type: str | None) -> list[Path]:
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
