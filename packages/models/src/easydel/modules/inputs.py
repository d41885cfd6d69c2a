"""Ids, masks and segments: the checks and the arithmetic that all models share."""

import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from easydel.infra.base_module.shapes import Ids, Mask, Real


def check_ids(ids: Ids | np.ndarray | None, name: str = "input_ids") -> Ids:
    if ids is None or ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
        found = None if ids is None else f"{ids.dtype} of shape {ids.shape}"
        raise ValueError(f"{name} must be integers of shape [batch, length], not {found}")
    return cast(Ids, ids)


def check_aligned(array: Mask | None, shape: Sequence[int], name: str) -> None:
    if array is not None and array.shape != tuple(shape):
        raise ValueError(f"{name} has shape {array.shape}, but the input has shape {tuple(shape)}")


def real_tokens(shape: Sequence[int], *masks: Mask | None) -> Real:
    return functools.reduce(jnp.logical_and, (mask for mask in masks if mask is not None), jnp.ones(shape, bool))


def segment_starts(segments: Ids, counts: Ids | None = None) -> Ids:
    """For each token, the index at which its segment starts, or the value there of `counts`, which never fall."""
    counts = jnp.arange(segments.shape[1]) if counts is None else counts
    return jax.lax.cummax(jnp.where(segments != jnp.roll(segments, 1, 1), counts, 0), 1)
