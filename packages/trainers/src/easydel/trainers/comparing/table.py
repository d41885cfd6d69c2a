"""A comparison, for the terminal."""

import io
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from easydel.infra.etils.terminal import printable

from .comparison import Cell, Comparison

_NARROWEST = 12  # A table is wider than the terminal, rather than have narrower columns.


def table(comparison: Comparison, width: int) -> str:
    made = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False)
    for name in ("", *comparison.names):
        made.add_column(_text(name), overflow="fold")

    def add(title: str, rows: Iterable[tuple[str, Iterable[str | None]]]) -> None:
        made.add_section()
        made.add_row(_text(title))
        for name, cells in rows:
            made.add_row(*map(_text, (f"  {name}", *cells)))

    made.add_row("model", *(_text(side.model) for side in comparison.sides))
    for group, figures in comparison.figures.items():
        add(group, ((name, map(_figure, cells)) for name, cells in figures.items()))
    if comparison.settings:
        add("Settings that differ", comparison.settings.items())
    width = max(width, (_NARROWEST + 3) * (len(comparison.names) + 2))
    Console(file=(out := io.StringIO()), width=width, color_system=None, force_jupyter=False).print(made)
    lines = [line.rstrip() for line in out.getvalue().splitlines()]
    marked = any(cell and cell.best for rows in comparison.figures.values() for row in rows.values() for cell in row)
    return "\n".join(lines + ["", "* is the best of its row."] * marked)


def _figure(cell: Cell | None) -> str | None:
    return cell and cell.value + (f" ± {cell.error}" if cell.error else "") + " *" * cell.best


def _text(text: str | None) -> Text:
    """rich reads no markup in a `Text`."""
    return Text("-" if text is None else printable(text).replace("\n", "\\n").replace("\t", "\\t"))
