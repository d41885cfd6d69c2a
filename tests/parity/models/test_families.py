"""What every family must show, whichever file holds its case: published sizes, packing, LoRA and meshes."""

from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx
from safetensors.numpy import load_file
from transformers.core_model_loading import revert_weight_conversion

from easydel.infra.base_module.hf.table import entries, matches
from easydel.infra.factory import registry
from easydel.modules import load_model, lora
from tests.models.adapters import adapted
from tests.models.devices import run_on_eight
from tests.models.test_carried import assert_holds, with_tensors
from tests.parity.models import suite
from tests.parity.models.gradients import quickly_compiled
from tests.parity.models.test_lora import check_saved, our_output

_WITH_TEXT = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSequenceClassification")
# For each argument, the cases that it takes and those that are not slow.
CASES = {
    "declared": (None, ("gemma4_text", "ministral3", "llama4_text", "modernbert", "qwen3_5_text", "gemma4", "mamba2")),
    "packed": (_WITH_TEXT, ("llama4_text", "modernbert", "qwen3_5_text", "mamba2")),
    "trained": (None, ("lfm2_moe",)),
    "sharded": (None, ()),
}


def pytest_generate_tests(metafunc):
    for argument in CASES.keys() & metafunc.fixturenames:
        autos, quick = CASES[argument]
        cases = {name: case for name, case in suite.families().items() if autos is None or case.auto in autos}
        metafunc.parametrize(argument, suite.sampled(cases, quick))


def test_no_family_is_left_out():
    classes = {name: registry.classes(name).values() for name in registry.model_types()}
    ours = {name for name in classes if any(cls.__module__.startswith("easydel.") for cls in classes[name])}
    assert ours == {case.model_type for case in suite.families().values()}


def as_released(model_type, name, shape):
    """transformers reads two layouts of these, and writes the new one. With no weights to go by, we take the other."""
    if model_type in ("llava", "gemma3"):
        return name.replace("vision_tower.", "vision_tower.vision_model."), shape
    return name, (shape[0], shape[2], shape[1]) if model_type == "qwen3_vl_moe" and ".experts." in name else shape


def test_names_and_shapes_at_a_published_size(declared, tmp_path, caplog):
    config = transformers.AutoConfig.for_model(declared.model_type, **declared.published)
    with torch.device("meta"):
        reference = getattr(transformers, declared.auto).from_config(config)
    config.architectures = [type(reference).__name__]
    config.save_pretrained(tmp_path)
    model = load_model(tmp_path, abstract=True)
    assert "Nothing reads" not in caplog.text

    held = {
        name: tensor for name, tensor in reference.state_dict().items() if name not in reference.all_tied_weights_keys
    }
    stored = revert_weight_conversion(reference, held)  # as `save_pretrained` would write them
    theirs = {name: tuple(t.shape) for name, t in stored.items() if not matches(model.weight_table.carried, name)}
    ours = {name: e.stored_shape(e.variable.get_value().shape) for e in entries(model) for _, name in e.tensors()}
    assert ours == dict(as_released(declared.model_type, *tensor) for tensor in theirs.items())


def test_packed_documents_stay_apart(packed, tmp_path):
    if packed.auto == "AutoModelForSequenceClassification":
        packed = replace(packed, auto="AutoModel", output="last_hidden_state")
    case, _, reference, model = suite.made(packed, tmp_path)
    random, lengths = np.random.default_rng(0), (7, 1, 6)
    documents = [random.integers(3, 50, (1, length)) for length in lengths]
    segments = np.repeat([1, 2, 3, 0], (*lengths, 2))[None]

    def read(*documents):
        ids = np.hstack([*documents, [[3, 3]]])
        return np.asarray(getattr(model(input_ids=ids, segment_ids=segments), case.output))

    together = read(*documents)
    alone = [getattr(reference(input_ids=torch.from_numpy(ids)), case.output).detach() for ids in documents]
    np.testing.assert_allclose(together[:, :-2], np.hstack(alone), **suite.TOLERANCE)
    changed = read(documents[0] + 1, *documents[1:])
    assert abs(changed - together)[segments == 1].max() > 1e-2
    np.testing.assert_allclose(changed[segments > 1], together[segments > 1], atol=1e-6, rtol=0)


