"""For each task type, tiny models and two-class data that only a model that reads its input can learn."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
import soundfile
from PIL import Image

from easydel.modules import load_model
from tests.models import towers
from tests.trainers import tiny
from tests.trainers.data.tokenizers import write_tokenizer

WORDS = "red", "blue"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'][0] }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}{{ '<image>' if part['type'] == 'image' else part['text'] }}{% endfor %}"
    "{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>a{% endif %}"
)
SQUARE = {"height": 8, "width": 8}
CROPPED = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 8}, "crop_size": SQUARE}
PROCESSORS = {
    "whisper": {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 1, "feature_size": 8},
    "vit": {"image_processor_type": "ViTImageProcessor", "size": SQUARE},
    "clip": CROPPED,
    "siglip": {"image_processor_type": "SiglipImageProcessor", "size": SQUARE},
    "llava": CROPPED,
    "idefics3": {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 8},
        "max_image_size": {"longest_edge": 8},
    },
    "qwen2_vl": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2, "min_pixels": 16, "max_pixels": 256},
}


def picture(folder, n):
    """Red or blue, in one of a few sizes."""
    colour = (200, n, 20) if n % 2 == 0 else (20, n, 200)
    Image.new("RGB", (8 + 4 * (n % 3), 8), colour).save(folder / f"{n}.png")
    return f"{n}.png"


def tone(folder, n):
    """Low or high."""
    pitch = (200, 5000)[n % 2] + n
    soundfile.write(folder / f"{n}.wav", 0.5 * np.sin(2 * np.pi * pitch * np.arange(12000) / 16000), 16000)
    return f"{n}.wav"


def sentence(folder, n):
    return ("rose", "sky")[n % 2] + "!" * (n % 3)


@dataclass(frozen=True)
class Setup:
    family: str
    task: str
    source: Callable  # from a folder and a row's number to its input
    columns: tuple[str, str]  # of the input and of the answer
    auto: str  # the class that loads the export in transformers
    changes: dict = field(default_factory=dict)  # to config.json
    extra: dict = field(default_factory=dict)  # columns

    def write_model(self, folder):
        names = ["<image>", "<fake_token_around_image>", "<global-img>"]
        single = None if self.columns[1] == "answer" else "<|bos|> $A <|im_end|>"
        write_tokenizer(folder, chat_template=TEMPLATE, single=single, extra_tokens=names)
        if self.family in PROCESSORS:
            (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[self.family]))
        towers.describe(folder, self.family, **{"initializer_range": 0.1} | self.changes)
        load_model(folder, from_scratch=True).save_pretrained(folder)
        return folder

    def config(self, folder, **trainer):
        """The last batch of each epoch has padding rows."""
        model = self.write_model(folder / "model")
        count = 2 if self.task.startswith("zero-shot") else 7  # no two rows of a batch may have the same caption
        rows = [dict(zip(self.columns, (self.source(folder, n), WORDS[n % 2]), strict=True)) for n in range(count)]
        settings = {"learning_rate": 1e-2, "total_batch_size": 4, "max_length": 32, "max_training_steps": 80} | trainer
        rows = [row | self.extra for row in rows]
        config = tiny.config(folder, model, rows, trainer=settings)
        config["model"]["task"] = self.task
        return config


def text_classifier(family, **changes):
    auto = "AutoModelForSequenceClassification"
    return Setup(family, "sequence-classification", sentence, ("text", "label"), auto, changes)


def matcher(family):
    auto = "AutoModelForZeroShotImageClassification"
    return Setup(family, "zero-shot-image-classification", picture, ("image", "text"), auto)


def chatter(family, task="image-text-to-text"):
    return Setup(family, task, picture, ("image", "answer"), "AutoModelForImageTextToText", extra={"question": "?"})


# The classifiers among these start from a checkpoint of another kind, and so from a new head.
SETUPS = {
    "bert": text_classifier("bert", architectures=["BertModel"]),
    "t5": Setup(
        "t5", "sequence-to-sequence", sentence, ("source", "summary"), "AutoModelForSeq2SeqLM", {"dropout_rate": 0}
    ),
    "whisper": Setup("whisper", "speech-sequence-to-sequence", tone, ("audio", "text"), "AutoModelForSpeechSeq2Seq"),
    "whisper-classifier": Setup(
        "whisper", "audio-classification", tone, ("audio", "label"), "AutoModelForAudioClassification"
    ),
    "vit": Setup(
        "vit",
        "image-classification",
        picture,
        ("image", "label"),
        "AutoModelForImageClassification",
        {"architectures": ["ViTModel"]},
    ),
    "clip": matcher("clip"),
    "idefics3": chatter("idefics3"),
    "roberta": text_classifier("roberta"),
    "distilbert": text_classifier("distilbert"),
    "siglip": matcher("siglip"),
    "llava": chatter("llava"),
    "qwen2_vl": chatter("qwen2_vl", "vision-language-model"),
}


def each(quick):
    """Every setup as a test's parameter; those whose names are not in `quick` are slow."""
    return [
        pytest.param(setup, id=name, marks=() if name in quick else pytest.mark.slow) for name, setup in SETUPS.items()
    ]
