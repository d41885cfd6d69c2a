"""The encoder over tokens with learned positions."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp

from easydel.infra.base_module import Runtime
from easydel.infra.base_module.shapes import Hidden, Ids, Mask

from ..inputs import check_ids, segment_starts
from ..layers import Embed, Scope
from .network import Encoder, EncoderSpec, key_mask


@dataclass(frozen=True)
class TextSpec:
    encoder: EncoderSpec
    vocabulary: int
    positions: int
    token_types: int = 0
    padding_id: int | None = None
    positions_skip_padding: bool = False  # padding has position `padding_id`, and other tokens count on from there


def text_scope(shape: Sequence[int], attention_mask: Mask | None, segment_ids: Ids | None) -> Scope:
    mask = key_mask(attention_mask, shape)
    if segment_ids is None:
        return Scope(kv_segment_ids=mask)
    return Scope(segment_ids if mask is None else segment_ids * mask)


class TextEncoder(Encoder):
    def __init__(self, spec: TextSpec, runtime: Runtime) -> None:
        super().__init__(spec.encoder, runtime)
        width, reserved = spec.encoder.width, spec.padding_id if spec.positions_skip_padding else None
        self.tokens = Embed(spec.vocabulary, width, runtime, padding_id=spec.padding_id)
        self.positions = Embed(spec.positions, width, runtime, padding_id=reserved)
        self.token_types = Embed(spec.token_types, width, runtime) if spec.token_types else None
        self.max_positions = spec.positions - (0 if reserved is None else reserved + 1)

    def __call__(
        self,
        input_ids: Ids,
        attention_mask: Mask | None = None,
        token_type_ids: Ids | None = None,
        *,
        position_ids: Ids | None = None,
        segment_ids: Ids | None = None,
    ) -> Hidden:
        """With `segment_ids` (0 is padding), each segment is read on its own."""
        check_ids(input_ids)
        if (length := input_ids.shape[1]) > self.max_positions:
            raise ValueError(f"The model has {self.max_positions} positions, too few for {length} tokens")
        scope = text_scope(input_ids.shape, attention_mask, segment_ids)
        x = self.tokens(input_ids)
        if self.token_types is not None:
            x += self.token_types(jnp.zeros((1, 1), int) if token_type_ids is None else token_type_ids)
        x += self.positions(self._count(input_ids, segment_ids) if position_ids is None else position_ids)
        return self.run(x, scope).hidden

    def _count(self, input_ids: Ids, segment_ids: Ids | None) -> Ids:
        reserved = self.positions.padding_id
        counted = jnp.ones((1, input_ids.shape[1]), bool) if reserved is None else input_ids != reserved
        before = counted.cumsum(1) - counted
        if segment_ids is not None:
            before -= segment_starts(segment_ids, before)
        return before if reserved is None else reserved + (before + 1) * counted
