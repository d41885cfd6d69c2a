"""The blocks that models are made of. Each has a frozen spec, whose `build(width, runtime)` declares it."""

from easydel.infra.base_module.dropout import Dropout
from easydel.infra.base_module.linear import Linear
from easydel.infra.base_module.params import buffer, param
from easydel.infra.base_module.stack import Stack

from .attention import AttentionSpec, KeyValues, Scope
from .embed import Embed
from .experts import ExpertsSpec, RouterSpec
from .latent_attention import LatentAttentionSpec
from .mlp import MLPSpec, activation
from .norms import NormSpec
from .rotary import Rotary

__all__ = [
    "AttentionSpec",
    "Dropout",
    "Embed",
    "ExpertsSpec",
    "KeyValues",
    "LatentAttentionSpec",
    "Linear",
    "MLPSpec",
    "NormSpec",
    "Rotary",
    "RouterSpec",
    "Scope",
    "Stack",
    "activation",
    "buffer",
    "param",
]
