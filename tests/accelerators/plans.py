"""`easydel plan --target` as a user runs it, on a folder that has only a model's sizes."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EASYDEL = [sys.executable, "-m", "easydel.infra.elarge_model"]
needs_libtpu = pytest.mark.skipif(not find_spec("libtpu"), reason="needs libtpu: hatch run accelerators:add-tpu")

RECOMPUTED = "base_config.values.gradient_checkpointing=nothing_saveable"
OFFLOADED = "base_config.values.offload_activations=true"
BF16_WEIGHTS = "loader.param_dtype=bf16"
EIGHT_BITS = "trainer.optimizer=adamw_8bit"
LORA = "trainer.lora.rank=16", BF16_WEIGHTS
LORA_ON_ATTENTION = *LORA, "trainer.lora.target_modules=[q_proj,k_proj,v_proj,o_proj]"
PLAIN_JAX = "platform.platform=jax"


def mesh(rows, dp=1, fsdp=1, ep=1, tp=1, sp=1):
    return f"trainer.total_batch_size={rows}", f"sharding.axis_dims={[dp, fsdp, ep, tp, sp]}"


def run(sizes, *arguments, command=EASYDEL):
    """One packed row of 4,096 tokens, in bf16 with float32 weights and AdamW, unless `arguments` say otherwise."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "model")).mkdir()
        (folder / "config.json").write_text(json.dumps(sizes))
        config = {"model": {"name_or_path": str(folder)}, "trainer": {"total_batch_size": 1, "max_length": 4096}}
        (path := Path(scratch, "run.json")).write_text(json.dumps(config))
        environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        arguments = [*command, "plan", path, *map(str, arguments)]
        return subprocess.run(arguments, cwd=ROOT, env=environment, capture_output=True, text=True)


def plan(sizes, target, *arguments, status=0, **options):
    """What `--json` prints, and the compiled program's `text`."""
    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch, "step.hlo")
        done = run(sizes, "--target", target, "--json", "--dump", dump, *arguments, **options)
        assert done.returncode == status and done.stdout, done.stderr
        return json.loads(done.stdout) | {"text": dump.read_text()}
