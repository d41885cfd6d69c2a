"""The `openai` client against `easydel serve` on a tiny Llama, whose replies are checked in float64."""

import base64
import contextlib
import functools
import io
import json

import jsonschema
import numpy as np
import openai
import pytest
from PIL import Image
from scipy.special import log_softmax

from easydel.inference.prompts import Prompts
from easydel.modules import load_model
from tests.inference.llama import write_llama
from tests.inference.servers import EASYDEL, start, until
from tests.trainers.data.tokenizers import BOS, IM_END, IM_START

# The client marks /v1/completions as deprecated.
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

CONTEXT, PLACES = 16384, 6
ENGINE = ["loader.dtype=fp32", f"esurge.max_model_len={CONTEXT}", "esurge.max_num_seqs=2", "esurge.page_size=16"]
HELLO = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}]}
HELLO_IDS = [IM_START, *b"user\nHello", IM_END, 10, IM_START, *b"assistant\n"]
ENDLESS = {"prompt": "a", "max_tokens": CONTEXT - 1, "ignore_eos": True}
LETTERS = {str(letter): 100 for letter in b"abcdefghijklmnopqrstuvwxyz"}  # as a logit_bias, it allows only those
PLACE = {
    "type": "object",
    "properties": {"size": {"$ref": "#/$defs/Size"}, "open": {"type": "boolean"}},
    "required": ["size", "open"],
    "additionalProperties": False,
    "$defs": {"Size": {"enum": ["small", "große"]}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def scores(logits):
    """Log-probabilities after each of some ids."""
    return lambda ids: log_softmax(logits(ids), -1)


def serving(folder):
    options = ["--port", 0, "--api-key", "sesame", "--served-model-name", "tiny", "--max-queue", PLACES - 2]
    return start([*EASYDEL, "serve", folder, *options, *ENGINE], "sesame")


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as server:
        yield server


def lenient(server):
    return openai.OpenAI(base_url=server.client.base_url, api_key="sesame", max_retries=0)


def greedy(scores, prompt, count, among=range(260)):
    ids = list(prompt)
    while len(ids) < len(prompt) + count and ids[len(prompt) :][-1:] != [IM_END]:
        ids.append(max(among, key=scores(ids)[-1].__getitem__))
    return ids[len(prompt) :]


def spelt(ids):
    return bytes(token for token in ids if token < 256).decode(errors="replace")


def letters(scores, prompt, count):
    return spelt(greedy(scores, prompt, count, list(map(int, LETTERS))))


def test_a_chat_is_the_models_greedy_reply_streamed_or_not(server, scores):
    ids = greedy(scores, HELLO_IDS, 24)
    request = HELLO | {"max_completion_tokens": 24, "temperature": 0}
    whole = server.client.chat.completions.create(**request)
    *chunks, last = server.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert whole.choices[0].message.content == spelt(ids)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == spelt(ids)
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length"
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (24, 24, 48)
    assert last.usage.prompt_tokens_details.cached_tokens == 16  # the prompt's one whole page


@pytest.mark.parametrize("prompt", ["one", [*b"one"], ["one", "two"], [[*b"one"], [*b"two"]]])
def test_prompts_of_each_form_with_n_choices_each(server, scores, prompt):
    prompts = [b"one", b"two"][: 2 if len(prompt) == 2 else 1]
    expected = [letters(scores, one, 16) for one in prompts for _ in range(2)]
    request = {"model": "tiny", "prompt": prompt, "n": 2, "temperature": 0, "logit_bias": LETTERS}
    whole, streamed = server.client.completions.create(**request), [""] * len(expected)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3 * len(prompts), 32 * len(prompts))
    # The client's type forbids the null finish_reason of every stream's chunks, OpenAI's too.
    for chunk in lenient(server).completions.create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_stops_seeds_and_the_extra_fields(server, logits, scores):
    def choices(**options):
        request = {"model": "tiny", "prompt": "one", "logit_bias": LETTERS, "temperature": 2}
        return [(one.text, one.finish_reason) for one in server.client.completions.create(**request | options).choices]

    best = letters(scores, b"one", 16)
    assert choices(temperature=0, stop=best[6:9]) == [(best.partition(best[6:9])[0], "stop")]
    assert choices(seed=1, n=3) == choices(seed=1, n=3) != choices(seed=2, n=3)
    assert len(set(choices(seed=1, n=3))) == 3
    assert (
        choices(top_p=0) == choices(extra_body={"top_k": 1}) == choices(extra_body={"min_p": 1}) == [(best, "length")]
    )
    assert choices(logit_bias={str(IM_END): 100}) == [("", "stop")]
    assert choices(logit_bias={str(IM_END): 100}, extra_body={"ignore_eos": True}) == [("", "length")]
    [(fresh, _)] = choices(temperature=0, logit_bias={}, extra_body={"repetition_penalty": 3.0})
    ids = [*b"one"]
    for _ in range(16):
        row = logits(ids)[-1]
        row[list(set(ids))] *= np.where(row[list(set(ids))] < 0, 3, 1 / 3)
        ids.append(int(row.argmax()))
    assert fresh == spelt(ids[3:])


@pytest.mark.parametrize("stream", [False, True])
def test_a_chats_log_probabilities(server, scores, stream):
    request = HELLO | {"max_tokens": 12, "temperature": 0, "logprobs": True, "top_logprobs": 3, "stream": stream}
    result = server.client.chat.completions.create(**request)
    found = [one for part in (result if stream else [result]) for one in part.choices[0].logprobs.content]
    ids = greedy(scores, HELLO_IDS, 12)
    assert any(128 <= token < 256 for token in ids)  # part of a character
    for one, token, row in zip(found, ids, scores(HELLO_IDS + ids)[23:-1], strict=True):
        if token < 256:
            assert (one.bytes, one.token) == ([token], chr(token) if token < 128 else f"bytes:\\x{token:x}")
        np.testing.assert_allclose(one.logprob, row[token], atol=1e-4)
        np.testing.assert_allclose([top.logprob for top in one.top_logprobs], np.sort(row)[:-4:-1], atol=1e-4)


@pytest.mark.parametrize(("count", "stream"), [(0, False), (0, True), (3, False), (3, True)])
def test_echo_scores_the_prompt(server, scores, count, stream):
    prompt = [BOS, *"aéb".encode()]
    reply = letters(scores, prompt, count)
    ids = [*prompt, *reply.encode()]
    request = {"model": "tiny", "prompt": prompt, "echo": True, "logprobs": 1, "temperature": 0, "logit_bias": LETTERS}
    # The client's type also forbids the first token's null.
    result = lenient(server).completions.create(**request, max_tokens=count, stream=stream)
    parts = [part.choices[0] for part in (result if stream else [result])]
    tokens, offsets, logprobs, tops = (
        [item for part in parts for item in getattr(part.logprobs, name)]
        for name in ("tokens", "text_offset", "token_logprobs", "top_logprobs")
    )
    assert ("".join(part.text for part in parts), parts[-1].finish_reason) == ("<|bos|>aéb" + reply, "length")
    assert tokens == ["<|bos|>", "a", "bytes:\\xc3", "bytes:\\xa9", "b", *reply]
    assert offsets == [0, 7, 8, 8, 9, 10, 11, 12][: len(ids)]
    assert logprobs[0] is tops[0] is None
    rows = scores(ids)[:-1]
    np.testing.assert_allclose(logprobs[1:], rows[np.arange(len(rows)), ids[1:]], atol=1e-4)
    np.testing.assert_allclose([max(top.values()) for top in tops[1:]], rows.max(-1), atol=1e-4)
    assert all(top[token] == own for top, token, own in list(zip(tops, tokens, logprobs, strict=True))[1:])


def test_replies_follow_a_schema(server):
    def content(form, **options):
        result = server.client.chat.completions.create(**HELLO, response_format=form, max_tokens=200, **options)
        return json.loads(result.choices[0].message.content)

    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE, "strict": True}}
    jsonschema.validate(content(form, temperature=1, seed=0), PLACE)
    assert content({"type": "json_object"}, logit_bias={str(ord("}")): 100}) == {}


