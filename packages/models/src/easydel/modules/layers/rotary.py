"""Rotary position encodings and their scalings, always in float32."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from easydel.infra.base_module.shapes import Heads, Ids, Positions

Angles = tuple[Float[Array, "#batch length pairs"], Float[Array, "#batch length pairs"]]  # cosines and sines

_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "proportional": (),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "longrope": ("short_factor", "long_factor"),
}


@dataclass(frozen=True)
class Rotary:
    """The frequency of each pair of channels. Two scalings change them for sequences longer than `limit`."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    limit: int | None = None
    long_frequencies: tuple[float, ...] | None = None  # longrope
    dynamic_factor: float | None = None
    sections: tuple[int, ...] | None = None  # how many pairs follow each axis of multimodal positions
    interleaved_sections: bool = False  # the axes take turns, and the first has the pairs that are left

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], head_dim: int, max_positions: int) -> Self:
        """`parameters` are transformers' `rope_parameters`, with `rope_type` and `rope_theta` filled in."""
        p = {key: value for key, value in parameters.items() if value is not None}
        kind = p["rope_type"]
        if kind not in _NEEDS:
            raise ValueError(f"The rotary scaling {kind!r} in config.json is not among {', '.join(_NEEDS)}")
        if missing := [key for key in _NEEDS[kind] if key not in p]:
            raise ValueError(f"The rotary scaling {kind!r} in config.json needs {', '.join(missing)}")
        turning = int(head_dim * p.get("partial_rotary_factor", 1.0))
        dim = head_dim if kind == "proportional" else turning
        # Rounded as transformers rounds them: a last-bit difference grows with the position.
        base = 1 / (p["rope_theta"] ** (np.arange(0, dim, 2, dtype=np.float32) / dim).astype(float)).astype(np.float32)
        original = p.get("original_max_position_embeddings", max_positions)
        factor = p.get("factor", max_positions / original)
        options: dict[str, Any] = {"sections": tuple(p["mrope_section"]) if "mrope_section" in p else None}
        options["interleaved_sections"] = p.get("mrope_interleaved", False)
        if kind == "linear":
            base = base / factor
        elif kind == "proportional":  # The whole head's frequencies, of which the slowest stand still.
            base = np.where(np.arange(len(base)) < turning // 2, base / p.get("factor", 1), 0)
        elif kind == "dynamic":
            options |= {"limit": max_positions, "dynamic_factor": factor}
        elif kind == "llama3":
            low, high = p["low_freq_factor"], p["high_freq_factor"]
            beyond = original * base / (2 * math.pi) - low
            kept = np.clip(beyond / (high - low or 1e-9), 0, 1)  # They are equal in Llama 4 Scout.
            base = kept * base + (1 - kept) * base / factor
        elif kind == "yarn":
            scaled = _yarn_ramp(p, dim, original)
            base = (1 - scaled) * base + scaled * base / factor
            magnitude = yarn_gain(factor, 1)
            if p.get("mscale") and p.get("mscale_all_dim"):
                magnitude = yarn_gain(factor, p["mscale"]) / yarn_gain(factor, p["mscale_all_dim"])
            options["magnitude"] = p.get("attention_factor", magnitude)
        elif kind == "longrope":
            if not len(p["short_factor"]) == len(p["long_factor"]) == len(base):
                raise ValueError(f"short_factor and long_factor in config.json need {len(base)} numbers each")
            magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
            options["magnitude"] = p.get("attention_factor", magnitude)
            options |= {"limit": original, "long_frequencies": tuple((base / p["long_factor"]).tolist())}
            base = base / p["short_factor"]
        return cls(tuple(base.tolist()), **options)

    def angles(self, positions: Positions, lengths: Ids | None = None) -> Angles:
        """`lengths` has that of each token's sequence."""
        frequencies = jnp.asarray(self.frequencies, jnp.float32)
        if self.limit:
            assert lengths is not None
            lengths = lengths[..., None]
            if self.long_frequencies:
                frequencies = jnp.where(lengths > self.limit, jnp.asarray(self.long_frequencies), frequencies)
            if self.dynamic_factor:
                stretch = self.dynamic_factor * (jnp.maximum(lengths / self.limit, 1) - 1) + 1
                frequencies = frequencies * stretch ** -np.linspace(0, 1, len(self.frequencies), dtype=np.float32)
        positions = jnp.moveaxis(positions, 0, -1)[..., self._axes()] if positions.ndim == 3 else positions[..., None]
        phases = positions.astype(jnp.float32) * frequencies
        return jnp.cos(phases) * self.magnitude, jnp.sin(phases) * self.magnitude

    def _axes(self) -> np.ndarray:
        """The axis of multimodal positions that each pair follows."""
        if self.sections is None:
            raise ValueError("position_ids with three axes need a model with multimodal rotary positions")
        if not self.interleaved_sections:
            return np.repeat(range(len(self.sections)), self.sections)
        turn, axis = np.divmod(np.arange(len(self.frequencies)), len(self.sections))
        return np.where(turn < np.take(self.sections, axis), axis, 0)


@dataclass(frozen=True)
class GrowingGain:
    """A factor of the attention scores that grows with the query's position, to keep the softmax sharp in long rows."""

    rate: float
    period: int
    shift: int = 0

    def __call__(self, positions: Ids) -> Float[Array, "#batch length 1 1"]:
        return 1 + self.rate * jnp.log1p((positions[..., None, None] + self.shift) // self.period)


def yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _yarn_ramp(p: Mapping[str, Any], dim: int, original: int) -> np.ndarray:
    """How much of the scaling each pair gets: none if it turns often within the original context, all if rarely."""
    low, high = (
        dim * math.log(original / (2 * math.pi * turns)) / (2 * math.log(p["rope_theta"]))
        for turns in (p.get("beta_fast") or 32, p.get("beta_slow") or 1)
    )
    if p.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    return np.clip((np.arange(dim // 2) - low) / (high - low or 1e-3), 0, 1)


def rotate(x: Heads, angles: Angles, interleaved: bool = False) -> Heads:
    """Turns the leading channels of each head. Interleaved pairs come out as two halves."""
    cos, sin = (table[:, :, None] for table in angles)
    pairs = cos.shape[-1]
    a, b, rest = jnp.split(x, [pairs, 2 * pairs], -1)
    if interleaved:
        a, b = x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    return jnp.concatenate([(a * cos - b * sin).astype(x.dtype), (b * cos + a * sin).astype(x.dtype), rest], -1)
