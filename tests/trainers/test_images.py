"""Models with images, from a config to an export that the engine runs."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from easydel.inference import SamplingParams, eSurge
from easydel.modules import load_model
from easydel.modules.vision_language import VisionLanguageModel
from easydel.trainers import export, train
from tests.models import towers
from tests.models.test_carried import assert_holds, with_tensors
from tests.trainers import task_types, tiny
from tests.trainers.data.tokenizers import write_tokenizer

PROCESSORS = {
    "qwen3_vl": task_types.PROCESSORS["qwen2_vl"],
    "gemma3": {"image_processor_type": "Gemma3ImageProcessor", "size": task_types.SQUARE},
    "gemma4": {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70}
    | {"patch_size": 2, "pooling_kernel_size": 1},
    "mistral3": {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 16}},
}
AUDIO = {"model.audio_tower.output_proj.weight": np.arange(6, dtype=np.float16).reshape(2, 3)}


def write_model(folder, family):
    template = task_types.TEMPLATE.replace("<image>", "[IMG_BREAK]" if family == "gemma3" else "<image>")
    write_tokenizer(folder, chat_template=template, extra_tokens=["<image>", "[IMG_BREAK]", "[IMG_END]"])
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[family]))
    load_model(towers.describe(folder, family, initializer_range=0.1), from_scratch=True).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=pytest.mark.heavy if name == "qwen3_vl" else pytest.mark.slow) for name in PROCESSORS],
)
def test_packed_chats_teach_what_the_engine_then_says(family, tmp_path):
    rows = [
        {"image": task_types.picture(tmp_path, n), "question": "?", "answer": task_types.WORDS[n % 2]} for n in range(8)
    ]
    length = 180 if family == "gemma4" else 64
    trainer = {"learning_rate": 1e-2, "total_batch_size": 4, "max_length": length}
    trainer |= {"max_training_steps": None, "num_train_epochs": 120}
    run = train(tiny.config(tmp_path, write_model(tmp_path / "model", family), rows, trainer=trainer)).folder
    assert tiny.metrics(run)[-1]["step"] == 120  # The four rows of one step hold all eight.
    parts = [
        [{"type": "image", "image": Image.open(tmp_path / row["image"])}, {"type": "text", "text": "?"}] for row in rows
    ]
    engine = eSurge(run / "export", max_model_len=96, max_num_seqs=1, precompile=False)
    results = engine.chat([[{"role": "user", "content": one}] for one in parts[:2]], SamplingParams(temperature=0))
    assert tuple(result.outputs[0].text for result in results) == task_types.WORDS


@pytest.mark.parametrize(
    "lora", [pytest.param(None, marks=pytest.mark.heavy), pytest.param({"rank": 2}, marks=pytest.mark.slow)]
)
def test_text_leaves_the_towers_as_they_were_through_a_resume(lora, tmp_path, monkeypatch):
    model = with_tensors(write_model(tmp_path / "model", "gemma4"), AUDIO)
    rows = [*tiny.chats(6), {"text": "Plain text."}]
    config = tiny.config(tmp_path, model, rows, trainer={"weight_decay": 0.5, "max_training_steps": 4, "lora": lora})

    monkeypatch.setattr(VisionLanguageModel, "with_features", lambda *args: pytest.fail("the tower ran"))
    tiny.stopped(config, 1)
    run = train(config).folder
    before = load_file(model / "model.safetensors")
    untouched = {name: tensor for name, tensor in before.items() if "language_model" not in name}
    for folder in run / "export", export(run, tmp_path / "again"):
        after = assert_holds(folder, untouched)
        assert after.keys() == before.keys() > untouched.keys() > AUDIO.keys()
        assert all((after[name] != before[name]).any() for name in before.keys() - untouched.keys() if "_proj" in name)