def test_a_random_model_makes_the_calls_that_it_must(server):
    schemas = {"visit": PLACE, "rest": {"type": "object", "maxProperties": 0}}
    functions = [{"name": "visit", "parameters": PLACE, "strict": True}, {"name": "rest"}]
    request = HELLO | {"tools": [{"type": "function", "function": one} for one in functions], "temperature": 100}

    def called(**options):
        choices = server.client.chat.completions.create(**request, **options, n=6, seed=0, max_tokens=2000).choices
        assert {(choice.finish_reason, choice.message.content) for choice in choices} == {("tool_calls", None)}
        for call in (call.function for choice in choices for call in choice.message.tool_calls):
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])
        return [[call.function.name for call in choice.message.tool_calls] for choice in choices]

    assert called(tool_choice={"type": "function", "function": {"name": "visit"}}) == [["visit"]] * 6
    assert {*map(tuple, called(tool_choice="required", parallel_tool_calls=False))} == {("visit",), ("rest",)}
    assert max(map(len, called(tool_choice="required"))) > 1


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/v1/completions", {"prompt": [[1], [260]]}, "vocabulary"),
        ("/v1/completions", {"prompt": "a", "logit_bias": {"260": 1}}, "logit_bias"),
        ("/v1/chat/completions", HELLO | {"reasoning_effort": "low"}, "reasoning_effort"),
        ("/v1/chat/completions", HELLO | {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tool_choice"),
        (
            "/v1/chat/completions",
            HELLO | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "text"}}}},
            "JSON Schema",
        ),
    ],
)
def test_what_this_model_cannot_do_is_refused(server, path, fields, cause):
    status, body = server.ask(path, fields | {"stream": True})
    assert status == 400 and cause in body["error"]["message"]


