"""The rows of a pandas DataFrame."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


def is_frame(data: object) -> bool:
    pandas = sys.modules.get("pandas")  # Otherwise none can exist.
    return pandas is not None and isinstance(data, pandas.DataFrame)


@dataclass
class FrameRows:
    """Each row as a dict, without the index. However pandas marks a cell as missing, it is None here."""

    name: str
    frame: Any

    def __post_init__(self) -> None:
        if len(repeated := self.frame.columns[self.frame.columns.duplicated()]):
            raise ValueError(f"{self.name} has two columns named {repeated[0]!r}; rename one")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        names = list(map(str, self.frame.columns))
        for cells, missing in zip(self.frame.itertuples(False, None), self.frame.isna().to_numpy(), strict=False):
            yield {
                name: None if absent else _plain(cell) for name, cell, absent in zip(names, cells, missing, strict=True)
            }


def _plain(cell: Any) -> Any:
    """A nullable column gives NumPy's scalars."""
    return cell.item() if getattr(cell, "ndim", None) == 0 and hasattr(cell, "item") else cell
