"""The engine against llama.cpp's `llama-server` and against `generate` in fixed batches, in float32.

python -m benchmarks.serving_speed GSM8K.jsonl --llama-server PATH

Both servers get the same token ids over loopback, in turns. Only one of them is working at any time.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import httpx
import numpy as np

from benchmarks.report import table
from benchmarks.steppers import Workload
from easydel.inference.host.process import tune_process
from easydel.infra.base_module.text import Tokenizer
from easydel.modules import load_model
from easydel.trainers.shipping.gguf.writing import GGUFFile

AT_ONCE, CONTEXT = 32, 1280
Work = list[tuple[list[int], int]]  # prompts, and the lengths of their replies


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[httpx.Client]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log)
        try:
            while not _is_up(client):
                if server.poll() is not None:
                    log.seek(0)
                    raise SystemExit(log.read())
                time.sleep(0.5)
            yield client
        finally:
            server.terminate()
            server.wait()


def _is_up(client: httpx.Client) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def complete(client: httpx.Client, work: Work) -> list[str]:
    def one(ids: list[int], count: int) -> str:
        body = {"model": "model", "prompt": ids, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        reply = client.post("/v1/completions", json=body).raise_for_status().json()
        assert reply["usage"]["completion_tokens"] == count
        return reply["choices"][0]["text"]

    with ThreadPoolExecutor(AT_ONCE) as clients:
        return list(clients.map(one, *zip(*work, strict=True)))


def in_fixed_batches(model, work: Work) -> None:
    for start in range(0, len(work), AT_ONCE):
        prompts, counts = zip(*work[start : start + AT_ONCE], strict=True)
        width = max(map(len, prompts))
        mask = np.arange(width) >= width - np.array([len(ids) for ids in prompts])[:, None]
        ids = np.zeros(mask.shape, np.int32)
        ids[mask] = np.concatenate(prompts)
        model.generate(ids, mask, max_new_tokens=max(counts), min_new_tokens=max(counts), do_sample=False)


def seconds(run: Callable[[Work], object], work: Work) -> float:
    started = time.perf_counter()
    run(work)
    return time.perf_counter() - started


def speeds(sides: list[Callable[[Work], object]], rounds: list[Work]) -> list[float]:
    found = [[sum(count for _, count in work) / seconds(side, work) for side in sides] for work in rounds]
    return [statistics.median(column) for column in zip(*found, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="GSM8K as JSON lines")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--model", default=Workload.model, help="a Llama with SmolLM2's tokenizer")
    parser.add_argument("--rounds", type=int, default=1, help="of the 64 requests")
    args = parser.parse_args()

    tune_process()  # as the server does, so that `generate` has the same allocator
    tokenizer, model, random = Tokenizer.from_pretrained(args.model), load_model(args.model), np.random.default_rng(0)
    questions = (json.loads(line)["question"] for line in args.data.read_text().splitlines())
    # Every round has questions of its own, or the prefix caches would know them.
    prompts = map(tokenizer.encode_prompt, questions)
    many = [[(ids, int(random.integers(16, 257))) for ids in islice(prompts, 64)] for _ in range(args.rounds)]
    single = [[(ids, 128)] for ids in islice(prompts, 7)]
    shared = [tokenizer.encode(" ".join(islice(questions, 30)))[:1000] for _ in range(3)]
    pairs = [[[(start + tokenizer.encode(next(questions))[:16], 1)] for _ in range(2)] for start in shared]

    with tempfile.TemporaryDirectory() as scratch:
        GGUFFile(load_model(args.model), tokenizer, "fp32").write(gguf := Path(scratch, "model.gguf"), args.model)
        ours = [sys.executable, "-m", "easydel.infra.elarge_model", "serve", args.model, "loader.dtype=fp32"]
        ours += [f"esurge.max_model_len={CONTEXT}", "--served-model-name", "model"]
        theirs = [args.llama_server, "-m", str(gguf), "-np", str(AT_ONCE), "-c", str(AT_ONCE * CONTEXT)]
        theirs += ["-t", str(len(os.sched_getaffinity(0)))]
        with serving(ours) as first, serving(theirs) as second:
            sides = [partial(complete, client) for client in (first, second)]
            texts = [side([(next(iter(single[0]))[0], 16)]) for side in sides]
            print(f"the two servers' greedy text is {'the same' if texts[0] == texts[1] else 'DIFFERENT'}")
            rows = {"tokens/s, one request": speeds(sides, single[1:])}
            gains = [[seconds(side, cold) / seconds(side, warm) for cold, warm in pairs] for side in sides]
            rows["first token, times sooner from the cache"] = [statistics.median(found) for found in gains]
            table(["easydel", "llama-server"], rows)
            for work in many:
                in_fixed_batches(model, work)  # compiles
            figures = speeds([*sides, partial(in_fixed_batches, model)], many)
            table(["easydel", "llama-server", "generate"], {f"tokens/s, {AT_ONCE} at a time": figures})


if __name__ == "__main__":
    main()
