import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from easydel.infra.etils import EasyDeLGradientCheckPointers
from easydel.modules.families.llama import LlamaForCausalLM
from tests.models import tiny

pytestmark = pytest.mark.heavy
IDS = np.random.default_rng(0).integers(0, tiny.VOCABULARY, (4, 32))
LAYERS, HIDDEN = 12, 64


def gradients_and_memory(value, targets=None):
    config = tiny.CONFIG | {"num_hidden_layers": LAYERS, "intermediate_size": HIDDEN}
    settings = {"gradient_checkpointing": value, "gradient_checkpointing_targets": targets}
    graph, weights, rest = nnx.split(LlamaForCausalLM.from_config(config, base_config=settings), nnx.Param, ...)
    gradient = jax.grad(lambda weights: jnp.sin(nnx.merge(graph, weights, rest)(IDS).logits).mean())
    program = jax.jit(gradient).lower(weights).compile({"xla_backend_optimization_level": 0})
    return jax.tree.leaves(program(weights)), program.memory_analysis().temp_size_in_bytes


def test_every_value_gives_the_same_gradients_in_less_memory():
    runs = {member.value: gradients_and_memory(member) for member in EasyDeLGradientCheckPointers}
    plain, most = runs.pop("everything_saveable")
    memory = {value: size for value, (_, size) in runs.items()}
    assert len(runs) == 10
    for value, (gradients, _) in runs.items():
        for ours, expected in zip(gradients, plain, strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-7, rtol=1e-4, err_msg=value)
    assert max(memory.values()) < most, memory
    assert memory["nothing_saveable"] < memory["save_only_these_names"] < memory[""] < most / 2, memory
    assert memory["nothing_saveable"] < memory[""] / 2

    _, with_one_target = gradients_and_memory("save_only_these_names", ["mlp_up"])
    assert with_one_target - memory["nothing_saveable"] == pytest.approx(LAYERS * IDS.size * HIDDEN * 4, rel=0.25)
