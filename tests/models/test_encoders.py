"""The families with an encoder: what holds without a reference, and the mistakes that they name."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from easydel.infra.factory import TaskType, registry
from easydel.modules import load_model
from tests.models import towers
from tests.models.devices import run_on_eight
from tests.models.towers import IMAGE_ID

RANDOM = np.random.default_rng(0)
TEXT = {"input_ids": RANDOM.integers(0, 250, (2, 8)), "attention_mask": np.arange(8) < [[8], [5]]}
PIXELS = RANDOM.standard_normal((2, 3, 8, 8), np.float32)
SOUND = {"input_features": RANDOM.standard_normal((2, 8, 100), np.float32)}
TARGETS = {"decoder_input_ids": TEXT["input_ids"][:, :4]}


def chat(image_tokens):
    return TEXT | {"input_ids": np.where(np.arange(8) < image_tokens, IMAGE_ID, TEXT["input_ids"])}


INPUTS = dict.fromkeys(("bert", "roberta", "distilbert"), TEXT) | {
    "t5": TEXT | TARGETS,
    "whisper": SOUND | TARGETS,
    "vit": {"pixel_values": PIXELS},
    "clip": TEXT | {"pixel_values": PIXELS},
    "siglip": TEXT | {"pixel_values": PIXELS},
    "llava": chat(4) | {"pixel_values": PIXELS[:, None]},
    "idefics3": chat(1) | {"pixel_values": PIXELS[:, None]},
    "qwen2_vl": chat(2) | {"pixel_values": PIXELS.reshape(2, 8, 24), "image_grid_thw": np.array([[[1, 2, 4]]] * 2)},
}


def build(folder, family, task=None, config=None, **options):
    return load_model(towers.describe(folder, family, **config or {}), task, from_scratch=True, **options)


def test_every_task_type_has_a_model():
    for model_type in registry.model_types():
        registry.load(model_type)
    assert {task for task, models in registry.task_registry.items() if models} == set(TaskType) - {TaskType.AUTO_BIND}


@pytest.mark.parametrize("family", INPUTS)
def test_bfloat16_training_traces_with_dropout_and_recomputation(family, tmp_path):
    settings = {"gradient_checkpointing": "nothing_saveable"}
    model = build(tmp_path, family, dtype="bfloat16", base_config=settings, abstract=True)
    model.train()
    graph, weights, rest = nnx.split(model, nnx.Param, ...)

    def output(weights, rest, inputs):
        return nnx.merge(graph, weights, rest, copy=True)(**inputs)[0].sum()

    value, gradients = jax.eval_shape(jax.value_and_grad(output), weights, rest, INPUTS[family])
    assert {leaf.dtype.name for leaf in jax.tree.leaves((value, gradients))} == {"float32"}


def test_packed_segments_are_read_on_their_own(tmp_path):
    model, ids = build(tmp_path, "roberta", "base"), TEXT["input_ids"]
    packed = model(ids, segment_ids=np.array([[1, 1, 1, 2, 2, 2, 2, 2]] * 2)).last_hidden_state
    np.testing.assert_allclose(packed[:, 3:], model(ids[:, 3:]).last_hidden_state, atol=1e-5)


def test_an_override_changes_one_key_of_a_tower(tmp_path):
    model = build(tmp_path, "llava", abstract=True, text_config={"num_hidden_layers": 3})
    assert (model.config.text_config.num_hidden_layers, model.config.text_config.hidden_size) == (3, 16)
    with pytest.raises(ValueError, match="Did you mean 'patch_size'"):
        build(tmp_path, "llava", vision_config={"patchsize": 2})


def test_under_jit_an_image_token_without_a_feature_gives_nan(tmp_path):
    inputs = INPUTS["idefics3"] | {"pixel_values": PIXELS[:, None] * np.float32([1, 0])[:, None, None, None, None]}
    logits = jax.jit(lambda model, inputs: model(**inputs).logits)(build(tmp_path, "idefics3"), inputs)
    assert np.isnan(logits).any((1, 2)).tolist() == [False, True]


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("bert", {"position_embedding_type": "relative_key"}, "relative positions"),
        ("bert", {"num_attention_heads": 3}, "width of 16 can't be split among 3"),
        ("vit", {"num_hidden_layers": 0}, "positive integer"),
        ("t5", {"feed_forward_proj": "gated-magic"}, "activation 'magic'"),
        ("llava", {"vision_feature_layer": 5}, "vision_feature_layer"),
        ("llava", {"vision_config": {"model_type": "pixtral"}}, "pixtral"),
        ("idefics3", {"text_config": {"model_type": "mamba"}}, "mamba"),
        ("qwen2_vl", {"text_config": towers.TEXT}, "mrope_section"),
    ],
)
def test_a_config_that_is_not_honoured_is_refused(family, config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        build(tmp_path, family, config=config, abstract=True)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("bert", {"input_ids": np.ones((1, 513), int)}, "512 positions"),
        ("bert", {"attention_mask": np.ones((2, 7))}, "attention_mask has shape"),
        ("t5", {"decoder_input_ids": None}, "decoder_input_ids must be"),
        ("whisper", {"input_features": np.ones((2, 8, 101))}, "split a long one"),
        ("whisper", {"decoder_input_ids": np.ones((2, 33), int)}, "32 positions"),
        ("vit", {"pixel_values": PIXELS.transpose(0, 2, 3, 1)}, r"\[images, 3, 8, 8\]"),
        ("vit", {"pixel_values": PIXELS.astype(np.uint8)}, "must be floats"),
        ("llava", chat(3), r"\[3, 3\] image tokens, but the images give \[4, 4\]"),
        ("idefics3", {"pixel_values": PIXELS}, "tiles"),
        ("qwen2_vl", {"image_grid_thw": None}, "need image_grid_thw"),
        ("qwen2_vl", {"pixel_values_videos": PIXELS}, "no input or option pixel_values_videos"),
    ],
)
def test_a_wrong_input_is_named(family, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        build(tmp_path, family, abstract=True)(**INPUTS[family] | changes)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("t5", TEXT | {"max_tokens": 3}, "no option max_tokens"),
        ("t5", {"input_ids": [[5, 999]]}, "outside the vocabulary"),
        ("whisper", {}, "pass input_features"),
        ("whisper", SOUND | {"language": "fr"}, "lists no languages"),
        ("whisper", SOUND | {"return_timestamps": True}, "timestamps"),
        ("whisper", SOUND | {"max_new_tokens": 32}, "32 positions"),
        ("llava", INPUTS["llava"] | chat(5), "image tokens"),
    ],
)
def test_generate_names_a_mistake(family, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        build(tmp_path, family, abstract=True).generate(**options)


def test_whisper_refuses_to_train_without_the_noise_that_its_config_asks_for(tmp_path):
    model = build(tmp_path, "whisper", config={"apply_spec_augment": True}, abstract=True)
    model.train()
    with pytest.raises(ValueError, match="apply_spec_augment"):
        model(**INPUTS["whisper"])


def match_one_device(folder, family):
    mesh = {"axis_names": ("fsdp", "tp", "sp"), "axis_dims": (2, 2, 2)}
    sharded, alone = (build(folder, family, config={"initializer_range": 0.2}, sharding=s) for s in (mesh, None))
    np.testing.assert_allclose(sharded(**INPUTS[family])[0], alone(**INPUTS[family])[0], atol=1e-4, err_msg=family)
    if hasattr(alone, "generate"):
        prompts = {name: value for name, value in INPUTS[family].items() if name not in TARGETS}
        np.testing.assert_array_equal(*(model.generate(**prompts, max_new_tokens=4) for model in (sharded, alone)))


@pytest.mark.slow
def test_on_eight_devices():
    run_on_eight("tests.models.test_encoders")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in INPUTS:
            match_one_device(Path(scratch), name)
