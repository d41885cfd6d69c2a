"""Gathers the settings of a batch's samples, and has the device draw their tokens."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from easydel.infra.base_module.generation.sampling import id_list

from . import sampling
from .layout import Layout
from .outputs import Logprob
from .params import MAX_BIASES
from .programs import Programs, zeros
from .requests import Sample

Rows = Sequence[Sample | None]


class Drawn(NamedTuple):
    """A step's results, which may still be on their way."""

    rows: Rows
    tokens: jax.Array
    report: sampling.Report | None
    entropies: jax.Array | None

    def read(self) -> Iterator[tuple[Sample, int, Logprob | None, float | None]]:
        entropies = [] if self.entropies is None else np.asarray(self.entropies).tolist()
        tokens, report = np.asarray(self.tokens).tolist(), jax.device_get(self.report)
        for row, (sample, token) in enumerate(zip(self.rows, tokens, strict=False)):
            if sample is not None:
                count, entropy = sample.params.logprobs, entropies[row] if sample.params.entropy else None
                yield sample, token, None if count is None else logprob(report, row, token, count), entropy


class Sampler:
    """`saved` is the model's generation config, which may ban tokens."""

    def __init__(self, vocabulary: int, saved: Mapping[str, Any], layout: Layout, programs: Programs) -> None:
        self._layout, self._programs, self._vocabulary = layout, programs, vocabulary
        self._banned = id_list(saved.get("suppress_tokens"))
        self._banned_first = self._banned + id_list(saved.get("begin_suppress_tokens"))
        self.tokens = zeros(programs.shape((layout.max_num_seqs,), np.int32))  # of the newest step
        for size in layout.batch_sizes:
            logits, rows = programs.shape((size, self._vocabulary), np.float32), [None] * size
            programs.declare(("adjust", size), sampling.adjust, logits, self._adjustments(rows))
            programs.declare(("draw", size), sampling.draw, logits, self._draws(rows), width=layout.max_num_seqs)
            programs.declare(("report", size), sampling.report, logits, self.tokens)
            programs.declare(("entropy", size), sampling.entropy, logits, self._draws(rows))

    def __call__(self, logits: jax.Array, rows: Rows) -> Drawn:
        size, samples, adjusted, report = len(rows), list(filter(None, rows)), logits, None
        if self._banned_first or any(sample.needs_last_token or sample.params.logit_bias for sample in samples):
            adjusted = self._programs["adjust", size](logits, self._adjustments(rows))
        self.tokens = self._programs["draw", size](adjusted, draws := self._draws(rows))
        asked = any(sample.params.entropy for sample in samples)
        entropies = self._programs["entropy", size](logits, draws) if asked else None
        if any(sample.params.logprobs is not None for sample in samples):
            report = self._programs["report", size](logits, self.tokens)
        for row, sample in enumerate(rows):
            if sample is not None:
                sample.row, sample.pending = row, sample.pending + 1
        return Drawn(rows, self.tokens, report, entropies)

    def _draws(self, rows: Rows) -> Any:
        settings, counters = np.zeros((4, len(rows)), np.float32), np.zeros((4, len(rows)), np.uint32)
        for row, sample in enumerate(rows):
            if sample is not None:
                params = sample.params
                settings[:, row] = params.temperature, params.top_k, params.top_p, params.min_p
                counters[:, row] = *divmod(sample.seed, 2**32), sample.index, sample.length - sample.prompt_length
        return sampling.Draws(settings, counters)  # type: ignore[arg-type]

    def _adjustments(self, rows: Rows) -> Any:
        size, outside = len(rows), self._vocabulary
        history = np.full((size, self._layout.max_model_len), outside, np.int32)
        lengths, penalties = np.zeros(size, np.int32), np.array([[1], [0], [0]], np.float32).repeat(size, 1)
        biased = np.full((size, MAX_BIASES + len(self._banned_first)), outside, np.int32)
        biases, allowed = np.zeros(biased.shape, np.float32), np.full((size, -(-outside // 32)), 2**32 - 1, np.uint32)
        for row, sample in enumerate(rows):
            if sample is None:
                continue
            params = sample.params
            if params.penalizes:
                skipped = 0 if self._layout.continues_prompt else sample.prompt_length
                history[row, skipped : len(sample.tokens)], lengths[row] = sample.tokens[skipped:], sample.prompt_length
                penalties[:, row] = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
            banned = self._banned_first if sample.length == sample.prompt_length else self._banned
            bias = {**params.logit_bias, **dict.fromkeys(banned, -np.inf)}
            biased[row, : len(bias)], biases[row, : len(bias)] = list(bias), list(bias.values())
            if sample.matcher is not None:
                allowed[row] = np.frombuffer(sample.matcher.compute_bitmask(), np.uint32)[: allowed.shape[1]]
        return sampling.Adjustments(history, lengths, penalties, biased, biases, allowed)  # type: ignore[arg-type]


def logprob(report: Any, row: int, token: int, count: int) -> Logprob:
    top = zip(report.top_ids[row, :count].tolist(), report.top_logprobs[row, :count].tolist(), strict=True)
    return Logprob(token, float(report.logprob[row]), dict(top))
