"""Draws docs/performance.png from the first table of docs/performance.md.

python -m benchmarks.chart
"""

from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs/performance.md"


def main() -> None:
    table = next(block for block in PAGE.read_text("utf-8").split("\n\n") if block.startswith("|"))
    rows = [[cell.strip(" *") for cell in line.strip("|").split("|")] for line in table.splitlines()[:1:-1]]
    figure = Figure(figsize=(8, 0.42 * len(rows) + 0.9), layout="constrained")
    axes = figure.subplots()
    for place, (_, _, _, ratio, target) in enumerate(rows):
        bound, _, wanted = target.partition(" ")
        # Where less is better, the bar is the inverse.
        gain, goal = (float(value) ** (-1 if bound == "≤" else 1) for value in (ratio, wanted))
        axes.barh(place, gain, color="#3b7ea1" if gain >= goal else "#d9822b")
        axes.plot([goal, goal], [place - 0.45, place + 0.45], color="black")
    axes.axvline(1, color="grey", linestyle=":")
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set_xlabel("times better than the peer; a black line is the target")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()
