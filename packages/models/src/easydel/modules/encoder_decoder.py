"""What encoder-decoders share: teacher forcing, and generation with a cache for each kind of attention."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from easydel.infra.base_module import Features, GenerativeModule, compiled
from easydel.infra.base_module.shapes import Ids, Mask, PerSequence

from .decoder import Cache
from .decoder.tasks import Logits
from .encoder import Encoded, Memory, key_mask
from .inputs import check_ids
from .layers import Scope

State = tuple[Cache, Memory]  # of the memory, its mask alone


class EncoderDecoder(GenerativeModule):
    """A subclass implements `encode`, `decode` and `head`, and names its inputs in `features`."""

    def encode(self, *args: Any, **source: Any) -> Memory:
        raise NotImplementedError

    def decode(self, ids: Ids, positions: Ids, scope: Scope, memory: Memory, caches: Any = None) -> Encoded:
        raise NotImplementedError

    def head(self, hidden: Float[Array, "... embed"]) -> Features:
        raise NotImplementedError

    @compiled
    def __call__(self, *args: Any, **inputs: Any) -> Logits:
        """Takes the arguments of `features`."""
        return Logits(self.features(*args, **inputs).logits(self.runtime.precision))

    @property
    def start_id(self) -> int:
        """The decoder's first input."""
        start = self.config.decoder_start_token_id
        return (self.config.pad_token_id or 0) if start is None else start

    def shift_right(self, labels: Ids) -> Ids:
        """The decoder's inputs for these labels: the start token first, and padding in place of -100."""
        shifted = jnp.pad(jnp.asarray(labels)[:, :-1], ((0, 0), (1, 0)), constant_values=self.start_id)
        return jnp.where(shifted == -100, self.config.pad_token_id or 0, shifted)

    def teacher_forced(self, memory: Memory, ids: Ids | None, mask: Mask | None) -> Features:
        ids = check_ids(ids, "decoder_input_ids")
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

    def prefill(self, input_ids: Ids, attention_mask: Mask, length: int, **inputs: Any) -> tuple[Features, State]:
        return self.read_prompt(self.encode(*inputs["source"]), input_ids, attention_mask, length)

    def read_prompt(self, memory: Memory, ids: Ids, real: Mask, length: int) -> tuple[Features, State]:
        mask, runtime = real.astype(jnp.int32), self.runtime
        decoded = self.decode(ids, mask.cumsum(1) - mask, Scope(mask), memory)
        layers = [
            (own.with_room(length, runtime), crossed and crossed.with_room(crossed.keys.shape[2], runtime))
            for own, crossed in decoded.caches
        ]
        cache = Cache.of_prompt(layers, mask, mask.sum(1), length)
        return self.head(decoded.hidden[:, -1]), (cache, memory._replace(hidden=None))

    def step(self, token: PerSequence, state: State) -> tuple[Features, State]:
        cache, memory = state
        scope = Scope(kv_segment_ids=cache.segment_ids, offset=cache.offset)
        decoded = self.decode(token[:, None], cache.position[:, None], scope, memory, cache.layers)
        return self.head(decoded.hidden[:, 0]), (cache.advanced(decoded.caches), memory)
