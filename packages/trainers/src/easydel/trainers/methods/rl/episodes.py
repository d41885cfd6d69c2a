"""Has the model write its samples: one turn each, or with tools as many as it uses."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from easydel.infra.base_module import GenerativeModule
from easydel.infra.elarge_model.methods.grpo import PolicySettings
from easydel.infra.etils.notices import warn_once
from easydel.infra.factory.hub import Json
from easydel.trainers.data.kinds.arrays import pad
from easydel.trainers.job import Job
from easydel.trainers.methods.rl.samples import Group, Sample
from easydel.trainers.methods.rl.tools import Tools
from easydel.trainers.methods.writing import Writer
from easydel.trainers.together import divided

_SLACK = 32  # tokens; what listing the tools adds to a prompt depends a little on the prompt


class Episodes:
    def __init__(self, job: Job, settings: PolicySettings, tools: Tools | None) -> None:
        self._settings, self._tools, self._tokenizer = settings, tools, job.tokenizer
        self._limit = settings.completion_limit()
        prompt = settings.max_prompt_length or settings.max_length - self._limit
        self.longest = prompt + (tools.overhead + _SLACK if tools else 0) + self._limit
        prompts = max(settings.total_batch_size * settings.generation_size(), settings.eval_batch_size or 0)
        self._writer = Writer(job, self.longest, prompts * settings.num_return_sequences)

    def __call__(self, model: GenerativeModule, asked: Sequence[tuple[list[int], Json]], key: jax.Array) -> list[Group]:
        """A group for each prompt and its row, which all processes hold alike."""
        settings = self._settings
        prompts = [self._with_tools(self._tools, row) if self._tools else ids for ids, row in asked]
        groups = [[Sample(ids) for _ in range(settings.num_return_sequences)] for ids in prompts]
        going = [(sample, row) for group, (_, row) in zip(groups, asked, strict=True) for sample in group]
        for turn in range(settings.max_tool_calling_iterations + 1):
            self._write(model, [sample for sample, _ in going], jax.random.fold_in(key, turn))
            going = [(one, row) for one, row in going if not one.truncated and "tool_calls" in one.messages[-1]]
            if not (self._tools and going) or turn == settings.max_tool_calling_iterations:
                break
            going = self._answer(self._tools, going)
        return groups

    def as_released(self, model: GenerativeModule, prompts: Sequence[list[int] | None], key: jax.Array) -> list[Group]:
        """The groups that release 0.1 drew for a micro-batch, by `generate`. A row that only pads it is None."""
        settings, tokenizer, size = self._settings, self._tokenizer, self._settings.num_return_sequences
        rows, width = [ids or [tokenizer.pad_id] for ids in prompts for _ in range(size)], self.longest - self._limit
        written = model.generate(
            pad([np.array(ids) for ids in rows], width, tokenizer.pad_id, left=True),
            attention_mask=pad([np.ones(len(ids)) for ids in rows], width, 0, left=True),
            max_new_tokens=self._limit,
            do_sample=True,
            temperature=settings.temperature,
            top_k=settings.top_k or 0,
            top_p=settings.top_p or 1.0,
            use_model_defaults=False,
            eos_token_id=list(tokenizer.stop_ids),
            pad_token_id=tokenizer.pad_id,
            seed=int(jax.random.bits(key)) >> 1,
        )
        samples = []
        for prompt, new in zip(rows, np.asarray(written)[:, width:].tolist(), strict=True):
            end = next((place for place, token in enumerate(new) if token in tokenizer.stop_ids), len(new))
            ids, reply = new[: end + 1], {"role": "assistant", "content": tokenizer.decode(new[:end])}
            samples.append(Sample(prompt, ids, [True] * len(ids), [reply], end == len(new), entropy=math.nan))
        return [samples[index * size :][:size] for index, ids in enumerate(prompts) if ids]

    def _with_tools(self, tools: Tools, row: Json) -> list[int]:
        ids, room = tools.prompt(row), self.longest - self._limit
        if len(ids) > room:
            warn_once("Some prompts lose their start, which lists the tools. Raise trainer.max_prompt_length.")
        return ids[-room:]

    def _write(self, model: GenerativeModule, samples: Sequence[Sample], key: jax.Array) -> None:
        drawing = {name: getattr(self._settings, name) for name in ("temperature", "top_k", "top_p")}
        asked = [(one.prompt + one.ids, self._limit - len(one.ids)) for one in samples]
        replies = self._writer.replies(model, asked, key, entropy=True, **drawing)
        for one, (before, _), reply in zip(samples, asked, replies, strict=True):
            one.ids += reply.token_ids
            one.own += [True] * len(reply.token_ids)
            one.entropy += sum(reply.entropies)
            one.truncated = reply.finish_reason == "length"
            words = reply.token_ids if one.truncated else reply.token_ids[:-1]
            plain = {"role": "assistant", "content": self._tokenizer.decode(words)}
            one.messages.append(self._tools.reply(before, words) if self._tools else plain)

    def _answer(self, tools: Tools, calling: Sequence[tuple[Sample, Json]]) -> list[tuple[Sample, Json]]:
        """Runs their calls. Gives those that then have room for another reply."""

        def work(part: Sequence[tuple[Sample, Json]]) -> list[tuple[list[Json], int, list[int]]]:
            answers = []
            for (_, row), outcomes in zip(part, tools.run([one.messages[-1] for one, _ in part]), strict=True):
                results = [message for message, _ in outcomes]
                # A long result is cut short of the template's limits. It still won't fit.
                shown = [result | {"content": result["content"][: 64 * self._limit]} for result in results]
                answers.append((shown, sum(failed for _, failed in outcomes), tools.answer(row, shown)))
            return answers

        going = []
        for (one, row), (results, failures, ids) in zip(calling, divided(work, calling, "A tool"), strict=True):
            one.calls, one.failures = one.calls + len(results), one.failures + failures
            one.truncated = len(one.ids) + len(ids) >= self._limit
            if not one.truncated:
                one.ids, one.own, one.messages = one.ids + ids, one.own + [False] * len(ids), one.messages + results
                going.append((one, row))
        return going
