"""The output of `easydel predict`: a line for each row, which a stopped job goes on from."""

import contextlib
import io
import json
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from easydel.inference.host.cache import cache_folder, digest
from easydel.infra.factory.hub import Json
from easydel.trainers.data.sources.readers import Row
from easydel.trainers.scoring.predictor import Answer

logger = logging.getLogger(__name__)

_ADDED = ("prediction", "probability", "error")
_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".gz", ".zst", ".zip")
_CURE = "Delete it, or name another file"


def line_of(answer: Answer) -> Json:
    """The row as it was read, with what the model made of it."""
    added = {"probability": answer.probability, "error": answer.problem}
    present = {name: value for name, value in added.items() if value is not None}
    return _columns(answer.row) | {"prediction": answer.prediction} | present


def check_names(rows: Iterable[Row], added: Iterable[str]) -> None:
    """Refuses a row whose own column a prediction would replace."""
    for row in rows:
        if taken := next((name for name in added if name in _columns(row)), None):
            raise ValueError(f"{row.where} has a column {taken!r}, which the output would replace: rename it.")


class PredictionFile:
    """The cache remembers what wrote each such file, so that two models' lines never share one."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a plain file. Name one for the output, such as predictions.jsonl.")
        if path.suffix.lower() in _OTHER_FORMATS:
            raise ValueError(f"Predictions are written as lines of JSON, and not as {path.suffix}. Name a .jsonl file.")
        self.path, self._end = path, 0
        self._record = cache_folder() / "predictions" / digest(str(path.resolve()))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._record.parent.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self._record.with_suffix(".lock"), timeout=0):
                yield
        except Timeout:
            raise OSError(f"Another process is writing {self.path}.") from None

    def done(self, rows: Iterable[Row], origin: Json) -> int:
        """How many of the rows have their lines. Raises unless the file has only such lines, from this `origin`."""
        count, self._end, rows = 0, 0, iter(rows)
        with self.path.open("rb") if self.path.exists() else io.BytesIO() as lines:
            for line in lines:
                if (row := next(rows, None)) is None or not _is_for(line, row):
                    whose = f"the prediction for {row.where}" if row else "a prediction for any of the rows"
                    raise FileExistsError(f"{self.path} exists, and its line {count + 1} is not {whose}. {_CURE}.")
                if line.endswith(b"\n"):
                    count, self._end = count + 1, self._end + len(line)
        if count and not self._record.exists():
            logger.warning("Nothing says which model wrote the first %d lines of %s. They are kept.", count, self.path)
        elif count:
            before = json.loads(self._record.read_bytes())
            if changed := [name for name, value in origin.items() if before.get(name) != digest(value)]:
                raise FileExistsError(f"{self.path} was begun with another {' and '.join(changed)}. {_CURE}.")
        return count

    @contextlib.contextmanager
    def appending(self, origin: Json) -> Iterator[Any]:
        """Gives a function that adds an answer's line. A line that a kill cut short is removed first."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            file.truncate(self._end)
            partial = self._record.with_suffix(".partial")
            partial.write_text(json.dumps({name: digest(value) for name, value in origin.items()}))
            os.replace(partial, self._record)

            def write(answer: Answer) -> None:
                file.write(_encoded(line_of(answer)) + b"\n")
                file.flush()

            yield write


def _columns(row: Row) -> Json:
    if isinstance(row.values, Mapping):
        return dict(row.values)
    return {"text": row.values} if isinstance(row.values, str) else {}


def _is_for(line: bytes, row: Row) -> bool:
    columns = _columns(row)
    if not line.endswith(b"\n"):
        start = _encoded(columns | {"prediction": None}).removesuffix(b"null}")
        return line.startswith(start) or start.startswith(line)
    try:
        written = json.loads(line)
    except (ValueError, RecursionError):
        return False
    if not isinstance(written, dict) or "prediction" not in written:
        return False
    own = {name: value for name, value in written.items() if name in columns or name not in _ADDED}
    return own == json.loads(_encoded(columns))


def _encoded(line: Json) -> bytes:
    return json.dumps(strict(line), ensure_ascii=False).encode(errors="backslashreplace")


def strict(value: Any) -> Any:
    """As JSON has it: null for NaN, and only a name for what it can't hold, such as an image's bytes."""
    if isinstance(value, Mapping):
        return {str(name): strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(strict, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    if hasattr(value, "tolist"):
        return strict(value.tolist())
    return f"<{type(value).__name__}>" if isinstance(value, bytes) or str(value).startswith("<") else str(value)
