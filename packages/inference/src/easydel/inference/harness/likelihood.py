"""The log-likelihoods of continuations, with each shared context read once."""

import math
from collections.abc import Callable, Sequence

from ..outputs import RequestOutput
from ..params import SamplingParams

Pair = tuple[Sequence[int], Sequence[int]]  # a context, and its continuation
Run = Callable[[Sequence[Sequence[int]], list[SamplingParams]], list[RequestOutput]]
_Stem = tuple[tuple[int, ...], int]  # a pair's tokens but the last, and where its continuation starts

_LEAD = 4096  # tokens of other contexts that come between a context's first continuation and the rest


def likelihoods(pairs: Sequence[Pair], max_length: int, run: Run) -> list[tuple[float, bool]]:
    """Each continuation's log-probability, and whether greedy decoding would write it.

    The model reads at most `max_length` tokens: a longer context loses its start.
    """
    keys = []
    endings: dict[_Stem, dict[int, None]] = {}  # Pairs that differ only in their last token are one request.
    for context, continuation in pairs:
        ids = (*context, *continuation)[-max_length - 1 :]
        keys.append((stem := (ids[:-1], len(ids) - len(continuation)), ids[-1]))
        endings.setdefault(stem, {})[ids[-1]] = None
    stems, prompts, params = _staggered(list(endings)), [], []
    for ids, start in stems:
        last, *others = endings[ids, start]
        prompts.append((*ids, last))
        params.append(
            SamplingParams(max_tokens=0, prompt_logprobs=1, prompt_logprobs_from=start, last_token_alternatives=others)
        )
    found = {}
    for stem, result in zip(stems, run(prompts, params), strict=True):
        count = len(endings[stem])
        for ending in result.prompt_logprobs[-count:]:
            scored = [*result.prompt_logprobs[:-count], ending]
            greedy = all(one.token_id in one.top for one in scored)
            found[stem, ending.token_id] = math.fsum(one.logprob for one in scored), greedy
    return [found[key] for key in keys]


def _staggered(stems: list[_Stem]) -> list[_Stem]:
    """A request waits until its context is in the prefix cache, and holds up all behind it. This keeps steps full."""
    read, turns = 0, {}
    ends: dict[tuple[int, ...], int] = {}
    for ids, start in stems:
        if (context := ids[:start]) in ends:
            turns[ids, start] = ends[context] + _LEAD
        else:
            turns[ids, start] = read
            ends[context] = read = read + len(ids)
    return sorted(stems, key=turns.__getitem__)
