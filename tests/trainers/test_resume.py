"""Every method, stopped by a signal and started again, ends with the bits of an unbroken run."""

import pytest

from easydel.infra.elarge_model.schema.registry import built_in_methods
from easydel.trainers import train
from tests.trainers import tiny
from tests.trainers.test_methods import pairs

PROMPTS = [{"prompt": str(n)} for n in range(7)]
REWARDED = {"reward_funcs": [{"type": "regex", "pattern": "[a-z]"}], "max_completion_length": 4}
METHODS = {
    "sft": (tiny.chats(12), {"lora": {"rank": 4, "dropout": 0.2}}),
    "base": ([{"text": "word " * n} for n in range(1, 14)], {}),
    "dpo": (pairs(7), {}),
    "orpo": (pairs(7), {}),
    "cpo": (pairs(7), {"loss_type": "simpo"}),
    "kto": (pairs(5), {}),
    "reward": (pairs(7), {}),
    "embedding": (pairs(7), {"lora": {"rank": 4, "dropout": 0.2}}),
    "distillation": (tiny.chats(12), {}),
    "gkd": (tiny.chats(7), {"max_new_tokens": 4}),
    "on_policy_distillation": (PROMPTS, {"max_completion_length": 4}),
    "seq_kd": (PROMPTS, {"max_completion_length": 4}),
    "grpo": (PROMPTS, REWARDED),
    # The stop comes between two updates on one generation.
    "gspo": (PROMPTS, REWARDED | {"steps_per_generation": 2, "num_iterations": 2, "beta": 0.1}),
    "rloo": (PROMPTS, REWARDED | {"num_iterations": 2, "lora": {"rank": 2}}),
}


@pytest.mark.heavy
@pytest.mark.parametrize("method", built_in_methods())
def test_a_method_resumes_exactly(tmp_path, llama, method):
    def config(name):
        rows, trainer = METHODS[method]
        trainer = trainer | {"trainer_type": method, "scheduler": "cosine"}
        taught = "teacher_model" in built_in_methods()[method].method_traits.uses
        teacher = {"teacher_model": {"name_or_path": str(llama)}} if taught else {}
        return tiny.config(tmp_path / name, llama, rows, trainer=trainer, **teacher)

    def outcome(folder):
        lines = [line | {"tokens_per_second": None} for line in tiny.metrics(folder)]
        return lines, {
            path.name: path.read_bytes()
            for path in [*folder.glob("*/*.safetensors"), *folder.glob("completions.jsonl")]
        }

    tiny.stopped(config("broken"), 2)
    lines, weights = outcome(train(config("whole")).folder)
    assert len(lines) == 6 and weights and outcome(train(config("broken")).folder) == (lines, weights)
