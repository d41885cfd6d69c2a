"""The decoder, from token ids to final hidden states."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from easydel.infra.base_module import Runtime
from easydel.infra.base_module.shapes import Hidden, Ids, Mask, PerSequence, Positions

from ..inputs import check_aligned, check_ids, segment_starts
from ..layers import Dropout, Embed, NormSpec, Rotary, Stack, Where
from ..layers.attention import NO_WINDOW
from ..layers.experts import balancing_loss
from ..layers.noise import EmbeddingNoise
from ..layers.rotary import GrowingGain
from ..layers.sharing import Sharing, reads_distinct
from ..layers.state import with_room
from .layer import LayerSpec, Shared


@dataclass(frozen=True)
class DecoderSpec:
    """`windows`, `rotaries` and `gains` (factors of the attention scores) have one item per layer, like `layers`."""

    vocabulary: int
    width: int
    layers: tuple[LayerSpec, ...]
    windows: tuple[int | None, ...]
    rotaries: tuple[Rotary | None, ...]
    norm: NormSpec
    gains: tuple[float, ...] | tuple[GrowingGain, ...] | None = None
    learned_positions: int | None = None
    padding_id: int | None = None
    embedding_scale: float = 1.0
    embedding_dropout: float = 0.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    float32_residual: bool = False  # the sum that passes from layer to layer is never rounded
    scales_noise: bool = True  # whether transformers applies `embedding_scale` after the place where NEFTune adds noise

    def build(self, runtime: Runtime) -> "Decoder":
        return Decoder(self, runtime)


class Extras(NamedTuple):
    """What a caller that passes embeddings may know beside them."""

    ids: Ids | None = None  # of the tokens; negative where an embedding is no token's
    added: Float[Array, "layers batch length embed"] | None = None  # to the outputs of the first layers
    ahead: Ids | None = None  # how many later tokens each one sees too, as within an image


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


class Decoder(nnx.Module):
    reads_distinct = True

    def __init__(self, spec: DecoderSpec, runtime: Runtime) -> None:
        self.spec = spec
        self.runtime = runtime
        self.embed_tokens = Embed(spec.vocabulary, spec.width, runtime, padding_id=spec.padding_id)
        if spec.learned_positions:
            self.embed_positions = Embed(spec.learned_positions, spec.width, runtime)
        self.noise: EmbeddingNoise | None = nnx.data(None)
        self.dropout = Dropout(spec.embedding_dropout)
        self.layers = Stack(spec.layers, lambda layer: layer.build(spec.width, runtime), runtime)
        self.norm = spec.norm.build(spec.width, runtime)

    def add_noise(self, alpha: float) -> None:
        """Switches NEFTune on, until `eval()`. It leaves generation alone."""
        self.noise = EmbeddingNoise(alpha * (self.spec.embedding_scale if self.spec.scales_noise else 1))
        self.noise.deterministic = False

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
        extras: Extras | None = None,
        distinct: Int[Array, "groups distinct"] | None = None,
        source: Ids | None = None,
    ) -> DecoderOutput:
        """Positions restart in each of `segment_ids`; otherwise, as in transformers, they count padding too.

        `distinct` and `source` are those of a `Sharing`. They save work, if the model `shares_prefixes`.
        """
        if (distinct is None) != (source is None) or (source is not None and segment_ids is None):
            raise ValueError("distinct and source go together, and with segment_ids")
        x = self._inputs(
            input_ids, inputs_embeds, attention_mask=attention_mask, segment_ids=segment_ids, source=source
        )
        if self.spec.learned_positions and x.shape[1] > self.spec.learned_positions:
            raise ValueError(f"The model has {self.spec.learned_positions} positions, too few for {x.shape[1]} tokens")
        segments, index = segment_ids, jnp.arange(x.shape[1])[None]
        if attention_mask is not None:
            segments = jnp.where(attention_mask != 0, 1 if segment_ids is None else segment_ids, 0)
        if self.noise is not None:
            x = self.noise.added_to(x, segments, _with(input_ids, extras).ids)
        within = index if segments is None else index - segment_starts(segments)
        extents = positions = within if position_ids is None else position_ids
        if position_ids is None and segment_ids is None:
            positions = index
        where, extras = Where(within, segments), _with(input_ids, extras)
        if source is not None and position_ids is None and extras.added is None and extras.ahead is None:
            where = where._replace(sharing=Sharing(distinct, source)) if self.shares_prefixes(x.shape[1]) else where
        hidden, _, aux_loss = self._run(x, None, where, positions, extents, extras)
        return DecoderOutput(where.sharing.spread(hidden), aux_loss)

    def shares_prefixes(self, length: int) -> bool:
        """Whether, in rows of `length`, nothing after a token changes it, and a row's positions lie on one device."""
        mesh, specs = self.runtime.mesh, [layer.attention for layer in self.spec.layers]
        return not (
            (mesh and any(mesh.shape.get(axis, 1) > 1 for axis in self.runtime.mesh_axes("sequence")))
            or (self.noise is not None and self.noise.active)
            or any(kind and kind.limit and kind.limit < length for kind in self.spec.rotaries)
            or not all(getattr(spec, "causal", True) for spec in specs)
            or not all(map(reads_distinct, [self, *self.layers.runs]))
            or not all(run.mlp is None or reads_distinct(run.mlp) for run in self.layers.runs)
        )

    @property
    def mixers(self) -> list[Any]:
        """Each layer's, or None if it has none. Those of one run are one module."""
        return [self.layers.runs[run].mixer for run, _ in self.layers.places()]

    def new_state(self, batch: int, capacity: int) -> tuple[Any, ...]:
        """Each layer's state for `batch` empty sequences, which may grow to `capacity` tokens."""
        return tuple(mixer and mixer.new_state(batch, capacity, self.runtime) for mixer in self.mixers)

    def extend(
        self,
        tokens: Ids | Hidden,
        state: Sequence[Any] | None,
        where: Where,
        position_ids: Positions | None = None,
        extras: Extras | None = None,
    ) -> tuple[Hidden, tuple[Any, ...]]:
        """Reads more ids, or embeddings, of each sequence. Returns their hidden states, and the state after them.

        With no `state` the sequences begin here: attention is then fused, and keeps only these tokens' keys.
        """
        if (state is None) != (where.offset is None):
            raise ValueError("A state and where.offset go together: pass both, as Where.after does, or neither")
        given = (None, tokens) if tokens.ndim == 3 else (tokens, None)
        x = self._inputs(*given, positions=where.positions, segment_ids=where.segment_ids)
        positions = where.positions if position_ids is None else position_ids
        x = jnp.where(where.real[..., None], x, 0)
        return self._run(x, state, where, positions, positions, _with(given[0], extras))[:2]

    def prefill(
        self,
        input_ids: Ids | None,
        attention_mask: Mask,
        length: int,
        *,
        inputs_embeds: Hidden | None = None,
        position_ids: Positions | None = None,
        extras: Extras | None = None,
    ) -> tuple[Float[Array, "batch embed"], Cache]:
        """The last hidden state of left-padded prompts, and a cache with room for `length` positions."""
        real = attention_mask.astype(jnp.int32)
        where = Where(real.cumsum(1) - real, real)
        x = self._inputs(input_ids, inputs_embeds)
        hidden, state = self.extend(x, None, where, position_ids, _with(input_ids, extras))
        last = ((where.positions if position_ids is None else position_ids) * real).reshape(-1, *real.shape).max((0, 2))
        return hidden[:, -1], Cache.of_prompt(with_room(state, length, self.runtime), real, last + 1, length)

    def step(self, token: PerSequence, cache: Cache) -> tuple[Float[Array, "batch embed"], Cache]:
        held = cache.offset - (cache.segment_ids == 0).sum(1, keepdims=True)
        where = Where(held, None, cache.offset, cache.segment_ids)
        hidden, state = self.extend(token[:, None], cache.layers, where, cache.position[:, None])
        return hidden[:, 0], cache.advanced(state)

    def layer_inputs(self, x: Hidden, ids: Ids | None) -> Sequence[dict[str, Any]]:
        """More keyword arguments for each layer, which a subclass makes from the tokens and their embeddings."""
        return [{}] * len(self.spec.layers)

    def _inputs(self, input_ids: Ids | None, inputs_embeds: Hidden | None, **aligned: Mask | None) -> Hidden:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either input_ids or inputs_embeds")
        x = self.embed(check_ids(input_ids)) if inputs_embeds is None else inputs_embeds.astype(self.runtime.dtype)
        for name, value in aligned.items():
            check_aligned(value, x.shape[:2], name)
        return x

    def _run(
        self,
        x: Hidden,
        state: Sequence[Any] | None,
        where: Where,
        positions: Positions,
        extents: Positions,
        extras: Extras,
    ) -> tuple[Hidden, tuple[Any, ...], Float[Array, ""] | None]:
        """The largest of `extents` in a segment gives its length, which some rotary scalings depend on."""
        spec, where = self.spec, where._replace(positions=jnp.broadcast_to(where.positions, x.shape[:2]))
        where = where if extras.ahead is None else where._replace(ahead=extras.ahead)
        if spec.learned_positions:
            x += self.embed_positions(jnp.where(where.real, positions, 0))
        x, ids = jax.tree.map(where.sharing.pick, (x, extras.ids))
        x = self.runtime.constrain(self.dropout(x), "batch", "sequence")
        kinds = list(dict.fromkeys(spec.rotaries))
        widest = max(len(kind.frequencies) if kind else 0 for kind in kinds)
        gains: dict[Any, Any] = {gain: gain(positions) for gain in spec.gains or () if isinstance(gain, GrowingGain)}
        per_layer = [
            {
                "window": spec.windows[index] or NO_WINDOW,
                "rotary": kinds.index(rotary),
                "pairs": len(rotary.frequencies) if rotary else widest,
                "gain": spec.gains and gains.get(spec.gains[index], spec.gains[index]),
                "added": 0 if extras.added is None else min(index, len(extras.added)),
                "state": state and state[index],
                **own,
            }
            for index, (rotary, own) in enumerate(zip(spec.rotaries, self.layer_inputs(x, ids), strict=True))
        ]
        shared = Shared(_rotary_tables(kinds, widest, positions, extents, where), extras.added)
        run = functools.partial(self.layers, per_layer=per_layer, scan=state is None)
        x = x.astype(jnp.float32) if spec.float32_residual else x
        if lenders := [layer.lender for layer in spec.layers if layer.lender is not None]:
            first = len(spec.layers) - len(lenders)
            x, results = run(x, where, shared, part=range(first))
            shared = shared._replace(lent={index: results[index][0] for index in lenders})
            x, later = run(x, where, shared, part=range(first, len(spec.layers)))
            results += later
        else:
            x, results = run(x, where, shared)
        loads = [load for _, load in results if load is not None]
        x = self.norm(x).astype(self.runtime.dtype)
        return x, tuple(kept for kept, _ in results), balancing_loss(loads) if loads else None


def _with(ids: Ids | None, extras: Extras | None) -> Extras:
    return (extras or Extras()) if ids is None else (extras or Extras())._replace(ids=ids)


def _rotary_tables(
    kinds: list[Rotary | None], pairs: int, positions: Positions, extents: Positions, where: Where
) -> Any:
    """Cosines and sines as [kinds, batch, length, pairs]. A layer without rotary positions turns by nothing."""
    if not any(kinds):
        return None
    lengths, segments = where.lengths, where.segment_ids
    if lengths is None and any(kind and kind.limit for kind in kinds):
        extents = extents.max(0) if extents.ndim == 3 else extents
        extents, starts = jnp.broadcast_arrays(extents, 0 if segments is None else segment_starts(segments))
        lengths = 1 + jax.vmap(lambda row, ids: jax.ops.segment_max(row, ids, len(ids))[ids])(extents, starts)
    tables = [(kind or Rotary((0.0,) * pairs)).angles(positions, lengths) for kind in kinds]
    tables = jax.tree.map(lambda table: jnp.pad(table, ((0, 0), (0, 0), (0, pairs - table.shape[2]))), tables)
    return tuple(jnp.stack(jnp.broadcast_arrays(*side)) for side in zip(*tables, strict=True))
