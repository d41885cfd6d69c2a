"""Sampling during training, on the engine that serves. It reads the trainer's own arrays, so nothing is copied."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax

from easydel.core.hypergraph import Node
from easydel.inference import CompletionOutput, SamplingParams
from easydel.inference.params import MAX_N
from easydel.inference.training import TrainingEngine
from easydel.infra.base_module import GenerativeModule
from easydel.infra.elarge_model.schema.sections import ESurgeSettings
from easydel.trainers.job import Job

_MOST_AT_ONCE = 256


class SamplingNode(Node):
    """A host node that has a `Writer`."""

    def prepare(self) -> None:
        """The engine sizes its cache by the memory that is free, so the optimizer's state must be there first."""
        self.graph["*/model"].ensure_slots()


class Writer:
    """Samples from one model. `longest` is a prompt with its reply, and `at_once` a call's samples in all processes."""

    def __init__(self, job: Job, longest: int, at_once: int) -> None:
        esurge = job.resolved.esurge
        # The server's default keeps replies quick. Here only the last one to end matters.
        most = _MOST_AT_ONCE if esurge.max_num_seqs == ESurgeSettings().max_num_seqs else esurge.max_num_seqs
        self._options = esurge.to_dict() | {"max_model_len": longest, "max_num_seqs": min(most, at_once)}
        self._tokenizer = job.tokenizer
        self._engine: TrainingEngine | None = None

    def replies(
        self,
        model: GenerativeModule,
        asked: Sequence[tuple[list[int], int]],
        key: jax.Array,
        *,
        temperature: float,
        top_k: int | None = None,
        top_p: float | None = None,
        **others: Any,
    ) -> list[CompletionOutput]:
        """For each prompt and its limit of tokens, the same in all processes. Equal neighbours are read once."""
        if not asked:
            return []
        seed, prompts, params = int(jax.random.bits(key)) << 32, [], list[SamplingParams]()
        others |= {"temperature": temperature, "top_k": top_k or 0, "top_p": top_p or 1.0, "detokenize": False}
        for (ids, limit), same in itertools.groupby(asked):
            for left in range(len(list(same)), 0, -MAX_N):
                prompts.append(ids)
                params.append(SamplingParams(max_tokens=limit, n=min(left, MAX_N), seed=seed + len(params), **others))
        if self._engine is None:
            self._engine = TrainingEngine(model, tokenizer=self._tokenizer, **self._options)
        with self._engine.reading(model):
            results = self._engine.generate(prompts, params)
        if error := next(filter(None, (result.error for result in results)), None):
            raise ValueError(f"Sampling has failed: {error} If the run has diverged, lower trainer.learning_rate.")
        return [output for result in results for output in result.outputs]
