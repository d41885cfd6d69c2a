"""Two small models whose sizes divide a mesh badly, and ways to run `easydel` on more devices than pytest has."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from easydel.infra.elarge_model.cli import main
from tests.trainers import tiny

ROOT = Path(__file__).parents[3]
EASYDEL = [sys.executable, "-m", "easydel.infra.elarge_model"]
STEPS = 8

# Two key-value heads, and vocabularies of 260 and 261. Large weights make attention and routing matter.
DENSE = {"num_attention_heads": 8, "initializer_range": 0.1}
EXPERT = DENSE | {
    "model_type": "mixtral",
    "architectures": ["MixtralForCausalLM"],
    "vocab_size": 261,
    "intermediate_size": 16,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.1,
}
EVALUATED = {"mixture": {"eval_fraction": 9}, "sample_prompts": ["2+2"], "sample_max_new_tokens": 6}
GRPO = {
    "trainer_type": "grpo",
    "rows": [{"prompt": str(n)} for n in range(12)],
    "max_training_steps": 3,
    "max_prompt_length": 28,
    "max_completion_length": 4,
    "beta": 0.1,
    "adam_epsilon": 1e-6,  # Advantages sum to 0, so some gradients are only rounding, which 1e-8 makes into a step.
    "reward_funcs": [{"type": "regex", "pattern": "[a-z]"}],
}
_TEACHER = {"initializer_range": 0.2}
GKD = {
    "trainer_type": "gkd",
    "rows": tiny.chats(40),
    "mixture": {"eval_fraction": 9},
    "max_training_steps": 4,
    "max_new_tokens": 4,
    "gradient_accumulation_steps": 2,
}
EMBEDDING = {
    "trainer_type": "embedding",
    "rows": [{"query": f"{n}?", "pos": f"is {n % 23}", "neg": ["no" * (1 + n % 5)] * (n % 2)} for n in range(30)],
    "mixture": {"eval_fraction": 9},
    "max_training_steps": 4,
    "gradient_accumulation_steps": 2,
}


def mesh(dcn=None, partition_axis=None, **sizes):
    """A config's `sharding` section."""
    across = dcn and [dcn.get(axis, 1) for axis in sizes]
    return {
        "axis_names": list(sizes),
        "axis_dims": list(sizes.values()),
        "dcn_axis_dims": across,
        "partition_axis": partition_axis,
    }


def write_config(folder, model, rows=None, sharding=None, mixture=None, special_tokens=None, judge=None, **trainer):
    """Packed and shuffled rows, long enough for blockwise attention. An epoch is three steps, the last padded."""
    settings = {"total_batch_size": 8, "max_length": 136, "max_training_steps": STEPS, "learning_rate": 1e-3}
    sections = {"trainer": settings | trainer, "sharding": sharding or {}, "mixture": mixture or {}}
    sections["model"] = {"special_tokens": special_tokens}
    sections["reward_model"] = judge and {"name_or_path": str(judge)}
    if trainer.get("trainer_type") == "gkd":
        sections["teacher_model"] = {"name_or_path": str(model), "from_scratch": True, "extra_kwargs": _TEACHER}
    config = tiny.config(folder, model, rows or tiny.chats(80), **sections)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder / "config.json")


def environment(devices, **more):
    """Machine code that isn't optimised is much quicker to make, and is partitioned alike."""
    return os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1", **more}


def train(config):
    """The replies that `easydel train` prints."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["train", config]) == 0
    return [line for line in out.getvalue().split("\n") if line.startswith("Reply")]


def on_eight_devices(module, calls):
    """The results of `calls`, each the name of a function of `module` and its arguments, from one child process."""
    script = (
        f"import json, sys, {module} as module\n"
        "print(json.dumps([getattr(module, name)(*arguments) for name, *arguments in json.load(sys.stdin)]))"
    )
    child = subprocess.run(
        [sys.executable, "-c", script],
        input=json.dumps(calls),
        cwd=ROOT,
        env=environment(8),
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout.splitlines()[-1])


def assert_same_run(run, reference):
    """Every logged figure and the exported weights. Adam would hide a gradient of the wrong scale; its norm doesn't."""
    lines, expected = (tiny.metrics(folder, "step") for folder in (run, reference))
    assert [line.keys() for line in lines] == [line.keys() for line in expected]
    for line, wanted in zip(lines, expected, strict=True):
        for key in wanted.keys() - {"tokens_per_second", "perplexity", "eval_perplexity"}:
            assert abs(line[key] - wanted[key]) <= 1e-4, (key, line, wanted)
    assert_same_export(run, reference)


def assert_same_export(run, reference):
    weights, wanted = (load_file(folder / "export" / "model.safetensors") for folder in (run, reference))
    assert weights.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(weights[name], wanted[name], atol=1e-4, rtol=0, err_msg=name)
