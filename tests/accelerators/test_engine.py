"""The engine's steps, for 32 rows in bf16, from the GPU's and the TPU's compilers."""

import json
import math
import re
import subprocess
import sys

import pytest

from easydel.trainers.plan.program import kernels_in
from tests.accelerators import models as m
from tests.accelerators.engine_step import PAGES
from tests.accelerators.plans import ROOT, needs_libtpu

LATENT = m.DENSE | {"model_type": "deepseek_v3", "num_key_value_heads": m.HEADS, "first_k_dense_replace": m.LAYERS}
CACHE = m.LAYERS * PAGES * 128 * m.KV_HEADS * 2 * m.DIM * 2
SMALLEST_MATRIX = m.WIDTH * m.KV_HEADS * m.DIM


def step(target, sizes, name="decode"):
    command = [sys.executable, "-m", "tests.accelerators.engine_step", target, json.dumps(sizes), name]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def made(text):
    """The shapes of the arrays that a step writes anew. An update in place, or a view, makes none."""
    entry = text[text.index("\nENTRY") :].splitlines()
    views = r" (parameter|bitcast|tuple|get-tuple-element)\(|scatter|dynamic.update.slice|output_to_operand_aliasing"
    results = [re.split(r"[}\])] [a-z-]+\(", line)[0] + "]" for line in entry[2:] if not re.search(views, line)]
    return {shape for _, shape in m.arrays("\n".join(results))}


def check_no_copies(found, devices=1):
    assert found["in_place"] == CACHE // devices
    assert not [shape for shape in made(found["text"]) if PAGES in shape or PAGES * 128 in shape]
    # What has no axis of rows is made from weights alone.
    assert not [shape for shape in made(found["text"]) if 32 not in shape and math.prod(shape) >= SMALLEST_MATRIX]
    assert found["temporary"] < 2 * m.MLP_WEIGHTS / m.LAYERS


@pytest.mark.parametrize("devices", [1, 2])
def test_decoding_on_a_gpu_copies_neither_cache_nor_weights(devices):
    found = step(f"h100:{devices}", m.DENSE)
    assert kernels_in(found["text"])["paged_attention"] == ["triton"]
    check_no_copies(found, devices)


@needs_libtpu
def test_decoding_on_a_tpu_copies_neither_cache_nor_weights():
    found = step("v6e:1x1", m.DENSE)
    assert kernels_in(found["text"])["paged_attention"] == ["pallas"]
    assert found["in_place"] >= CACHE and found["temporary"] < 2 * m.MLP_WEIGHTS / m.LAYERS


@pytest.mark.parametrize(
    ("sizes", "name"),
    [(m.DENSE, "prefill"), pytest.param(m.SUNK, "decode", marks=pytest.mark.slow), (LATENT, "decode")],
    ids=["prompts", "windows, sinks and experts", "latent"],
)
def test_other_steps_on_a_gpu_leave_the_cache_in_place(sizes, name):
    found = step("h100:1", sizes, name)
    assert kernels_in(found["text"])["paged_attention"] == ["triton"]
    assert not [shape for shape in made(found["text"]) if PAGES in shape or PAGES * 128 in shape]


@pytest.mark.parametrize("name", ["decode", "prefill"])
def test_a_step_lowers_for_a_tpu_and_gives_its_cache_back(name):
    text = step("tpu", m.DENSE, name)["text"]
    assert kernels_in(text)["paged_attention"] == ["pallas"] and "@tpu_custom_call" in text
    assert len(re.findall(r"tf\.aliasing_output|jax\.buffer_donor", text)) == 2 * m.LAYERS
