"""Finds the tokens of packed rows that need computing: a segment shares its start with the segment before it."""

from itertools import pairwise

import numpy as np


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _originals(ids: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """For each position of a row, the first that has the same tokens up to it. -1 for padding."""
    originals, before = np.where(segments != 0, np.arange(len(ids)), -1), slice(0, 0)
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(segments)) + 1, len(ids)]):
        if segments[start]:
            common = common_prefix(ids[before], ids[start:stop])
            originals[start : start + common] = originals[before][:common]
            before = slice(start, stop)
    return originals


def _grouped(input_ids: np.ndarray, segment_ids: np.ndarray, groups: int | None) -> list[np.ndarray]:
    """The originals of each group's rows, laid end to end."""
    apart = np.where(segment_ids != 0, segment_ids + np.arange(len(segment_ids))[:, None] * segment_ids.max(), 0)
    return list(map(_originals, *(array.reshape(groups or len(array), -1) for array in (input_ids, apart))))


def _own(originals: np.ndarray) -> np.ndarray:
    return np.flatnonzero(originals == np.arange(len(originals)))


def count_distinct(input_ids: np.ndarray, segment_ids: np.ndarray, groups: int | None = None) -> np.ndarray:
    """The least `width` that each row, or each group, needs."""
    return np.array([len(_own(originals)) for originals in _grouped(input_ids, segment_ids, groups)])


def shared_prefixes(
    input_ids: np.ndarray, segment_ids: np.ndarray, width: int, groups: int | None = None
) -> dict[str, np.ndarray]:
    """A batch's `distinct` [groups, width] and `source` [rows, length]. Both are 0 where they only pad.

    A group is one row, or as many neighbouring rows as fall to each of `groups`. It should lie on one device.
    """
    grouped = _grouped(input_ids, segment_ids, groups)
    distinct, source = np.zeros((len(grouped), width), np.int32), np.zeros_like(grouped, np.int32)
    for group, originals in enumerate(grouped):
        if len(own := _own(originals)) > width:
            raise ValueError(f"A row has {len(own)} distinct tokens, too many for a width of {width}")
        distinct[group, : len(own)], source[group] = own, np.searchsorted(own, originals)
    return {"distinct": distinct, "source": source.reshape(input_ids.shape)}
