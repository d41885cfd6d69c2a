"""What encoder-decoders share: teacher forcing, and generation with a cache for each kind of attention."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from easydel.infra.base_module import Features, GenerativeModule

from .encoder import Encoded, Memory, key_mask
from .encoder.network import LayerCache
from .inputs import check_ids
from .layers import Scope


class Cache(NamedTuple):
    layers: list[LayerCache]
    memory: Memory  # its mask alone
    mask: jax.Array  # [batch, capacity]: 0 where the prompt was padded
    offset: jax.Array  # the next free place
    position: jax.Array  # [batch]: of the next token


class EncoderDecoder(GenerativeModule):
    """A subclass implements `encode`, `decode` and `head`, and names its inputs in `__call__` and `features`."""

    def encode(self, *args: Any, **source: Any) -> Memory:
        raise NotImplementedError

    def decode(self, ids: jax.Array, positions: jax.Array, scope: Scope, memory: Memory, caches: Any = None) -> Encoded:
        raise NotImplementedError

    def head(self, hidden: jax.Array) -> Features:
        raise NotImplementedError

    @property
    def start_id(self) -> int:
        """The decoder's first input."""
        start = self.config.decoder_start_token_id
        return self.config.pad_token_id if start is None else start

    def shift_right(self, labels: Any) -> jax.Array:
        """The decoder's inputs for these labels: the start token first, and padding in place of -100."""
        shifted = jnp.pad(jnp.asarray(labels)[:, :-1], ((0, 0), (1, 0)), constant_values=self.start_id)
        return jnp.where(shifted == -100, self.config.pad_token_id or 0, shifted)

    def teacher_forced(self, memory: Memory, ids: Any, mask: Any) -> Features:
        check_ids(ids, "decoder_input_ids")
        if self.max_positions and ids.shape[1] > self.max_positions:
            raise ValueError(f"The decoder has {self.max_positions} positions, too few for {ids.shape[1]} tokens")
        scope = Scope(kv_segment_ids=key_mask(mask, ids.shape, "decoder_attention_mask"))
        return self.head(self.decode(ids, jnp.arange(ids.shape[1])[None], scope, memory).hidden)

    def decoder_prompt(self, rows: int, inputs: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """The start token and any `decoder_input_ids`, with their mask. Any other of `inputs` is an error."""
        if unknown := inputs.keys() - {"decoder_input_ids", "decoder_attention_mask", "decoder_start_token_id"}:
            raise ValueError(f"generate has no option {', '.join(sorted(unknown))}")
        start = (self.generation_config.to_dict() | inputs).get("decoder_start_token_id", self.start_id)
        ids = np.asarray(inputs.get("decoder_input_ids", np.full((rows, 1), start)))
        check_ids(ids, "decoder_input_ids")
        if len(ids) != rows:
            raise ValueError(f"decoder_input_ids has {len(ids)} rows, but the encoder's input has {rows}")
        mask = np.asarray(inputs.get("decoder_attention_mask", np.ones_like(ids))) != 0
        if (ids[np.arange(rows), mask.argmax(1)] == start).any():
            return ids, mask
        first = ((0, 0), (1, 0))
        return np.pad(ids, first, constant_values=start), np.pad(mask, first, constant_values=True)

    def prefill(self, input_ids: Any, attention_mask: Any, length: int, **inputs: Any) -> tuple[Features, Cache]:
        return self.read_prompt(self.encode(*inputs["source"]), input_ids, attention_mask, length)

    def read_prompt(self, memory: Memory, ids: jax.Array, real: jax.Array, length: int) -> tuple[Features, Cache]:
        mask, runtime = real.astype(jnp.int32), self.runtime
        decoded = self.decode(ids, mask.cumsum(1) - mask, Scope(mask), memory)
        layers: list[LayerCache] = [
            (own.with_room(length, runtime), crossed and crossed.with_room(crossed.keys.shape[2], runtime))
            for own, crossed in decoded.caches
        ]
        room = jnp.pad(mask, ((0, 0), (0, length - ids.shape[1])), constant_values=1)
        cache = Cache(layers, memory._replace(hidden=None), room, jnp.int32(ids.shape[1]), mask.sum(1))
        return self.head(decoded.hidden[:, -1]), cache

    def step(self, token: jax.Array, cache: Cache) -> tuple[Features, Cache]:
        scope = Scope(kv_segment_ids=cache.mask, offset=cache.offset)
        decoded = self.decode(token[:, None], cache.position[:, None], scope, cache.memory, cache.layers)
        cache = cache._replace(layers=decoded.caches, offset=cache.offset + 1, position=cache.position + 1)
        return self.head(decoded.hidden[:, 0]), cache
