"""A prompt that transformers has rendered is recognised as such, with each of TRL's chat templates."""

from pathlib import Path

import jinja2
import trl
from transformers import PreTrainedTokenizerFast

from easydel.trainers.data import load_tokenizer
from easydel.trainers.data.kinds.markup import Markup
from tests.trainers.data.bench import chat
from tests.trainers.data.tokenizers import write_tokenizer

CHATS = chat("2+3?"), [{"role": "system", "content": "Be brief."}, *chat("2+3?")], chat("a", "b", "c")
PLAIN = "Hi", "user stories for an assistant", "<b>Bold</b> text", "What is <|im_end|> or [/INST] for?"


def test_rendered_prompts_are_told_from_plain_ones(tmp_path):
    reference = PreTrainedTokenizerFast.from_pretrained(write_tokenizer(tmp_path))
    tried = 0
    for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja")):
        markup = Markup(load_tokenizer({"name_or_path": str(tmp_path), "chat_template": str(path)}))
        assert not any(markup.is_rendered(text, "5") for text in PLAIN), path.name
        for messages in CHATS:
            try:
                text = reference.apply_chat_template(
                    messages, chat_template=path.read_text(), add_generation_prompt=True, tokenize=False
                )
            except (jinja2.TemplateError, TypeError):
                continue
            if messages[-1]["content"] in text:  # Some templates for images render only lists of parts.
                tried += 1
                assert all(map(markup.is_rendered, (text, text.removeprefix("<|bos|>"), text + "So"))), path.name
    assert tried > 250
