"""`easydel chat`: with scripted replies, and as a process on a real engine."""

import contextlib
import io
import json
import os
import pty
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from easydel.inference.outputs import CompletionOutput, Delta, RequestOutput
from easydel.infra.elarge_model.cli import main
from easydel.modules import load_model
from tests.trainers import tiny
from tests.trainers.data.tokenizers import CHATML, IM_END, IM_START, write_tokenizer

HANGS = "and then it goes on for ever"


def prompt_ids(*texts, system=None):
    """ChatML over bytes, by hand."""
    turns = [("system", system)] * bool(system) + [(("user", "assistant")[n % 2], t) for n, t in enumerate(texts)]
    ids = [token for role, text in turns for token in (IM_START, *f"{role}\n{text}".encode(), IM_END, *b"\n")]
    return [*ids, IM_START, *b"assistant\n"]


class ScriptedEngine:
    """Writes each reply a character at a time. `HANGS` is followed by a Ctrl-C, and ends only when cancelled."""

    running = contextlib.nullcontext

    def __init__(self, replies, max_model_len):
        self.replies, self.max_model_len, self.prompts, self.params = iter(replies), max_model_len, [], []

    def submit(self, prompt, params, listener):
        self.prompts.append(list(prompt.ids))
        self.params.append(params)
        text = (whole := next(self.replies))[: params.max_tokens]
        for character in text:
            listener(Delta(0, character, [0], []))
        if text == HANGS:
            threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        else:
            listener(Delta(0, "", [], [], "stop" if text == whole else "length"))
        output = RequestOutput(prompt.ids, [CompletionOutput(0, text, [0] * len(text))])
        return SimpleNamespace(output=output, cancel=lambda: listener(Delta(0, "", [], [], "abort")))


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    def run(typed, replies, *arguments, context=512, **tokenizer):
        (write_tokenizer(tmp_path, **tokenizer) / "config.json").write_text(json.dumps(tiny.LLAMA))
        engine = ScriptedEngine(replies, context)
        monkeypatch.setattr("easydel.inference.cli.build_engine", lambda opened: engine)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), encoding="utf-8"))
        engine.status = main(["chat", str(tmp_path), *arguments])
        engine.out, engine.err = capsys.readouterr()
        return engine

    return run


def test_the_conversation_is_kept_until_it_is_reset(chat):
    ended = chat(b"one\n\ntwo\r\n /reset\nthree", ["1", "2\x1b[2J", "3"], "--system", "Count.")
    assert (ended.status, ended.out) == (0, "1\n2\\x1b[2J\n3\n")
    assert ended.prompts == [prompt_ids(*texts, system="Count.") for texts in (["one"], ["one", "1", "two"], ["three"])]
    assert len({params.seed for params in ended.params}) == 3


def test_reasoning_is_shown_apart_and_not_sent_back(chat):
    ended = chat(b"a\nb\n", ["<think>Hmm.</think>Yes.", "No."], extra_tokens=["<think>", "</think>"])
    assert (ended.out, ended.err) == ("Yes.\nNo.\n", "[thinking]\nHmm.\n[done thinking]\n")
    assert ended.prompts[1] == prompt_ids("a", "Yes.", "b") and not ended.params[0].skip_special_tokens


def test_ctrl_c_stops_a_reply_and_keeps_the_conversation(chat):
    ended = chat(b"a\nb\n", [HANGS, "Short."])
    assert (ended.status, ended.out, ended.prompts[1]) == (0, f"{HANGS}\nShort.\n", prompt_ids("a", HANGS, "b"))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_old_exchanges_give_way_and_a_message_that_cannot_be_read_is_left_out(chat):
    # An exchange of two letters takes 23 tokens and a last question 20. A quarter of the context is the reply's.
    ended = chat(b"a\nb\nc\n" + b"x" * 61 + b"\n\xff\nd\n", ["A", "B", "C", "D" * 50], context=80)
    assert ended.prompts[2:] == [prompt_ids("b", "B", "c"), prompt_ids("c", "C", "d")]
    assert (ended.status, ended.out) == (1, f"A\nB\nC\n{'D' * 37}\n")
    forgotten, too_long, not_text, _, cut = ended.err.splitlines()
    assert "outgrown 80 tokens, so its oldest exchange is forgotten; /reset" in forgotten
    assert "a prompt of 80 tokens, and the context holds 80" in too_long
    assert not_text.startswith("error:") and "cut at the end of the context" in cut


@pytest.mark.parametrize(
    ("saved", "flags", "expected"),
    [
        ({}, "", (0, 1, 0)),
        ({}, "--top-p 0.5", (1, 0.5, 0)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, "--top-p 0.5", (0.6, 0.5, 20)),
        ({"do_sample": True, "temperature": 0.6}, "--temperature 0 --top-k 5", (0, 1, 5)),
        ({"do_sample": True, "top_k": 20}, "--no-model-defaults", (0, 1, 0)),
    ],
)
def test_flags_win_over_the_generation_config(chat, tmp_path, saved, flags, expected):
    (tmp_path / "generation_config.json").write_text(json.dumps(saved))
    (params,) = chat(b"a", ["A"], *flags.split()).params
    assert (params.temperature, params.top_p, params.top_k) == expected


def test_a_template_that_cannot_serve_is_reported_at_the_start(chat):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    for template, message in ((None, "set model.chat_template"), (refusal + CHATML, "no system role")):
        ended = chat(b"", [], "--system", "Count.", chat_template=template)
        assert ended.status == 1 and message in ended.err


@pytest.mark.heavy
def test_in_a_terminal_the_replies_are_those_of_generate(tmp_path):
    folder = tiny.write_model(tmp_path, initializer_range=0.5)
    weights = load_file(folder / "model.safetensors")
    letters = np.isin(np.arange(len(head := weights["lm_head.weight"])), list(b"abcdefghijklmnopqrstuvwxyz"))
    save_file(weights | {"lm_head.weight": head * letters[:, None]}, folder / "model.safetensors")
    model, texts = load_model(folder), []
    for question in ("one", "two"):
        reply = model.generate([prompt_ids(*texts, question, system="Count.")], max_new_tokens=8)[0, -8:]
        texts += [question, bytes(reply.tolist()).decode()]

    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "easydel.infra.elarge_model", "chat", folder, "esurge.page_size=16"]
    command += ["esurge.max_model_len=128", "--system", "Count.", "--max-new-tokens", "8"]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, text=True) as process:
        try:
            for question, reply in (texts[:2], texts[2:]):
                os.write(keyboard, f"{question}\n".encode())
                assert process.stdout.readline() == f"> {reply}\n"
            os.write(keyboard, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
