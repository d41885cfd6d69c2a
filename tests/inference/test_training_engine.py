"""The engine as a trainer uses it: on borrowed arrays, between steps that overwrite them."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import softmax
from scipy.stats import entropy

from easydel.inference import SamplingParams
from easydel.inference.training import TrainingEngine
from easydel.modules import load_model
from tests.inference.llama import PROMPTS, SMALL, write_llama
from tests.models import tiny


def test_it_samples_from_the_arrays_that_it_is_lent_and_keeps_none_of_them(tmp_path):
    model, weights = load_model(write_llama(tmp_path)), load_file(tmp_path / "model.safetensors")
    model.generation_config.suppress_tokens = list(range(200))
    engine, halve = (
        TrainingEngine(model, **SMALL),
        jax.jit(lambda tree: jax.tree.map(lambda x: x / 2 if x.ndim else x, tree), donate_argnums=0),
    )
    params = SamplingParams(max_tokens=6, n=6, seed=0, temperature=0.7, entropy=True, detokenize=False)
    for _ in range(2):
        with engine.reading(model):
            (result,) = engine.generate(PROMPTS[2], params)
        assert len({tuple(output.token_ids) for output in result.outputs}) == 6
        assert min(min(output.token_ids) for output in result.outputs) < 200
        for output in result.outputs:
            logits = tiny.logits(PROMPTS[2] + output.token_ids, weights=weights)[len(PROMPTS[2]) - 1 : -1]
            assert output.entropies == pytest.approx(entropy(softmax(logits / 0.7, -1), axis=-1), abs=1e-4)
            assert not output.text
        old, model = jax.tree.leaves(model), halve(model)
        assert all(array.is_deleted() for array in old)
        weights = {name: np.asarray(array) / 2 for name, array in weights.items()}
