"""Data preparation against `datasets.map`, its growth with the size of the file, and how full packed rows are.

python -m benchmarks.data_preparation --data gsm8k-test.jsonl

`--data` is JSON Lines with question and answer, repeated as chats to fill each size. Every measurement runs in a fresh
process with an empty cache, and leaves out imports and loading the tokenizer.
"""

import argparse
import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil

from benchmarks.report import table


def write_chats(data: Path, path: Path, megabytes: float) -> None:
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    with path.open("w") as file:
        size = 0
        for number, row in enumerate(cycle(rows)):
            turns = ("user", f"{number}. {row['question']}"), ("assistant", row["answer"])
            size += file.write(
                json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}) + "\n"
            )
            if size >= megabytes * 1e6:
                return


def preparer(model: str, path: Path, cache: str) -> Any:
    from easydel.infra.elarge_model import resolve_config
    from easydel.trainers.data import load_tokenizer, prepare_data

    mixture = {"informs": [{"data_files": str(path)}], "cache_dir": cache}
    cfg = resolve_config({"model": {"name_or_path": model}, "mixture": mixture, "trainer": {"max_length": 1024}})
    tokenizer = load_tokenizer(cfg["model"], cfg["loader"])
    tokenizer.encode("")
    return lambda: prepare_data(cfg, tokenizer, "tokens", tokenizer.model_config)


def ours(model: str, path: Path, cache: str) -> Any:
    """Reads, renders, finds the replies, tokenizes, and packs an epoch."""
    prepare = preparer(model, path, cache)
    return lambda: prepare().train.steps(0, 8)


def theirs(model: str, path: Path, cache: str, batched: bool = False) -> Any:
    """Reads, renders and tokenizes."""
    import datasets
    from transformers import PreTrainedTokenizerFast

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    return lambda: datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=cache).map(
        lambda rows: {"input_ids": tokenizer.apply_chat_template(rows["messages"])["input_ids"]},
        batched=batched,
        remove_columns="messages",
    )


def _cpu_seconds() -> float:
    """With those of the process that runs the template."""
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def _measure(side: Any, model: str, path: Path, *options: Any) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory(dir=path.parent) as cache:
        run = side(model, path, cache, *options)
        wall, cpu = time.perf_counter(), _cpu_seconds()
        run()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        peak += sum(child.memory_info().rss for child in psutil.Process().children()) / 1e6
        return time.perf_counter() - wall, _cpu_seconds() - cpu, peak


def measure(*arguments: Any) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak megabytes."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer-size", type=float, default=10, metavar="MB", help="0 leaves the comparison out")
    parser.add_argument("--sizes", type=float, nargs="*", default=[100, 1000], metavar="MB", help="for growth")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chats.jsonl")
        if args.peer_size:
            write_chats(args.data, path, args.peer_size)
            sides = {"easydel": (ours,), "datasets.map": (theirs,), "batched=True": (theirs, True)}
            rounds = [
                [measure(side, args.model, path, *more) for side, *more in sides.values()] for _ in range(args.rounds)
            ]
            seconds, cpu, _ = zip(*map(min, zip(*rounds, strict=True)), strict=True)
            speeds = {"MB/s": seconds, "MB per CPU second": cpu}
            table(list(sides), {name: [args.peer_size / one for one in times] for name, times in speeds.items()})

        results = []
        for size in args.sizes:
            write_chats(args.data, path, size)
            seconds, cpu, peak = measure(ours, args.model, path)
            results.append((seconds / size, cpu / size, peak))
            time_ratio, cpu_ratio, peak_ratio = (
                now / first for now, first in zip(results[-1], results[0], strict=True)
            )
            print(
                f"{size:g} MB: {seconds:.1f} s, peak {peak:.0f} MB; against the first size, {time_ratio:.2f} times the "
                f"time per MB ({cpu_ratio:.2f} in CPU time) and {peak_ratio:.2f} times the peak",
                flush=True,
            )

        rows = [batch["segment_ids"] for batch in preparer(args.model, args.data, folder)().train.batches(0, 1)]
        fill = sum((row > 0).mean() for row in rows) / len(rows)
        print(f"{args.data.name} packs into {len(rows)} rows of 1,024, {fill:.1%} full")


if __name__ == "__main__":
    main()