def test_a_schema_that_fails_late_is_the_clients_mistake(server):
    form = {"type": "json_schema", "json_schema": {"name": "loop", "schema": {"$ref": "#"}}}
    with pytest.raises(openai.BadRequestError, match="JSON Schema"):
        server.client.chat.completions.create(**HELLO, response_format=form)


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_fill_the_queue_and_leave_give_every_page_back(server, stream):
    before = server.metrics()
    with contextlib.ExitStack() as clients:
        for _ in range(PLACES):
            clients.callback(server.send("/v1/completions", ENDLESS | {"stream": stream}).close)
        server.wait_for(samples_running=2, samples_waiting=PLACES - 2)
        until(lambda: server.metrics()["pages_used"] > 0)
        with pytest.raises(openai.RateLimitError):
            server.client.chat.completions.create(**HELLO)
    server.wait_for(samples_running=0, samples_waiting=0, pages_used=0, places_taken=0)
    after, left = server.metrics(), ("requests_total", "/v1/completions", "499")
    assert after[left] - before.get(left, 0) == PLACES
    assert after["generated_tokens_total"] - before["generated_tokens_total"] < 2 * ENDLESS["max_tokens"]


def test_metrics_count_a_request(server):
    server.wait_for(samples_running=0, samples_waiting=0)
    before = server.metrics()
    server.client.completions.create(model="tiny", prompt="four", max_tokens=5, n=2, logit_bias=LETTERS)
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert (grown["prompt_tokens_total"], grown["generated_tokens_total"]) == (4, 10)
    assert grown["requests_total", "/v1/completions", "200"] == 1
    assert grown["first_token_seconds_count"] == grown["request_seconds_count"] == 1
    assert 0 < grown["first_token_seconds_sum"] < grown["request_seconds_sum"]


def test_sigterm_lets_running_and_waiting_samples_finish(folder):
    with serving(folder) as server:
        request = HELLO | {"n": 3, "max_tokens": 300, "logit_bias": LETTERS}
        chunks = server.client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        server.process.terminate()
        assert [*chunks][-1].usage.completion_tokens == 900
        assert server.process.wait() == 0 and "Traceback" not in server.log


@pytest.mark.slow
def test_an_image_reaches_the_model(tmp_path):
    from tests.trainers.task_types import SETUPS

    folder = SETUPS["llava"].write_model(tmp_path)
    chats = []
    for colour in ("red", "blue"):
        Image.new("RGB", (8, 8), colour).save(file := io.BytesIO(), "PNG")
        image = {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}
        parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "?"}]
        chats.append([{"role": "user", "content": parts}])
    with start([*EASYDEL, "serve", folder, "--port", 0, "loader.dtype=fp32", "esurge.max_num_seqs=1"]) as server:
        ask = functools.partial(server.client.chat.completions.create, model=str(folder), max_tokens=1, logprobs=True)
        found = [ask(messages=chat, temperature=0).choices[0].logprobs.content[0].logprob for chat in chats]

    # The model's own forward pass, which has no pages and no cache of prefixes.
    model = load_model(folder)
    prompts = [Prompts(model.load_tokenizer()).encode(chat).prompt for chat in chats]
    rows = [model(np.array([one.ids]), **{k: v[None] for k, v in one.inputs.items()}).logits[0, -1] for one in prompts]
    np.testing.assert_allclose(found, log_softmax(np.array(rows), -1).max(-1), atol=1e-4)
    assert abs(found[0] - found[1]) > 1e-3
