"""The vision-language models, on a batch whose rows have two images and one, of different sizes where they may."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from easydel.infra.factory import registry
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


def marked(text, name="mm_token_type_ids"):
    return text | {name: (text["input_ids"] == IMAGE).astype(int)}


def llava_inputs(config):
    is_clip = config.vision_config.model_type == "clip_vision_model"
    tokens = 4 + is_clip - (config.vision_feature_select_strategy == "default")
    return chat([tokens] * 3) | {"pixel_values": noise(3, 3, 8, 8)}


def idefics3_inputs(config):
    shown = np.ones((2, 2, 16, 16), bool)
    shown[0, 1, 9:], shown[1, 0], shown[1, 1, :, 8:] = False, False, False
    return chat([4] * 3) | {"pixel_values": noise(2, 2, 3, 16, 16) * shown[:, :, None], "pixel_attention_mask": shown}


def qwen_inputs(config):
    return marked(chat(GRIDS.prod(1) // 4)) | {"pixel_values": noise(GRIDS.prod(1).sum(), 24), "image_grid_thw": GRIDS}


def gemma3_inputs(config):
    return marked(chat([4] * 3), "token_type_ids") | {"pixel_values": noise(3, 3, 8, 8)}


def coordinates(rows, columns):
    """Those of an image's patches, padded to 28."""
    real = np.stack(np.meshgrid(range(columns), range(rows)), -1).reshape(-1, 2)
    return np.pad(real, ((0, 28 - len(real)), (0, 0)), constant_values=-1)


def gemma4_inputs(config):
    places = np.stack([coordinates(*sides) for sides in GRIDS[:, 1:]])
    return marked(chat([6, 2, 3])) | {"pixel_values": noise(3, 28, 12), "image_position_ids": places}


def mistral3_inputs(config):
    return chat([6, 2, 3]) | {"pixel_values": noise(3, 3, 12, 12), "image_sizes": 2 * GRIDS[:, 1:]}


def picture(inputs, seed):
    """The ids that stand for an image, and a processor's output for it. Some families close an image with a token."""
    if inputs is llava_inputs:
        return [IMAGE] * 4, {"pixel_values": noise(4, 3, 8, 8)[seed][None]}
    if inputs is idefics3_inputs:
        return [IMAGE] * 4, {"pixel_values": noise(4, 3, 16, 16)[seed][None, None]}
    if inputs is gemma3_inputs:
        return [*[IMAGE] * 4, 7], {"pixel_values": noise(4, 3, 8, 8)[seed][None]}
    if inputs is gemma4_inputs:
        places = coordinates(4, 6)[None]
        return [*[IMAGE] * 6, 7], {"pixel_values": noise(4, 28, 12)[seed][None], "image_position_ids": places}
    if inputs is mistral3_inputs:
        images = {"pixel_values": noise(4, 3, 8, 12)[seed][None], "image_sizes": np.array([[8, 12]])}
        return [*[IMAGE] * 3, 8, *[IMAGE] * 3, 7], images
    return [IMAGE] * 6, {"pixel_values": noise(4, 24, 24)[seed], "image_grid_thw": np.array([[1, 4, 6]])}


class Published(suite.Case):
    """LLaVA's tensors as the published checkpoints name them."""

    def save(self, folder):
        super().save(folder)
        tensors = load_file(folder / "model.safetensors")
        tensors = {name.replace("vision_tower.", "vision_tower.vision_model."): t for name, t in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


class Bounded(suite.Case):
    """Gemma 4's bounds, which transformers starts at infinity, set so that they bite."""

    def save(self, folder):
        super().save(folder)
        tensors = load_file(folder / "model.safetensors")
        for index, name in enumerate(name for name in tensors if name.endswith(("_min", "_max"))):
            tensors[name] = np.array((0.5 + index % 5 / 10) * (-1 if name.endswith("min") else 1), np.float32)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


class InputsFirst(suite.Case):
    """Qwen3-VL's experts as the published checkpoints lay them out."""

    def save(self, folder):
        super().save(folder)
        tensors = load_file(folder / "model.safetensors")
        tensors |= {name: tensor.mT.copy() for name, tensor in tensors.items() if ".experts." in name}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def model(model_type, inputs, text, vision, case=suite.Case, saved=None, published=None, without=(), **config):
    text = {key: value for key, value in (TEXT | text).items() if key not in without}
    config |= {"text_config": text, "vision_config": vision, "image_token_id": IMAGE}
    options = {"saved": saved or {}, "published": published or {}, "picture": partial(picture, inputs)}
    return case(model_type, config, "AutoModelForImageTextToText", inputs=inputs, prompts=inputs, **options)


def rope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **more}}


