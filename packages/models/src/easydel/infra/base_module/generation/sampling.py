"""Choosing the next token."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

_TOP_H_CANDIDATES = 100  # as in transformers


def id_list(ids: Any) -> list[int]:
    return [] if ids is None else [int(token) for token in np.ravel(ids if np.isscalar(ids) else list(ids))]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampler:
    """transformers' processors, in its order. None turns one off; a new value for one that is on compiles nothing."""

    seed: Any
    stop_ids: Any
    pad_id: Any
    min_new_tokens: Any
    suppressed: Any
    suppressed_first: Any
    penalty: Any
    temperature: Any
    top_p: Any
    min_p: Any
    top_h: Any
    top_k: int = field(metadata={"static": True})
    made_finite: bool = field(metadata={"static": True})

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], seed: int) -> Self:
        sample = settings["do_sample"] and settings["temperature"] > 0

        def unless(key: str, off: float, wanted: bool = True) -> Any:
            return np.float32(settings[key]) if wanted and settings[key] != off else None

        def ids(key: str) -> Any:
            return np.array(id_list(settings[key]), np.int32)

        stop_ids = ids("eos_token_id")
        return cls(
            seed=np.uint32(seed % 2**32),
            stop_ids=stop_ids,
            pad_id=np.int32([*ids("pad_token_id"), *stop_ids, 0][0]),
            min_new_tokens=np.int32(settings["min_new_tokens"]),
            suppressed=ids("suppress_tokens"),
            suppressed_first=ids("begin_suppress_tokens"),
            penalty=unless("repetition_penalty", 1),
            temperature=unless("temperature", 0, sample),
            top_p=unless("top_p", 1, sample),
            min_p=unless("min_p", 0, sample),
            top_h=unless("top_h", 0, sample),
            top_k=int(settings["top_k"]) if sample else 0,
            made_finite=bool(settings["remove_invalid_values"]),
        )

    def __call__(
        self, logits: Float[Array, "batch vocab"], seen: Bool[Array, "batch vocab"] | None, step: Any
    ) -> Array:
        """`step` counts the tokens chosen before."""
        if seen is not None:
            logits = jnp.where(seen, jnp.where(logits < 0, logits * self.penalty, logits / self.penalty), logits)
        if self.made_finite:
            logits = jnp.nan_to_num(logits)
        bans = (self.suppressed, True), (self.suppressed_first, step == 0), (self.stop_ids, step < self.min_new_tokens)
        for ids, now in bans:
            if len(ids):
                logits = logits.at[:, ids].add(jnp.where(now, -jnp.inf, 0), mode="drop")
        if self.temperature is None:
            return logits.argmax(-1)
        logits, candidates = logits / self.temperature, None
        if self.top_h is not None:
            logits, candidates = jax.lax.top_k(logits, min(_TOP_H_CANDIDATES, logits.shape[-1]))
            entropy = jnp.cumsum(jax.scipy.special.entr(jax.nn.softmax(logits)), -1)
            logits = jnp.where((entropy <= self.top_h * entropy[:, -1:]).at[:, 0].set(True), logits, -jnp.inf)
            logits = logits[:, : self.top_k or None]
        elif self.top_k or self.top_p is not None:
            logits, candidates = jax.lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))
        if self.top_p is not None:
            probabilities = jax.nn.softmax(logits)
            mass_before = jnp.cumsum(probabilities, -1) - probabilities
            logits = jnp.where((mass_before < self.top_p).at[:, 0].set(True), logits, -jnp.inf)
        if self.min_p is not None:
            logits = jnp.where(logits >= logits.max(-1, keepdims=True) + jnp.log(self.min_p), logits, -jnp.inf)
        choice = jax.random.categorical(jax.random.fold_in(jax.random.key(self.seed), step), logits)
        return choice if candidates is None else jnp.take_along_axis(candidates, choice[:, None], -1)[:, 0]
