"""What a request asks for."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

MAX_N = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
MAX_BIASES = 300

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, 2**31 - 1),
    "temperature": (Real, 0, 1e6),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, -1, 2**31 - 1),
    "min_p": (Real, 0, 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 1e-3, 1e3),
    "seed": (Integral, -math.inf, math.inf),
    "n": (Integral, 1, MAX_N),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs_from": (Integral, 1, 2**31 - 1),
}
_CONTAINERS: dict[str, tuple[type, str]] = {
    "logit_bias": (Mapping, "a mapping"),
    "stop": (Collection, "a text or a list of texts"),
    "stop_token_ids": (Collection, "a list"),
    "last_token_alternatives": (Collection, "a list"),
    "json_schema": (Mapping, "a mapping"),
}
_OPTIONAL = ("max_tokens", "seed", "logprobs", "prompt_logprobs", "stop", "json_schema")


@dataclass(frozen=True)
class Prompt:
    """Token ids, with the model's other inputs for this one row, such as a processor's `pixel_values`."""

    ids: Sequence[int]
    inputs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request's tokens are drawn, and when they end. docs/inference.md describes each setting."""

    max_tokens: int | None = 16  # None is as many as `max_model_len` leaves
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 keep all
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each drawn one
    prompt_logprobs: int | None = None
    prompt_logprobs_from: int = 1  # the first token to score; the prefix cache may supply those before it
    last_token_alternatives: Sequence[int] = ()  # each is scored as if the prompt ended with it instead
    json_schema: Mapping[str, Any] | None = None
    skip_special_tokens: bool = True
    detokenize: bool = True  # Without it a reply has ids and no text.
    entropy: bool = False  # Report that of each step, at `temperature` and before any filter.

    def __post_init__(self) -> None:
        for name, (kind, low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None or name not in _OPTIONAL:
                _check(name, value, kind, low, high)
        for name, (kind, noun) in _CONTAINERS.items():
            if not isinstance(value := getattr(self, name), kind) and not (value is None and name in _OPTIONAL):
                raise ValueError(f"{name} must be {noun}, not {value!r:.60}")
        if len(self.stops) > MAX_STOPS or len(self.stop_token_ids) > MAX_STOPS:
            raise ValueError(f"stop and stop_token_ids may each have at most {MAX_STOPS} items")
        if not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in self.stops):
            raise ValueError(f"stop must hold texts of 1 to {MAX_STOP_LENGTH} characters")
        if self.stops and not self.detokenize:
            raise ValueError("stop needs a reply's text, so detokenize must be on")
        if len(self.logit_bias) > MAX_BIASES:
            raise ValueError(f"logit_bias may have at most {MAX_BIASES} tokens")
        for name in ("stop_token_ids", "logit_bias", "last_token_alternatives"):
            for token in getattr(self, name):
                _check(f"A token of {name}", token, Integral, 0, 2**31 - 1)
        if self.prompt_logprobs is None and (self.prompt_logprobs_from > 1 or len(self.last_token_alternatives)):
            raise ValueError("prompt_logprobs_from and last_token_alternatives need prompt_logprobs")
        for bias in self.logit_bias.values():
            _check("A value of logit_bias", bias, Real, -100, 100)

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


def _check(name: str, value: Any, kind: type, low: float, high: float) -> None:
    if isinstance(value, bool) or not (isinstance(value, kind) and low <= value <= high):  # type: ignore[operator]
        bounds = "" if math.isinf(high) else f" from {low:.10g} to {high:.10g}"
        noun = "an integer" if kind is Integral else "a number"
        raise ValueError(f"{name} must be {noun}{bounds}, not {value!r:.60}")
