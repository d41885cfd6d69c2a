"""The text, image and audio encoders, and the models that compare texts with images."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from easydel.modules import load_model
from tests.parity.models import suite
from tests.parity.models.tiny import TOWER, WHISPER, Whisper, clips, noise

TEXT = TOWER | {"vocab_size": 67, "max_position_embeddings": 16}
IMAGE = TOWER | {"image_size": 12, "patch_size": 4}


def sentence_pairs(config):
    inputs = suite.padded_text(config)
    return inputs | {"token_type_ids": (np.arange(12) > 4) * inputs["attention_mask"]}


def images(config):
    return {"pixel_values": noise(3, config.num_channels, *np.broadcast_to(config.image_size, 2))}


def captions(config):
    inputs = suite.padded_text(config)
    inputs["input_ids"][[0, 1], [11, 8]] = 66
    return inputs | images(config.vision_config)


def classifier(model_type, config, auto="Sequence", inputs=suite.padded_text):
    case = Whisper if model_type == "whisper" else suite.Case
    return case(model_type, config | {"num_labels": 3}, f"AutoModelFor{auto}Classification", inputs=inputs)


def dual(model_type, end, **config):
    text = TEXT | {"bos_token_id": 0, "eos_token_id": end}
    config |= {"text_config": text, "vision_config": IMAGE}
    return suite.Case(model_type, config, "AutoModel", "logits_per_image", captions)


FAMILIES = {
    "bert": classifier("bert", TEXT, inputs=sentence_pairs),
    "roberta": classifier("roberta", TEXT | {"max_position_embeddings": 18}),  # It reserves two.
    "distilbert": classifier(
        "distilbert", {"vocab_size": 67, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}
    ),
    "vit": classifier("vit", IMAGE, "Image", images),
    "whisper": classifier("whisper", WHISPER | {"use_weighted_layer_sum": True}, "Audio", clips),
    "clip": dual("clip", 66, projection_dim=16),
    "siglip": dual("siglip", 1),
}


def base(family, output="last_hidden_state", **config):
    return replace(FAMILIES[family], auto="AutoModel", output=output, config=FAMILIES[family].config | config)


VARIANTS = {
    "bert-base": base("bert", "pooler_output", hidden_act="gelu_new", layer_norm_eps=0.1),
    "roberta-base": replace(base("roberta"), inputs=suite.left_padded_text),
    "distilbert-base": base("distilbert", activation="relu"),
    "vit-base": base("vit", "pooler_output", image_size=[9, 12], patch_size=[4, 3], qkv_bias=False, num_channels=1),
    "whisper-last-layer": classifier("whisper", WHISPER, "Audio", clips),
    "clip-first-configs": replace(dual("clip", 2), output="text_embeds"),
}

family = suite.each(FAMILIES)
variant = suite.each(VARIANTS)


def test_outputs_and_gradients(family, tmp_path):
    suite.check_outputs_and_gradients(family, tmp_path)


def test_export(family, tmp_path):
    suite.check_export(family, tmp_path)


def test_variants(variant, tmp_path):
    suite.check_outputs(variant)
    suite.check_export(variant, tmp_path)


@pytest.mark.slow
def test_gradients_of_variants(variant, tmp_path):
    suite.check_outputs_and_gradients(variant, tmp_path)


@pytest.mark.parametrize(
    ("name", "pretrained_as", "task"),
    [
        ("bert", "AutoModelForPreTraining", "sequence-classification"),
        ("roberta", "AutoModelForMaskedLM", "sequence-classification"),
        ("distilbert", "AutoModelForMaskedLM", "sequence-classification"),
        ("vit", "AutoModel", "image-classification"),
        ("whisper", "AutoModelForSpeechSeq2Seq", "audio-classification"),
    ],
)
def test_a_pretrained_checkpoint_gets_a_new_head(name, pretrained_as, task, tmp_path, caplog):
    case = FAMILIES[name]
    replace(case, auto=pretrained_as).save(tmp_path / "pretrained")
    load_model(tmp_path / "pretrained", task, num_labels=5).save_pretrained(tmp_path / "export")
    assert "Newly initialised" in caplog.text

    ours = case.load_reference(tmp_path / "export").state_dict()
    auto = getattr(transformers, case.auto)
    theirs, report = auto.from_pretrained(tmp_path / "pretrained", num_labels=5, output_loading_info=True)
    assert all(key in caplog.text for key in report["missing_keys"])
    for key, tensor in theirs.state_dict().items():
        assert key in report["missing_keys"] or torch.equal(ours[key], tensor), key
