"""Batches equal what transformers' own tokenizers and processors give, for published models."""

import json
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from PIL import Image

from easydel.infra.elarge_model import resolve_config
from easydel.trainers.data import load_tokenizer, prepare_data
from tests.trainers.data.tokenizers import write_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 90, 3), np.uint8))
VISION_CHAT = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]},
]
PARTS_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for p in m.content %}{{ 'TOKEN' if p.type == 'image' else p.text }}"
    "{% endfor %}<|im_end|>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


@pytest.fixture
def first_batch(tmp_path):
    def first_batch(name, kind, rows, **model):
        mixture = {"informs": [{"data_files": rows}], "cache_dir": str(tmp_path / "cache"), "pack_tokens": False}
        trainer = {"shuffle_train_dataset": False}
        cfg = resolve_config({"model": {"name_or_path": str(name), **model}, "mixture": mixture, "trainer": trainer})
        tokenizer = load_tokenizer(cfg["model"], cfg["loader"])
        tokenizer.save_pretrained(tmp_path / "saved")
        return prepare_data(cfg, tokenizer, kind, tokenizer.model_config).train.batches(0, len(rows))[0]

    return first_batch


def real(batch, row=0):
    return batch["input_ids"][row][batch.get("segment_ids", batch.get("attention_mask"))[row] > 0].tolist()


def targets(batch, row=0):
    return batch["targets"][row][batch["targets"][row] != -100].tolist()


def test_smollm2_chats(first_batch, tmp_path):
    texts = "What is 12 + 345? 😀", " 357.\n\nDone é", "Thanks", "Welcome"
    chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, texts, strict=True)]
    batch = first_batch(SMOLLM, "tokens", [{"messages": chat}])
    for peer in map(transformers.PreTrainedTokenizerFast.from_pretrained, (SMOLLM, tmp_path / "saved")):
        assert real(batch) == peer.apply_chat_template(chat)["input_ids"]
    # The line break of the header and the reply's leading space are one token.
    assert peer.decode(targets(batch)).lstrip("\n") == f"{texts[1]}<|im_end|>Welcome<|im_end|>"


def test_gpt2_has_no_template_and_names_no_special_token(first_batch):
    batch = first_batch("distilbert/distilgpt2", "tokens", [{"prompt": "The sky is", "completion": " blue."}])
    peer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    assert real(batch) == peer("The sky is blue.<|endoftext|>")["input_ids"]
    assert peer.decode(targets(batch)) == " blue.<|endoftext|>"


def test_distilbert_has_only_a_vocabulary(first_batch):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    rows = [{"text": "A Fine film, café!", "label": "positive"}, {"text": "dull " * 600, "label": "negative"}]
    batch = first_batch(name, "labelled", rows)
    expected = transformers.AutoTokenizer.from_pretrained(name)(
        [r["text"] for r in rows], padding=True, truncation=True
    )
    assert batch["input_ids"].tolist() == expected["input_ids"]
    assert batch["attention_mask"].tolist() == expected["attention_mask"]
    assert batch["labels"].tolist() == [1, 0]


def test_t5(first_batch):
    batch = first_batch("google/flan-t5-small", "seq2seq", [{"question": "Say hello", "answer": "Hello there"}])
    expected = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")(
        "Say hello", text_target="Hello there"
    )
    assert real(batch) == expected["input_ids"]
    assert batch["labels"][batch["labels"] != -100].tolist() == expected["labels"]


def test_vit(first_batch):
    batch = first_batch("google/vit-base-patch16-224", "labelled", [{"image": IMAGE, "label": 3}])
    peer = transformers.AutoImageProcessor.from_pretrained("google/vit-base-patch16-224", backend="pil")
    np.testing.assert_array_equal(batch["pixel_values"], peer(IMAGE, return_tensors="np")["pixel_values"])


def test_whisper(first_batch):
    wave = np.random.default_rng(0).normal(0, 0.1, 16000).astype(np.float32)
    row = {"audio": {"array": wave, "sampling_rate": 16000}, "text": "Guten Tag", "language": "de"}
    batch = first_batch("openai/whisper-tiny", "seq2seq", [row])
    peer = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny", language="de", task="transcribe")
    expected = peer(audio=wave, text="Guten Tag", sampling_rate=16000)
    np.testing.assert_array_equal(batch["input_features"], expected["input_features"])
    assert batch["labels"][batch["labels"] != -100].tolist() == list(expected["labels"])[1:]


def assert_same_inputs(batch, peer, names):
    expected = peer(text=peer.apply_chat_template(VISION_CHAT), images=[IMAGE], return_tensors="np")
    assert real(batch) == expected["input_ids"][0].tolist()
    for name in names:
        np.testing.assert_array_equal(batch[name].ravel(), expected[name].ravel())
    assert peer.tokenizer.decode(targets(batch)).strip() == "Noise." + peer.tokenizer.eos_token


