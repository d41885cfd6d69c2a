"""Decides which examples share a row and which rows share a step: pure functions of lengths and a seed."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from easydel.trainers.data.kinds.arrays import round_up

_PACKING_WINDOW = 2**14  # examples
_MOST_BUCKETS = 4
WORTH_A_COMPILATION = 0.08  # the share of all positions that another width must save


class Plan(NamedTuple):
    examples: np.ndarray  # row after row
    row_starts: np.ndarray  # [rows + 1], in `examples`
    widths: np.ndarray  # [steps]

    def row(self, index: int) -> list[int]:
        """Empty past the end."""
        bounds = self.row_starts[index : index + 2]
        return self.examples[slice(*bounds)].tolist() if len(bounds) == 2 else []


def best_fit_decreasing(lengths: np.ndarray, width: int) -> np.ndarray:
    """The row of each example: the longest go first, each into the fullest row that has room for it."""
    count = len(lengths)
    by_length = np.argsort(-lengths, kind="stable")
    spaces: list[int] = []  # room * count + row, sorted
    rows = []
    for length in lengths[by_length].tolist():
        place = bisect_left(spaces, length * count)
        space = spaces.pop(place) if place < len(spaces) else width * count + len(spaces)
        rows.append(space % count)
        insort(spaces, space - length * count)
    row_of = np.empty(count, np.int32)
    row_of[by_length] = rows
    return row_of


def _narrowest(lengths: np.ndarray, width: int, step_rows: int) -> int:
    """The narrowest rows that need no more steps than `width` does. Few examples then fill their last step too."""
    rows = round_up(int(best_fit_decreasing(lengths, width).max(initial=0)) + 1, step_rows)
    least = round_up(max(int(lengths.max(initial=1)), -(-int(lengths.sum()) // rows)), 64)
    candidates = range(least, int((1 - WORTH_A_COMPILATION) * width), 64)
    return next((narrow for narrow in candidates if best_fit_decreasing(lengths, narrow).max(initial=0) < rows), width)


def packing_windows(examples: int) -> int:
    return max(examples // _PACKING_WINDOW, 1)


def packed_plan(
    order: np.ndarray, lengths: np.ndarray, width: int, step_rows: int, rng: np.random.Generator | None
) -> Plan:
    """Rearranges `order` in place. A window's rows are shuffled, or with no `rng` follow their first examples."""
    if len(order) <= _PACKING_WINDOW:
        width = _narrowest(lengths[order].astype(int), width, step_rows)
    starts, done = [np.zeros(1, order.dtype)], 0
    for window in np.array_split(order, packing_windows(len(order))):
        row_of = best_fit_decreasing(lengths[window].astype(int), width)
        firsts = np.unique(row_of, return_index=True)[1]
        row_of = (rng.permutation(len(firsts)) if rng else firsts.argsort().argsort())[row_of]
        window[:] = window[np.argsort(row_of, kind="stable")]
        starts.append(done + np.cumsum(np.bincount(row_of), dtype=order.dtype))
        done += len(window)
    row_starts = np.concatenate(starts)
    return Plan(order, row_starts, np.full(-(-(len(row_starts) - 1) // step_rows), width))


def bucketed_plan(
    order: np.ndarray, lengths: np.ndarray, buckets: Sequence[int], step_rows: int, rng: np.random.Generator | None
) -> Plan:
    """An example to a row. With `rng`, a step draws from one bucket where it can, and the steps are shuffled."""
    bucket_of = np.searchsorted(buckets, np.arange(int(lengths.max()) + 1)).astype(np.int8)[lengths]
    if rng and len(buckets) > 1:
        whole = order[: len(order) - len(order) % step_rows]
        steps = whole[np.argsort(bucket_of[whole], kind="stable")].reshape(-1, step_rows)
        order = np.concatenate([rng.permutation(steps).ravel(), order[len(whole) :]])
    widest = np.maximum.reduceat(bucket_of[order], np.arange(0, len(order), step_rows))
    return Plan(order, np.arange(len(order) + 1, dtype=order.dtype), np.asarray(buckets)[widest])


def choose_buckets(lengths: np.ndarray, max_length: int, several: bool) -> list[int]:
    """Start from a width that holds everything, and add those that save the most padding."""
    distinct, counts = np.unique(lengths, return_counts=True)
    multiple = 128 if distinct[-1] > 512 else 64
    buckets = [min(round_up(max(distinct[-1], 1), multiple), max_length)]
    candidates = np.arange(multiple, buckets[0], multiple)

    def positions(widths: list[int]) -> int:
        return int(counts @ np.asarray(widths)[np.searchsorted(widths, distinct)])

    while several and len(candidates) and len(buckets) < _MOST_BUCKETS:
        wider = min((sorted([*buckets, int(width)]) for width in candidates), key=positions)
        if positions(wider) > (1 - WORTH_A_COMPILATION) * positions(buckets):
            break
        buckets = wider
    return buckets


def stream_buckets(max_length: int, several: bool) -> list[int]:
    """With no lengths to go by: halves."""
    halves = {round_up(max_length >> shift, 64) for shift in range(1, _MOST_BUCKETS if several else 1)}
    return [*sorted(width for width in halves if 0 < width < max_length), max_length]


def mix(sources: Sequence[np.ndarray], weights: Sequence[float], epoch: int, seed: int | None) -> np.ndarray:
    """An epoch of as many examples as the sources hold, shared out by weight and evenly interleaved.

    Each source fills its share by going through its examples again and again, from where the last epoch stopped,
    so that none is seen twice before all are seen once.
    """
    shares = np.asarray(weights) / sum(weights) * sum(map(len, sources))
    drawn = []
    for index, (examples, share) in enumerate(zip(sources, shares, strict=True)):
        start, stop = round(epoch * share), round((epoch + 1) * share)
        turns = range(start // len(examples), -(-stop // len(examples)))
        passes = [examples if seed is None else generator(seed, "pass", index, n).permutation(examples) for n in turns]
        drawn.append(np.concatenate([examples[:0], *passes])[start % len(examples) :][: stop - start])
    spread = np.concatenate([(np.arange(len(examples)) + 0.5) / max(len(examples), 1) for examples in drawn])
    return np.concatenate(drawn)[np.argsort(spread, kind="stable")]


def share_out(rows: int, weights: Sequence[float], taken: Sequence[int]) -> list[tuple[int, int]]:
    """Give each row to the source that is furthest behind its weight. Each source with its rows, as first served."""
    sources = range(len(weights))

    def lead(source: int, extra: int) -> float:
        return (taken[source] + extra + 0.5) / weights[source]

    def due(total: int) -> list[int]:
        return [max(int(total * weights[source] / sum(weights)) - taken[source], 0) for source in sources]

    # All but the last few rows are given at once, since a batch may be huge.
    totals, most = range(sum(taken) + rows + 1), rows - 2 * len(weights)
    quotas = due(max(bisect_left(totals, most, key=lambda total: sum(due(total))) - 1, 0))
    for _ in range(rows - sum(quotas)):
        quotas[min(sources, key=lambda source: lead(source, quotas[source]))] += 1
    return [
        (source, quotas[source]) for source in sorted(sources, key=lambda source: lead(source, 0)) if quotas[source]
    ]


def generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(*purpose.encode(), *counters)))
