"""64 clients send a server process 2,000 requests on loopback, a tenth malformed and a tenth abandoned.

python -m benchmarks.serving_load [--model MODEL] [--requests 2000]

It fails unless every good request is answered, every malformed one gets a 4xx, and all pages come back.
"""

import argparse
import contextlib
import http.client
import json
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from prometheus_client.parser import text_string_to_metric_families

CLIENTS = 64
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELD = ("pages_used", "samples_running", "samples_waiting", "places_taken")
MALFORMED = [
    (CHAT, '{"messages": [{"role": "user", "content": "Hi"'),
    (CHAT, '{"messages": "Hi"}'),
    (CHAT, '{"messages": [{"role": "user", "content": "\\ud800"}]}'),
    (CHAT, "[" * 100_000),
    (TEXT, '{"prompt": "Hi", "temperature": NaN}'),
    (TEXT, '{"prompt": "Hi", "n": 100000}'),
    (TEXT, '{"prompt": "Hi", "model": "another"}'),
    (TEXT, '{"prompt": [[1], [2000000000]]}'),
    (TEXT, json.dumps({"prompt": "word " * 200_000})),
    ("/v1/nothing", "{}"),
]


def post(address, path, body):
    connection = http.client.HTTPConnection(address, timeout=600)
    connection.request("POST", path, body.encode(), {"Content-Type": "application/json"})
    return contextlib.closing(connection)


def question(draw, tokens):
    """A chat or a text, streamed or not, whose reply has exactly `tokens` tokens."""
    text = f"What is {draw.randrange(100)} plus {draw.randrange(100)}?"
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    path, body = draw.choice([(CHAT, {"messages": chat}), (TEXT, {"prompt": text})])
    body |= {"max_tokens": tokens, "ignore_eos": True, "temperature": draw.choice([0, 0.8])}
    return path, body | {"stream": draw.random() < 0.5, "stream_options": {"include_usage": True}}


def good(address, draw):
    path, body = question(draw, draw.randint(4, 16))
    with post(address, path, json.dumps(body)) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200 or (body["stream"] and not text.endswith("data: [DONE]\n\n")):
        return False
    last = text.split("\n\n")[-3].removeprefix("data: ") if body["stream"] else text
    return json.loads(last)["usage"]["completion_tokens"] == body["max_tokens"]


def malformed(address, draw):
    with post(address, *draw.choice(MALFORMED)) as connection:
        response = connection.getresponse()
        return response.status in (400, 404) and bool(json.loads(response.read())["error"]["message"])


def abandoned(address, draw):
    """A stream is left at its first chunk. Any other is left within a second, and may still be waiting."""
    path, body = question(draw, 400)
    with post(address, path, json.dumps(body)) as connection:
        if body["stream"]:
            return connection.getresponse().readline().startswith(b"data: ")
        time.sleep(draw.random())
        return True


def metrics(address):
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {family.name.removeprefix("easydel_"): family.samples[0].value for family in families if family.samples}


def load(address, process, count):
    """Prints the run's figures, and says whether all went well."""

    def client(number):
        kind, started = {3: malformed, 7: abandoned}.get(number % 10, good), time.perf_counter()
        try:
            passed = kind(address, random.Random(number))
        except (OSError, http.client.HTTPException):
            passed = False
        return kind, passed, time.perf_counter() - started, process.memory_info().rss / 1e6

    idle, started = process.memory_info().rss / 1e6, time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        kinds, passes, waits, memory = zip(*pool.map(client, range(count)), strict=True)
    seconds, deadline = time.perf_counter() - started, time.monotonic() + 10
    while any((end := metrics(address))[name] for name in HELD) and time.monotonic() < deadline:
        time.sleep(0.1)

    sent, passed = Counter(kinds), Counter(kind for kind, ok in zip(kinds, passes, strict=True) if ok)
    for kind, outcome in (good, "answered in full"), (malformed, "refused with a 4xx"), (abandoned, "left"):
        print(f"{kind.__name__:<10} {passed[kind]:>5} of {sent[kind]:>5} {outcome}")
    print(f"afterwards, of {end['pages']:.0f} pages:", ", ".join(f"{name} {end[name]:.0f}" for name in HELD))
    cuts = statistics.quantiles((wait for kind, wait in zip(kinds, waits, strict=True) if kind is good), n=100)
    print(f"{seconds:.0f} s, {count / seconds:.1f} requests/s, {end['generated_tokens'] / seconds:.0f} tokens/s")
    print(f"a good request's time: median {cuts[49]:.2f} s, 99th percentile {cuts[98]:.2f} s")
    tenths = [max(memory[count * tenth // 10 : count * (tenth + 1) // 10]) for tenth in range(10)]
    print(f"resident MB: {idle:.0f} at first; the most in each tenth of the run:", *(f"{one:.0f}" for one in tenths))
    print(f"the last tenth's over the second's: {tenths[-1] / tenths[1]:.3f}")
    return all(passes) and not any(end[name] for name in HELD)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()
    if args.requests < 10:
        parser.error("--requests must be at least 10")

    command = [Path(sys.executable).with_name("easydel"), "serve", args.model, "--port", "0"]
    with subprocess.Popen(
        [*command, "loader.dtype=fp32", "esurge.max_model_len=512"], stdout=subprocess.PIPE
    ) as server:
        try:
            if not (greeting := server.stdout.readline().decode()):
                sys.exit("The server did not start.")
            passed = load(urlsplit(greeting.split()[-1]).netloc, psutil.Process(server.pid), args.requests)
        finally:
            server.terminate()
    sys.exit(0 if passed and server.returncode == 0 else "FAILED")


if __name__ == "__main__":
    main()
