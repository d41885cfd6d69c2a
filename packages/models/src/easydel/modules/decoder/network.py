"""The decoder, from token ids to final hidden states."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from easydel.infra.base_module import Runtime

from ..layers import AttentionSpec, Dropout, Embed, ExpertsSpec, KeyValues, MLPSpec, NormSpec, Rotary, Scope, Stack
from ..layers.chunks import in_chunks
from ..layers.experts import MixtureOfExperts, balancing_loss

_NO_WINDOW = 2**30  # a number, so that layers with and without a window can share a scan


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MLPSpec | ExpertsSpec
    norm: NormSpec
    norm_inputs: bool = True  # of the attention and of the MLP
    norm_outputs: bool = False
    parallel: bool = False  # the MLP reads the layer's input, not the attention's result
    residual_scale: float = 1.0
    dropout: float = 0.0


@dataclass(frozen=True)
class DecoderSpec:
    """`windows`, `rotaries` and `gains` (factors of the attention scores) have one item per layer, like `layers`."""

    vocabulary: int
    width: int
    layers: tuple[LayerSpec, ...]
    windows: tuple[int | None, ...]
    rotaries: tuple[Rotary | None, ...]
    norm: NormSpec
    gains: tuple[float, ...] | None = None
    learned_positions: int | None = None
    padding_id: int | None = None
    embedding_scale: float = 1.0
    embedding_dropout: float = 0.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None


class DecoderOutput(NamedTuple):
    last_hidden_state: jax.Array
    aux_loss: jax.Array | None = None


class Cache(NamedTuple):
    layers: list[KeyValues]
    segment_ids: jax.Array  # [batch, capacity]: 0 where the prompt was padded
    offset: jax.Array  # the next free place
    position: jax.Array  # [batch]: of the next token


class DecoderLayer(nnx.Module):
    def __init__(self, spec: LayerSpec, width: int, runtime: Runtime) -> None:
        def norm(wanted: bool) -> Any:
            return spec.norm.build(width, runtime) if wanted else None

        self.spec = spec
        self.runtime = runtime
        self.input_layernorm = norm(spec.norm_inputs)
        self.self_attn = spec.attention.build(width, runtime)
        self.attention_output_norm = norm(spec.norm_outputs)
        self.post_attention_layernorm = norm(spec.norm_inputs)
        self.mlp = spec.mlp.build(width, runtime)
        self.mlp_output_norm = norm(spec.norm_outputs)
        self.dropout = Dropout(spec.dropout)

    def __call__(
        self, x: jax.Array, scope: Scope, real: jax.Array, tables: Any, *, window: Any, rotary: Any, **options: Any
    ) -> tuple[jax.Array, tuple[KeyValues, jax.Array | None]]:
        angles = None if tables is None else (tables[0][rotary], tables[1][rotary])
        h = _normed(self.input_layernorm, x)
        h, seen = self.self_attn(h, scope._replace(window=window), angles=angles, **options)
        attended = self._add(x, _normed(self.attention_output_norm, h))
        h = _normed(self.post_attention_layernorm, x if self.spec.parallel else attended)
        h, load = in_chunks(self._feed_forward, h, real, self.runtime)
        return self._add(attended, _normed(self.mlp_output_norm, h)), (seen, load)

    def _feed_forward(self, x: jax.Array, real: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        return self.mlp(x, real) if isinstance(self.mlp, MixtureOfExperts) else (self.mlp(x), None)

    def _add(self, x: jax.Array, update: jax.Array) -> jax.Array:
        return x + self.dropout(update) * self.spec.residual_scale


def _normed(norm: Any, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)


class Decoder(nnx.Module):
    def __init__(self, spec: DecoderSpec, runtime: Runtime) -> None:
        self.spec = spec
        self.runtime = runtime
        self.embed_tokens = Embed(spec.vocabulary, spec.width, runtime, padding_id=spec.padding_id)
        if spec.learned_positions:
            self.embed_positions = Embed(spec.learned_positions, spec.width, runtime)
        self.dropout = Dropout(spec.embedding_dropout)
        self.layers = Stack(spec.layers, lambda layer: DecoderLayer(layer, spec.width, runtime), runtime)
        self.norm = spec.norm.build(spec.width, runtime)

    def embed(self, input_ids: jax.Array) -> jax.Array:
        """What `inputs_embeds` would be for these tokens."""
        return self.embed_tokens(input_ids) * jnp.asarray(self.spec.embedding_scale, self.runtime.dtype)

    def __call__(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        *,
        segment_ids: Any = None,
        position_ids: Any = None,
        inputs_embeds: Any = None,
    ) -> DecoderOutput:
        """Positions restart in each of `segment_ids`; otherwise, as in transformers, they count padding too."""
        x = self._inputs(input_ids, inputs_embeds, attention_mask=attention_mask, segment_ids=segment_ids)
        if self.spec.learned_positions and x.shape[1] > self.spec.learned_positions:
            raise ValueError(f"The model has {self.spec.learned_positions} positions, too few for {x.shape[1]} tokens")
        segments = segment_ids
        if attention_mask is not None:
            segments = jnp.where(attention_mask != 0, 1 if segment_ids is None else segment_ids, 0)
        within = jnp.arange(x.shape[1])[None] if segments is None else _positions(segments)
        if position_ids is not None:
            within = position_ids
        elif segment_ids is None:
            position_ids = jnp.arange(x.shape[1])[None]
        hidden, _, aux_loss = self._run(x, within if position_ids is None else position_ids, within, Scope(segments))
        return DecoderOutput(hidden, aux_loss)

    def prefill(
        self, input_ids: Any, attention_mask: Any, length: int, *, inputs_embeds: Any = None, position_ids: Any = None
    ) -> tuple[jax.Array, Cache]:
        """The last hidden state [batch, width] of left-padded prompts, and a cache with room for `length` positions."""
        x, segments = self._inputs(input_ids, inputs_embeds), attention_mask.astype(jnp.int32)
        positions = _positions(segments) if position_ids is None else position_ids
        hidden, seen, _ = self._run(x, positions, positions, Scope(segments))
        last = (positions * segments).reshape(-1, *segments.shape).max((0, 2))
        segments = jnp.pad(segments, ((0, 0), (0, length - x.shape[1])), constant_values=1)
        layers = [layer.with_room(length, self.runtime) for layer in seen]
        return hidden[:, -1], Cache(layers, segments, jnp.int32(x.shape[1]), last + 1)

    def step(self, token: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        scope, positions = Scope(kv_segment_ids=cache.segment_ids, offset=cache.offset), cache.position[:, None]
        hidden, layers, _ = self._run(self.embed(token[:, None]), positions, positions, scope, cache.layers)
        return hidden[:, 0], Cache(layers, cache.segment_ids, cache.offset + 1, cache.position + 1)

    def _inputs(self, input_ids: Any, inputs_embeds: Any, **aligned: Any) -> jax.Array:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either input_ids or inputs_embeds")
        if input_ids is not None and (input_ids.ndim != 2 or not jnp.issubdtype(input_ids.dtype, jnp.integer)):
            raise ValueError(f"input_ids must be integers of shape [batch, length], not {jax.typeof(input_ids)}")
        x = self.embed(input_ids) if inputs_embeds is None else inputs_embeds.astype(self.runtime.dtype)
        for name, value in aligned.items():
            if value is not None and value.shape != x.shape[:2]:
                raise ValueError(f"{name} has shape {value.shape}, but the input has shape {x.shape[:2]}")
        return x

    def _run(
        self, x: jax.Array, positions: jax.Array, extents: jax.Array, scope: Scope, caches: Any = None
    ) -> tuple[jax.Array, list[KeyValues], jax.Array | None]:
        """The largest of `extents` in a segment gives its length, which some rotary scalings depend on."""
        spec = self.spec
        real = jnp.ones(x.shape[:2], bool) if scope.segment_ids is None else scope.segment_ids != 0
        if spec.learned_positions:
            x += self.embed_positions(jnp.where(real, positions, 0))
        x = self.runtime.constrain(self.dropout(x), "batch", "sequence")
        kinds = list(dict.fromkeys(spec.rotaries))
        per_layer = [
            {
                "window": spec.windows[index] or _NO_WINDOW,
                "rotary": kinds.index(spec.rotaries[index]),
                "gain": spec.gains and spec.gains[index],
                "cache": caches and caches[index],
            }
            for index in range(len(spec.layers))
        ]
        tables = _rotary_tables(kinds, positions, extents, scope.segment_ids)
        x, results = self.layers(x, scope, real, tables, per_layer=per_layer)
        loads = [load for _, load in results if load is not None]
        return self.norm(x), [seen for seen, _ in results], balancing_loss(loads) if loads else None


def _starts(segments: jax.Array) -> jax.Array:
    """The index at which each token's segment starts."""
    return jax.lax.cummax(jnp.where(segments != jnp.roll(segments, 1, 1), jnp.arange(segments.shape[1]), 0), 1)


def _positions(segments: jax.Array) -> jax.Array:
    return jnp.arange(segments.shape[1]) - _starts(segments)


def _rotary_tables(kinds: list[Rotary | None], positions: jax.Array, extents: jax.Array, segments: Any) -> Any:
    """Cosines and sines as [kinds, batch, length, pairs]. A layer without rotary positions turns by nothing."""
    if not any(kinds):
        return None
    lengths = None
    if any(kind and kind.limit for kind in kinds):
        extents = extents.max(0) if extents.ndim == 3 else extents
        extents, starts = jnp.broadcast_arrays(extents, 0 if segments is None else _starts(segments))
        lengths = 1 + jax.vmap(lambda row, ids: jax.ops.segment_max(row, ids, len(ids))[ids])(extents, starts)
    still = Rotary((0.0,) * len(next(filter(None, kinds)).frequencies))
    cosines, sines = zip(*((kind or still).angles(positions, lengths) for kind in kinds), strict=True)
    return jnp.stack(jnp.broadcast_arrays(*cosines)), jnp.stack(jnp.broadcast_arrays(*sines))
