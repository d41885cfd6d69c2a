"""The server over a scripted engine: parsed replies, refusals, access, the queue and signals."""

import contextlib
import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest

from easydel.inference.server import serve
from easydel.inference.server.spelling import Spelling
from easydel.infra.base_module.text import Tokenizer
from tests.inference.scripted import CRASH, FAIL, OPTIONS, PAUSE
from tests.inference.servers import start, until
from tests.trainers.data.tokenizers import write_tokenizer

CHAT, TEXT, MODEL = "/v1/chat/completions", "/v1/completions", "org/parrot"
# Model-written, with Qwen's tags.
TEMPLATE = (
    "{% for tool in tools or [] %}[tool {{ tool.function.name }}]{% endfor %}"
    "{% if reasoning_effort %}[effort {{ reasoning_effort }}]{% endif %}{% if mood %}[mood {{ mood }}]{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.reasoning_content %}[thought {{ m.reasoning_content }}]{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}[call {{ call.function.name }} {{ call.function.arguments | tojson }}]"
    "{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("weather", "time")
]
CALLS = [("weather", {"city": "Zürich"}), ("time", {})]
AS_JSON = [{"name": name, "arguments": arguments} for name, arguments in CALLS]
SCRIPT = "<think>\nLook it up.\n</think>\n\n" + "\n".join(
    f"<tool_call>\n{json.dumps(c)}\n</tool_call>" for c in AS_JSON
)


def scripted(folder, **options):
    write_tokenizer(folder, chat_template=TEMPLATE, extra_tokens=TAGS)
    return start(
        [sys.executable, "-m", "tests.inference.scripted", folder, json.dumps(options)], options.get("api_key")
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("parrot"), max_queue=3) as server:
        yield server


def said(text, **fields):
    return {"model": MODEL, "messages": [{"role": "user", "content": text}], **fields}


def reply(server, stream, request):
    """The first choice; a stream is put together by the client."""
    if not stream:
        return server.client.chat.completions.create(**request).choices[0]
    with server.client.chat.completions.stream(**request) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def refused(server, status, *request, **options):
    got, body = server.ask(*request, **options)
    assert (got, set(body["error"])) == (status, {"message", "type", "param", "code"}), body
    return openai.types.ErrorObject.model_validate(body["error"])


@pytest.mark.parametrize("stream", [False, True])
class TestReplies:
    def test_reasoning_and_calls_reach_their_fields(self, server, stream):
        choice = reply(server, stream, said(SCRIPT, tools=TOOLS))
        assert (calls(choice), choice.finish_reason) == (CALLS, "tool_calls")
        assert choice.message.reasoning_content == choice.message.reasoning == "Look it up."
        assert not choice.message.content and len({call.id for call in choice.message.tool_calls}) == 2

    def test_one_call_at_most(self, server, stream):
        assert calls(reply(server, stream, said(SCRIPT, tools=TOOLS, parallel_tool_calls=False))) == CALLS[:1]

    def test_a_reply_can_be_sent_back_whole(self, server, stream):
        message = reply(server, stream, said(SCRIPT, tools=TOOLS)).message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
        chat = [{"role": "user", "content": "Hi"}, message, result, {"role": "user", "content": "prompt?"}]
        prompt = reply(server, stream, said("", tools=TOOLS) | {"messages": chat}).message.content
        assert prompt == (
            "[tool weather][tool time]user\nHi\nassistant\n[thought Look it up.]"
            '[call weather {"city": "Zürich"}][call time {}]\ntool\nRain\nuser\nprompt?\nassistant\n'
        )

    def test_forced_calls_and_one_that_is_cut_off(self, server, stream):
        request = said(json.dumps(AS_JSON), tools=TOOLS, tool_choice="required")
        assert calls(reply(server, stream, request)) == CALLS
        cut = reply(server, stream, request | {"max_tokens": 7})
        assert (cut.message.content, calls(cut), cut.finish_reason) == ('[{"name', [], "length")


def test_what_the_template_is_given(server):
    extras = {"chat_template_kwargs": {"mood": "calm"}}
    request = said("prompt?", tools=TOOLS, tool_choice="none", reasoning_effort="low", extra_body=extras)
    assert reply(server, False, request).message.content == "[effort low][mood calm]user\nprompt?\nassistant\n"


class City(pydantic.BaseModel):
    name: str