QWEN_TEXT = rope(1, 2, 1)
QWEN_VISION = {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "mlp_ratio": 2}
QWEN_FLAT = TEXT | {"text_config": None, "rope_theta": 100.0}
QWEN_FLAT |= {"rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 1]}}
GRID_TOWER = {"depth": 2, "hidden_size": 24, "intermediate_size": 19, "out_hidden_size": 32, "num_heads": 2}
GRID_TOWER |= {"patch_size": 2}
STRETCHED = GRID_TOWER | {"num_position_embeddings": 25}
DEEPSTACK = STRETCHED | {"depth": 3, "deepstack_visual_indexes": [1, 0]}
QWEN3_TEXT = rope(3, 2, 1) | {"head_dim": 12, "num_hidden_layers": 3}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 11}
HYBRID = rope(2, 1, 1, partial_rotary_factor=0.5) | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
}
HYBRID |= {"linear_key_head_dim": 6, "linear_value_head_dim": 5, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
SIGLIP = VISION | {"model_type": "siglip_vision_model"}
# The window is shorter than an image.
GEMMA = {"head_dim": 10, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = GEMMA | {"global_head_dim": 16, "vocab_size_per_layer_input": 67, "hidden_size_per_layer_input": 7}
POOLING = TOWER | {"hidden_size": 20, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2}
POOLING |= {"pooling_kernel_size": 2, "position_embedding_size": 9}
AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8}
PIXTRAL = TOWER | {"model_type": "pixtral", "hidden_size": 24, "num_attention_heads": 2, "patch_size": 2}
MINISTRAL = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 8}
MINISTRAL = {"rope_parameters": MINISTRAL | {"llama_4_scaling_beta": 0.3}, "max_position_embeddings": 32}
GLM = {"model_type": "glm4_moe", "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 11}
FAMILIES = {
    "llava": model("llava", llava_inputs, {}, VISION, Published),
    "idefics3": model("idefics3", idefics3_inputs, {}, VISION | {"image_size": 16}, pad_token_id=0),
    "qwen2_vl": model("qwen2_vl", qwen_inputs, QWEN_TEXT, QWEN_VISION),
    "qwen2_5_vl": model(
        "qwen2_5_vl", qwen_inputs, QWEN_TEXT, GRID_TOWER | {"window_size": 8, "fullatt_block_indexes": [1]}
    ),
    "qwen3_vl": model("qwen3_vl", qwen_inputs, QWEN3_TEXT, DEEPSTACK),
    "qwen3_vl_moe": model("qwen3_vl_moe", qwen_inputs, QWEN3_TEXT | EXPERTS, DEEPSTACK, InputsFirst),
    "qwen3_5": model("qwen3_5", qwen_inputs, HYBRID, STRETCHED, tie_word_embeddings=True),
    "qwen3_5_moe": model(
        "qwen3_5_moe",
        qwen_inputs,
        HYBRID | EXPERTS | {"shared_expert_intermediate_size": 13, "eos_token_id": None},  # It would stop at once.
        STRETCHED,
        without=["intermediate_size"],
    ),
    "gemma3": model(
        "gemma3",
        gemma3_inputs,
        GEMMA,
        SIGLIP | {"patch_size": 2, "vision_use_head": False},
        Published,
        published={"vision_config": {"image_size": 896, "patch_size": 14, "vision_use_head": False}},
        mm_tokens_per_image=4,
    ),
    "gemma4": model(
        "gemma4",
        gemma4_inputs,
        GEMMA4 | {"use_bidirectional_attention": "vision", "final_logit_softcapping": 2.0},
        POOLING | {"use_clipped_linears": True, "standardize": True},
        Bounded,
        published={"vision_config": {"use_clipped_linears": True}, "audio_config": {}},
    ),
    "mistral3": model(
        "mistral3",
        mistral3_inputs,
        MINISTRAL | {"model_type": "ministral3", "head_dim": 10},
        PIXTRAL,
        published={"text_config": {"model_type": "ministral3"}},
    ),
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
    "llava-glm4_moe": model("llava", llava_inputs, GLM, VISION),
    "qwen2_vl-flat-config": model(
        "qwen2_vl", qwen_inputs, QWEN_TEXT, QWEN_VISION, saved=QWEN_FLAT, tie_word_embeddings=True
    ),
    "qwen2_5_vl-flat-config": replace(FAMILIES["qwen2_5_vl"], saved=QWEN_FLAT),
    "qwen3_vl_moe-as-saved": model("qwen3_vl_moe", qwen_inputs, QWEN3_TEXT | EXPERTS, DEEPSTACK),
    "gemma4-causal-with-audio": model("gemma4", gemma4_inputs, GEMMA4, POOLING, audio_config=AUDIO),
    "mistral3-untied-unsaid": model(
        "mistral3",
        mistral3_inputs,
        {"model_type": "mistral"},
        PIXTRAL,
        saved={"tie_word_embeddings": None},
        tie_word_embeddings=False,
        vision_feature_layer=-2,
        multimodal_projector_bias=True,
    ),
}

family = suite.each(FAMILIES, slow=("qwen2_5_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"))
variant = suite.each(
    VARIANTS, slow=("llava-glm4_moe", "qwen2_5_vl-flat-config", "qwen3_vl_moe-as-saved", "mistral3-untied-unsaid")
)
# The penalty keeps a random model from repeating one token. transformers penalizes padding too, so it is banned.
GREEDY = {"max_new_tokens": 10, "repetition_penalty": 1.5, "suppress_tokens": [0, IMAGE]}


def test_outputs_and_gradients(family, tmp_path):
    suite.check_outputs_and_gradients(family, tmp_path)


def test_export(family, tmp_path):
    suite.check_export(family, tmp_path)


def test_greedy_tokens(family):
    suite.check_greedy_tokens(family, **GREEDY)


def as_one_row(model_type, pictures):
    """The images of a row as training lays them out, with slots to spare."""
    arrays = {name: np.concatenate([one[name] for one in pictures]) for name in pictures[0]}
    if model_type == "idefics3":
        arrays["pixel_values"] = arrays["pixel_values"][:, 0]
    elif model_type == "mistral3":
        squares = arrays["pixel_values"].reshape(-1, 3, 2, 2, 2, 3, 2, 2)
        arrays["pixel_values"] = squares.transpose(0, 2, 5, 3, 6, 1, 4, 7).reshape(-1, 12)
    return {name: np.concatenate([array, 0 * array[:4]])[None] for name, array in arrays.items()}


def test_packed_chats_with_images_stay_apart(family):
    case, _, reference, model = family
    marks = case.inputs(reference.config).keys() & {"mm_token_type_ids", "token_type_ids"}
    (tokens, first), (_, second), (_, other) = map(case.picture, range(3))
    documents = [([5, *tokens, 9, 4], first), ([8, 21, 6], {}), ([11, 30, *tokens, 12], second)]
    ids = np.array([[*(token for tokens, _ in documents for token in tokens), 0, 0]])
    segments = np.repeat([1, 2, 3, 0], [*(len(tokens) for tokens, _ in documents), 2])[None]

    def alone(tokens, images):
        text = {"input_ids": np.array([tokens])}
        return reference(**suite.tensors((marked(text, *marks) if marks else text) | images)).logits.detach()

    together, changed = (
        np.asarray(model(ids, segment_ids=segments, **as_one_row(case.model_type, [image, second])).logits)
        for image in (first, other)
    )
    np.testing.assert_allclose(together[:, :-2], np.hstack([alone(*one) for one in documents]), **suite.TOLERANCE)
    assert abs(changed - together)[segments == 1].max() > 1e-2
    np.testing.assert_allclose(changed[segments > 1], together[segments > 1], atol=1e-6, rtol=0)


def test_pixel_values_without_an_image(family):
    case, _, reference, model = family
    tokens, images = case.picture(0)
    none = {name: array[:, :0] if array.ndim == 5 else array[:0] for name, array in images.items()}
    ids = np.array([[5, 9, 8]])
    expected = reference(input_ids=torch.from_numpy(ids)).logits.detach()
    np.testing.assert_allclose(model(ids, **none).logits, expected, **suite.TOLERANCE)
    with pytest.raises(ValueError, match=r"image tokens, but the images give \[0\] features"):
        model(np.array([tokens]), **none)


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"llava", "idefics3"}))
def test_missing_keys_mean_what_they_mean_to_transformers(name):
    theirs = transformers.AutoConfig.for_model(name, vision_config={} if name == "gemma4" else None).to_dict()
    bare, full = registry.get_config(name)(), registry.get_config(name)(**theirs)
    assert bare.decoder_spec() == replace(full.decoder_spec(), padding_id=bare.decoder_spec().padding_id)
    for config, values in (bare, theirs), (bare.vision_config, theirs["vision_config"]):
        for key in (values.keys() & set(dir(config))) - {"text_config", "vision_config", "rope_parameters"}:
            if values[key] is not None and key not in ("id2label", "label2id"):
                np.testing.assert_equal(getattr(config, key), values[key], key)


def test_variants(variant, tmp_path):
    suite.check_outputs(variant)
    suite.check_export(variant, tmp_path)


@pytest.mark.slow
def test_gradients_and_tokens_of_variants(variant, tmp_path):
    suite.check_outputs_and_gradients(variant, tmp_path)
    suite.check_greedy_tokens(variant, **GREEDY)


@pytest.mark.slow
def test_a_row_alone_gives_its_tokens_in_a_batch(family):
    case, _, reference, model = family
    inputs = case.prompts(reference.config)
    last = np.s_[-12:] if case.prompts is qwen_inputs else np.s_[-1:]
    images = {name: inputs[name][-1:] for name in inputs.keys() & set(model.image_inputs)}
    images["pixel_values"] = inputs["pixel_values"][last]
    real = inputs["attention_mask"][1] == 1
    (alone,) = model.generate(inputs["input_ids"][1:, real], **images, **GREEDY)
    np.testing.assert_array_equal(alone, model.generate(**inputs, **GREEDY)[1, (~real).sum() :][: len(alone)])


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
