"""Prompts equal those of transformers' own tokenizers and processors."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
import transformers
import trl
from PIL import Image

from easydel.inference.prompts import Prompts
from easydel.infra.base_module.text import Tokenizer
from tests.trainers.data.tokenizers import write_tokenizer

FOLDER = Path(trl.__file__).parent / "chat_templates"
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "clock", "description": "Tells the time.", "parameters": CITY}}]
RNG = np.random.default_rng(0)
IMAGES = [Image.fromarray(RNG.integers(0, 256, (*size, 3), np.uint8)) for size in [(50, 90), (120, 60)]]


def template(name):
    return (FOLDER / f"{name}.jinja").read_text()


def encode(folder, *args, **options):
    return Prompts(Tokenizer.from_pretrained(folder, **options)).encode(*args).prompt


def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    said = {"system": "Be brief.", "user": "What is 12 + 345? 😀", "assistant": " 357.\n\né"}
    chat = [{"role": role, "content": text} for role, text in [*said.items(), ("user", "Thanks")]]
    peer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    assert encode(name, chat).ids == peer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("qwen2_5", {}),
        ("qwen3", {"enable_thinking": False}),
        ("qwen3_coder", {}),
        ("qwen3_5_think", {}),
        ("llama3_1", {"date_string": "1 May 2025"}),
        ("mistral_medium_3_5", {"reasoning_effort": "high"}),
        ("deepseekv3", {}),
        ("deepseekv3_v5", {"thinking": True}),
        ("gptoss", {"reasoning_effort": "low"}),
    ],
)
def test_a_round_of_tools(tmp_path, name, kwargs):
    def chat(role, arguments, **reply):
        call = {"id": "a1B2c3D4e", "type": "function", "function": {"name": "clock", "arguments": arguments}}
        return [
            {"role": role, "content": "Be brief."},
            {"role": "user", "content": "Time in Tromsø?"},
            {"role": "assistant", "tool_calls": [call], "reasoning_content": "Look it up.", **reply},
            {"role": "tool", "tool_call_id": "a1B2c3D4e", "content": "noon"},
        ]

    folder = write_tokenizer(tmp_path, chat_template=template(name), single="<|bos|> $A")
    peer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    arguments = '{"city": "Tromsø"}' if "deepseek" in name else {"city": "Tromsø"}
    theirs = chat("system", arguments, content="", thinking="Look it up.")
    expected = peer.apply_chat_template(theirs, TOOLS, add_generation_prompt=True, **kwargs)["input_ids"]
    ours = encode(folder, chat("developer", '{"city":"Troms\\u00f8"}', content=None), TOOLS, kwargs)
    assert peer.decode(ours.ids) == peer.decode(expected)
    assert ours.ids == expected


def chat_with(images):
    def part(image):
        image.save(buffer := io.BytesIO(), "PNG")
        url = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    return [
        {"role": "user", "content": [*map(part, images[:1]), {"type": "text", "text": "What is it?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]},
        {"role": "user", "content": [{"type": "text", "text": "And this?"}, *map(part, images[1:])]},
    ]


def assert_same(folder, peer, count, **options):
    ours = encode(folder, chat_with(IMAGES[:count]), **options)
    theirs = peer.apply_chat_template(
        chat_with(IMAGES[:count]), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="np"
    )
    assert ours.ids == theirs["input_ids"][0].tolist()
    assert ours.inputs.keys() == theirs.keys() - {"input_ids", "attention_mask", "mm_token_type_ids"}
    for name, array in ours.inputs.items():
        assert array.shape == theirs[name].shape
        np.testing.assert_array_equal(array, theirs[name])


@pytest.mark.parametrize("count", [0, 1, 2])
def test_smolvlm(tmp_path, count):
    smaller = {"size": {"longest_edge": 1024}}
    Tokenizer.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", processor_kwargs=smaller).save_pretrained(tmp_path)
    peer = transformers.Idefics3Processor.from_pretrained(tmp_path, backend="pil")
    assert_same("HuggingFaceTB/SmolVLM-256M-Instruct", peer, count, processor_kwargs=smaller)


@pytest.mark.parametrize("count", [0, 1, 2])
@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_llava(tmp_path, start, count):
    folder = write_tokenizer(tmp_path, single="<|bos|> $A", extra_tokens=["<image>"])
    peer = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size=28, crop_size=28),
        transformers.AutoTokenizer.from_pretrained(folder),
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=start + template("llava_next"),
    )
    peer.save_pretrained(folder)
    transformers.LlavaConfig(image_token_index=260).save_pretrained(folder)
    assert_same(folder, peer, count)


def test_qwen2_vl(tmp_path):
    """Its whole processor needs torchvision. The images round to 4 by 6 and 8 by 4 patches, merged in fours."""
    folder = write_tokenizer(tmp_path, chat_template=template("qwen2_5_vl"), extra_tokens=["<|image_pad|>"])
    (peer := transformers.Qwen2VLImageProcessorPil()).save_pretrained(folder)
    config = {"model_type": "qwen2_vl", "image_token_id": 260, "vision_config": {}}
    (folder / "config.json").write_text(json.dumps(config))
    ours, expected = encode(folder, chat_with(IMAGES)), peer(IMAGES, return_tensors="np")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(chat_with(IMAGES), add_generation_prompt=True)["input_ids"]
    counts = iter([6, 8])
    assert ours.ids == [one for one in ids for _ in range(next(counts) if one == 260 else 1)]
    assert ours.inputs.keys() == expected.keys()
    for name, array in ours.inputs.items():
        np.testing.assert_array_equal(array, expected[name])
