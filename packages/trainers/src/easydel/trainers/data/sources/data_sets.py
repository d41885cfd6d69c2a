"""Rows through the `datasets` library."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from easydel.inference.host.cache import file_digest, naming_full_disk
from easydel.infra.etils.notices import warn_once
from easydel.infra.factory.hub import dataset_commit
from easydel.trainers.data.sources.columns import without_nulls
from easydel.trainers.data.sources.files import walk
from easydel.trainers.data.sources.readers import Row, check_sizes
from easydel.trainers.data.sources.source import Position, Source, rows_digest, warn_of_no_splits


@dataclass
class Datasets(Source):
    """A `datasets` object, or the Hub id or folder from which to load one."""

    location: Any = None
    split: str = "train"
    streaming: bool = False
    token: str | None = None

    def _content(self, memory: Path) -> Any:
        if isinstance(self.location, Path):
            files = {str(p.relative_to(self.location)): file_digest(p, memory) for p in walk(self.location, True)}
            return files, self.inform.name, self.split
        if self.commit:
            return self.location, self.commit, self.inform.name, self.split
        fingerprint = getattr(self._dataset, "_fingerprint", None)
        # A stream may be endless, so it is known by its start.
        return fingerprint or rows_digest(islice(self.rows(), 100 if self.streaming else None))

    @property
    def on_hub(self) -> bool:
        return isinstance(self.location, str)

    @cached_property
    def commit(self) -> str | None:
        """None if the Hub doesn't tell. `datasets` may still have a copy then."""
        return dataset_commit(self.location, self.token, self.inform.revision) if self.on_hub else None

    @cached_property
    def _dataset(self) -> Any:
        import datasets

        dataset, saved = self.location, isinstance(self.location, Path) and is_saved_dataset(self.location)
        split = self.split if self.split.partition("[")[0] else f"train{self.split}"
        if isinstance(dataset, Path):
            check_sizes(walk(dataset))
        try:
            if saved:
                dataset = datasets.load_from_disk(str(dataset))
            elif isinstance(dataset, Path | str):
                options = {"revision": self.commit or self.inform.revision, "token": self.token} if self.on_hub else {}
                options |= {"encoding": self.inform.encoding} if self.inform.encoding else {}
                with naming_full_disk(Path(datasets.config.HF_DATASETS_CACHE), "set HF_HOME"):
                    dataset = datasets.load_dataset(
                        str(dataset), self.inform.name, split=split, streaming=self.streaming, **options
                    )
        except Exception as error:  # Each of its file readers has errors of its own.
            raise ValueError(f"the data set {self.name} can't be loaded: {error.__cause__ or error}") from None
        if self.on_hub:
            self._check_commit(_cached_commit(dataset))
        if isinstance(dataset, Mapping):
            if split not in dataset:
                raise ValueError(f"{self.name} has no split {split!r}, only {', '.join(dataset)}")
            dataset = dataset[split]
        elif saved and split != "train":
            warn_of_no_splits(self.name, split)
        # A format such as "pandas" changes the type of every value. A transform ("custom") is the user's own rows.
        if isinstance(dataset, datasets.Dataset) and dataset.format["type"] not in (None, "custom"):
            dataset = dataset.with_format(None)
        # We decode media ourselves: `datasets` needs torch for audio.
        for column, feature in (dataset.features or {}).items():
            if isinstance(feature, datasets.Image | datasets.Audio):
                dataset = dataset.cast_column(column, type(feature)(decode=False))
        return dataset

    def _check_commit(self, cached: str | None) -> None:
        """Out of reach of the Hub, `datasets` gives its newest copy, whichever commit it was asked for."""
        if cached and self.commit not in (None, cached):
            problem = f"the Hub is out of reach, and the newest copy in `datasets`' cache is of the commit {cached}"
            raise ValueError(f"{self.name} can't be loaded at the commit {self.commit}: {problem}; go online")
        if cached and self.inform.revision and not self.commit:
            warn_once(
                f"{self.name}: the Hub doesn't tell what {self.inform.revision!r} is; reading the commit {cached}."
            )

    def _read(self, position: Position) -> Iterator[Row]:
        from easydel.trainers.data.sources.arrow_values import arrow_rows, class_names, holds_json

        dataset = self._dataset
        classes = class_names(dataset.features or {}, self.rules)
        done, skipped = position.setdefault("row", 0), 0
        stream = hasattr(dataset, "state_dict")
        # `datasets` would read the JSON 0.3 as 0.30000000000000004, and its nulls would look like Arrow's.
        own_json = self.rules > 1 and dataset.features and holds_json(dataset.features.type)
        own_json = own_json and (stream or dataset.format["type"] != "custom")
        if stream or own_json:  # A copy, so that two readings don't share a position.
            dataset = dataset.with_format("arrow" if own_json else None)
        # The cache is sharded otherwise than the Hub, so a state from either means nothing in the other.
        state = "cached_state" if stream and self.on_hub and _cached_commit(self._dataset) else "state"
        if stream and state in position:
            dataset.load_state_dict(position[state])
        elif stream:
            skipped = done
        elif done:
            dataset = dataset.select(range(done, len(dataset))) if done < len(dataset) else ()
        for item in islice(dataset, skipped, None):
            position["row"] += 1
            if stream:
                position.pop("cached_state" if state == "state" else "state", None)
                position[state] = dataset.state_dict()
            values = next(arrow_rows(item, self.rules)) if own_json else {n: without_nulls(v) for n, v in item.items()}
            yield Row(f"{self.name}, row {position['row']}", values, classes=classes)


def _cached_commit(dataset: Any) -> str | None:
    """The commit that names the folder in `datasets`' cache from which it reads, if it does."""
    if hasattr(dataset, "cache_files"):
        files = [file["filename"] for file in dataset.cache_files]
    else:  # A stream has no public list of its files.
        files = getattr(getattr(dataset, "_ex_iterable", None), "kwargs", {}).get("files", [])
    found = files and re.fullmatch(r"(?!\w+://).*[/\\]([0-9a-f]{40})[/\\][^/\\]+\.arrow", str(files[0]))
    return found[1] if found else None


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )
