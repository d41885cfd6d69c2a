"""Whisper: convolutions over a log-mel spectrogram, an encoder, and a decoder with learned positions."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from easydel.infra.base_module import EasyDeLBaseModule, Features, ModelConfig, Runtime, WeightTable, compiled
from easydel.infra.base_module.generation.sampling import id_list
from easydel.infra.base_module.shapes import Hidden, Ids, Mask
from easydel.infra.factory import TaskType

from ..decoder.tasks import Logits
from ..encoder import Encoded, Encoder, EncoderSpec, Memory
from ..encoder_decoder import EncoderDecoder, State
from ..layers import Embed, Linear, Scope, activation, buffer, param
from ..registration import register
from .whisper_prompt import start_tokens

Spectrogram = Float[Array, "batch mel_bins frames"]

_NAMES = {
    "positions": "embed_positions.weight",
    "attention": "self_attn",
    "attention_norm": "self_attn_layer_norm",
    "cross_attention": "encoder_attn",
    "cross_norm": "encoder_attn_layer_norm",
    "o_proj": "out_proj",
    "mlp.up_proj": "fc1",
    "mlp.down_proj": "fc2",
    "mlp_norm": "final_layer_norm",
    "output_norm": "layer_norm",
}
_TRAINING_NOISE = "encoder_layerdrop", "decoder_layerdrop", "apply_spec_augment"


class WhisperConfig(ModelConfig):
    model_type = "whisper"
    vocab_size = 51865
    num_mel_bins = 80
    d_model = 384
    encoder_layers = decoder_layers = 4
    encoder_attention_heads = decoder_attention_heads = 6
    encoder_ffn_dim = decoder_ffn_dim = 1536
    activation_function = "gelu"
    dropout = attention_dropout = activation_dropout = 0.0
    encoder_layerdrop = decoder_layerdrop = 0.0
    apply_spec_augment = False
    init_std = 0.02
    max_source_positions = 1500
    max_target_positions = 448
    tie_word_embeddings = True
    use_weighted_layer_sum = False
    classifier_proj_size = 256
    forced_decoder_ids: Any = None
    decoder_start_token_id = 50257
    pad_token_id = bos_token_id = eos_token_id = 50256

    @property
    def initializer_range(self) -> float:  # type: ignore[override]
        return self.init_std

    def spec(self, side: str) -> EncoderSpec:
        """That of the "encoder" or of the "decoder"."""
        depth, heads, hidden = (getattr(self, f"{side}_{size}") for size in ("layers", "attention_heads", "ffn_dim"))
        spec = EncoderSpec.classic(self.d_model, depth, heads, hidden, self.activation_function, 1e-5)
        spec = replace(spec, dropout=self.dropout, mlp=replace(spec.mlp, dropout=self.activation_dropout))
        return spec.with_attention(key_bias=False, dropout=self.attention_dropout)


def _sinusoids(shape: tuple[int, ...]) -> np.ndarray:
    phases = np.outer(np.arange(shape[0]), np.geomspace(1, 1e-4, shape[1] // 2))
    return np.concatenate([np.sin(phases), np.cos(phases)], 1).astype(np.float32)


class Convolution(nnx.Module):
    """Over three frames of [batch, frames, channels], followed by GELU."""

    def __init__(self, inputs: int, outputs: int, stride: int, runtime: Runtime) -> None:
        self.runtime = runtime
        self.stride = stride
        self.weight = param((outputs, inputs, 3), runtime)
        self.bias = param((outputs,), runtime, kind="bias", init="zeros")

    def __call__(self, x: Hidden) -> Hidden:
        # As one matrix product: on a CPU, XLA's convolutions are much slower, above all their gradients.
        frames, dtype = x.shape[1], self.runtime.dtype
        x = jnp.pad(x.astype(dtype), ((0, 0), (1, 1), (0, 0)))
        windows = jnp.stack([x[:, start : start + frames : self.stride] for start in range(3)], 2)
        y = jnp.einsum("btki,oik->bto", windows, self.weight[...].astype(dtype), precision=self.runtime.precision)
        return activation("gelu")(y + self.bias[...].astype(dtype))


class AudioEncoder(Encoder):
    def __init__(self, config: WhisperConfig, runtime: Runtime) -> None:
        super().__init__(config.spec("encoder"), runtime)
        self.shape = config.num_mel_bins, 2 * config.max_source_positions
        self.noise = tuple(key for key in _TRAINING_NOISE if getattr(config, key))
        self.conv1 = Convolution(config.num_mel_bins, config.d_model, 1, runtime)
        self.conv2 = Convolution(config.d_model, config.d_model, 2, runtime)
        self.positions = buffer((config.max_source_positions, config.d_model), _sinusoids)

    def __call__(self, input_features: Spectrogram) -> Encoded:
        if input_features.shape[1:] != self.shape:
            raise ValueError(
                f"input_features must be [batch, {self.shape[0]}, {self.shape[1]}], not {input_features.shape}: "
                "let the model's feature extractor pad a short clip, and split a long one"
            )
        if self.noise and not self.dropout.deterministic:
            raise ValueError(f"Training doesn't support {', '.join(self.noise)}: set it to 0 in model.extra_kwargs")
        return self.run(self.conv2(self.conv1(input_features.swapaxes(1, 2))) + self.positions[...], Scope())


class TextDecoder(Encoder):
    def __init__(self, config: WhisperConfig, runtime: Runtime) -> None:
        config.require_causal()
        super().__init__(config.spec("decoder").as_decoder(), runtime)
        self.embed_tokens = Embed(config.vocab_size, config.d_model, runtime, padding_id=config.pad_token_id)
        self.embed_positions = Embed(config.max_target_positions, config.d_model, runtime)


@register(TaskType.SPEECH_SEQUENCE_TO_SEQUENCE)
class WhisperForConditionalGeneration(EncoderDecoder):
    config_class = WhisperConfig
    main_input = "input_features"
    weight_table = WeightTable(
        rename=_NAMES | {"^(encoder|decoder)": r"model.\1"},
        tied={"proj_out.weight": "model.decoder.embed_tokens.weight"},
    )

    def __init__(self, config: WhisperConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.encoder = AudioEncoder(config, runtime)
        self.decoder = TextDecoder(config, runtime)
        sizes, tied = (config.d_model, config.vocab_size), config.tie_word_embeddings
        self.proj_out = None if tied else Linear(*sizes, runtime, axes=("embed", "vocab"), kind="embedding")

    @property
    def max_positions(self) -> int:
        return self.config.max_target_positions

    @compiled
    def features(
        self,
        input_features: Spectrogram,
        attention_mask: Mask | None = None,
        decoder_input_ids: Ids | None = None,
        decoder_attention_mask: Mask | None = None,
    ) -> Features:
        """Whisper was trained to hear the silence that pads a clip, so `attention_mask` has no effect."""
        return self.teacher_forced(self.encode(input_features), decoder_input_ids, decoder_attention_mask)

    def encode(self, input_features: Spectrogram) -> Memory:
        return Memory(self.encoder(input_features).hidden)

    def decode(self, ids: Ids, positions: Ids, scope: Scope, memory: Memory, caches: Any = None) -> Encoded:
        x = self.decoder.embed_tokens(ids) + self.decoder.embed_positions(positions)
        return self.decoder.run(x, scope, memory=memory, caches=caches)

    def head(self, hidden: Float[Array, "... embed"]) -> Features:
        if self.proj_out is None:
            return Features(*self.decoder.embed_tokens.as_head(hidden))
        return Features(*self.proj_out.as_head(hidden))

    def generate(  # type: ignore[override]  # The first argument has transformers' name.
        self, input_features: Any = None, attention_mask: Any = None, **options: Any
    ) -> np.ndarray:
        """Transcribes clips of at most 30 seconds. As in transformers, the result has no start or end tokens.

        `language` (one, or one per clip) is detected unless it is given; `task` is "transcribe" or "translate".
        """
        if input_features is None:
            raise ValueError("Whisper transcribes sound: pass input_features, as its feature extractor makes them")
        given = {key: value for key, value in options.items() if value is not None}
        settings = self.generation_config.to_dict() | given
        if settings.get("return_timestamps"):
            raise ValueError("generate doesn't support timestamps; pass return_timestamps=False to go without them")
        for key in ("language", "task", "return_timestamps"):
            given.pop(key, None)
        if "decoder_input_ids" not in given:
            defaults = {"forced_decoder_ids": self.config.forced_decoder_ids, "decoder_start_token_id": self.start_id}
            given["decoder_input_ids"], given["languages"] = start_tokens(defaults | settings, len(input_features))
        ids, _ = self.decoder_prompt(len(input_features), {k: v for k, v in given.items() if k.startswith("decoder_")})
        tokens = super().generate(input_features, **given)[:, ids.shape[1] :]
        stops = id_list(settings.get("eos_token_id"))
        ended = np.isin(tokens, stops).cumsum(1) > 0
        return np.where(ended, [*id_list(settings.get("pad_token_id")), *stops, 0][0], tokens)[:, ~ended.all(0)]

    def prompt(self, input_ids: Any, attention_mask: Any, inputs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
        languages = inputs.pop("languages", None)
        return *self.decoder_prompt(len(input_ids), inputs), {"input_features": input_ids, "languages": languages}

    def blank_inputs(self) -> dict[str, Any]:
        shape = 1, self.config.num_mel_bins, 2 * self.config.max_source_positions
        return {"input_features": np.zeros(shape, np.float32)}

    def prefill(self, input_ids: Ids, attention_mask: Mask, length: int, **inputs: Any) -> tuple[Features, State]:
        """With `languages`, the likeliest of them takes the place of each prompt's second token."""
        memory = self.encode(inputs["input_features"])
        if (languages := inputs["languages"]) is not None:
            place = attention_mask.cumsum(1) * attention_mask
            start = (input_ids * (place == 1)).sum(1, keepdims=True)
            first = self.teacher_forced(memory, start, None)
            scores = Features(first.hidden, first.weight[languages]).logits(self.runtime.precision)
            input_ids = jnp.where(place == 2, languages[scores.argmax(-1)], input_ids)
        return self.read_prompt(memory, input_ids, attention_mask, length)

    def budget(self, settings: dict[str, Any], width: int, longest: int) -> int:
        return super().budget(settings, 0, longest)  # max_length leaves the start tokens out, as the result does


