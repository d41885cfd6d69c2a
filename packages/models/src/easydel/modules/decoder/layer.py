"""One layer of the decoder: a mixer and a feed-forward block, with their norms."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from easydel.infra.base_module import Runtime
from easydel.infra.base_module.shapes import Hidden, Real

from ..layers import Dropout, ExpertsSpec, Mixer, MixerSpec, MLPSpec, NormSpec, Where
from ..layers.attention import BaseAttention
from ..layers.chunks import in_chunks
from ..layers.experts import Load, MixtureOfExperts
from ..layers.sharing import Sharing, reads_distinct

Index = Int[Array, ""] | int
Result = tuple[Hidden, tuple[Any, Load | None]]  # the output, then the mixer's state and the experts' load


@dataclass(frozen=True)
class LayerSpec:
    """A half that is None doesn't exist, and neither do its norms."""

    attention: MixerSpec | None  # attention, or any other mixer
    mlp: MLPSpec | ExpertsSpec | None
    norm: NormSpec
    norm_inputs: bool = True  # of the mixer and of the MLP
    norm_outputs: bool = False
    parallel: bool = False  # the MLP reads the layer's input, not the mixer's result
    residual_scale: float = 1.0
    dropout: float = 0.0
    mixer_name: str = "self_attn"  # in a checkpoint
    one_norm: bool = False  # in a parallel layer, the MLP reads just what the mixer does
    lender: int | None = None  # the layer whose state the mixer reads; it comes before all that have a lender

    def build(self, width: int, runtime: Runtime) -> "DecoderLayer":
        return DecoderLayer(self, width, runtime)


class Shared(NamedTuple):
    """What all layers are given, and each picks its own from."""

    tables: Any  # cosines and sines, as [kinds, batch, length, pairs]
    added: Float[Array, "layers batch length embed"] | None  # to the outputs of the first layers
    lent: Mapping[int, Any] | None = None  # the lenders' states


class DecoderLayer(nnx.Module):
    reads_distinct = True

    def __init__(self, spec: LayerSpec, width: int, runtime: Runtime) -> None:
        def norm(half: Any, wanted: bool) -> Any:
            return spec.norm.build(width, runtime) if half and wanted else None

        self.spec = spec
        self.runtime = runtime
        self.input_layernorm = norm(spec.attention, spec.norm_inputs)
        setattr(self, spec.mixer_name, spec.attention and spec.attention.build(width, runtime))
        self.attention_output_norm = norm(spec.attention, spec.norm_outputs)
        self.post_attention_layernorm = norm(spec.mlp, spec.norm_inputs and not spec.one_norm)
        self.mlp: Any = spec.mlp and spec.mlp.build(width, runtime)
        self.mlp_output_norm = norm(spec.mlp, spec.norm_outputs)
        self.dropout = Dropout(spec.dropout)

    @property
    def mixer(self) -> Any:
        return getattr(self, self.spec.mixer_name)

    def __call__(
        self,
        x: Hidden,
        where: Where,
        shared: Shared,
        *,
        state: Any,
        rotary: Index,
        pairs: int,
        added: Index,
        **own: Any,
    ) -> Result:
        """`rotary` and `added` are this layer's indices into `shared`, and `own` its fields of `where`."""
        spec, y, load = self.spec, x, None
        where = where._replace(angles=shared.tables and tuple(t[rotary][..., :pairs] for t in shared.tables), **own)
        if spec.attention:
            h = _normed(self.input_layernorm, x)
            state = shared.lent[spec.lender] if shared.lent and spec.lender is not None else state
            mixed, state = self._mix(h, state, where)
            y = self._add(x, _normed(self.attention_output_norm, mixed))
        if spec.mlp:
            h = h if spec.one_norm else _normed(self.post_attention_layernorm, x if spec.parallel else y)
            h, load = in_chunks(self._feed_forward, h, where.sharing.copies(where.real), self.runtime)
            y = self._add(y, _normed(self.mlp_output_norm, h))
        if shared.added is not None:
            y += jnp.take(shared.added, added, 0, mode="fill", fill_value=0).astype(y.dtype)
        return y, (state, load)

    def _mix(self, x: Hidden, state: Any, where: Where) -> tuple[Hidden, Any]:
        if (sharing := where.sharing).source is not None and not reads_distinct(self.mixer):
            mixed, state = self._mix(sharing.spread(x), state, where._replace(sharing=Sharing()))
            return sharing.pick(mixed), state
        if not isinstance(self.mixer, Mixer):  # A plug-in's block may be any module that is called as attention is.
            return BaseAttention.extend(self.mixer, x, state, where)
        state = self.mixer.new_state(len(where.positions), 0, self.runtime) if state is None else state
        return self.mixer.extend(x, state, where)

    def _feed_forward(self, x: Hidden, real: Real) -> tuple[Hidden, Load | None]:
        return self.mlp(x, real) if isinstance(self.mlp, MixtureOfExperts) else (self.mlp(x), None)

    def _add(self, x: Hidden, update: Hidden) -> Hidden:
        return x + self.dropout(update) * self.spec.residual_scale


def _normed(norm: Any, x: Hidden) -> Hidden:
    return x if norm is None else norm(x)
