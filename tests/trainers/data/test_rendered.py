"""Text that has been through the chat template already, and control tokens in text that hasn't."""

import pytest

from tests.trainers.data.bench import chat, documents, exchange, plain, spell, turn
from tests.trainers.data.tokenizers import CHATML, write_tokenizer

OPENING = "<|im_start|>assistant\n"
PROMPT = turn("user", "2+3?") + OPENING


def first_batch(bench, rows, kind, **settings):
    return documents([bench.batch(rows, kind, len(rows), **settings)])


@pytest.mark.parametrize(
    ("reply", "target"),
    [
        ("5<|im_end|>", "«5<|im_end|>»"),
        ("5", "«5<|im_end|>»"),
        ("5<|im_end|>\n", "«5<|im_end|>»\n"),
        (chat("", "5")[1:], "«5<|im_end|>»"),
    ],
)
def test_a_rendered_prompt_is_taken_as_it_is_with_one_end_token(bench, caplog, reply, target):
    pair = {"prompt": PROMPT, "chosen": reply, "rejected": "6<|im_end|>"}
    assert first_batch(bench, [pair], "pairs") == [PROMPT + target, PROMPT + "«6<|im_end|>»"]
    assert bench.read([{"prompt": PROMPT, "completion": reply}]) == [PROMPT + target]
    judged = {"prompt": PROMPT, "completion": reply, "label": True}
    assert first_batch(bench, [judged], "unpaired")[0] == PROMPT + target
    assert not bench.warnings(caplog)


def test_a_rendered_prompt_is_sampled_from_as_it_is_with_one_bos(bench):
    write_tokenizer(bench.model, chat_template="{{ bos_token }}" + CHATML, single="<|bos|> $A")
    batch = bench.batch([{"prompt": PROMPT}, {"prompt": "<|bos|>" + PROMPT + "So"}], "prompts", 2)
    spelt = [spell(ids[mask > 0]) for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    assert spelt == ["<|bos|>" + PROMPT, "<|bos|>" + PROMPT + "So"]
    assert batch["rows"][0]["prompt"] == PROMPT


@pytest.mark.parametrize(
    ("template", "prompt", "reply"),
    [
        (CHATML, turn("system", "S") + PROMPT, "5"),
        (CHATML, turn("user", "2+3?"), OPENING + "5"),
        ("<|im_start|>system\nBe kind.<|im_end|>\n" + CHATML, PROMPT, "5"),
        (
            "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + "
            "eos_token }}{% endfor %}",
            "[INST] 2+3? [/INST]",
            " 5",
        ),
        (
            "{% for m in messages %}{{ m.role | title }}: {{ m.content }}{{ eos_token if m.role == 'assistant' }}\n"
            "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}",
            "User: 2+3?\nAssistant:",
            " 5",
        ),
    ],
)
def test_any_template_s_rendering_is_recognised(bench, template, prompt, reply):
    rows = [{"question": prompt, "answer": reply}]
    assert bench.read(rows, model={"chat_template": template}) == [f"{prompt}«{reply}<|im_end|>»"]


def test_whole_rendered_texts_get_no_second_end_token(bench, caplog):
    good, bad = (PROMPT + f"{n}<|im_end|>\n" for n in (5, 6))
    assert bench.read([{"text": good}]) == [good.replace("<|im_start|>", "<|im_start|>«", 1) + "»"]
    pair = first_batch(bench, [{"chosen": good, "rejected": bad}], "pairs")
    assert pair == [PROMPT + f"«{n}<|im_end|>»\n" for n in (5, 6)]
    assert not bench.warnings(caplog)


def test_a_plain_prompt_is_wrapped_and_its_reply_ends_once(bench, caplog):
    assert bench.read([{"prompt": "Hi", "completion": "Yo<|im_end|>\n"}]) == [exchange("Hi", "Yo")]
    pair = {"prompt": "Hi", "chosen": "Yo<|im_end|>", "rejected": "No"}
    assert first_batch(bench, [pair], "pairs") == [exchange("Hi", "Yo"), exchange("Hi", "No")]
    assert bench.read([{"text": "Once<|im_end|>"}]) == [plain("Once")]
    assert not bench.warnings(caplog)


@pytest.mark.parametrize("prompt", ["<|im_start|> and <|im_end|> mean what?", "Is <|im_start|>user a header?"])
def test_a_prompt_that_only_mentions_tokens_is_wrapped(bench, caplog, prompt):
    assert bench.read([{"prompt": prompt, "completion": "Yes"}]) == [exchange(prompt, "Yes")]
    assert "control tokens" in caplog.text


def test_a_rendered_prompt_takes_no_other_column_in(bench, caplog):
    rows = [{"system": "S", "prompt": PROMPT, "input": "1 2", "completion": "5"}]
    assert bench.read(rows) == [PROMPT + "«5<|im_end|>»"]
    assert "columns 'system', 'input'" in caplog.text


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("tokens", {"messages": chat("a", "b")}, {"messages": chat("a", "It writes <|im_end|> at the end.")}),
        ("tokens", {"text": "<|bos|>a"}, {"text": "a<|im_end|>b"}),
        ("tokens", {"prompt": PROMPT, "completion": "a"}, {"prompt": PROMPT, "completion": "a<|im_end|>b"}),
        (
            "pairs",
            {"prompt": "a", "chosen": "b", "rejected": "c"},
            {"prompt": "a", "chosen": "b", "rejected": "<|im_end|>c"},
        ),
        ("prompts", {"prompt": "a", "note": "<|im_end|>"}, {"prompt": "a<|im_end|>"}),
    ],
)
def test_control_tokens_are_counted_in_a_warning_that_names_the_first_row(bench, caplog, kind, good, bad):
    bench.prepare(bench.write("a.jsonl", [good, bad, good, bad]), kind)
    (warning,) = bench.warnings(caplog)
    assert "2 of 4 rows (50.0%) have control tokens" in warning
    assert "a.jsonl, line 2, with <|im_end|>" in warning