@register(TaskType.AUDIO_CLASSIFICATION)
class WhisperForAudioClassification(EasyDeLBaseModule):
    config_class = WhisperConfig
    weight_table = WeightTable(
        rename=_NAMES, droppable=("^(decoder|proj_out)",), heads=("^(layer_weights|projector|classifier)",)
    )

    def __init__(self, config: WhisperConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.encoder = AudioEncoder(config, runtime)
        if config.use_weighted_layer_sum:
            self.layer_weights = param((config.encoder_layers + 1,), runtime, init="zeros")
        self.projector = Linear(config.d_model, config.classifier_proj_size, runtime, bias=True)
        self.classifier = Linear(config.classifier_proj_size, config.num_labels, runtime, bias=True)

    @compiled
    def __call__(self, input_features: Spectrogram, attention_mask: Mask | None = None) -> Logits:
        """Scores the mean over all frames. As in transformers, `attention_mask` has no effect."""
        encoded = self.encoder(input_features)
        pooled = encoded.hidden.mean(1, jnp.float32)
        if self.config.use_weighted_layer_sum:
            means = jnp.stack([*(state.mean(1, jnp.float32) for state in encoded.states[:-1]), pooled], -1)
            pooled = (means * jax.nn.softmax(self.layer_weights[...].astype(jnp.float32))).sum(-1)
        return Logits(self.classifier(self.projector(pooled)).astype(jnp.float32))