@pytest.mark.parametrize("changes", [{"size": {"longest_edge": 1024}}, {"do_image_splitting": False}])
def test_smolvlm(first_batch, tmp_path, changes):
    rows = [{"images": [IMAGE], "messages": VISION_CHAT}]
    batch = first_batch("HuggingFaceTB/SmolVLM-256M-Instruct", "vision_chat", rows, processor_kwargs=changes)
    peer = transformers.Idefics3Processor.from_pretrained(tmp_path / "saved", backend="pil")
    assert_same_inputs(batch, peer, ["pixel_values", "pixel_attention_mask"])


def test_llava(first_batch, tmp_path):
    template = PARTS_TEMPLATE.replace("TOKEN", "<image>")
    folder = write_tokenizer(tmp_path / "model", single="<|bos|> $A", extra_tokens=["<image>"])
    peer = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size=28, crop_size=28),
        transformers.AutoTokenizer.from_pretrained(folder),
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    )
    peer.save_pretrained(folder)
    transformers.LlavaConfig(image_token_index=260).save_pretrained(folder)
    assert_same_inputs(
        first_batch(folder, "vision_chat", [{"image": IMAGE, "messages": VISION_CHAT}]), peer, ["pixel_values"]
    )


def test_qwen2_vl(first_batch, tmp_path):
    """Its whole processor needs torchvision, for video; 50 by 90 pixels round to 4 by 6 patches, merged in fours."""
    template = PARTS_TEMPLATE.replace("TOKEN", "<|image_pad|>")
    folder = write_tokenizer(tmp_path / "model", chat_template=template, extra_tokens=["<|image_pad|>"])
    peer = transformers.Qwen2VLImageProcessorPil()
    peer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen2_vl", "image_token_id": 260}))
    rows = [{"image": IMAGE, "messages": VISION_CHAT}, {"question": "No image?", "answer": "None."}]
    batch = first_batch(folder, "vision_chat", rows)
    assert batch["image_grid_thw"].tolist() == [[[1, 4, 6]], [[0, 0, 0]]]
    assert (batch["input_ids"] == 260).sum(axis=1).tolist() == [6, 0]
    np.testing.assert_array_equal(batch["pixel_values"][0], peer(IMAGE, return_tensors="np")["pixel_values"])


@pytest.mark.parametrize(
    ("changes", "grid"),
    [({"max_pixels": 1600}, [1, 2, 2]), ({"size": {"shortest_edge": 784, "longest_edge": 1600}}, [1, 4, 6])],
)
def test_qwens_limits_on_pixels(first_batch, tmp_path, caplog, changes, grid):
    """Qwen2.5-VL's releases give both limits, and then transformers ignores `size`."""
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 784, "max_pixels": 12845056}
    config = {"model_type": "qwen2_5_vl", "image_token_id": 260}
    folder = write_model(tmp_path, "qwen2_5_vl", ["<|image_pad|>"], processor, **config)
    batch = first_batch(folder, "vision_chat", ROWS, processor_kwargs=changes)
    exported = transformers.AutoImageProcessor.from_pretrained(tmp_path / "saved", backend="pil")
    assert batch["image_grid_thw"][0].tolist() == exported(IMAGE)["image_grid_thw"].tolist() == [grid]
    assert ("override size" in caplog.text) == ("size" in changes)


def real_template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def write_model(folder, template, tokens, processor, **config):
    """`tokens` get the ids from 260 on. `processor` is spelt as in the family's releases."""
    write_tokenizer(folder, chat_template=real_template(template), extra_tokens=tokens)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


INSTRUCTED = [{"role": "system", "content": "Be brief."}, VISION_CHAT[0], {"role": "assistant", "content": "Noise."}]
ROWS = [{"image": IMAGE, "messages": INSTRUCTED}]


def assert_same_ids(batch, text, tokenizer):
    assert real(batch) == tokenizer(text, add_special_tokens=False)["input_ids"]
    assert "Noise." in tokenizer.decode(targets(batch)) and "What" not in tokenizer.decode(targets(batch))


