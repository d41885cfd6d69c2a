"""Samples of several turns, in which the model calls Python functions."""

import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from easydel.inference import CompletionOutput
from easydel.infra.base_module.text import Tokenizer
from easydel.infra.elarge_model import load_settings
from easydel.trainers import train
from easydel.trainers.methods.rl.batches import Layout
from easydel.trainers.methods.rl.episodes import Episodes
from easydel.trainers.methods.rl.tools import Tools
from easydel.trainers.methods.writing import Writer
from tests.trainers import tiny
from tests.trainers.data.tokenizers import CHATML, EOS, write_tokenizer

# Qwen2.5's layout, with the tools listed by name alone.
HERMES = (
    "{% if tools %}<|im_start|>system\n{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def half(x: int) -> int:
    """Halves a number.

    Args:
        x: An even number.
    """
    if x % 2:
        raise ValueError(f"{x} is odd")
    return x // 2


async def echo(text: str) -> str:
    """Says it back.

    Args:
        text: What to say.
    """
    return text or 1 / 0


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def tokenizer_in(folder, template=HERMES):
    return Tokenizer.from_pretrained(str(write_tokenizer(folder, chat_template=template)))


def play(tmp_path, monkeypatch, *turns, **keys):
    """Two samples that say `turns`, whatever they are asked."""

    def replies(self, model, asked, key, **_):
        ids = [*script.pop(0).encode(), EOS]
        return [
            CompletionOutput(0, token_ids=ids[:limit], finish_reason="length" if len(ids) > limit else "stop")
            for _, limit in asked
        ]

    script, tokenizer = list(turns), tokenizer_in(tmp_path)
    monkeypatch.setattr(Writer, "replies", replies)
    keys = {
        "trainer_type": "grpo",
        "reward_funcs": ["exact_match"],
        "num_return_sequences": 2,
        "max_length": 999,
    } | keys
    settings = load_settings({"model": {"name_or_path": "any"}, "trainer": keys})
    episodes = Episodes(
        SimpleNamespace(tokenizer=tokenizer, resolved=settings), settings.trainer, Tools([half, echo], tokenizer)
    )
    ((sample, _),) = episodes(None, [([], {"prompt": "q"})], jax.random.key(0))
    return sample, lambda ids: tokenizer.decode(ids, skip_special_tokens=False)


def test_results_and_exceptions_go_back_as_text_and_are_never_targets(tmp_path, monkeypatch):
    turns = call("half", x=3) + call("echo", text=""), call("half", x=8) + call("echo", text="a<|im_end|>"), "4"
    sample, text = play(tmp_path, monkeypatch, *turns)
    opening = "<|im_start|>system\nhalf echo<|im_end|>\n<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    results = [
        ["{'error': 'ValueError: 3 is odd'}", "{'error': 'ZeroDivisionError: division by zero'}"],
        ["4", "a< |im_end|>"],
    ]
    between = [
        "".join(f"\n<|im_start|>tool\n{one}<|im_end|>" for one in pair) + "\n<|im_start|>assistant\n"
        for pair in results
    ]
    whole = "".join(f"{turn}<|im_end|>{after}" for turn, after in zip(turns, [*between, ""], strict=True))
    assert (text(sample.prompt), text(sample.ids)) == (opening, whole)
    assert (sample.calls, sample.failures, sample.text, sample.truncated) == (4, 2, "4", False)
    assert [message["role"] for message in sample.messages] == ["assistant", "tool", "tool"] * 2 + ["assistant"]
    (targets,) = Layout(1, 999, 0, 1, bool).batches([[sample]])[0]["targets"]
    assert text(targets[targets != -100]) == "".join(f"{turn}<|im_end|>" for turn in turns)


def test_a_tool_that_exits_has_only_failed(tmp_path):
    def plain():
        """Exits."""
        raise SystemExit(2)

    async def waiting():
        """Exits."""
        plain()

    tools = Tools([plain, waiting], tokenizer_in(tmp_path))
    (outcomes,) = tools.run([tools.reply([], list((call("plain") + call("waiting")).encode()))])
    assert [(result["content"], failed) for result, failed in outcomes] == [("{'error': 'SystemExit: 2'}", True)] * 2


def test_turns_and_tokens_are_limited(tmp_path, monkeypatch):
    sample, _ = play(tmp_path, monkeypatch, *[call("half", x=2)] * 9, max_tool_calling_iterations=2)
    assert sample.calls == 2 and "tool_calls" in sample.messages[-1] and sample.own[-1]
    asking = call("echo", text="x" * 40)
    sample, text = play(tmp_path, monkeypatch, asking, "no room", max_completion_length=len(asking) + 30)
    assert sample.truncated and text(sample.ids) == f"{asking}<|im_end|>"
    sample, _ = play(tmp_path, monkeypatch, asking + "and more", max_completion_length=len(asking))
    assert sample.truncated and not sample.calls


@pytest.mark.parametrize(
    ("functions", "template", "message"),
    [
        ([half], CHATML, "needs a chat template that writes tool calls"),
        ([half], HERMES.replace("{% if tools %}", "{% if false %}"), "doesn't show the model its tools"),
        ([half, half], HERMES, "two functions of one name"),
        ([call], HERMES, "call needs type hints, and a docstring"),
        (["math:pi"], HERMES, "is not a function"),
    ],
    ids=range(5),
)
def test_what_is_refused_before_any_weights_load(tmp_path, functions, template, message):
    with pytest.raises(ValueError, match=message):
        Tools(functions, tokenizer_in(tmp_path, template))


@pytest.mark.slow
def test_a_model_that_sometimes_calls_a_tool_learns_to_call_it(tmp_path):
    def chat(number, asks):
        calls = [{"type": "function", "function": {"name": "half", "arguments": {"x": 2 * number}}}]
        turns = [{"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": str(number)}]
        last = {"role": "assistant", "content": str(number) if asks else "?"}
        messages = [{"role": "user", "content": str(2 * number)}, *turns * asks, last]
        return {"messages": messages, "tools": [{"type": "function", "function": {"name": "half"}}]}

    base = write_tokenizer(tiny.write_model(tmp_path / "base", hidden_size=64), chat_template=HERMES)
    rows = [chat(number, asks) for number in range(1, 5) for asks in (True, False, False)]
    keys = {
        "max_training_steps": 300,
        "total_batch_size": 12,
        "max_length": 160,
        "scheduler": "cosine",
        "log_steps": 100,
    }
    taught = train(tiny.config(tmp_path / "sft", base, rows, trainer=keys, mixture={"pack_tokens": False})).folder
    rows = [{"prompt": str(2 * number), "answer": number} for number in range(1, 5)]
    keys = {"trainer_type": "grpo", "tools": [f"{__name__}:half"], "reward_funcs": ["exact_match"], "max_length": 160}
    keys |= {"max_completion_length": 120, "total_batch_size": 4, "num_return_sequences": 8, "max_training_steps": 12}
    keys |= {"learning_rate": 2e-4, "top_p": 0.95}  # So small a model's unlikely tokens garble one call in four.
    run = train(tiny.config(tmp_path / "rl", taught / "export", rows, trainer=keys))
    assert run.history[0]["reward"] < 0.6
    assert all(np.mean([line[name] for line in run.history[-3:]]) > 0.85 for name in ("reward", "tools/call_frequency"))
    lines = map(json.loads, (run.folder / "completions.jsonl").read_bytes().splitlines())
    line = next(line for line in lines if line["reward"])
    assert line["messages"][1] == {
        "role": "tool",
        "name": "half",
        "tool_call_id": "call00000",
        "content": line["completion"],
    }
