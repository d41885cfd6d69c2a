"""What `easydel plan --target` takes and says. The mistakes that need no compiler are in tests/trainers."""

import json
import shlex
import subprocess

import pytest

from easydel.trainers.plan import target
from tests.accelerators import models as m
from tests.accelerators.plans import EASYDEL, RECOMPUTED, ROOT, needs_libtpu, plan, run

SMALL = m.DENSE | {"num_hidden_layers": 1}


def test_a_gpu_from_a_description_file(tmp_path):
    """XLA's files are text protos with a licence at the top. This one has the figures of an L40S."""
    gpu = target._Gpu("NVIDIA L40S", 8, 142, 2.52, 47_677_177_856, 864_096_000_000, 100_663_296)
    fields = target._text(target._describe(gpu, "13.0.0")).replace("major: 8", "major: 8 minor: 9")
    (file := tmp_path / "l40s.txtpb").write_text("# A licence\n\n" + fields.replace(" { ", " {\n  "), newline="\r\n")
    found = plan(SMALL, f"{file}:2", "trainer.total_batch_size=2", "trainer.max_length=512")
    assert found["mesh"]["fsdp"] == 2 and found["kernels"]["attention"] == ["triton"]


@pytest.mark.parametrize("name", ["{folder}/notes.txt", pytest.param("v9z:2x2", marks=needs_libtpu)])
def test_a_file_that_describes_no_gpu_and_a_tpu_that_does_not_exist(tmp_path, name):
    (tmp_path / "notes.txt").write_text("an H100")
    done = run(SMALL, "--target", name.format(folder=tmp_path))
    assert done.returncode == 1 and "the compiler doesn't know it" in done.stderr, done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_advice_offloads_and_narrows_before_it_changes_what_is_trained():
    arguments = m.DENSE | {"num_hidden_layers": 48}, "--target", "h100:1", "--memory", "8GB", "trainer.max_length=32768"
    report = run(*arguments, RECOMPUTED)
    overrides = shlex.split(report.stdout.partition("It fits with these overrides:")[2])
    assert {"base_config.values.offload_activations=true", "trainer.optimizer=adamw_8bit"} <= set(overrides), report
    assert not any("lora" in override for override in overrides)
    assert run(*arguments, RECOMPUTED, *overrides).returncode == 0


@pytest.mark.parametrize(
    ("name", "attention"),
    [("h100:1", "triton"), pytest.param("v6e:2x2", "splash", marks=[pytest.mark.slow, needs_libtpu])],
)
def test_the_gsm8k_example_is_fused(tmp_path, name, attention):
    """There is no network here, so a folder has the model's sizes."""
    sizes = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49_152}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(m.DENSE | sizes))
    command = [*EASYDEL, "plan", "examples/gsm8k.yaml", f"model.name_or_path={tmp_path}", "--target", name, "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["parameters"] == 134_515_008 and found["kernels"]["attention"] == [attention]
