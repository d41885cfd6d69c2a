"""Predictions that are text, from the engine."""

from collections import deque
from collections.abc import Iterator
from typing import Any, cast

import jax

from easydel.inference import Prompt, SamplingParams, eSurge
from easydel.inference.params import MAX_BIASES
from easydel.inference.requests import Request
from easydel.infra.base_module import EasyDeLBaseModule, GenerativeModule
from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.kinds.arrays import round_up
from easydel.trainers.data.kinds.base import Example
from easydel.trainers.data.prepare import task_kind
from easydel.trainers.scoring.predictor import Answer, Predictor, Subject
from easydel.trainers.scoring.questions import ImageQuestion, Question, SourceQuestion, TextQuestion
from easydel.trainers.scoring.rows import Item, Reading, Selection

_QUESTIONS: dict[str, type[Question]] = {
    "tokens": TextQuestion,
    "vision_chat": ImageQuestion,
    "seq2seq": SourceQuestion,
}
_NEW_TOKENS = 256
_AHEAD = 4  # Requests for each of the engine's slots, so that one long reply doesn't leave the others idle.


class Writer(Predictor):
    def __init__(self, subject: Subject, rows: Selection, referenced: bool) -> None:
        if jax.process_count() > 1:
            raise ValueError("Text is generated in one process, and this run has several: score its folder afterwards.")
        settings, self._subject = subject.settings, subject
        self._kind = kind = subject.kind(_QUESTIONS[task_kind(subject.task)])
        kind.options, kind.referenced = settings.eval, referenced
        kind.field_is_prompt = settings.trainer.batch_kind() == "prompts"
        self._context = settings.esurge.max_model_len or subject.context
        self._new_tokens = settings.eval.max_new_tokens or _NEW_TOKENS
        self.reading = Reading(kind, rows, settings.mixture.skip_broken_rows, self._finish)

    def _finish(self, example: Example) -> Example:
        example = self._kind.finish(example)
        if not (length := len(example.first)):
            raise ValueError("the prompt has no tokens")
        if self._context and length >= self._context:
            key = "esurge.max_model_len" if self._subject.settings.esurge.max_model_len else "the model's context"
            raise ValueError(f"the prompt has {length} tokens, which leaves no room in {key}, {self._context}")
        return example

    def answers(self, model: EasyDeLBaseModule, start: int = 0, spend: bool = False) -> Iterator[Answer]:
        needed = round_up(self.reading.longest + self._new_tokens, 64)
        sizes = {
            "max_model_len": min(needed, self._context or needed),
            "max_num_seqs": self._subject.batch_size(self.reading),
        }
        options: dict[str, Any] = self._subject.settings.esurge.to_dict() | sizes
        options |= {"own_weights": spend, "precompile": False}
        engine = eSurge(cast(GenerativeModule, model), tokenizer=self._subject.tokenizer, **options)
        waiting: deque[tuple[Item, Request | None]] = deque()
        with engine.running():
            for number, item in enumerate(self.reading.items(start), start):
                waiting.append((item, self._submit(engine, item.examples[0], number) if item.examples else None))
                ahead = 2 if item.examples and item.examples[0].media else _AHEAD
                while waiting and (
                    len(waiting) > ahead * engine.max_num_seqs or not (first := waiting[0][1]) or first.done
                ):
                    yield self._answer(*waiting.popleft())
            while waiting:
                yield self._answer(*waiting.popleft())

    def _submit(self, engine: eSurge, example: Example, number: int) -> Request:
        settings = self._subject.settings
        suppressed = self._subject.tokenizer.generation_config.get("suppress_tokens") or []  # Whisper's
        params = SamplingParams(
            max_tokens=min(self._new_tokens, engine.max_model_len - len(example.first)),
            temperature=settings.eval.temperature or 0.0,
            top_p=settings.eval.top_p or 1.0,
            logit_bias=dict.fromkeys(suppressed[:MAX_BIASES], -100.0),
            seed=settings.trainer.seed << 32 | number,  # A row draws the same wherever a stopped job goes on.
        )
        return engine.submit(Prompt(example.first.tolist(), example.extra.get("inputs", {})), params)

    def _answer(self, item: Item, request: Request | None) -> Answer:
        if request is None:
            return Answer(item.row, problem=item.problem)
        result, extra = request.result(), item.examples[0].extra
        if result.error:
            raise RuntimeError(f"{item.row.where}: {result.error}")
        if result.outputs[0].finish_reason == "length":
            warn_once(f"Some replies are cut short, by eval.max_new_tokens ({self._new_tokens}) or by the context.")
        return Answer(item.row, result.outputs[0].text, prompt=extra["prompt"], reference=extra["reference"])
