"""The decoder, from token ids to final hidden states."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from easydel.infra.base_module import Runtime
from easydel.infra.base_module.shapes import Hidden, Ids, Mask, PerSequence, Positions, Real

from ..inputs import check_aligned, check_ids, segment_starts
from ..layers import (
    Dropout,
    Embed,
    ExpertsSpec,
    Mixer,
    MixerSpec,
    MLPSpec,
    NormSpec,
    Rotary,
    Stack,
    Where,
)
from ..layers.attention import NO_WINDOW, BaseAttention
from ..layers.chunks import in_chunks
from ..layers.experts import Load, MixtureOfExperts, balancing_loss
from ..layers.state import with_room


@dataclass(frozen=True)
class LayerSpec:
    attention: MixerSpec  # attention, or any other mixer
    mlp: MLPSpec | ExpertsSpec
    norm: NormSpec
    norm_inputs: bool = True  # of the mixer and of the MLP
    norm_outputs: bool = False
    parallel: bool = False  # the MLP reads the layer's input, not the mixer's result
    residual_scale: float = 1.0
    dropout: float = 0.0
    mixer_name: str = "self_attn"  # in a checkpoint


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
    last_hidden_state: Hidden
    aux_loss: Float[Array, ""] | None = None


class Cache(NamedTuple):
    """What `generate` carries. Its prompts are padded on the left, so all rows write at one place."""

    layers: Sequence[Any]  # each layer's state
    segment_ids: Int[Array, "batch capacity"]  # 0 where the prompt was padded
    offset: Int[Array, ""]  # the next free place
    position: PerSequence  # of the next token

    @classmethod
    def of_prompt(cls, layers: Sequence[Any], real: Mask, position: PerSequence, length: int) -> Self:
        segments = jnp.pad(real.astype(jnp.int32), ((0, 0), (0, length - real.shape[1])), constant_values=1)
        return cls(layers, segments, jnp.int32(real.shape[1]), position)

    def advanced(self, layers: Sequence[Any]) -> Self:
        return self._replace(layers=layers, offset=self.offset + 1, position=self.position + 1)


class DecoderLayer(nnx.Module):
    def __init__(self, spec: LayerSpec, width: int, runtime: Runtime) -> None:
        def norm(wanted: bool) -> Any:
            return spec.norm.build(width, runtime) if wanted else None

        self.spec = spec
        self.runtime = runtime
        self.input_layernorm = norm(spec.norm_inputs)
        setattr(self, spec.mixer_name, spec.attention.build(width, runtime))
        self.attention_output_norm = norm(spec.norm_outputs)
        self.post_attention_layernorm = norm(spec.norm_inputs)
        self.mlp = spec.mlp.build(width, runtime)
        self.mlp_output_norm = norm(spec.norm_outputs)
        self.dropout = Dropout(spec.dropout)

    @property
    def mixer(self) -> Mixer:
        return getattr(self, self.spec.mixer_name)

    def __call__(
        self, x: Hidden, where: Where, tables: Any, *, state: Any, rotary: Int[Array, ""] | int, **own: Any
    ) -> tuple[Hidden, tuple[Any, Load | None]]:
        where = where._replace(angles=tables and (tables[0][rotary], tables[1][rotary]), **own)
        h, state = self._mix(_normed(self.input_layernorm, x), state, where)
        attended = self._add(x, _normed(self.attention_output_norm, h))
        h = _normed(self.post_attention_layernorm, x if self.spec.parallel else attended)
        h, load = in_chunks(self._feed_forward, h, where.real, self.runtime)
        return self._add(attended, _normed(self.mlp_output_norm, h)), (state, load)

    def _mix(self, x: Hidden, state: Any, where: Where) -> tuple[Hidden, Any]:
        if not isinstance(self.mixer, Mixer):  # A plug-in's block may be any module that is called as attention is.
            return BaseAttention.extend(self.mixer, x, state, where)
        return self.mixer.extend(x, self.mixer.new_state(len(x), 0, self.runtime) if state is None else state, where)

    def _feed_forward(self, x: Hidden, real: Real) -> tuple[Hidden, Load | None]:
        return self.mlp(x, real) if isinstance(self.mlp, MixtureOfExperts) else (self.mlp(x), None)

    def _add(self, x: Hidden, update: Hidden) -> Hidden:
        return x + self.dropout(update) * self.spec.residual_scale


def _normed(norm: Any, x: Hidden) -> Hidden:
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

    def embed(self, input_ids: Ids) -> Hidden:
        """What `inputs_embeds` would be for these tokens."""
        return self.embed_tokens(input_ids) * jnp.asarray(self.spec.embedding_scale, self.runtime.dtype)

    def __call__(
        self,
        input_ids: Ids | None = None,
        attention_mask: Mask | None = None,
        *,
        segment_ids: Ids | None = None,
        position_ids: Positions | None = None,
        inputs_embeds: Hidden | None = None,
    ) -> DecoderOutput:
        """Positions restart in each of `segment_ids`; otherwise, as in transformers, they count padding too."""
        x = self._inputs(input_ids, inputs_embeds, attention_mask=attention_mask, segment_ids=segment_ids)
        if self.spec.learned_positions and x.shape[1] > self.spec.learned_positions:
            raise ValueError(f"The model has {self.spec.learned_positions} positions, too few for {x.shape[1]} tokens")
        segments, index = segment_ids, jnp.arange(x.shape[1])[None]
        if attention_mask is not None:
            segments = jnp.where(attention_mask != 0, 1 if segment_ids is None else segment_ids, 0)
        within = index if segments is None else index - segment_starts(segments)
        extents = positions = within if position_ids is None else position_ids
        if position_ids is None and segment_ids is None:
            positions = index
        hidden, _, aux_loss = self._run(x, None, Where(within, segments), positions, extents)
        return DecoderOutput(hidden, aux_loss)

    @property
    def mixers(self) -> list[Mixer]:
        """Each layer's. Those of one run are one module."""
        return [self.layers.runs[run].mixer for run, _ in self.layers.places()]

    def new_state(self, batch: int, capacity: int) -> tuple[Any, ...]:
        """Each layer's state for `batch` empty sequences, which may grow to `capacity` tokens."""
        return tuple(mixer.new_state(batch, capacity, self.runtime) for mixer in self.mixers)

    def extend(
        self, tokens: Ids | Hidden, state: Sequence[Any] | None, where: Where, position_ids: Positions | None = None
    ) -> tuple[Hidden, tuple[Any, ...]]:
        """Reads more ids, or embeddings, of each sequence. Returns their hidden states, and the state after them.

        With no `state` the sequences begin here: attention is then fused, and keeps only these tokens' keys.
        """
        if (state is None) != (where.offset is None):
            raise ValueError("A state and where.offset go together: pass both, as Where.after does, or neither")
        given = (None, tokens) if tokens.ndim == 3 else (tokens, None)
        x = self._inputs(*given, positions=where.positions, segment_ids=where.segment_ids)
        positions = where.positions if position_ids is None else position_ids
        return self._run(jnp.where(where.real[..., None], x, 0), state, where, positions, positions)[:2]

    def prefill(
        self,
        input_ids: Ids | None,
        attention_mask: Mask,
        length: int,
        *,
        inputs_embeds: Hidden | None = None,
        position_ids: Positions | None = None,
    ) -> tuple[Float[Array, "batch embed"], Cache]:
        """The last hidden state of left-padded prompts, and a cache with room for `length` positions."""
        real = attention_mask.astype(jnp.int32)
        where = Where(real.cumsum(1) - real, real)
        hidden, state = self.extend(self._inputs(input_ids, inputs_embeds), None, where, position_ids)
        last = ((where.positions if position_ids is None else position_ids) * real).reshape(-1, *real.shape).max((0, 2))
        return hidden[:, -1], Cache.of_prompt(with_room(state, length, self.runtime), real, last + 1, length)

    def step(self, token: PerSequence, cache: Cache) -> tuple[Float[Array, "batch embed"], Cache]:
        held = cache.offset - (cache.segment_ids == 0).sum(1, keepdims=True)
        where = Where(held, None, cache.offset, cache.segment_ids)
        hidden, state = self.extend(token[:, None], cache.layers, where, cache.position[:, None])
        return hidden[:, 0], cache.advanced(state)

    def _inputs(self, input_ids: Ids | None, inputs_embeds: Hidden | None, **aligned: Mask | None) -> Hidden:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either input_ids or inputs_embeds")
        x = self.embed(check_ids(input_ids)) if inputs_embeds is None else inputs_embeds.astype(self.runtime.dtype)
        for name, value in aligned.items():
            check_aligned(value, x.shape[:2], name)
        return x

    def _run(
        self, x: Hidden, state: Sequence[Any] | None, where: Where, positions: Positions, extents: Positions
    ) -> tuple[Hidden, tuple[Any, ...], Float[Array, ""] | None]:
        """The largest of `extents` in a segment gives its length, which some rotary scalings depend on."""
        spec, where = self.spec, where._replace(positions=jnp.broadcast_to(where.positions, x.shape[:2]))
        if spec.learned_positions:
            x += self.embed_positions(jnp.where(where.real, positions, 0))
        x = self.runtime.constrain(self.dropout(x), "batch", "sequence")
        kinds = list(dict.fromkeys(spec.rotaries))
        per_layer = [
            {
                "window": spec.windows[index] or NO_WINDOW,
                "rotary": kinds.index(spec.rotaries[index]),
                "gain": spec.gains and spec.gains[index],
                "state": state and state[index],
            }
            for index in range(len(spec.layers))
        ]
        tables = _rotary_tables(kinds, positions, extents, where)
        x, results = self.layers(x, where, tables, per_layer=per_layer, scan=state is None)
        loads = [load for _, load in results if load is not None]
        return self.norm(x), tuple(kept for kept, _ in results), balancing_loss(loads) if loads else None


def _rotary_tables(kinds: list[Rotary | None], positions: Positions, extents: Positions, where: Where) -> Any:
    """Cosines and sines as [kinds, batch, length, pairs]. A layer without rotary positions turns by nothing."""
    if not any(kinds):
        return None
    lengths, segments = where.lengths, where.segment_ids
    if lengths is None and any(kind and kind.limit for kind in kinds):
        extents = extents.max(0) if extents.ndim == 3 else extents
        extents, starts = jnp.broadcast_arrays(extents, 0 if segments is None else segment_starts(segments))
        lengths = 1 + jax.vmap(lambda row, ids: jax.ops.segment_max(row, ids, len(ids))[ids])(extents, starts)
    still = Rotary((0.0,) * len(next(filter(None, kinds)).frequencies))
    cosines, sines = zip(*((kind or still).angles(positions, lengths) for kind in kinds), strict=True)
    return jnp.stack(jnp.broadcast_arrays(*cosines)), jnp.stack(jnp.broadcast_arrays(*sines))
