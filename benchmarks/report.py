"""How the benchmarks print a comparison."""

from collections.abc import Mapping, Sequence


def table(sides: Sequence[str], rows: Mapping[str, Sequence[float]]) -> None:
    """A figure for each side, then the first side's over each of the others."""
    width = max(map(len, rows))
    heads = [*sides, *(f"ratio to {side}" if len(sides) > 2 else "ratio" for side in sides[1:])]
    print(" " * width, *(f"{head:>12}" for head in heads))
    for name, figures in rows.items():
        cells = [*figures, *(figures[0] / figure for figure in figures[1:])]
        print(
            f"{name:<{width}}", *(f"{cell:>{max(12, len(head))}.3f}" for cell, head in zip(cells, heads, strict=True))
        )
