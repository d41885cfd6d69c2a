"""Published checkpoints give transformers' answers, loaded by `build_model` with no task named."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from easydel.infra.elarge_model import build_model
from tests.parity.models.suite import tensors

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def load(name, auto):
    ours = build_model({"model": {"name_or_path": name}, "loader": {"dtype": "fp32"}})
    theirs = getattr(transformers, auto).from_pretrained(name, dtype=torch.float32)
    assert type(ours).__name__ == type(theirs).__name__
    return ours, theirs


def assert_same_logits(ours, theirs, inputs, tolerance=1e-4):
    expected = theirs(**tensors(inputs)).logits.numpy()
    np.testing.assert_allclose(ours(**inputs).logits, expected, rtol=0, atol=tolerance)


def red_disc():
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).ellipse((80, 40, 240, 200), "red")
    return image


def test_distilbert():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    ours, theirs = load(name, "AutoModelForSequenceClassification")
    texts = ["A warm, funny and quite wonderful film.", "Dull."]
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="np"))
    assert_same_logits(ours, theirs, inputs)
    assert [ours.config.id2label[str(index)] for index in ours(**inputs).logits.argmax(1)] == ["POSITIVE", "NEGATIVE"]


def test_vit():
    name = "google/vit-base-patch16-224"
    ours, theirs = load(name, "AutoModelForImageClassification")
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    assert_same_logits(ours, theirs, dict(processor(red_disc(), return_tensors="np")))


def test_flan_t5():
    name = "google/flan-t5-small"
    ours, theirs = load(name, "AutoModelForSeq2SeqLM")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["Translate English to German: The house is wonderful and the garden is small.", "Is snow cold?"]
    inputs = dict(tokenizer(texts, padding=True, return_tensors="np"))
    expected = theirs.generate(**tensors(inputs), max_new_tokens=16).numpy()
    np.testing.assert_array_equal(ours.generate(**inputs, max_new_tokens=16), expected)
    assert_same_logits(ours, theirs, inputs | {"decoder_input_ids": expected})


def test_whisper():
    name = "openai/whisper-tiny"
    ours, theirs = load(name, "AutoModelForSpeechSeq2Seq")
    time = np.arange(32000) / 16000
    wave = 0.3 * np.sin(2 * np.pi * (200 + 100 * time) * time) * (np.sin(2 * np.pi * 3 * time) > 0)
    inputs = dict(
        transformers.AutoFeatureExtractor.from_pretrained(name)(wave, sampling_rate=16000, return_tensors="np")
    )
    expected = theirs.generate(**tensors(inputs), max_new_tokens=12).numpy()
    np.testing.assert_array_equal(ours.generate(**inputs, max_new_tokens=12), expected)
    assert_same_logits(ours, theirs, inputs | {"decoder_input_ids": np.array([[50258, 50259, 50359, 50363, 2425]])})


@pytest.mark.slow
def test_smolvlm():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    ours, theirs = load(name, "AutoModelForImageTextToText")
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil", do_image_splitting=False)
    tokenizer, fence = transformers.AutoTokenizer.from_pretrained(name), "<fake_token_around_image>"
    image = f"{fence}<global-img>{'<image>' * 64}{fence}"
    text = f"<|im_start|>User:{image}What colour is the circle?<end_of_utterance>\nAssistant:"
    inputs = {**tokenizer([text], return_tensors="np"), **processor([[red_disc()]], return_tensors="np")}
    tokens = ours.generate(**inputs, max_new_tokens=10)
    np.testing.assert_array_equal(tokens, theirs.generate(**tensors(inputs), max_new_tokens=10, do_sample=False))
    assert "red" in tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :]).lower()
    assert_same_logits(ours, theirs, inputs, 1e-3)  # The bound for SmolLM2, which is its decoder.