def test_it_trains_with_an_adapter_that_peft_loads(trained, tmp_path):
    case, _, reference, model = suite.made(trained, tmp_path / "base")
    inputs = case.inputs(reference.config)
    lora.add_lora(model, rank=4, alpha=6)
    graph, factors, frozen = nnx.split(model, lora.trainable_filter(model), ...)

    def loss(factors, frozen):
        output = getattr(nnx.merge(graph, factors, frozen)(**inputs), case.output)
        return ((output - 1) ** 2 * suite.real_positions(output, inputs)).mean()

    def step(factors, state, frozen):
        value, gradients = jax.value_and_grad(loss)(factors, frozen)
        changes, state = optimizer.update(gradients, state)
        return value, optax.apply_updates(factors, changes), state

    optimizer, losses = optax.adam(3e-3), []
    state = quickly_compiled(optimizer.init, factors)(factors)
    step = quickly_compiled(step, factors, state, frozen)
    for _ in range(6):
        value, factors, state = step(factors, state, frozen)
        losses.append(value)
    assert losses[-1] < losses[0]
    nnx.update(model, factors)
    check_saved(case, model, tmp_path, our_output(case, model, reference.config))
    check_read_again(tmp_path)


def check_read_again(folder):
    lora.save_adapter(load_model(folder / "base", adapter=folder / "adapter"), folder / "again")
    first, again = (load_file(folder / name / "adapter_model.safetensors") for name in ("adapter", "again"))
    np.testing.assert_equal(again, first)


@pytest.mark.parametrize(
    ("family", "config", "targets"),
    [
        ("llama4_text", {}, None),
        ("lfm2_moe", {}, ["q_proj", "w1", "w2", "w3"]),
        ("nemotron_h", {"moe_intermediate_size": 32}, None),  # Its two tensors then have one shape.
        ("nemotron_h", {"moe_intermediate_size": 32}, ["q_proj", "experts.down_proj"]),
        ("nemotron_h", {"moe_latent_size": 9}, ["q_proj", "experts.up_proj"]),
    ],
)
def test_experts_that_peft_holds_in_its_own_way(family, config, targets, tmp_path):
    case = suite.families()[family]
    (case := replace(case, config=case.config | config)).save(tmp_path / "base")
    check_saved(case, adapted(load_model(tmp_path / "base"), target_modules=targets), tmp_path)
    check_read_again(tmp_path)
    load_model(tmp_path / "base", adapter=tmp_path / "adapter").save_pretrained(tmp_path / "merged")
    first, again = (load_file(tmp_path / name / "model.safetensors") for name in ("export", "merged"))
    for name, tensor in first.items():
        np.testing.assert_allclose(again[name], tensor, atol=1e-6, err_msg=name)


@pytest.mark.slow
def test_experts_keep_pefts_way_beside_a_tower(tmp_path):
    llava, text = suite.families()["llava"], suite.families()["llama4_text"].config | {"model_type": "llama4_text"}
    (case := replace(llava, config=llava.config | {"text_config": text})).save(tmp_path / "base")
    check_saved(case, adapted(load_model(tmp_path / "base")), tmp_path)


def test_outputs_and_gradients_on_a_mesh(sharded, tmp_path):
    def in_a_child(model, inputs, name, direction, scratch):
        np.savez(scratch / "inputs.npz", **inputs)
        np.save(scratch / "direction.npy", direction)
        run_on_eight("tests.parity.models.gradients", tmp_path / "model", name, scratch, optimized=False)
        return np.load(scratch / "output.npy")

    suite.check_outputs_and_gradients(suite.made(sharded, tmp_path / "model"), tmp_path, in_a_child)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *((family, "mtp.layers.0") for family in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "nemotron_h")),
        *((family, "model.layers.3") for family in ("glm4_moe", "glm4_moe_lite", "minimax_m2")),
    ],
)
def test_layers_for_multi_token_prediction_pass_through(family, name, tmp_path):
    case = suite.families()[family]
    replace(case, saved=case.saved | {"num_mtp_modules": 1}).save(tmp_path)
    later = {f"{name}.{end}": np.float16([[1, 2, 3]]) for end in ("eh_proj.weight", "mlp.experts.gate_up_proj")}
    load_model(with_tensors(tmp_path, later)).save_pretrained(tmp_path / "export")
    before = load_file(tmp_path / "model.safetensors")
    assert assert_holds(tmp_path / "export", before).keys() == before.keys()
