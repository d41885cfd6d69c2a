"""The blocks that models are made of. Each has a frozen spec, whose `build(width, runtime)` declares it."""

from easydel.infra.base_module.dropout import Dropout
from easydel.infra.base_module.embed import Embed
from easydel.infra.base_module.linear import Linear
from easydel.infra.base_module.params import buffer, param
from easydel.infra.base_module.stack import Stack

from .attention import AttentionSpec, Scope
from .convolution import ShortConvSpec
from .delta_net import DeltaNetSpec
from .experts import ExpertsSpec, RouterSpec
from .latent_attention import LatentAttentionSpec
from .mamba import Mamba2Spec
from .mixer import Mixer, MixerSpec, Where
from .mlp import MLPSpec, activation
from .norms import NormSpec
from .rotary import Rotary
from .state import FixedState, InPages, KeyValues, PagedState

__all__ = [
    "AttentionSpec",
    "DeltaNetSpec",
    "Dropout",
    "Embed",
    "ExpertsSpec",
    "FixedState",
    "InPages",
    "KeyValues",
    "LatentAttentionSpec",
    "Linear",
    "MLPSpec",
    "Mamba2Spec",
    "Mixer",
    "MixerSpec",
    "NormSpec",
    "PagedState",
    "Rotary",
    "RouterSpec",
    "Scope",
    "ShortConvSpec",
    "Stack",
    "Where",
    "activation",
    "buffer",
    "param",
]
