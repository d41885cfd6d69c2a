"""The encoder, from embeddings to final hidden states. With cross-attention it is an encoder-decoder's second half."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from easydel.infra.base_module import Runtime
from easydel.infra.base_module.config import check_sizes
from easydel.infra.base_module.shapes import Hidden, Ids, Mask

from ..inputs import check_aligned
from ..layers import AttentionSpec, Dropout, KeyValues, MLPSpec, NormSpec, Scope, Stack
from ..layers.rotary import Angles

LayerCache = tuple[KeyValues, KeyValues | None]  # of the self-attention and of the cross-attention


@dataclass(frozen=True)
class EncoderSpec:
    width: int
    depth: int
    attention: AttentionSpec
    mlp: MLPSpec
    norm: NormSpec
    norm_first: bool = True  # a branch's input is normalized; otherwise the sum that it ends in
    input_norm: bool = False
    output_norm: bool = True
    cross_attention: bool = False
    dropout: float = 0.0  # of the embeddings and of each branch's output
    drop_attention_output: bool = True
    attention_output_dropout: float = 0.0  # beside `dropout`
    first_attention_norm: bool = True  # False leaves it out of the first layer, whose input has just been normalized

    def __post_init__(self) -> None:
        check_sizes({"The width": self.width, "The number of layers": self.depth})
        check_sizes({"The number of heads": self.attention.heads, "The MLP's width": self.mlp.hidden})

    @classmethod
    def classic(cls, width: int, depth: int, heads: int, hidden: int, act: str, eps: float, **options: Any) -> Self:
        """Layer norms, biases everywhere, no gates, and heads that share out the width."""
        check_sizes({"The width": width, "The number of heads": heads})
        if width % heads:
            raise ValueError(f"config.json: a width of {width} can't be split among {heads} attention heads")
        attention = AttentionSpec(heads, heads, width // heads, causal=False, bias=True, output_bias=True)
        mlp = MLPSpec(hidden, act, gated=False, bias=True)
        return cls(width, depth, attention, mlp, NormSpec("layer", eps), **options)

    def with_attention(self, **changes: Any) -> Self:
        return replace(self, attention=replace(self.attention, **changes))

    def as_decoder(self) -> Self:
        return replace(self.with_attention(causal=True), cross_attention=True)


class Memory(NamedTuple):
    """What cross-attention reads. `hidden` is not needed once the keys and values are cached."""

    hidden: Float[Array, "batch keys embed"] | None
    mask: Int[Array, "batch keys"] | None = None


class Encoded(NamedTuple):
    """The parts that go unused are never stored."""

    hidden: Hidden
    states: list[Hidden]  # the first layer's input, then each layer's output
    caches: list[LayerCache]


def key_mask(mask: Mask | None, shape: Sequence[int], name: str = "attention_mask") -> Ids | None:
    """A mask for `Scope.kv_segment_ids`: padding is hidden from all queries, and still has an output of its own."""
    check_aligned(mask, shape, name)
    return None if mask is None else (mask != 0).astype(jnp.int32)


class EncoderLayer(nnx.Module):
    def __init__(self, spec: EncoderSpec, runtime: Runtime) -> None:
        self.spec = spec
        self.attention_norm = spec.norm.build(spec.width, runtime) if spec.first_attention_norm else None
        self.attention = spec.attention.build(spec.width, runtime)
        if spec.cross_attention:
            self.cross_norm = spec.norm.build(spec.width, runtime)
            self.cross_attention = replace(spec.attention, causal=False).build(spec.width, runtime)
        self.mlp_norm = spec.norm.build(spec.width, runtime)
        self.mlp = spec.mlp.build(spec.width, runtime)
        self.dropout = Dropout(spec.dropout)
        self.attention_dropout = Dropout(spec.attention_output_dropout)

    def __call__(self, x: Hidden, shared: dict[str, Any], **own: Any) -> tuple[Hidden, tuple[Hidden, LayerCache]]:
        return self._run(x, **shared | own)

    def _run(
        self,
        x: Hidden,
        scope: Scope,
        angles: Angles | None,
        memory: Memory | None,
        cache: tuple[KeyValues | None, ...] = (None, None),
    ) -> tuple[Hidden, tuple[Hidden, LayerCache]]:
        def branch(x: Hidden, norm: Any, block: Callable[[Hidden], Any], drop: bool = True) -> Any:
            update, seen = block(norm(x) if norm and self.spec.norm_first else x)
            x += self.dropout(update) if drop else update
            return x if self.spec.norm_first else norm(x), seen

        def attend(h: Hidden) -> Any:
            h, seen = self.attention(h, scope, angles=angles, cache=cache[0])
            return self.attention_dropout(h), seen

        def recall(h: Hidden) -> Any:
            assert memory is not None
            return self.cross_attention(h, Scope(kv_segment_ids=memory.mask), memory=memory.hidden, cache=cache[1])

        x, own = branch(x, self.attention_norm, attend, self.spec.drop_attention_output)
        x, crossed = branch(x, self.cross_norm, recall) if self.spec.cross_attention else (x, None)
        x, _ = branch(x, self.mlp_norm, lambda h: (self.mlp(h), None))
        return x, (x, (own, crossed))


class Encoder(nnx.Module):
    """A subclass adds embeddings, and calls `run` on them."""

    def __init__(self, spec: EncoderSpec, runtime: Runtime) -> None:
        self.spec = spec
        self.runtime = runtime
        self.input_norm = spec.norm.build(spec.width, runtime) if spec.input_norm else None
        self.dropout = Dropout(spec.dropout)
        specs = [spec] + [replace(spec, first_attention_norm=True)] * (spec.depth - 1)
        self.layers = Stack(specs, lambda spec: EncoderLayer(spec, runtime), runtime)
        self.output_norm = spec.norm.build(spec.width, runtime) if spec.output_norm else None

    def run(
        self,
        x: Hidden,
        scope: Scope,
        *,
        angles: Angles | None = None,
        memory: Memory | None = None,
        caches: list[LayerCache] | None = None,
        per_layer: Sequence[dict[str, Any]] | None = None,
    ) -> Encoded:
        """`per_layer` may give each layer a `scope` or `angles` of its own."""
        x = x.astype(self.runtime.dtype)
        x = self.dropout(x if self.input_norm is None else self.input_norm(x))
        x = self.runtime.constrain(x, "batch", "sequence")
        own = per_layer or [{"cache": cache} for cache in caches or ()]
        y, results = self.layers(x, {"scope": scope, "angles": angles, "memory": memory}, per_layer=own)
        states, seen = zip(*results, strict=True)
        return Encoded(y if self.output_norm is None else self.output_norm(y), [x, *states], list(seen))
