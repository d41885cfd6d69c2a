"""T5, and its gated v1.1 form, which Flan-T5 has: relative position biases, RMS norms and unscaled attention."""

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from easydel.infra.base_module import Features, ModelConfig, Runtime, WeightTable, compiled
from easydel.infra.base_module.generation.loop import bucket, checked_prompts
from easydel.infra.base_module.hf.source import Source
from easydel.infra.base_module.shapes import Hidden, Ids, Mask
from easydel.infra.factory import TaskType

from ..encoder import Encoded, Encoder, EncoderSpec, Memory, key_mask
from ..encoder_decoder import EncoderDecoder
from ..inputs import check_ids
from ..layers import AttentionSpec, Embed, Linear, MLPSpec, NormSpec, Scope, param
from ..registration import register

_COPIES = "lm_head.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
_NAMES = {
    "attention": "layer.0.SelfAttention",
    "attention_norm": "layer.0.layer_norm",
    "cross_attention": "layer.1.EncDecAttention",
    "cross_norm": "layer.1.layer_norm",
    r"(encoder.layers.\{\}).(mlp|mlp_norm)": r"\1.layer.1.\2",
    r"(decoder.layers.\{\}).(mlp|mlp_norm)": r"\1.layer.2.\2",
    "mlp": "DenseReluDense",
    "mlp_norm": "layer_norm",
    "([qkvo])_proj": r"\1",
    "gate_proj": "wi_0",
    "down_proj": "wo",
    "layers": "block",
    "position_bias": "block.0.layer.0.SelfAttention.relative_attention_bias.weight",
    "output_norm": "final_layer_norm",
}


class T5Config(ModelConfig):
    model_type = "t5"
    vocab_size = 32128
    d_model = 512
    d_kv = 64
    d_ff = 2048
    num_layers = 6
    num_decoder_layers: int | None = None
    num_heads = 8
    relative_attention_num_buckets = 32
    relative_attention_max_distance = 128
    dropout_rate = 0.1
    layer_norm_epsilon = 1e-6
    initializer_factor = 1.0
    feed_forward_proj = "relu"
    dense_act_fn: str | None = None
    is_gated_act: bool | None = None
    tie_word_embeddings = True
    scale_decoder_outputs: bool | None = None
    decoder_start_token_id: int | None = None
    pad_token_id, eos_token_id = 0, 1

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        if self.scale_decoder_outputs is None:
            self.scale_decoder_outputs = self.tie_word_embeddings
        if self.decoder_start_token_id is None:
            self.decoder_start_token_id = self.pad_token_id

    def fit_checkpoint(self, source: Source | None) -> None:
        # transformers 5 writes that every T5 is tied, so only the tensors tell.
        if source is None:
            self.tie_word_embeddings = self.tie_word_embeddings and bool(self.scale_decoder_outputs)
            return
        stored, first_row = source.tensors(), (slice(1),)
        embeddings = [stored[name] for name in ("shared.weight", *_COPIES[1:]) if name in stored]
        if "lm_head.weight" not in stored or not embeddings:
            self.tie_word_embeddings = True
        elif not np.array_equal(stored["lm_head.weight"][first_row], embeddings[0][first_row]):
            self.tie_word_embeddings = False

    def encoder_spec(self) -> EncoderSpec:
        named = "gelu_new" if self.feed_forward_proj == "gated-gelu" else self.feed_forward_proj.removeprefix("gated-")
        gated = self.feed_forward_proj.startswith("gated-") if self.is_gated_act is None else self.is_gated_act
        heads, rate = self.num_heads, self.dropout_rate
        return EncoderSpec(
            self.d_model,
            self.num_layers,
            AttentionSpec(heads, heads, self.d_kv, causal=False, scale=1.0, dropout=rate),
            MLPSpec(self.d_ff, self.dense_act_fn or named, gated=gated, dropout=rate),
            NormSpec("rms", self.layer_norm_epsilon),
            dropout=rate,
        )

    def decoder_spec(self) -> EncoderSpec:
        self.require_causal()
        return replace(self.encoder_spec(), depth=self.num_decoder_layers or self.num_layers).as_decoder()


