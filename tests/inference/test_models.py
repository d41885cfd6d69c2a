"""Adapters, quantized weights, other mixers and meshes in the engine, against each model's whole forward pass."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from easydel.inference import SamplingParams, eSurge
from easydel.modules.families.llama import LlamaForCausalLM
from tests.models import adapters
from tests.models.short_conv import HybridForCausalLM

pytestmark = pytest.mark.heavy
SMALL = {"max_model_len": 32, "max_num_seqs": 4, "page_size": 4, "num_pages": 10, "max_num_batched_tokens": 8}
PROMPTS = [np.random.default_rng(length).integers(3, 67, length).tolist() for length in (1, 5, 17, 9, 3)]
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 12}
LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 2}


class OwnSteps(LlamaForCausalLM):
    """As a plug-in's model may be."""

    def step(self, token, cache):
        return super().step(token, cache)


def check(engine, whole):
    params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=0, n=2)
    for prompt, result in zip(PROMPTS, engine.generate(PROMPTS, params), strict=True):
        first, output = result.outputs  # The second goes on from the first's reading of the prompt.
        assert first.token_ids == output.token_ids
        ids = np.array([(prompt + output.token_ids + [0] * 32)[:32]])
        expected = np.asarray(jax.nn.log_softmax(whole(ids).logits))[0, len(prompt) - 1 :][:12]
        assert output.token_ids == expected.argmax(-1).tolist()
        np.testing.assert_allclose([one.logprob for one in output.logprobs], expected.max(-1), atol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: adapters.adapted(adapters.tiny(base_config={"quantization": {"dtype": "nf4", "group_size": 16}})),
        lambda: adapters.adapted(adapters.tiny("deepseek_v3", config=LATENT), trainable_tokens=[4, 9]),
        lambda: HybridForCausalLM.from_config(adapters.SIZES | {"num_hidden_layers": 4}),
    ],
    ids=["qlora", "latent attention with an adapter", "fixed states"],
)
def test_in_pages(make):
    check(engine := eSurge(model := make(), **SMALL), model)
    assert engine.stats().preemptions


def test_a_model_with_steps_of_its_own_runs_without_pages():
    check(engine := eSurge(model := OwnSteps.from_config(adapters.SIZES), **SMALL), model)
    assert not engine.stats().pages


def test_latent_attention_keeps_only_its_latent():
    model = adapters.tiny("deepseek_v3", config=LATENT)
    pages = model.model.mixers[0].paged_state.pages(1, 4, model.runtime)
    assert sum(array.size for array in jax.tree.leaves(pages)) == 4 * (10 + 4)


def test_on_a_mesh():
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    command = [sys.executable, "-m", "tests.inference.test_models"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    for axes, own in (({"fsdp": 2, "tp": 2}, True), ({"tp": 4}, False)):  # Four don't divide the two key heads.
        sharding = {"axis_names": tuple(axes), "axis_dims": tuple(axes.values())}
        sharded = adapters.adapted(adapters.tiny(sharding=sharding))
        check(eSurge(sharded, **SMALL, own_weights=own), adapters.adapted(adapters.tiny()))
