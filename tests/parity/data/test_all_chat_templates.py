"""Every chat template that TRL ships, on every kind of chat: transformers' text, and exactly the replies as targets."""

import json
import re
from pathlib import Path

import pytest
import trl
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from easydel.infra.base_module.text.template import ChatTemplate, TemplateOptions

FOLDER = Path(trl.__file__).parent / "chat_templates"
DOCS = Path(__file__).parents[3] / "docs" / "chats.md"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
PEER = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), bos_token="<BOS>", eos_token="<EOS>")
TOKEN = r"<[|｜][^<>\s'\"]+>|<[^<>\s'\"]+\|>|<\w+_of_\w+>|</?think>|\[/?[A-Z_]+\]|</s>|</?assistant>"  # noqa: RUF001
END = re.compile(
    r"(<EOS>|</s>|</assistant>|<turn\|>|<\|tool_response>|<end_of_\w+>|<.end▁of▁sentence.>|"
    r"<\|(im_end|end|eot|eot_id|return|call|user|observation|END_OF_TURN_TOKEN|content_model_end_sampling)\|>)\Z"
)
# What a model writes around its words, by its template's rules: after the prompt, it must be learnt too.
OWN_MARKUP = re.compile(
    r"\s|</?think>|\[/?THINK\]|<\|channel>thought|<channel\|>|<\|END_RESPONSE\|>|<\|channel\|>(final|analysis)|"
    r"<\|message\|>|to=(user|self)|<\|content_(text|thinking)\|>|<\|end_message\|>(<\|message_model\|>)?|"
    r"<\|(end|eom)\|><\|start\|>assistant"
)


def said(*texts):
    """Ask... is a user's, Say... the assistant's, and Why... its reasoning."""
    return [{"role": "user" if text.startswith("Ask") else "assistant", "content": text} for text in texts]


SYSTEM = {"role": "system", "content": "Ask0"}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Ask8"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "clock", "description": "Ask9", "parameters": CITY}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "clock", "arguments": {"city": "Say3"}}}
RESULT = {"role": "tool", "name": "clock", "tool_call_id": "abcdefghi", "content": "Ask5"}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
CHATS = {
    "plain": said("Ask1", "Say1", "Ask2", "Say2"),
    "system": [SYSTEM, *said("Ask1", "Say1")],
    "tools": [*said("Ask1"), CALLING, RESULT, *said("Say1")],
    "null content": [*said("Ask1"), CALLING | {"content": None}, RESULT, *said("Say1")],
    "reasoning": said("Ask1", "Say1", "Ask2", "<think>\nWhy2\n</think>\n\nSay2"),
    "reasoning field": [*said("Ask1"), {"role": "assistant", "content": "Say1", "reasoning_content": "Why1"}],
    "assistant first": said("Say1", "Ask1", "Say2"),
    "assistant after system": [SYSTEM, *said("Say1", "Ask1", "Say2")],
}


def load(name, **options):
    """Only EOS is declared to end a reply, so each template's own end token has to be found."""
    source = (FOLDER / f"{name}.jinja").read_text()
    added = {*re.findall(TOKEN, source), "<BOS>", "<EOS>"}
    return ChatTemplate(source, PEER.special_tokens_map, added, ["<EOS>"], TemplateOptions(**options))


def their_text(source, messages, tools):
    """None if transformers refuses. Some templates for images render a string as nothing, and must be given parts."""
    parts = [m | {"content": [{"type": "text", "text": m["content"] or ""}]} for m in messages]
    reads_strings = "Ask1" in (their_rendering(source, CHATS["plain"], None) or "")
    return their_rendering(source, messages if reads_strings else parts, tools)


def their_rendering(source, messages, tools):
    try:
        return PEER.apply_chat_template(messages, tools, chat_template=source, tokenize=False)
    except Exception:
        return None


def leaves_calls_out(name):
    """Whether the docs list the template as an exception. A name there stands for its _training variant too."""
    section = DOCS.read_text().partition("## Exceptions")[2].partition("\n## ")[0]
    return f"`{name.removesuffix('_training')}`" in section


@pytest.mark.parametrize("name", NAMES)
def test_text_and_targets(name, caplog):
    template, refused = load(name), set()
    for kind, messages in CHATS.items():
        tools = TOOLS if RESULT in messages else None
        if (theirs := their_text(template.source, messages, tools)) is None:
            continue
        try:
            text, spans = template.render_replies(messages, tools)
        except ValueError as error:
            refused.add((kind, str(error).partition(" (")[0], "Say3" in theirs))
            continue

        targets = [text[start:end] for start, end in spans]
        replies = [message for message in messages if message["role"] == "assistant"]
        for reply, target in zip(replies, targets, strict=True):
            assert END.search(target), (kind, target)
            words = OWN_MARKUP.sub("", END.sub("", target))
            if "tool_calls" in reply:
                assert re.search("clock.*Say3", words), (kind, target)
                assert not re.search("Ask|None|assistant|Say1", words), (kind, target)
            else:
                thought = reply.get("reasoning_content", "") if "Why" in text else ""
                assert words == thought + OWN_MARKUP.sub("", reply["content"]), (kind, target)
        if kind == "reasoning field" and "</think>" in template.source:
            assert "Why1" in targets[-1]

        # We differ only to end an open reply, to keep reasoning, or where null content costs a turn its end.
        if "Why" in text and "Why" not in theirs:
            assert OWN_MARKUP.sub("", re.sub(r"Why\d", "", text)) == OWN_MARKUP.sub("", theirs), kind
        elif (name, kind) != ("lfm2_2_5_vl_v2", "null content"):
            assert text == theirs + ("<|user|>" if name.startswith("glm") and "training" not in name else ""), kind

    assert {(kind in ("tools", "null content"), *rest) for kind, *rest in refused} == (
        {(True, "the chat template leaves out a tool call", False)} if leaves_calls_out(name) else set()
    )


def test_variables_reach_the_template():
    text, _ = (
        load("gptoss", kwargs={"reasoning_effort": "low"})
        .with_kwargs({"reasoning_effort": "high"})
        .render_replies(CHATS["plain"])
    )
    source = load("gptoss").source
    assert "Reasoning: high" in text
    assert text == PEER.apply_chat_template(
        CHATS["plain"], chat_template=source, tokenize=False, reasoning_effort="high"
    )


def test_the_last_reply_is_as_in_trl_s_own_variant():
    messages = said("Ask1", "<think>\nWhy1\n</think>\n\nSay1")
    ours, theirs = (
        load(name).render_replies(messages) for name in ("deepseek_r1_distill", "deepseek_r1_distill_training")
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("name", "kind", "released"),
    json.loads((Path(__file__).parent / "released_chats.json").read_text()),
)
def test_edition_1_gives_what_the_release_gave(name, kind, released):
    text, spans = load(name, rules=1).render_replies(CHATS[kind], TOOLS if RESULT in CHATS[kind] else None)
    assert [text, [list(span) for span in spans]] == released