def distance_buckets(count: int, reach: int, causal: bool) -> np.ndarray:
    """The bucket of each key position minus query position, from `-reach` to `reach`.

    Half of a direction's buckets hold one distance each, and the rest grow geometrically.
    """
    offsets = np.arange(-reach, reach + 1)
    count, distances = (count, np.maximum(-offsets, 0)) if causal else (count // 2, abs(offsets))
    exact = count // 2
    if not 0 < exact < reach:
        raise ValueError("relative_attention_num_buckets in config.json doesn't suit relative_attention_max_distance")
    # Rounded to float32 as transformers does it, since some distances lie exactly on a bucket's edge.
    ratios = (np.maximum(distances, exact) / exact).astype(np.float32)
    far = np.log(ratios, dtype=float).astype(np.float32) / math.log(reach / exact) * (count - exact)
    buckets = np.where(distances < exact, distances, np.minimum(exact + far.astype(int), count - 1))
    return buckets if causal else buckets + count * (offsets > 0)


class T5Stack(Encoder):
    """All layers share one table of position biases, which a checkpoint keeps in the first."""

    def __init__(self, spec: EncoderSpec, config: T5Config, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self.buckets, self.reach = config.relative_attention_num_buckets, config.relative_attention_max_distance
        factor, attention = config.initializer_factor, spec.attention
        self.position_bias = param((self.buckets, attention.heads), runtime, init=factor * spec.width**-0.5)
        for path, module in nnx.iter_modules(self.layers):
            if isinstance(module, Linear):
                # The queries start smaller, in place of the usual scale on the scores.
                fan_in = module.kernel.shape[-2] * (attention.head_dim if path[-1] == "q_proj" else 1)
                module.kernel.set_metadata(init=factor * fan_in**-0.5)

    def __call__(self, x: Hidden, scope: Scope, memory: Memory | None = None, caches: Any = None) -> Encoded:
        queries = jnp.arange(x.shape[1]) + (0 if scope.offset is None else scope.offset)
        keys = jnp.arange(x.shape[1] if caches is None else caches[0][0].keys.shape[-2])
        by_offset = self.position_bias[...][distance_buckets(self.buckets, self.reach, self.spec.attention.causal)]
        offsets = (keys - queries[:, None]).clip(-self.reach, self.reach)
        bias = by_offset.astype(jnp.float32).T[None, :, offsets + self.reach]
        encoded = self.run(x, scope._replace(bias=bias), memory=memory, caches=caches)
        return encoded._replace(hidden=self.dropout(encoded.hidden))


@register(TaskType.SEQUENCE_TO_SEQUENCE)
class T5ForConditionalGeneration(EncoderDecoder):
    config_class = T5Config

    def __init__(self, config: T5Config, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        width, words, factor = config.d_model, config.vocab_size, float(config.initializer_factor)
        self.shared = Embed(words, width, runtime, init=factor)
        self.encoder = T5Stack(config.encoder_spec(), config, runtime)
        self.decoder = T5Stack(config.decoder_spec(), config, runtime)
        options: dict[str, Any] = {"axes": ("embed", "vocab"), "kind": "embedding", "init": factor * width**-0.5}
        self.lm_head = None if config.tie_word_embeddings else Linear(width, words, runtime, **options)

    @property
    def weight_table(self) -> WeightTable:
        return WeightTable(
            prefix="transformer",
            rename=_NAMES | {"up_proj": "wi_1" if self.encoder.spec.mlp.gated else "wi"},
            tied=dict.fromkeys(_COPIES, "shared.weight"),
            droppable=("EncDecAttention.relative_attention_bias",),
        )

    @compiled
    def features(
        self,
        input_ids: Ids,
        attention_mask: Mask | None = None,
        decoder_input_ids: Ids | None = None,
        decoder_attention_mask: Mask | None = None,
    ) -> Features:
        return self.teacher_forced(self.encode(input_ids, attention_mask), decoder_input_ids, decoder_attention_mask)

    def encode(self, input_ids: Ids, attention_mask: Mask | None) -> Memory:
        check_ids(input_ids)
        mask = key_mask(attention_mask, input_ids.shape)
        return Memory(self.encoder(self.shared(input_ids), Scope(kv_segment_ids=mask)).hidden, mask)

    def decode(self, ids: Ids, positions: Ids, scope: Scope, memory: Memory, caches: Any = None) -> Encoded:
        return self.decoder(self.shared(ids), scope, memory, caches)

    def head(self, hidden: Float[Array, "... embed"]) -> Features:
        hidden, weight = self.lm_head.as_head(hidden) if self.lm_head else (hidden, self.shared.weight[...])
        return Features(hidden * self.config.d_model**-0.5 if self.config.scale_decoder_outputs else hidden, weight)

    def prompt(self, input_ids: Any, attention_mask: Any, inputs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
        ids, mask = checked_prompts(input_ids, attention_mask, self.config.vocab_size)
        room = ((0, 0), (0, bucket(ids.shape[1]) - ids.shape[1]))
        start, real = self.decoder_prompt(len(ids), inputs)
        return start, real & mask.any(1, keepdims=True), {"source": (np.pad(ids * mask, room), np.pad(mask, room))}