def test_the_client_parses_the_call_of_a_strict_tool(server):
    script = '<tool_call>{"name": "City", "arguments": {"name": "Oslo"}}</tool_call>'
    parsed = server.client.chat.completions.parse(**said(script, tools=[openai.pydantic_function_tool(City)]))
    assert parsed.choices[0].message.tool_calls[0].function.parsed_arguments == City(name="Oslo")


def test_a_message_may_have_a_clients_own_fields(server):
    call = {"function": {"name": "weather", "arguments": {"city": "Zürich"}}}
    message = {"role": "assistant", "tool_calls": [call], "id": "m1", "thinking": "Hm", "images": [], "prefix": False}
    status, body = server.ask(CHAT, {"messages": [message, {"role": "user", "content": "prompt?"}]})
    assert status == 200 and '[call weather {"city": "Zürich"}]' in body["choices"][0]["message"]["content"]


def test_the_client_parses_a_schemas_reply(server):
    parsed = server.client.chat.completions.parse(**said('{"name": "Oslo"}', response_format=City))
    assert parsed.choices[0].message.parsed == City(name="Oslo")


def test_a_stream_on_the_wire(server):
    request = said("é\u2028!", stream=True, stream_options={"include_usage": True})
    with contextlib.closing(server.send(CHAT, request)) as connection:
        response = connection.getresponse()
        *events, done, end = response.read().decode("ascii").split("\n\n")
    assert (response.headers["content-type"], done, end) == ("text/event-stream", "data: [DONE]", "")
    *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert [chunk["choices"][0]["delta"] for chunk in chunks] == [
        *({"role": "assistant", "content": ""}, {"content": "é"}, {"content": "\u2028!"}, {}),
    ]
    assert [chunk["usage"] for chunk in chunks] == [None] * 4
    assert (last["choices"], last["usage"]["completion_tokens"], last["id"]) == ([], 6, chunks[0]["id"])


def test_the_model_is_listed(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve(MODEL).id] == [MODEL]
    assert refused(server, 404, "/v1/models/other").code == "model_not_found"
    assert refused(server, 404, CHAT, said("Hi", model="other")).code == "model_not_found"


def test_fields_that_change_nothing_are_taken(server):
    harmless = {"user": "u", "store": True, "metadata": {}, "modalities": ["text"], "audio": None, "tools": []}
    assert server.ask(CHAT, said("Hi", **harmless))[1]["choices"][0]["message"]["content"] == "Hi"


def test_every_field_of_the_client_is_checked_or_harmless(server):
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Chat
    from openai.types.completion_create_params import CompletionCreateParamsStreaming as Text

    taken = set()
    for path, request, kind in ((CHAT, said("Hi"), Chat), (TEXT, {"prompt": "Hi"}, Text)):
        for name in kind.__annotations__:
            status, body = server.ask(path, request | {name: [[1.5]]})
            if status == 200:
                taken.add(name)
            else:
                assert (status, body["error"]["param"].partition("[")[0]) == (400, name)
    assert taken == {
        *("metadata", "prediction", "safety_identifier", "service_tier", "store", "user"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    }


def picture(url, **more):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url, **more}}]}]}


def test_an_image_of_any_detail_reaches_the_prompt(server):
    assert "reads only text" in refused(server, 400, CHAT, picture("data:", detail="high")).message