@pytest.mark.parametrize(
    ("family", "template"), [("qwen2_5_vl", "qwen2_5_vl"), ("qwen3_vl_moe", "qwen3_vl"), ("qwen3_5", "qwen3_5_think")]
)
def test_later_qwens(first_batch, tmp_path, family, template):
    size = {"longest_edge": 16777216, "shortest_edge": 65536}
    processor = {"image_processor_type": "Qwen2VLImageProcessorFast", "size": size, "patch_size": 16, "merge_size": 2}
    folder = write_model(tmp_path, template, ["<|image_pad|>"], processor, model_type=family, image_token_id=260)
    batch, tokenizer = (
        first_batch(folder, "vision_chat", ROWS),
        transformers.PreTrainedTokenizerFast.from_pretrained(folder),
    )
    expected = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=16)(IMAGE, return_tensors="np")
    for name in "pixel_values", "image_grid_thw":
        np.testing.assert_array_equal(batch[name][0], expected[name])
    text = tokenizer.apply_chat_template(INSTRUCTED, tokenize=False)
    assert_same_ids(
        batch, text.replace("<|image_pad|>", "<|image_pad|>" * (len(expected["pixel_values"]) // 4)), tokenizer
    )


@pytest.mark.parametrize("changes", [{}, {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}])
def test_gemma3(first_batch, tmp_path, changes):
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    processor = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}}
    processor |= {"do_pan_and_scan": None, "pan_and_scan_max_num_crops": None}
    ids = {f"{name}_index": 260 + index for index, name in enumerate(tokens)}
    names = [*tokens.values(), "<end_of_turn>"]
    folder = write_model(tmp_path, "gemma3", names, processor, model_type="gemma3", mm_tokens_per_image=4, **ids)
    batch = first_batch(folder, "vision_chat", ROWS, processor_kwargs=changes)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=tokens)
    images = transformers.Gemma3ImageProcessorPil(size=processor["size"])
    peer = transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)
    expected = peer(text=tokenizer.apply_chat_template(INSTRUCTED, tokenize=False), images=[IMAGE], **changes)
    assert real(batch) == list(expected["input_ids"][0]) and len(expected["pixel_values"]) == (3 if changes else 1)
    np.testing.assert_array_equal(batch["pixel_values"][0], expected["pixel_values"])


@pytest.mark.parametrize("template", ["gemma4", "gemma4_v10"])
def test_gemma4(first_batch, tmp_path, template):
    """Its whole processor needs torchvision, for video, so its parts are called."""
    tokens = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    processor = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70}
    ids = {f"{name}_id": 260 + index for index, name in enumerate(tokens)}
    folder = write_model(tmp_path, template, [*tokens.values(), "<turn|>"], processor, model_type="gemma4", **ids)
    batch, tokenizer = (
        first_batch(folder, "vision_chat", ROWS),
        transformers.PreTrainedTokenizerFast.from_pretrained(folder),
    )
    expected = transformers.Gemma4ImageProcessorPil(max_soft_tokens=70)([IMAGE], return_tensors="np")
    for name in "pixel_values", "image_position_ids":
        np.testing.assert_array_equal(batch[name][0], expected[name])
    place = transformers.Gemma4Processor.replace_image_token(SimpleNamespace(**tokens), expected, 0)
    assert_same_ids(
        batch, tokenizer.apply_chat_template(INSTRUCTED, tokenize=False).replace("<|image|>", place), tokenizer
    )


def test_mistral3(first_batch, tmp_path):
    """Its whole processor needs torchvision too; 50 by 90 pixels round up to 2 by 4 squares of 28."""
    processor = {"image_processor_type": "PixtralImageProcessorFast", "patch_size": 14, "size": {"longest_edge": 1540}}
    config = {"model_type": "mistral3", "image_token_index": 260, "vision_config": {"patch_size": 14}}
    folder = write_model(tmp_path, "mistral_medium_3_5", ["[IMG]", "[IMG_BREAK]", "[IMG_END]"], processor, **config)
    batch, tokenizer = (
        first_batch(folder, "vision_chat", ROWS),
        transformers.PreTrainedTokenizerFast.from_pretrained(folder),
    )
    peer = transformers.PixtralImageProcessorPil(size=processor["size"])
    expected = peer([IMAGE], patch_size=28, return_tensors="pt")
    place = "[IMG][IMG][IMG][IMG][IMG_BREAK][IMG][IMG][IMG][IMG][IMG_END]"
    assert_same_ids(batch, tokenizer.apply_chat_template(INSTRUCTED, tokenize=False).replace("[IMG]", place), tokenizer)
    assert batch["image_sizes"].tolist() == [expected["image_sizes"].tolist()] == [[[56, 112]]]
    patches = expected["pixel_values"][0].unfold(1, 14, 14).unfold(2, 14, 14).permute(1, 2, 0, 3, 4).flatten(2)
    squares = [patches[r : r + 2, c : c + 2].flatten(0, 1) for r in range(0, 4, 2) for c in range(0, 8, 2)]
    np.testing.assert_array_equal(batch["pixel_values"][0], np.concatenate(squares))
