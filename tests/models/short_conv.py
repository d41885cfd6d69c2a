"""A mixer with a fixed state, and a family in which three layers of four use it."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from easydel.modules.decoder import DecoderConfig, register_decoder
from easydel.modules.layers import FixedState, Linear, Mixer, param


@dataclass(frozen=True)
class ShortConvSpec:
    taps: int

    def build(self, width, runtime):
        return ShortConv(self, width, runtime)


class ShortConv(Mixer):
    def __init__(self, spec, width, runtime):
        self.taps = spec.taps
        self.state = FixedState((spec.taps - 1, width))  # the last inputs
        self.weight = param((spec.taps, width), runtime)
        self.out_proj = Linear(width, width, runtime)

    def extend(self, x, state, where):
        inputs, kept = jnp.concatenate([state, x], 1), self.taps - 1
        y = 0
        for lag, weight in enumerate(self.weight[...]):
            earlier = inputs[:, kept - lag : kept - lag + x.shape[1]]
            y += weight * jnp.where(where.positions[..., None] >= lag, earlier, 0)
        state = jax.vmap(lambda row, end: jax.lax.dynamic_slice_in_dim(row, end, kept))(inputs, where.ends)
        return self.out_proj(y), state

    def mixing_flops(self, length):
        return 2 * self.taps * self.weight.shape[-1]


class HybridConfig(DecoderConfig):
    model_type = "hybrid"
    conv_taps = 3

    def layer_spec(self, index):
        spec = super().layer_spec(index)
        return spec if index % 4 == 3 else replace(spec, attention=ShortConvSpec(self.conv_taps), mixer_name="conv")


HybridModel, HybridForCausalLM, HybridForSequenceClassification = register_decoder(HybridConfig)
