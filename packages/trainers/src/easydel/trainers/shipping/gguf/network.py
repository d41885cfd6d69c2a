"""A decoder as llama.cpp sees it. It has one graph for each architecture, which a few keys adjust."""

import logging
import re
from typing import Any

import gguf
import numpy as np

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.modules.layers import Rotary

logger = logging.getLogger(__name__)

_ARCH = gguf.MODEL_ARCH
_ARCHITECTURES = {
    "llama": _ARCH.LLAMA,
    "mistral": _ARCH.LLAMA,
    "qwen2": _ARCH.QWEN2,
    "qwen3": _ARCH.QWEN3,
    "gemma3_text": _ARCH.GEMMA3,
    "gemma3": _ARCH.GEMMA3,
    "phi3": _ARCH.PHI3,
}
_SCALINGS = {_ARCH.LLAMA: ("llama3", "longrope"), _ARCH.PHI3: ("longrope",)}  # beside those that all have
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
_GEMMA_PERIOD, _GEMMA_LOCAL_THETA, _GEMMA_27B_LAYERS = 6, 1e4, 62
_TOWER = ("vision_tower.", "multi_modal_projector.")


def check_family(model_type: str | None) -> None:
    if model_type not in _ARCHITECTURES:
        raise ValueError(
            f"A {model_type} model can't be exported as GGUF; {', '.join(_ARCHITECTURES)} can. "
            "Export it in the format hf, which llama.cpp's own converter may read."
        )


class Network:
    """Making one refuses what llama.cpp would compute otherwise than we do."""

    def __init__(self, model: EasyDeLBaseModule) -> None:
        check_family(model.config.model_type)
        if not hasattr(model, "generate"):
            raise ValueError(f"GGUF is for models that write text, and this is a {type(model).__name__}.")
        self.architecture = _ARCHITECTURES[model.config.model_type]
        self._config: Any = getattr(model.config, "text_config", None) or model.config
        self._has_tower = self._config is not model.config
        self._attention, self._rope = self._config.attention_spec(), self._config.rope()
        self._names = gguf.get_tensor_name_map(self.architecture, self._config.num_hidden_layers)
        self._windows = [self._config.window(index) for index in range(self._config.num_hidden_layers)]
        self._is_gemma = self.architecture == _ARCH.GEMMA3
        if obstacles := self._obstacles():
            family = model.config.model_type
            raise ValueError(f"This model can't be exported as GGUF: llama.cpp's {family} has no {obstacles[0]}.")

    @property
    def vocabulary_size(self) -> int:
        return self._config.vocab_size

    def _obstacles(self) -> list[str]:
        config, kind = self._config, self._rope["rope_type"]
        activation = config.mlp_spec(0).activation
        found = {
            f"activation {activation}": activation not in (["gelu_pytorch_tanh"] if self._is_gemma else ["silu"]),
            f"rotary scaling {kind}": kind not in ("default", "linear", "yarn", *_SCALINGS.get(self.architecture, ())),
            "attention_bias": self._attention.output_bias and self.architecture != _ARCH.LLAMA,
            "attn_logit_softcapping": self._attention.softcap,
        }
        if kind == "yarn":
            found |= {f"yarn with {key}": self._rope.get(key) not in (None, own) for key, own in _YARN_DEFAULTS.items()}
        if self._is_gemma:
            full = [index % _GEMMA_PERIOD == _GEMMA_PERIOD - 1 for index in range(len(self._windows))]
            local = config.sliding_rope()
            found["other layer_types than five sliding to one full"] = full != [not size for size in self._windows]
            found["other rotary settings for sliding layers"] = (
                local["rope_type"] != "default" or local["rope_theta"] != _GEMMA_LOCAL_THETA
            )
        return [name for name, present in found.items() if present]

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config, attention = self._config, self._attention
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_vocab_size(config.vocab_size)
        writer.add_head_count(attention.heads)
        writer.add_head_count_kv(attention.kv_heads)
        writer.add_key_length(attention.head_dim)
        writer.add_value_length(attention.head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self._describe_positions(writer)
        window = min(filter(None, self._windows), default=config.max_position_embeddings)
        if self._is_gemma:
            writer.add_sliding_window(window)
            if config.final_logit_softcapping:
                writer.add_final_logit_softcapping(config.final_logit_softcapping)
        elif window < config.max_position_embeddings:
            logger.warning("llama.cpp ignores this model's sliding window, so it differs beyond %d tokens.", window)
        if self._has_tower:
            logger.warning("The GGUF file holds the language model alone, and reads no images.")

    def _describe_positions(self, writer: gguf.GGUFWriter) -> None:
        rope, longest, kind = self._rope, self._config.max_position_embeddings, self._rope["rope_type"]
        original = rope.get("original_max_position_embeddings") or longest
        writer.add_rope_freq_base(rope["rope_theta"])
        writer.add_rope_dimension_count(2 * len(self._rotary(kind).frequencies))
        if kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(rope.get("factor") or longest / original)
        if kind in ("yarn", "longrope"):
            writer.add_rope_scaling_orig_ctx_len(original)
        if kind == "longrope":
            writer.add_rope_scaling_attn_factors(self._rotary(kind).magnitude)

    def _rotary(self, kind: str) -> Rotary:
        longest = self._config.max_position_embeddings
        return Rotary.from_parameters(self._rope | {"rope_type": kind}, self._attention.head_dim, longest)

    def tables(self) -> dict[str, np.ndarray]:
        """Tensors that are no weights: what each rotary frequency is divided by."""
        found = {}
        if self._rope["rope_type"] == "llama3":
            found["rope_freqs"] = np.divide(self._rotary("default").frequencies, self._rotary("llama3").frequencies)
        if self._rope["rope_type"] == "longrope":
            found = {f"rope_factors_{reach}": self._rope[f"{reach}_factor"] for reach in ("short", "long")}
        return {f"{name}.weight": np.asarray(values, np.float32) for name, values in found.items()}

    def name(self, stored: str) -> str | None:
        """llama.cpp's name for a checkpoint's tensor, or None for one that it has no use for."""
        if stored.startswith(_TOWER):
            return None
        return self._names.get_name(stored.removeprefix("language_model."), try_suffixes=(".weight", ".bias"))

    def convert(self, name: str, tensor: np.ndarray) -> np.ndarray:
        """A float32 tensor as llama.cpp expects it under `name`."""
        attention = self._attention
        if self.architecture == _ARCH.LLAMA and re.search(r"\.attn_[qk]\.", name):
            # It turns neighbouring channels together, and not the two halves of a head.
            return (
                tensor.reshape(-1, 2, attention.head_dim // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
            )
        if self._is_gemma and name.endswith("norm.weight"):
            tensor = tensor + 1
        if self._is_gemma and name.endswith(".attn_q_norm.weight"):
            # No key sets the scores' scale, so the queries make up for the one that llama.cpp assumes.
            is_27b = self._config.num_hidden_layers == _GEMMA_27B_LAYERS
            assumed = self._config.hidden_size // attention.heads if is_27b else attention.head_dim
            tensor = tensor * np.float32(attention.scale * assumed**0.5)
        return tensor
