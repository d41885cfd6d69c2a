"""Phi-3 and Phi-4: Llama with fused projections."""

from dataclasses import replace
from typing import Any

from ..decoder import DecoderConfig, LayerSpec, register_decoder
from ..layers import AttentionSpec, MLPSpec


class Phi3Config(DecoderConfig):
    model_type = "phi3"
    supports_partial_rotary = True
    vocab_size = 32064
    hidden_size = 3072
    intermediate_size = 8192
    max_position_embeddings = 4096
    original_max_position_embeddings = 4096
    rms_norm_eps = 1e-5
    pad_token_id = 32000
    resid_pdrop = 0.0

    def attention_spec(self) -> AttentionSpec:
        return replace(super().attention_spec(), fused="thirds", bias=False, output_bias=False)

    def mlp_spec(self, index: int) -> MLPSpec:
        return MLPSpec(self.intermediate_size, self.hidden_act, fused="halves")

    def layer_spec(self, index: int) -> LayerSpec:
        return replace(super().layer_spec(index), dropout=self.resid_pdrop)

    def slides(self, index: int) -> bool:
        return True

    def completed_rope(self, given: dict[str, Any] | None, theta: float) -> dict[str, Any]:
        if given and given.get("rope_type", given.get("type")) in ("su", "yarn"):  # its names in the first releases
            given = given | {"rope_type": "longrope", "type": "longrope"}
        return super().completed_rope(given, theta)

    def rope_spellings(self) -> dict[str, Any]:
        values = super().rope_spellings()
        if scaling := values["rope_scaling"]:
            # transformers 4 refuses a Phi-3 scaling with any but its three keys.
            optional = {key: scaling[key] for key in ("factor", "attention_factor") if key in scaling}
            factors = {key: scaling[key] for key in ("short_factor", "long_factor")}
            values["rope_scaling"] = {"type": "longrope"} | factors | optional
        return values


Phi3Model, Phi3ForCausalLM, Phi3ForSequenceClassification = register_decoder(Phi3Config)
