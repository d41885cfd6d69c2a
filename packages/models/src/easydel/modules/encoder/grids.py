"""Images of any size, as one run of patches. Each square of `merge` patches to a side becomes one feature."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from ..layers import Rotary

Patches = Float[Array, "*groups patches values"]  # those of one feature are consecutive
Grids = Int[Array, "*groups images 3"]  # frames, rows and columns of patches
PerFeature = Int[Array, "groups features"]


class Places(NamedTuple):
    """Where each feature lies."""

    frame: PerFeature
    row: PerFeature
    column: PerFeature
    rows: PerFeature  # of its image
    columns: PerFeature
    segment: PerFeature  # one number for each frame of each image, and 0 for padding
    advance: PerFeature  # at an image's last feature, how many positions the image takes up; elsewhere 0

    def of_patches(self, merge: int) -> Int[Array, "2 groups patches"]:
        """The row and the column of each patch."""
        inside = jnp.stack(divmod(jnp.arange(merge**2), merge))[:, None, None]
        return (jnp.stack([self.row, self.column])[..., None] * merge + inside).reshape(2, len(self.row), -1)


def locate(grids: Grids, merge: int, count: int) -> Places:
    """The first `count` features of each group."""
    grids = grids // jnp.array([1, merge, merge])
    sizes, index = grids.prod(-1), jnp.arange(count)
    ends = sizes.cumsum(1)
    image = (index[:, None] >= ends[:, None, :-1]).sum(-1)

    def own(per_image: Int[Array, "groups images"]) -> PerFeature:
        return jnp.take_along_axis(per_image, image, axis=1)

    frames, rows, columns = grids[..., 0], own(grids[..., 1]).clip(min=1), own(grids[..., 2]).clip(min=1)
    frame, within = divmod(index - own(ends - sizes), rows * columns)
    segment = jnp.where(index < ends[:, -1:], own(frames.cumsum(1) - frames) + frame + 1, 0)
    advance = jnp.where(index + 1 == own(ends), own(grids.max(-1)), 0)
    return Places(frame, within // columns, within % columns, rows, columns, segment, advance)


def grouped(array: Shaped[Array, "*groups rows columns"]) -> Shaped[Array, "groups rows columns"]:
    return array[None] if array.ndim == 2 else array


def axial_rotary(parameters: Mapping[str, Any] | None, theta: float, head_dim: int, alternate: bool = False) -> Rotary:
    """Half of a head's pairs turn with each axis: at the same frequencies, or each at every other one of the head's."""
    rope = {"rope_type": "axial", "rope_theta": theta, **(parameters or {})}
    if rope["rope_type"] not in ("axial", "default"):
        raise ValueError(f"The vision tower's rotary type {rope['rope_type']!r} in config.json is not 'axial'")
    if head_dim % 4:
        raise ValueError(f"The vision tower's heads in config.json need a multiple of 4 channels, not {head_dim}")
    whole = Rotary.from_parameters(rope | {"rope_type": "default"}, head_dim, 1)
    frequencies = whole.frequencies[::2] + whole.frequencies[alternate::2]
    return replace(whole, frequencies=frequencies, sections=(head_dim // 4,) * 2)
