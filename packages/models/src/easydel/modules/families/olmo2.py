"""OLMo 2: norms follow the attention and the MLP, and span all heads of the queries and keys."""

from dataclasses import replace

from easydel.infra.base_module import WeightTable

from ..decoder import DecoderConfig, LayerSpec, register_decoder
from ..layers import AttentionSpec


class Olmo2Config(DecoderConfig):
    model_type = "olmo2"
    weight_table = WeightTable(
        rename={"attention_output_norm": "post_attention_layernorm", "mlp_output_norm": "post_feedforward_layernorm"}
    )
    vocab_size = 50304
    rms_norm_eps = 1e-5
    pad_token_id = 1

    def attention_spec(self) -> AttentionSpec:
        return replace(super().attention_spec(), qk_norm=self.norm_spec(), qk_norm_per_head=False)

    def layer_spec(self, index: int) -> LayerSpec:
        return replace(super().layer_spec(index), norm_inputs=False, norm_outputs=True)


Olmo2Model, Olmo2ForCausalLM, Olmo2ForSequenceClassification = register_decoder(Olmo2Config)
