"""The vision-language models, on a batch whose rows have two images and one, of different sizes where they may."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from easydel.modules.families.idefics3 import stretched_positions
from tests.parity.models import suite
from tests.parity.models.tiny import TOWER, noise

IMAGE = 66
TEXT = TOWER | {"vocab_size": 67, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = TOWER | {"hidden_size": 16, "image_size": 8, "patch_size": 4}
GRIDS = np.array([[1, 4, 6], [2, 2, 4], [1, 6, 2]])


def chat(sizes):
    """Left-padded text around three images with `sizes` tokens."""
    rows = [[5, 9, *[IMAGE] * sizes[0], 7, *[IMAGE] * sizes[1], 11, 30, 4], [8, *[IMAGE] * sizes[2], 21, 6]]
    ids = np.array([[0] * (len(rows[0]) - len(row)) + row for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(int)}


def llava_inputs(config):
    is_clip = config.vision_config.model_type == "clip_vision_model"
    tokens = 4 + is_clip - (config.vision_feature_select_strategy == "default")
    return chat([tokens] * 3) | {"pixel_values": noise(3, 3, 8, 8)}


def idefics3_inputs(config):
    shown = np.ones((2, 2, 16, 16), bool)
    shown[0, 1, 9:], shown[1, 0], shown[1, 1, :, 8:] = False, False, False
    return chat([4] * 3) | {"pixel_values": noise(2, 2, 3, 16, 16) * shown[:, :, None], "pixel_attention_mask": shown}


def qwen2_vl_inputs(config):
    text = chat(GRIDS.prod(1) // 4)
    images = {"pixel_values": noise(GRIDS.prod(1).sum(), 24), "image_grid_thw": GRIDS}
    return text | images | {"mm_token_type_ids": (text["input_ids"] == IMAGE).astype(int)}


class Published(suite.Case):
    """LLaVA's tensors as the published checkpoints name them."""

    def save(self, folder):
        super().save(folder)
        tensors = load_file(folder / "model.safetensors")
        tensors = {name.replace("vision_tower.", "vision_tower.vision_model."): t for name, t in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def model(model_type, inputs, text, vision, case=suite.Case, saved=None, **config):
    config |= {"text_config": TEXT | text, "vision_config": vision, "image_token_id": IMAGE}
    return case(model_type, config, "AutoModelForImageTextToText", inputs=inputs, prompts=inputs, saved=saved or {})


QWEN_TEXT = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 2, 1]}}
QWEN_VISION = {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "mlp_ratio": 2}
QWEN_FLAT = TEXT | {"text_config": None, "rope_theta": 100.0}
QWEN_FLAT |= {"rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 1]}}
SIGLIP = VISION | {"model_type": "siglip_vision_model"}
FAMILIES = {
    "llava": model("llava", llava_inputs, {}, VISION, Published),
    "idefics3": model("idefics3", idefics3_inputs, {}, VISION | {"image_size": 16}, pad_token_id=0),
    "qwen2_vl": model("qwen2_vl", qwen2_vl_inputs, QWEN_TEXT, QWEN_VISION),
}
VARIANTS = {
    "llava-siglip-gemma2": model(
        "llava",
        llava_inputs,
        {"model_type": "gemma2", "head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 2.0},
        SIGLIP,
        vision_feature_layer=[0, -1],
        vision_feature_select_strategy="full",
        multimodal_projector_bias=False,
    ),
    "qwen2_vl-flat-config": model(
        "qwen2_vl", qwen2_vl_inputs, QWEN_TEXT, QWEN_VISION, saved=QWEN_FLAT, tie_word_embeddings=True
    ),
}

family = suite.each(FAMILIES)
variant = suite.each(VARIANTS)
# The penalty keeps a random model from repeating one token. transformers penalizes padding too, so it is banned.
GREEDY = {"max_new_tokens": 10, "repetition_penalty": 1.5, "suppress_tokens": [0, IMAGE]}


def test_outputs_and_gradients(family, tmp_path):
    suite.check_outputs_and_gradients(family, tmp_path)


def test_export(family, tmp_path):
    suite.check_export(family, tmp_path)


def test_greedy_tokens_in_a_batch_and_alone(family):
    suite.check_greedy_tokens(family, **GREEDY)
    case, _, reference, model = family
    inputs = case.prompts(reference.config)
    last = {"llava": np.s_[2:], "idefics3": np.s_[1:], "qwen2_vl": np.s_[-12:]}[case.model_type]
    images = {"pixel_values": inputs["pixel_values"][last]}
    images |= {name: inputs[name][-1:] for name in inputs.keys() & {"image_grid_thw", "pixel_attention_mask"}}
    real = inputs["attention_mask"][1] == 1
    (alone,) = model.generate(inputs["input_ids"][1:, real], **images, **GREEDY)
    np.testing.assert_array_equal(alone, model.generate(**inputs, **GREEDY)[1, (~real).sum() :][: len(alone)])


def test_images_by_row_give_the_same_logits(family):
    case, _, reference, model = family
    inputs = case.inputs(reference.config)
    expected = reference(**suite.tensors(inputs)).logits.detach()

    def by_row(array, first, width):
        rows = np.zeros((2, width, *array.shape[1:]), array.dtype)
        rows[0, :first], rows[1, : len(array) - first] = array[:first], array[first:]
        return rows

    if case.model_type == "llava":
        inputs["pixel_values"] = by_row(inputs["pixel_values"], 2, 3)
    elif case.model_type == "qwen2_vl":
        inputs |= {"pixel_values": by_row(inputs["pixel_values"], 40, 48), "image_grid_thw": by_row(GRIDS, 2, 3)}
    real = inputs["attention_mask"] == 1
    np.testing.assert_allclose(model(**inputs).logits[real], expected[real], **suite.TOLERANCE)


def test_variants(variant, tmp_path):
    suite.check_outputs(variant)
    suite.check_export(variant, tmp_path)


@pytest.mark.slow
def test_gradients_and_tokens_of_variants(variant, tmp_path):
    suite.check_outputs_and_gradients(variant, tmp_path)
    suite.check_greedy_tokens(variant, **GREEDY)


@pytest.mark.slow
def test_text_alone(family):
    _, _, reference, model = family
    inputs = suite.padded_text(reference.config)
    inputs["input_ids"] %= IMAGE
    expected, real = reference(**suite.tensors(inputs)).logits.detach(), inputs["attention_mask"] == 1
    np.testing.assert_allclose(model(**inputs).logits[real], expected[real], **suite.TOLERANCE)


@pytest.mark.parametrize("side", [24, 26, 27, 32])
def test_idefics3_positions_at_real_sizes(side):
    from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionConfig, Idefics3VisionEmbeddings

    layer = Idefics3VisionEmbeddings(Idefics3VisionConfig(hidden_size=1, image_size=side, patch_size=1))
    layer.position_embedding.weight.data = torch.arange(side**2.0)[:, None]
    layer.patch_embedding.bias.data.zero_()
    shown = torch.arange(side) < torch.arange(1, side + 1)[:, None]
    expected = layer(torch.zeros(side, 3, side, side), shown[:, None].repeat(1, side, 1))[:, :side, 0].detach()
    np.testing.assert_array_equal(stretched_positions(side, side)[1:] * shown.numpy(), expected)
