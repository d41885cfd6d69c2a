"""The host node that has the student or the teacher reply to a step's prompts."""

from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from easydel.infra.elarge_model.methods.distillation import SampledSettings
from easydel.infra.factory.hub import Json
from easydel.trainers.data.kinds.arrays import token_rows
from easydel.trainers.data.kinds.base import IGNORED, TARGET
from easydel.trainers.job import Job
from easydel.trainers.methods.base import Batch
from easydel.trainers.methods.writing import SamplingNode, Writer
from easydel.trainers.together import by_shard

Author = Literal["student", "teacher"]

_NODES = {"student": "*/model", "teacher": "*/guide"}
_NARROWEST = 64


class Sampling(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    per_prompt: int = 1


class Replies(SamplingNode):
    """Gives rows of a prompt and a reply. A step's micro-batches are written together, and have one width."""

    def __init__(
        self,
        job: Job[Any],
        settings: SampledSettings,
        author: Callable[[int | None], Author | None],
        sampling: Sampling,
        teachers_ends: Collection[int],
    ) -> None:
        super().__init__()
        self.tokenizer, self.settings, self.author, self.sampling = job.tokenizer, settings, author, sampling
        self.ends = sorted({*job.tokenizer.stop_ids, *teachers_ends})
        prompts = max(settings.total_batch_size * settings.gradient_accumulation_steps, settings.eval_batch_size or 0)
        self.writers = {name: Writer(job, settings.longest_row(), prompts * sampling.per_prompt) for name in _NODES}
        self._written: list[Batch] = []
        self._evaluated = 0

    def prepare(self) -> None:
        super().prepare()
        self._evaluated = 0

    def forward_impl(self, x: Any) -> Batch:
        rows = x["data"]
        if author := self.author(self.step if self.training else None):
            if self.micro_batch == 0:
                self._written = self._write(author, self.over_step("data"))
            rows = self._written[self.micro_batch]
        given = x["data"].get("segment_ids", x["data"].get("attention_mask"))
        return {**rows, "added": [np.count_nonzero(rows["segment_ids"]) - np.count_nonzero(given)]}

    def added_size(self, output: Batch) -> int:
        return output["added"][0]

    def _key(self) -> jax.Array:
        """Every evaluation draws alike, so that only the weights tell two apart."""
        if self.training:
            return self.key
        self._evaluated += 1
        return jax.random.fold_in(jax.random.key(self.settings.seed), self._evaluated)

    def _write(self, author: Author, batches: Sequence[Batch]) -> list[Batch]:
        settings, longest, (own, _) = self.settings, self.settings.longest_row(), self.graph.data_shard
        shares = by_shard([prompts_of(batch) for batch in batches], self.graph.data_shard)
        # In the order that one process would have, since a sample's random numbers come from its place.
        places = [
            (index, share, prompt)
            for index in range(len(batches))
            for share, given in enumerate(shares)
            for prompt in given[index]
            for _ in range(self.sampling.per_prompt)
        ]
        asked = [(prompt, min(settings.longest_sample(), longest - len(prompt))) for *_, prompt in places if prompt]
        model, (temperature, top_k, top_p, _) = self.graph[_NODES[author]].module, self.sampling
        drawing: Json = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "stop_token_ids": self.ends}
        drawn = iter(self.writers[author].replies(model, asked, self._key(), **drawing))

        rows, needed = [list[list[np.ndarray]]() for _ in batches], 1
        for index, share, prompt in places:
            reply = self._ended(next(drawn).token_ids, author) if prompt else []
            needed = max(needed, len(prompt) + len(reply))
            if share == own:
                tokens = np.concatenate([np.array(prompt, np.uint32), np.array(reply, np.uint32) | TARGET])
                rows[index].append([tokens] if prompt else [])
        width = min(max(1 << (needed - 1).bit_length(), _NARROWEST), longest)  # Each is a program to compile.
        return [token_rows(part, width, self.tokenizer.pad_id) for part in rows]

    def _ended(self, reply: list[int], author: Author) -> list[int]:
        """A sample stops at either model's end token. The teacher's is to end as the student's should."""
        if author == "teacher" and reply[-1] in self.ends and reply[-1] not in self.tokenizer.stop_ids:
            reply = [*reply[:-1], *self.tokenizer.turn_ends[:1]]
        config = self.graph[_NODES["student"]].module.config
        size = getattr(config, "text_config", config).vocab_size  # The teacher's may be padded further.
        return list(takewhile(lambda token: token < size, reply))


def prompts_of(batch: Batch) -> list[list[int]]:
    """Each row's ids before its reply, if it has one. Empty for a row that only pads the batch."""
    if "targets" in batch:
        has_target = batch["targets"] != IGNORED  # The first is at the prompt's last token.
        asked = (has_target.cumsum(-1) - has_target == 0) & has_target.any(-1, keepdims=True)
    else:
        asked = batch["attention_mask"] > 0
    return [ids[mask].tolist() for ids, mask in zip(batch["input_ids"], asked, strict=True)]
