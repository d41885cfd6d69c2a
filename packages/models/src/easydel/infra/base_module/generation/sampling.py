"""Choosing the next token."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

# The settings that are honoured, with transformers' defaults.
DEFAULTS: dict[str, Any] = {
    "max_new_tokens": None,
    "max_length": None,
    "min_new_tokens": 0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
# The settings that would change the tokens and are not honoured, with the values that turn them off.
UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "penalty_alpha": 0.0,
    "guidance_scale": 1.0,
    "bad_words_ids": False,
    "sequence_bias": False,
    "stop_strings": False,
    "forced_bos_token_id": False,
    "forced_eos_token_id": False,
    "exponential_decay_length_penalty": False,
}
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_new_tokens": (Integral, 1, np.inf),
    "min_new_tokens": (Integral, 0, np.inf),
    "top_k": (Integral, 0, np.inf),
    "temperature": (Real, 0, np.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 1e-6, np.inf),
}


def id_list(ids: Any) -> list[int]:
    return [] if ids is None else [int(token) for token in np.ravel(ids if np.isscalar(ids) else list(ids))]


def check(settings: Mapping[str, Any]) -> None:
    for key, off in UNSUPPORTED.items():
        value = settings.get(key)
        if value is not None and (value is not False if off is False else value != off):
            raise ValueError(f"generate doesn't support {key}={value!r}; pass {key}={off} to go without it")
    for key, (kind, low, high) in _RANGES.items():
        value = settings[key]
        if value is not None and not (isinstance(value, kind) and low <= value <= high):  # type: ignore[operator]
            noun = "an integer" if kind is Integral else "a number"
            bounds = f"of at least {low}" if high == np.inf else f"from {low} to {high}"
            raise ValueError(f"{key} must be {noun} {bounds}, not {value!r}")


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
    top_k: int = field(metadata={"static": True})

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
            top_k=int(settings["top_k"]) if sample else 0,
        )

    def __call__(
        self, logits: Float[Array, "batch vocab"], seen: Bool[Array, "batch vocab"] | None, step: Any
    ) -> Array:
        """`step` counts the tokens chosen before."""
        if seen is not None:
            logits = jnp.where(seen, jnp.where(logits < 0, logits * self.penalty, logits / self.penalty), logits)
        bans = (self.suppressed, True), (self.suppressed_first, step == 0), (self.stop_ids, step < self.min_new_tokens)
        for ids, now in bans:
            if len(ids):
                logits = logits.at[:, ids].add(jnp.where(now, -jnp.inf, 0), mode="drop")
        if self.temperature is None:
            return logits.argmax(-1)
        logits, candidates = logits / self.temperature, None
        if self.top_k or self.top_p is not None:
            logits, candidates = jax.lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))
        if self.top_p is not None:
            probabilities = jax.nn.softmax(logits)
            mass_before = jnp.cumsum(probabilities, -1) - probabilities
            logits = jnp.where((mass_before < self.top_p).at[:, 0].set(True), logits, -jnp.inf)
        if self.min_p is not None:
            logits = jnp.where(logits >= logits.max(-1, keepdims=True) + jnp.log(self.min_p), logits, -jnp.inf)
        choice = jax.random.categorical(jax.random.fold_in(jax.random.key(self.seed), step), logits)
        return choice if candidates is None else jnp.take_along_axis(candidates, choice[:, None], -1)[:, 0]
