"""Real chat templates, which TRL ships both as published and with `{% generation %}` tags."""

import re
from pathlib import Path

import pytest
import trl
from transformers import PreTrainedTokenizerFast

from easydel.trainers.data import load_tokenizer
from tests.trainers.data.tokenizers import write_tokenizer

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
CHAT = [
    {"role": role, "content": text}
    for role, text in zip(("user", "assistant") * 2, ("Ask one", "Reply one", "Ask two", "Reply two"), strict=True)
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "clock",
            "description": "Tells the time",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where"}},
                "required": ["city"],
            },
        },
    }
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "clock", "arguments": {"city": "Oslo"}}}
TOOL_CHAT = [
    {"role": "system", "content": "Ask nothing"},
    CHAT[0],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "clock", "tool_call_id": "abcdefghi", "content": "Ask later"},
    *CHAT[1:],
]
# Each family's end tokens, as its generation config lists them.
FAMILIES = {
    "smollm2": ["<|im_end|>"],
    "llama3": ["<|eot_id|>"],
    "llama3_1": ["<|eot_id|>", "<|eom_id|>"],
    "mistral_v3": ["</s>"],
    "mistral_medium_3_5": ["</s>"],
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "gemma3": ["<eos>"],
    "phi3": ["<|endoftext|>"],
    "olmo3_instruct": ["<|endoftext|>"],
    "deepseekv3": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    "gptoss": ["<|return|>", "<|call|>"],
    "smolvlm": ["<end_of_utterance>"],
}


def tokenizers_for(folder, name, ends):
    source = (TEMPLATES / f"{name}.jinja").read_text()
    added = sorted({*re.findall(r"<[|｜][^<>\s]+[|｜]>|<\w+_of_\w+>", source), *ends})  # noqa: RUF001
    write_tokenizer(folder, chat_template=source, extra_tokens=added, eos_token=ends[0])
    peer = PreTrainedTokenizerFast.from_pretrained(folder)
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {peer.convert_tokens_to_ids(ends)}}}')
    return load_tokenizer({"name_or_path": folder}), peer


@pytest.mark.parametrize("name", FAMILIES)
def test_text_and_replies(tmp_path, name):
    ours, peer = tokenizers_for(tmp_path, name, FAMILIES[name])
    text, spans = ours.template().render_replies(CHAT)
    # SmolVLM's template renders a string as nothing, so transformers must be given parts.
    chat = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT] if name == "smolvlm" else CHAT
    assert text == peer.apply_chat_template(chat, tokenize=False)
    assert ours.encode_prompt(CHAT[:3]) == peer.apply_chat_template(chat[:3], add_generation_prompt=True)["input_ids"]
    framed = r"\s*(<think>\s*</think>\s*|<\|channel\|>final<\|message\|>)?Reply {}<[^<>]+>"
    for (start, end), word in zip(spans, ("one", "two"), strict=True):
        assert re.fullmatch(framed.format(word), text[start:end])
    assert peer.convert_tokens_to_ids(text[start:end].partition("two")[2]) in ours.stop_ids


@pytest.mark.parametrize("name", ["llama3_1", "mistral_medium_3_5", "qwen2_5", "qwen3", "gptoss"])
def test_tool_calls(tmp_path, name):
    ours, peer = tokenizers_for(tmp_path, name, FAMILIES[name])
    text, spans = ours.template().render_replies(TOOL_CHAT, TOOLS)
    assert text == peer.apply_chat_template(TOOL_CHAT, tools=TOOLS, tokenize=False)
    call, first, second = (text[start:end] for start, end in spans)
    assert "Oslo" in call
    assert call.endswith(tuple(FAMILIES[name]))
    assert "Reply one" in first
    assert "Reply two" in second
    assert not re.search("Ask|Tells|assistant|user", call + first + second)


@pytest.mark.parametrize("name", ["smollm2", "llama3", "qwen2_5", "gemma3", "deepseekv3"])
def test_targets_equal_those_of_trl_s_tags(tmp_path, name):
    ours, peer = tokenizers_for(tmp_path, name, FAMILIES[name])
    tagged = (TEMPLATES / f"{name}_training.jinja").read_text()
    expected = peer.apply_chat_template(CHAT, chat_template=tagged, return_assistant_tokens_mask=True)
    targets = peer.decode([i for i, on in zip(expected["input_ids"], expected["assistant_masks"], strict=True) if on])
    for tokenizer in (ours, load_tokenizer({"name_or_path": tmp_path, "chat_template": tagged})):
        text, spans = tokenizer.template().render_replies(CHAT)
        # TRL also trains on the line break after a turn.
        assert "".join(text[start:end] for start, end in spans) == targets.replace("\n", "")
