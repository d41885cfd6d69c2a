"""How much better each sample is than its prompt's others. Rewards are [prompts, samples], and NaN is no score.

A sample with no score is left out of every mean and deviation, and has no advantage.
"""

import numpy as np

_STEADIER = 1e-4  # is added to a deviation that divides
_ROUNDING = 1e-12  # of float64 rewards, relative to the largest


def offsets(scores: np.ndarray, axis: int | None = -1) -> np.ndarray:
    """From the mean. One that is only rounding is 0, so that it counts as no signal."""
    apart = scores - np.nansum(scores, axis, keepdims=True) / np.maximum(_count(scores, axis), 1)
    return np.where(abs(apart) > _ROUNDING * np.fmax.reduce(abs(scores), axis, keepdims=True), apart, 0)


def deviation(scores: np.ndarray, axis: int | None = -1) -> np.ndarray:
    return np.sqrt(np.square(offsets(scores, axis)).sum(axis, keepdims=True) / np.maximum(_count(scores, axis) - 1, 1))


def relative(scores: np.ndarray, scale: str = "group") -> np.ndarray:
    """From the group's mean, in deviations of the group, of the whole `batch` or of `none`."""
    divisor = 1 if scale == "none" else deviation(scores, -1 if scale == "group" else None) + _STEADIER
    return offsets(scores) / divisor


def leave_one_out(scores: np.ndarray, normalize: bool = False) -> np.ndarray:
    """From the mean of the group's other samples."""
    count = _count(scores, -1)
    gains = offsets(scores) * count / np.maximum(count - 1, 1)
    if not normalize:
        return gains
    known = np.where(np.isnan(scores) | (count < 2), np.nan, gains)
    return gains / (deviation(known, None) + _STEADIER)  # Each group's gains have mean 0 already.


def _count(scores: np.ndarray, axis: int | None) -> np.ndarray:
    return (~np.isnan(scores)).sum(axis, keepdims=True)
