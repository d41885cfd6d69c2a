"""lm-eval on the engine against its own `hf` model, in float32, on four tasks made from GSM8K.

python -m benchmarks.harness_speed GSM8K.jsonl

Each side is a process, timed from its start to its exit. Ours runs twice: with no compiled programs, then with them.
The peer is spared what we are: it reads only these task files, and describes neither its machine nor its model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import yaml

from benchmarks.report import table

KINDS = ("loglikelihood", "loglikelihood_rolling", "generate_until")
ROWS = {"few_shot_choice": 10, "zero_shot_choice": 20, "perplexity": 20, "few_shot_reply": 16}


def write_tasks(folder: Path, data: Path, scale: float) -> None:
    rows = [json.loads(line) for line in data.read_text("utf-8").splitlines()[:200]]
    steps = [row["answer"].splitlines()[0] for row in rows]
    for n, row in enumerate(rows):
        answer, row["label"] = int(row["answer"].rpartition("####")[2].replace(",", "")), n % 4
        row["numbers"] = [str(answer + 7 * (place - n % 4)) for place in range(4)]
        row["steps"] = [steps[(n + place - n % 4) % len(rows)] for place in range(4)]
    choice = {"output_type": "multiple_choice", "doc_to_target": "label", "metric_list": [{"metric": "acc"}]}
    tasks = {
        "few_shot_choice": choice | {"doc_to_choice": "numbers", "num_fewshot": 5},
        "zero_shot_choice": choice | {"doc_to_choice": "steps"},
        "perplexity": {
            "output_type": "loglikelihood_rolling",
            "doc_to_target": "{{question}}\n{{answer}}",
            "metric_list": [{"metric": "bits_per_byte"}],
        },
        "few_shot_reply": {
            "output_type": "generate_until",
            "doc_to_target": "answer",
            "generation_kwargs": {"until": ["Question:"], "do_sample": False, "max_gen_toks": 96},
            "metric_list": [{"metric": "exact_match"}],
            "num_fewshot": 2,
        },
    }
    for name, own in tasks.items():
        files = {split: str(folder / f"{name}.{split}.jsonl") for split in ("test", "train")}
        for path, some in zip(files.values(), (rows[: max(2, int(ROWS[name] * scale))], rows[100:]), strict=True):
            Path(path).write_text("".join(json.dumps(row) + "\n" for row in some))
        shared = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": files}, "test_split": "test"}
        shared |= {"fewshot_split": "train", "doc_to_text": "Question: {{question}}\nAnswer:"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(shared | own))


def timed(model_class: type, seconds: Counter) -> None:
    def wrapped(kind: str):
        method = getattr(model_class, kind)

        def answer(self, requests):
            getattr(self, "engine", None)  # Loading is part of the whole, and of no task.
            start, answers = time.perf_counter(), method(self, requests)
            seconds[kind] += time.perf_counter() - start
            return answers

        return answer

    for kind in KINDS:
        setattr(model_class, kind, wrapped(kind))


def ours(model: str, folder: Path, seconds: Counter, batch_size: int) -> dict:
    from easydel.inference import harness

    timed(harness.EasyDeLLM, seconds)
    options = ["--tasks", ",".join(ROWS), "--include-path", str(folder), "--output", str(folder / "report.json")]
    harness.command([model, "eval.log_samples=true", "loader.dtype=fp32", *options])
    return json.loads((folder / "report.json").read_text())["samples"]


def theirs(model: str, folder: Path, seconds: Counter, batch_size: int) -> dict:
    from lm_eval import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager
    from transformers import PreTrainedTokenizerFast

    timed(HFLM, seconds)
    tasks = TaskManager(include_path=folder, include_defaults=False).load(list(ROWS))
    for task in tasks["tasks"].values():
        task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
        task.set_fewshot_seed(1234)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)  # AutoTokenizer drops SmolLM2's splitting of digits.
    peer = HFLM(model, tokenizer=tokenizer, dtype="float32", device="cpu", batch_size=batch_size)
    return evaluate(lm=peer, task_dict=tasks)["samples"]


def answers_in(samples: list[dict]) -> list[str | float]:
    return [one[0] if isinstance(one, list | tuple) else one for sample in samples for (one,) in sample["resps"]]


def run(side: str, folder: Path) -> tuple[dict[str, float], dict[str, list]]:
    command = [sys.executable, "-m", "benchmarks.harness_speed", *sys.argv[1:], "--side", side, str(folder)]
    caches = {"JAX_COMPILATION_CACHE_DIR": str(folder / "programs"), "HF_DATASETS_CACHE": str(folder / side)}
    caches["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"  # as in our own cache
    start = time.perf_counter()
    ended = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    whole = time.perf_counter() - start
    if ended.returncode:
        raise SystemExit(ended.stderr)
    seconds, answers = json.loads(ended.stdout.splitlines()[-1])
    return seconds | {"start-up": whole - sum(seconds.values()), "whole": whole}, answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--batch-size", type=int, default=8, help="the peer's")
    parser.add_argument("--scale", type=float, default=1, help="times as many rows, up to 5")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        seconds = Counter()
        samples = {"ours": ours, "hf": theirs}[args.side[0]](args.model, Path(args.side[1]), seconds, args.batch_size)
        return print(json.dumps([seconds, {name: answers_in(samples[name]) for name in ROWS}]))
    with tempfile.TemporaryDirectory() as name:
        write_tasks(folder := Path(name), args.data, args.scale)
        (first, answers), (peer, expected), (second, _) = (run(side, folder) for side in ("ours", "hf", "ours"))
    table(["hf", "first run", "second run"], {f"{key}, s": [peer[key], first[key], second[key]] for key in peer})
    print(
        "As a whole, {:.2f} and {:.2f} times as fast".format(*(peer["whole"] / one["whole"] for one in (first, second)))
    )
    for name in ROWS:
        pairs = list(zip(answers[name], expected[name], strict=True))
        if isinstance(pairs[0][0], str):
            print(f"{name}: {sum(one == other for one, other in pairs)} of {len(pairs)} replies are equal")
        else:
            print(f"{name}: {len(pairs)} log-likelihoods differ by {max(abs(a - b) for a, b in pairs):.1e} at most")


if __name__ == "__main__":
    main()
