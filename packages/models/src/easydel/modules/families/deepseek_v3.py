"""DeepSeek-V3: latent attention, and after the first layers shared experts beside routed ones in groups."""

from dataclasses import replace

from easydel.infra.base_module import WeightTable

from ..decoder import DecoderConfig, register_decoder
from ..layers import ExpertsSpec, LatentAttentionSpec, MLPSpec, NormSpec, Rotary, RouterSpec
from ..layers.rotary import yarn_gain


class DeepseekExpertsConfig(DecoderConfig):
    """All but the attention, which GLM has otherwise."""

    first_k_dense_replace = 3
    moe_intermediate_size = 2048
    n_routed_experts = 256
    n_shared_experts = 1
    num_experts_per_tok = 8
    n_group = 8
    topk_group = 4
    norm_topk_prob = True
    routed_scaling_factor = 2.5
    num_nextn_predict_layers = 1

    @property
    def weight_table(self) -> WeightTable:  # type: ignore[override]
        return WeightTable(carried=self.later_layers(self.num_nextn_predict_layers or 1))

    def has_experts(self, index: int) -> bool:
        return index >= self.first_k_dense_replace

    def router_spec(self) -> RouterSpec:
        return RouterSpec(
            self.n_routed_experts,
            self.num_experts_per_tok,
            scoring="sigmoid",
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            selection_bias=True,
            groups=self.positive("n_group"),
            active_groups=self.topk_group,
        )

    def mlp_spec(self, index: int) -> MLPSpec | ExpertsSpec:
        if not self.has_experts(index):
            return super().mlp_spec(index)
        expert = MLPSpec(self.moe_intermediate_size, self.hidden_act)
        shared = replace(expert, hidden=expert.hidden * self.n_shared_experts, bias=self.mlp_bias)
        return ExpertsSpec(self.router_spec(), expert, shared_mlp=shared)


class DeepseekV3Config(DeepseekExpertsConfig):
    model_type = "deepseek_v3"
    vocab_size = 129280
    hidden_size = 7168
    intermediate_size = 18432
    num_hidden_layers = 61
    num_attention_heads = 128
    max_position_embeddings = 4096
    q_lora_rank: int | None = 1536
    kv_lora_rank = 512
    qk_nope_head_dim = 128
    qk_rope_head_dim = 64
    v_head_dim = 128
    rope_interleave = True

    def attention_spec(self) -> LatentAttentionSpec:
        head_dim, rope = self.qk_nope_head_dim + self.qk_rope_head_dim, self.rope()
        scaled = rope["rope_type"] != "default" and rope.get("mscale_all_dim")
        gain = yarn_gain(rope["factor"], rope["mscale_all_dim"]) if scaled else 1
        return LatentAttentionSpec(
            heads=self.num_attention_heads,
            kv_heads=self.num_attention_heads,
            head_dim=head_dim,
            bias=self.attention_bias,
            output_bias=self.attention_bias,
            dropout=self.attention_dropout,
            scale=gain**2 * head_dim**-0.5,
            query_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            rotary_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            interleaved=self.rope_interleave,
            norm=NormSpec("rms", 1e-6),
        )

    def rotary_spec(self, index: int) -> Rotary:
        return Rotary.from_parameters(self.rope(), self.qk_rope_head_dim, self.max_position_embeddings)


DeepseekV3Model, DeepseekV3ForCausalLM, DeepseekV3ForSequenceClassification = register_decoder(DeepseekV3Config)
