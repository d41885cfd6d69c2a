"""The log-probabilities of prompts. The head runs only at the places that a request asks about."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from . import steps
from .layout import fitting
from .programs import Programs
from .requests import Request
from .sampler import logprob
from .scheduler import Chunk
from .weights import Weights

_SIZES = [16, 128]  # tokens whose logits exist together


class _Asked(NamedTuple):
    place: int  # among the step's hidden states
    token: int
    rank: int  # in the prompt, with the alternatives to its last token counted after it
    request: Request


class Scorer:
    def __init__(self, weights: Weights, hidden: tuple[int, int], plan: steps.Plan, programs: Programs) -> None:
        self._programs = programs
        for size in _SIZES:
            arguments = weights.arrays, programs.shape(hidden, np.float32), np.zeros((2, size), np.int32)
            programs.declare(("score", size), steps.score, *arguments, plan=plan)

    def __call__(self, weights: Weights, rows: Sequence[Chunk], length: int, hidden: jax.Array) -> None:
        """Adds to the requests' outputs, from a step whose rows have `length` places each."""
        asked = list(_asked(rows, length))
        for first in range(0, len(asked), _SIZES[-1]):
            part = asked[first : first + _SIZES[-1]]
            places = np.zeros((2, size := fitting(_SIZES, len(part))), np.int32)
            places.T[: len(part)] = [one[:2] for one in part]
            report = jax.device_get(self._programs["score", size](weights.arrays, hidden, places))
            for row, (_, token, rank, request) in enumerate(part):
                if rank == request.unscored:  # Any sample of a request may be the first to reach a token.
                    count = request.params.prompt_logprobs or 0
                    request.output.prompt_logprobs.append(logprob(report, row, token, count))


def _asked(rows: Sequence[Chunk], length: int) -> Iterator[_Asked]:
    for row, (sample, start, stop) in enumerate(rows):
        request, last = sample.request, sample.prompt_length - 1
        if request.needs_scores:
            for index in range(max(start + 1, request.unscored), min(stop, last) + 1):
                others = sample.params.last_token_alternatives if index == last else ()
                for rank, token in enumerate((sample.tokens[index], *others), index):
                    yield _Asked(row * length + index - 1 - start, token, rank, request)
