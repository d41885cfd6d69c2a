"""Chooses the rows that `mixture.eval_fraction` holds out."""

import logging
from collections.abc import Sequence

import numpy as np

from easydel.trainers.data.batching.packing import generator
from easydel.trainers.data.batching.store import Store

logger = logging.getLogger(__name__)


def hold_out(stores: Sequence[Store], amount: float, rules: int) -> np.ndarray:
    """Which examples to evaluate on. A row's examples stay together, and the choice ignores the run's seed."""
    opens = np.concatenate([store.opens for store in stores])
    keys = np.concatenate([store.keys for store in stores])
    rows = len(keys)
    count = int(amount) if amount >= 1 else max(round(amount * rows), 1)
    by_content = rules > 1 and keys.min() < keys.max()
    if count >= rows and (amount >= 1 or not by_content):
        raise ValueError(f"mixture.eval_fraction holds out {count} of {rows} rows, which leaves none to train on")
    if by_content:
        held = _lowest(keys, amount)
    else:
        if rules > 1:
            logger.warning("All rows are alike, so those that mixture.eval_fraction holds out are trained on too.")
        held = np.arange(rows, dtype=np.int32) < count
        generator(0, "held out").shuffle(held)
    return held[np.cumsum(opens, dtype=np.int32) - 1]


def _lowest(keys: np.ndarray, amount: float) -> np.ndarray:
    """The rows whose keys are at most some bound, so copies share a side. Neither side is left empty."""
    bound = np.partition(keys, int(amount) - 1)[int(amount) - 1] if amount >= 1 else np.uint64(int(amount * 2**64))
    return (keys <= max(bound, keys.min())) & (keys < keys.max())
