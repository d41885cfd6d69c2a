"""Ministral 3 and Devstral 2: Mistral whose attention grows sharper beyond the context that it was first trained on."""

from dataclasses import replace
from typing import Any

from ..decoder import DecoderSpec, register_decoder
from ..layers.rotary import GrowingGain
from .mistral import MistralConfig

_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


class Ministral3Config(MistralConfig):
    model_type = "ministral3"
    vocab_size = 131072
    num_hidden_layers = 34
    head_dim = 128
    max_position_embeddings = 262144
    rms_norm_eps = 1e-5
    pad_token_id = 11
    sliding_window = None

    def slides(self, index: int) -> bool:
        return True

    def rope(self) -> dict[str, Any]:
        return self.completed_rope(self.rope_scaling or self.rope_parameters or _YARN, self.rope_theta)

    def decoder_spec(self) -> DecoderSpec:
        spec, rope = super().decoder_spec(), self.rope()
        if not (rate := rope.get("llama_4_scaling_beta")):
            return spec
        gain = GrowingGain(rate, rope.get("original_max_position_embeddings") or self.max_position_embeddings)
        return replace(spec, gains=(gain,) * self.num_hidden_layers)


Ministral3Model, Ministral3ForCausalLM, Ministral3ForSequenceClassification = register_decoder(Ministral3Config)
