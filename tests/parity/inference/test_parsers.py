"""transformers writes a reply through each real template that TRL ships, and the parser reads it back."""

import json
import re
from pathlib import Path

import pytest
import trl
from transformers.utils.chat_template_utils import render_jinja_template

from easydel.inference.parsers import Content, Reasoning, ReplyFormat, ToolCall
from easydel.infra.base_module.text.template import shared_length

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
FAMILIES = {
    "hermes": r"qwen2_5(_base|_v2)?|qwen3(_v2|_vl|_(instruct|thinking)_2507.*)?",
    "qwen_xml": r"qwen3_(\d|coder).*|nemotron_3.*",
    "llama3": r"llama3_[12]",
    "mistral": r"mistral_(large|medium).*",
    "deepseek": r"deepseekv3.*|deepseek_r1.*",
    "harmony": r"gptoss",
}
FORMATS = {name: form for name in NAMES for form, pattern in FAMILIES.items() if re.fullmatch(pattern, name)}
STOP = re.compile(r"<EOS>|<.end▁of▁sentence.>|<\|(im_end|eot_id|return|call)\|>")
TYPES = {"text": "string", "zip": "string", "days": "integer", "exact": "boolean", "hours": "array", "where": "object"}
ARGUMENTS = {"text": 'é "a"\n\\ {<b>', "zip": "150", "days": 3, "exact": True, "hours": [1.5], "where": {"x": None}}
PROPERTIES = {key: {"type": kind, "description": "A value."} for key, kind in TYPES.items()}
FUNCTION = {"name": "get_weather", "description": "Looks.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
USER = {"role": "user", "content": "Weather?"}


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def render(name, chat, prompt):
    """As `apply_chat_template`, which would remove the null content that some templates need."""
    options = {"chat_template": source_of(name), "bos_token": "<BOS>", "eos_token": "<EOS>"}
    return render_jinja_template([chat], TOOLS, add_generation_prompt=prompt, **options)[0][0]


def read_back(name, message):
    """What the template wrote of `message`, and the reasoning, content and calls that are parsed from it."""
    prompt, whole = render(name, [USER], True), render(name, [USER, {"role": "assistant", **message}], False)
    # Some write a past turn without the prompt's <think>.
    prompt = prompt[: shared_length(prompt, whole)].removesuffix("<")
    reply = STOP.split(whole[len(prompt) :])[0]
    parser = ReplyFormat(source_of(name)).parser(prompt, TOOLS)
    pieces = [piece for character in reply for piece in parser.feed(character)] + parser.finish()
    reasoning, content = ("".join(p.text for p in pieces if isinstance(p, kind)) for kind in (Reasoning, Content))
    return reply, reasoning, content, [(p.name, json.loads(p.arguments)) for p in pieces if isinstance(p, ToolCall)]


def test_every_family_has_templates():
    assert set(FORMATS.values()) == set(FAMILIES)


@pytest.mark.parametrize("name", FORMATS)
def test_calls(name):
    form = FORMATS[name]
    assert ReplyFormat(source_of(name)).name == form
    wanted = [ARGUMENTS] if form in ("llama3", "harmony") else [ARGUMENTS, {}]  # Those two write one call a turn.
    spell = json.dumps if form == "deepseek" else dict
    calls = [{"type": "function", "function": {"name": "get_weather", "arguments": spell(one)}} for one in wanted]
    message = {"content": "On it.", "reasoning_content": "Hm.\nSo.", "tool_calls": calls}
    if form == "harmony":
        message = {"thinking": "Hm.\nSo.", "tool_calls": calls}
    elif "message['content'] is not none" in source_of(name) and form == "deepseek":
        message["content"] = None  # Otherwise these leave the calls out.
    reply, reasoning, content, found = read_back(name, message)
    assert found == [("get_weather", one) for one in wanted]
    assert reasoning == ("Hm.\nSo." if "Hm." in reply else "")
    assert content == ("On it." if "On it." in reply else "")


@pytest.mark.parametrize("name", FORMATS)
def test_words(name):
    words = "It is <5 °C [cold].\n\n{Wrap up.}"
    reply, *parsed = read_back(name, {"content": words, "reasoning_content": "Hm.", "thinking": "Hm."})
    assert parsed == ["Hm." if "Hm." in reply else "", words, []]
    assert "Hm." in reply or name not in ("qwen3", "qwen3_5_think", "mistral_medium_3_5", "gptoss")
