"""transformers loads what each task type's training exports, and its own pipeline of parts gives the taught answers."""

import pytest
import soundfile
import torch
import transformers
from PIL import Image

from easydel.trainers import train
from tests.trainers import task_types
from tests.trainers.task_types import WORDS


def model_inputs(setup, export, folder):
    """For one row of each class, made by the export's own tokenizer or processor."""
    sources = [setup.source(folder, n) for n in range(2)]
    if setup.source is task_types.sentence:
        tokenizer = transformers.AutoTokenizer.from_pretrained(export)
        return tokenizer(sources, padding=True, return_token_type_ids=False, return_tensors="pt")
    if setup.source is task_types.tone:
        waves = [soundfile.read(folder / name)[0] for name in sources]
        return transformers.AutoFeatureExtractor.from_pretrained(export)(
            waves, sampling_rate=16000, return_tensors="pt"
        )
    images = [Image.open(folder / name) for name in sources]
    images = [[image] for image in images] if setup.family == "idefics3" else images
    return transformers.AutoImageProcessor.from_pretrained(export, backend="pil")(images, return_tensors="pt")


def chat_inputs(setup, tokenizer, images):
    """Each image's token is repeated, as the family's processor would do it if torchvision were installed."""
    fence = "<fake_token_around_image>"
    places = {
        "llava": ["<image>" * 4] * 2,
        "idefics3": [f"{fence}<global-img><image>{fence}"] * 2,
        "qwen2_vl": ["<image>" * 4, "<image>" * 6],
    }[setup.family]
    chats = [[{"role": "user", "content": f"{place}?"}] for place in places]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    inputs = dict(tokenizer(texts, padding=True, padding_side="left", return_token_type_ids=False, return_tensors="pt"))
    if setup.family == "qwen2_vl":
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == tokenizer.convert_tokens_to_ids("<image>")).long()
    return inputs | {name: value for name, value in images.items() if name not in ("rows", "cols")}


@pytest.mark.parametrize("setup", task_types.each(quick=["bert", "t5", "whisper", "vit", "clip", "idefics3"]))
@torch.no_grad()
def test_transformers_gives_the_taught_answers(setup, tmp_path):
    train(setup.config(tmp_path))
    export = tmp_path / "run" / "export"
    model, report = getattr(transformers, setup.auto).from_pretrained(export, output_loading_info=True)
    assert not any(report.values()), report
    inputs = model_inputs(setup, export, tmp_path)
    if setup.columns[1] == "label":
        assert tuple(model.config.id2label[index] for index in model(**inputs).logits.argmax(1).tolist()) == WORDS
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    if setup.task.startswith("zero-shot"):
        captions = tokenizer(list(WORDS), padding="max_length", max_length=16, return_tensors="pt")["input_ids"]
        assert model(input_ids=captions, **inputs).logits_per_image.argmax(1).tolist() == [0, 1]
        return
    if not model.config.is_encoder_decoder:
        inputs = chat_inputs(setup, tokenizer, inputs)
    tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False)
    replies = tokens if model.config.is_encoder_decoder else tokens[:, inputs["input_ids"].shape[1] :]
    assert tuple(tokenizer.batch_decode(replies, skip_special_tokens=True)) == WORDS
