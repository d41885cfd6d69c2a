"""Batches equal what transformers' own tokenizers and processors give, for published models."""

import json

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
