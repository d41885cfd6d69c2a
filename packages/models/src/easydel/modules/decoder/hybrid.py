"""The config of a decoder whose layers mix tokens in different ways."""

from dataclasses import replace
from typing import Any, ClassVar

from ..layers import Mamba2Spec, MixerSpec
from ..layers.mamba import step_limits
from .config import FULL, DecoderConfig
from .layer import LayerSpec

LINEAR = "linear_attention"  # what transformers calls every recurrent layer
_FORMER_NAMES = {"mamba": LINEAR, "attention": FULL}


class HybridConfig(DecoderConfig):
    """A layer has attention, or else the family's own mixer, as `layer_types` says."""

    layer_kinds: ClassVar[tuple[str, ...]] = (LINEAR, FULL)
    mixer_name: ClassVar[str]  # in a checkpoint

    def mixer_spec(self) -> MixerSpec:
        raise NotImplementedError

    def default_layer_types(self) -> list[str]:
        return [LINEAR] * self.num_hidden_layers

    def layer_type(self, index: int) -> str:
        listed = self.layer_types or self.default_layer_types()
        kind = str(listed[index]) if isinstance(listed, list) and index < len(listed) else ""
        if (kind := _FORMER_NAMES.get(kind, kind)) not in self.layer_kinds:
            raise ValueError(f"layer_types in config.json needs {' or '.join(self.layer_kinds)} for each layer")
        return kind

    def layer_spec(self, index: int) -> LayerSpec:
        spec = super().layer_spec(index)
        if self.layer_type(index) == FULL:
            return spec
        return replace(spec, attention=self.mixer_spec(), mixer_name=self.mixer_name)


class MambaHybridConfig(HybridConfig):
    """With the keys that several families use for Mamba-2."""

    mixer_name = "mamba"
    mamba_n_heads = 128
    mamba_n_groups = 1
    mamba_d_state = 256
    mamba_d_head: int | str = "auto"
    mamba_d_ssm: int | None = None  # of all heads together; None is mamba_expand times hidden_size
    mamba_d_conv = 4
    mamba_expand = 2
    mamba_conv_bias = True
    mamba_proj_bias = False
    time_step_limit: Any = None

    def mixer_spec(self) -> Mamba2Spec:
        heads, width = self.mamba_n_heads, self.mamba_d_ssm or int(self.mamba_expand * self.hidden_size)
        if heads < 1 or width % heads or self.mamba_d_head not in ("auto", width // heads):
            raise ValueError(f"config.json: mamba_n_heads times mamba_d_head must be Mamba's inner width, {width}")
        sizes = heads, self.mamba_n_groups, self.mamba_d_state, width // heads, self.mamba_d_conv
        spec = Mamba2Spec(*sizes, self.rms_norm_eps, self.hidden_act, step_limits(self.time_step_limit))
        return replace(
            spec, bias=self.mamba_proj_bias, conv_bias=self.mamba_conv_bias, output_bias=self.mamba_proj_bias
        )