BAD_FIELDS = [
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": "a"}] * 4097}, "messages"),
    (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": 1}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
    (CHAT, {"messages": [{"role": "user", "content": "a", "prefix": True}]}, "messages[0].prefix"),
    (CHAT, picture("cat.png"), "messages[0].content[0].image_url.url"),
    (CHAT, {"temperature": "1"}, "temperature"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"max_tokens": True}, "max_tokens"),
    (CHAT, {"max_tokens": -1}, "max_tokens"),
    (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
    (CHAT, {"max_tokens": 1000}, "messages"),
    (CHAT, {"n": 0}, "n"),
    (CHAT, {"n": 6}, "n"),  # It would never fit the queue, so 429 would mislead.
    (CHAT, {"n": 10**9}, "n"),
    (CHAT, {"stop": ""}, "stop"),
    (CHAT, {"logit_bias": {"a": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"1": 101}}, "logit_bias"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    (CHAT, {"response_format": {"type": "json_object"}, "tools": TOOLS}, "response_format"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
    (CHAT, {"tools": TOOLS * 2}, "tools"),
    (CHAT, {"modalities": ["audio"]}, "modalities"),
    (CHAT, {"mirostat": 2}, "mirostat"),
    (TEXT, {"prompt": []}, "prompt"),
    (TEXT, {"prompt": [[]]}, "prompt"),
    (TEXT, {"prompt": [1, "a"]}, "prompt"),
    (TEXT, {"prompt": [True]}, "prompt"),
    (TEXT, {"prompt": [-1], "echo": True}, "prompt"),
    (TEXT, {"prompt": [2**64], "echo": True}, "prompt"),
    (TEXT, {"prompt": ["a"] * 129}, "prompt"),
    (TEXT, {"prompt": "a" * 1000}, "prompt"),
    (TEXT, {"suffix": "end"}, "suffix"),
    (TEXT, {"best_of": 2}, "best_of"),
]


@pytest.mark.parametrize(("path", "fields", "param"), BAD_FIELDS)
def test_a_bad_field_is_refused_by_name(server, path, fields, param):
    error = refused(server, 400, path, (said("Hi") if path == CHAT else {"prompt": "Hi"}) | fields)
    assert (error.param, error.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"prompt": "a"', 400, "not valid JSON"),
        (b'["a"]', 400, "must be an object"),
        (b'{"prompt": "a", "top_p": NaN}', 400, "not valid JSON"),
        (b'{"prompt": "a", "top_p": 1e999}', 400, "finite"),
        (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b'{"seed": ' + b"9" * 5000 + b"}", 400, "out of range"),
        (b"[" * 100_000, 400, "recursion limit"),
        (b"[" + b"[]," * 2**19 + b"1]", 413, "commas"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_is_refused(server, body, status, cause):
    assert cause in refused(server, status, TEXT, body).message


def test_a_long_body_is_refused_with_or_without_its_length(server):
    assert "16,777,216" in refused(server, 413, TEXT, b"", {"Content-Length": str(2**24 + 1)}).message
    assert "16,777,216" in refused(server, 413, TEXT, (b" " * 2**20 for _ in range(17))).message


def test_a_huge_prompt_is_refused_before_it_is_tokenized(server):
    huge = "a" * 32_001
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": huge}}]}
    for path, request in (TEXT, {"prompt": huge}), (CHAT, said(huge)), (CHAT, {"messages": [call]}):
        error = refused(server, 400, path, request)
        assert error.code == "context_length_exceeded" and error.message.endswith("characters")


def test_unknown_routes_and_methods_are_refused_and_counted_as_one(server):
    for path in ("/docs", "/redoc", "/openapi.json", "/v1/models%0a%ff", "/health/"):
        refused(server, 404, path)
    refused(server, 405, CHAT)
    refused(server, 405, "/health", method="BREW")
    routes = {key[1] for key in server.metrics() if key[0] == "requests_total"}
    assert "other" in routes and routes <= {CHAT, TEXT, "/v1/models", "/health", "/metrics", "other"}


def test_a_web_page_cannot_drive_it(server):
    for kind in (None, "text/plain", "application/x-www-form-urlencoded", "text/plain; application/json"):
        refused(server, 415, CHAT, said("Hi"), {"Content-Type": kind})
    for host in ("rebound.test", "localhost.rebound.test:80", "127.0.0.1.rebound.test"):
        refused(server, 403, CHAT, said("Hi"), {"Host": host})
    for host in ("localhost:1", "[::1]:1", "app.localhost"):
        assert server.ask("/v1/models", headers={"Host": host})[0] == 200
    preflight = {"Origin": "http://page.test", "Access-Control-Request-Method": "POST"}
    refused(server, 405, CHAT, headers=preflight, method="OPTIONS")


def test_a_bug_is_a_500_and_the_clients_text_is_escaped_in_the_log(server):
    assert "2J" not in refused(server, 500, TEXT, {"prompt": CRASH + "\x1b[2J"}).message
    assert "RuntimeError: \\x03\\x1b[2J" in server.log and "\x1b" not in server.log


def test_exactly_the_queues_limit_is_let_in_and_leaving_frees_a_place(server):
    with ThreadPoolExecutor(12) as pool:
        connections = list(pool.map(lambda _: server.send(CHAT, said(PAUSE, stream=True)), range(12)))
    responses = [connection.getresponse() for connection in connections]
    assert sorted(response.status for response in responses) == [200] * 5 + [429] * 7
    assert {response.headers["Retry-After"] for response in responses if response.status == 429} == {"1"}
    with pytest.raises(openai.RateLimitError):
        reply(server, False, said("Hi"))
    for connection in connections:
        connection.close()
    server.wait_for(places_taken=0, samples_running=0)
    with contextlib.closing(server.send(CHAT, said(PAUSE, n=3))):
        server.wait_for(places_taken=3)
        refused(server, 429, TEXT, {"prompt": ["a", "b", "c"]})
        assert server.ask(TEXT, {"prompt": ["a", "b"]})[0] == 200
    server.wait_for(places_taken=0, samples_running=0)


def test_an_unfinished_body_gives_its_place_back(server):
    with contextlib.closing(server.send(TEXT, b"{", {"Content-Length": "9"})):
        server.wait_for(places_taken=1)
    server.wait_for(places_taken=0)
    assert server.metrics()["requests_total", TEXT, "499"] >= 1


@pytest.mark.heavy
def test_the_key_the_defaults_a_slow_body_and_a_failed_engine(tmp_path):
    with scripted(tmp_path, api_key="sesame", limits={"MAX_BODY_SECONDS": 1}, defaults={"max_tokens": 2}) as server:
        for header in (None, "Bearer sesam", "Bearer sesamee", "Basic sesame", "Bearer é", "sesame"):
            for path in ("/v1/models", "/metrics", "/nothing"):
                assert refused(server, 401, path, headers={"Authorization": header}).code == "invalid_api_key"
        assert server.ask("/health", headers={"Authorization": None}) == (200, {"status": "ok"})
        assert server.ask("/v1/models", headers={"Host": "proxy.test"})[0] == 200
        assert [reply(server, False, said("Hello", max_tokens=n)).message.content for n in (None, 3)] == ["He", "Hel"]
        assert server.ask(TEXT, {"prompt": "a" * 999})[1]["usage"]["completion_tokens"] == 1
        refused(server, 408, TEXT, b"{", {"Content-Length": "9"})

        with pytest.raises(openai.APIError, match="engine has failed"):
            reply(server, True, said("a" + FAIL))
        assert refused(server, 503, "/health").code == refused(server, 503, CHAT, said("Hi")).code == "engine_failed"
        server.process.terminate()
        assert server.process.wait() == 1


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has this time limit.")
def test_a_client_that_stops_reading_is_dropped(tmp_path):
    with (
        scripted(tmp_path, limits={"MAX_UNREAD_SECONDS": 1}) as server,
        contextlib.closing(server.send(CHAT, said("a" * 480, n=128, stream=True))),  # 14 MB, more than buffers hold
    ):
        until(lambda: any(key[:2] == ("requests_total", CHAT) for key in server.metrics()))
        figures = server.metrics()
        assert (figures["requests_total", CHAT, "499"], figures["places_taken"], server.log) == (1, 0, "")


@pytest.mark.parametrize("second", [None, pytest.param(signal.SIGTERM, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("first", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.heavy)])
def test_a_signal_lets_requests_finish_and_a_second_aborts_them(tmp_path, first, second):
    with scripted(tmp_path) as server, ThreadPoolExecutor() as pool:
        replies = [pool.submit(reply, server, stream, said(f"a{PAUSE}b")) for stream in (False, True)]
        server.wait_for(samples_running=2)
        server.process.send_signal(first)
        until(lambda: not server.is_listening())
        if second:
            server.process.send_signal(second)
            assert all(isinstance(one.exception(), openai.APIConnectionError) for one in replies)
        else:
            (tmp_path / "go").touch()
            assert [one.result().message.content for one in replies] == [f"a{PAUSE}b"] * 2
        assert (server.process.wait(), server.log) == (143 if second else 0, "")


def test_every_byte_is_spelt_as_itself(tmp_path):
    spelling = Spelling(Tokenizer.from_pretrained(write_tokenizer(tmp_path)))
    assert [spelling.bytes(token) for token in range(256)] == [bytes([byte]) for byte in range(256)]
    assert [spelling.text(token) for token in (97, 255, 256, 999)] == ["a", "bytes:\\xff", "<|pad|>", ""]


def test_a_port_in_use_stops_it_before_the_engine_is_made():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match=r"in use.*--port"):
        serve(pytest.fail, **OPTIONS | {"port": taken.getsockname()[1]})


@pytest.mark.parametrize(
    ("address", "key", "warns"), [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("127.0.0.1", None, False)]
)
def test_it_warns_of_an_open_address_without_a_key(monkeypatch, caplog, address, key, warns):
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: (address, 1))  # The test itself stays on loopback.
    with pytest.raises(ZeroDivisionError):
        serve(lambda: 1 / 0, **OPTIONS | {"api_key": key})
    assert ("--api-key" in caplog.text) == warns
