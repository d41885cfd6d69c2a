"""Rows through the `datasets` library."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from easydel.infra.factory.hub import dataset_commit
from easydel.trainers.data.cache import file_digest
from easydel.trainers.data.sources.files import walk
from easydel.trainers.data.sources.readers import Row, class_names, from_arrow
from easydel.trainers.data.sources.source import Position, Source, rows_digest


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

        dataset = self.location
        try:
            if isinstance(dataset, Path) and is_saved_dataset(dataset):
                dataset = datasets.load_from_disk(str(dataset))
            elif isinstance(dataset, Path | str):
                options = {"revision": self.commit or self.inform.revision, "token": self.token} if self.on_hub else {}
                options |= {"encoding": self.inform.encoding} if self.inform.encoding else {}
                dataset = datasets.load_dataset(
                    str(dataset), self.inform.name, split=self.split, streaming=self.streaming, **options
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


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )
