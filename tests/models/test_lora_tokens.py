"""Trained rows of tokens, and adapters on a resized base, against tables that are put together by hand."""

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from easydel.infra.factory import TaskType
from easydel.kernels import linear_cross_entropy
from easydel.modules import load_model, lora
from tests.models.adapters import IDS, adapted, logits, tiny, write_adapter

FILE, PREFIX = "adapter_model.safetensors", "base_model.model."
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
TOKENS = sorted(IDS[0, :3].tolist())


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.heavy)])
def test_the_export_has_the_adapters_rows_and_the_bases_others(tied, tmp_path):
    model = tiny(config={"tie_word_embeddings": tied})
    model.save_pretrained(tmp_path / "base")
    before = logits(model)
    lora.save_adapter(adapted(model, trainable_tokens=[*TOKENS, TOKENS[0]]), tmp_path / "adapter")
    model.save_pretrained(tmp_path / "export")
    base, export = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "export"))
    saved = load_file(tmp_path / "adapter" / FILE)
    for module in [EMBEDDING] if tied else [EMBEDDING, HEAD]:
        rows, expected = saved[f"{PREFIX}{module}.token_adapter.trainable_tokens_delta"], base[f"{module}.weight"]
        assert abs(rows - expected[TOKENS]).mean() == pytest.approx(0.08, abs=0.02)  # what `adapted` adds
        expected[TOKENS] = rows
        np.testing.assert_array_equal(export[f"{module}.weight"], expected)
    np.testing.assert_allclose(logits(model), logits(load_model(tmp_path / "export")), atol=1e-4)
    np.testing.assert_allclose(jax.jit(lambda m: lora.without_adapter(m)(IDS).logits)(model), before, atol=1e-5)


@pytest.mark.heavy
@pytest.mark.parametrize("tied", [True, False])
def test_the_loss_forms_no_gradient_of_a_whole_table(tied, tmp_path):
    tiny(config={"num_hidden_layers": 1, "tie_word_embeddings": tied}).save_pretrained(tmp_path)

    def needs(tokens):
        """The number of trained values, and the bytes that their gradients take to compute."""
        model = load_model(tmp_path, abstract=True, vocab_size=65536, hidden_size=256)
        lora.add_lora(model, target_modules=["down_proj"], trainable_tokens=tokens)
        graph, trained, frozen = nnx.split(model, lora.trainable_filter(model), ...)

        def loss(trained, frozen):
            features = nnx.merge(graph, trained, frozen).features(IDS)
            return linear_cross_entropy(features.hidden, features.weight, IDS)[0]

        memory = jax.jit(jax.grad(loss)).lower(trained, frozen).compile().memory_analysis()
        return np.array([sum(leaf.size for leaf in jax.tree.leaves(trained)), memory.temp_size_in_bytes])

    values, working = needs(TOKENS) - needs(None)
    assert values == 3 * 256 * (1 if tied else 2)
    assert working < 1.5 * 4 * 65536 * 256  # One copy of the head. Its gradient would be a second.


@pytest.mark.parametrize(
    ("model_type", "task", "token", "message"),
    [
        ("llama", TaskType.CAUSAL_LM, 67, "the id 67, but the model's ids are 0 to 66"),
        ("llama", TaskType.CAUSAL_LM, -1, "the id -1"),
        ("vit", TaskType.IMAGE_CLASSIFICATION, 1, "not supported for ViT"),
    ],
)
def test_a_token_that_the_model_lacks_leaves_it_as_it_was(model_type, task, token, message):
    model = tiny(model_type, task)
    with pytest.raises(ValueError, match=message):
        lora.add_lora(model, trainable_tokens=[token])
    assert not lora.has_adapter(model)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """A folder with a tied model, and its table with three more rows."""
    folder = tmp_path_factory.mktemp("tied")
    tiny(config={"tie_word_embeddings": True}).save_pretrained(folder)
    table = load_file(folder / "model.safetensors")[f"{EMBEDDING}.weight"]
    return folder, np.concatenate([table, np.random.default_rng(2).standard_normal((3, 32), np.float32)])


@pytest.mark.parametrize("size", [70, 67, 60])
def test_a_base_that_was_resized_or_edited_is_frozen_but_saved(tied, size, tmp_path):
    table = tied[1][:size].copy()
    table[5] = 1
    adapter = write_adapter(tmp_path / "theirs", {f"{EMBEDDING}.weight": table, f"{HEAD}.weight": table})
    model = load_model(tied[0], adapter=adapter)
    assert len(jax.tree.leaves(nnx.state(model, lora.trainable_filter(model)))) == 2
    model.save_pretrained(tmp_path / "export")
    lora.save_adapter(model, tmp_path / "ours")
    assert load_model(tmp_path / "export", abstract=True).config.vocab_size == size
    np.testing.assert_array_equal(load_file(tmp_path / "export/model.safetensors")[f"{EMBEDDING}.weight"], table)
    np.testing.assert_array_equal(load_file(tmp_path / "ours" / FILE)[f"{PREFIX}{EMBEDDING}.weight"], table)


def test_tables_that_do_not_fit_leave_the_model_as_it_was(tied, tmp_path):
    model, table = load_model(tied[0]), tied[1]
    rows = {f"{EMBEDDING}.token_adapter.trainable_tokens_delta": table[:1]}
    for message, tensors, config in [
        ("trained on another base model", {f"{EMBEDDING}.weight": table + 1}, {}),
        ("differ, but the base model ties them", {f"{EMBEDDING}.weight": table, f"{HEAD}.weight": table + 1}, {}),
        (r"has shape \(70, 16\), not \(70, 32\)", {f"{EMBEDDING}.weight": table[:, :16].copy()}, {}),
        (r"has shape \(1, 32\), not \(2, 32\)", rows, {"trainable_token_indices": [1, 2]}),
        ("lacks new rows of model.embed_tokens", rows, {"trainable_token_indices": [10**12]}),
        ("must be a list of ids", rows, {"trainable_token_indices": [-1]}),
        ("no such rows", {}, {"trainable_token_indices": [1]}),
    ]:
        with pytest.raises(ValueError, match=message):
            lora.load_adapter(model, write_adapter(tmp_path, tensors, **config))
        assert (lora.has_adapter(model), model.config.vocab_size) == (False, 67)
