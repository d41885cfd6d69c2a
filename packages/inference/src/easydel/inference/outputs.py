"""What a request gets back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length", "abort", "error"]


class Logprob(NamedTuple):
    """By the model's own logits, before any penalty, temperature or filter."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this place, likeliest first


class Delta(NamedTuple):
    """What one sample has gained. Its last `Delta` has a `finish_reason`."""

    sample: int  # which of the request's `n`
    text: str  # whole characters, and nothing that may turn out to begin a stop string
    token_ids: list[int]
    logprobs: list[Logprob]  # one for each token, if they were asked for
    finish_reason: FinishReason | None = None


@dataclass
class CompletionOutput:
    """`token_ids` include the token that ended the reply; `text` has neither it nor a stop string."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    entropies: list[float] = field(default_factory=list)  # one for each token, if they were asked for


@dataclass
class RequestOutput:
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # of the tokens asked for, then of the alternatives
    cached_tokens: int = 0  # of the prompt, which the prefix cache supplied
    error: str | None = None  # why a sample's finish_reason is "error"


class Stats(NamedTuple):
    """Samples and pages now, and totals since the engine began."""

    running: int
    waiting: int
    pages: int
    used_pages: int  # held by a running sample; those that only the prefix cache remembers are free
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int
