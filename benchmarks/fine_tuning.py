"""One epoch of supervised fine-tuning against TRL's SFTTrainer, with and without its packing.

python -m benchmarks.fine_tuning --data gsm8k-test.jsonl

The data is JSON Lines with `question` and `answer`. Every side trains on the replies alone, in float32, with nothing
recomputed, and in a process of its own. Ours uses its default settings. Only the steps are timed: no loading,
tokenizing or compiling.
"""

import argparse
import itertools
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.report import table
from benchmarks.steppers import Workload


def easydel_seconds(model: str, rows: list[dict[str, str]], folder: str) -> float:
    import jax

    from easydel.core.hypergraph import Task
    from easydel.infra.elarge_model import load_settings
    from easydel.trainers.preparation import prepare
    from easydel.trainers.step.assembly import assemble

    mixture = {"informs": [{"data_files": rows}], "cache_dir": folder}
    settings = load_settings({"model": {"name_or_path": model}, "loader": {"dtype": "fp32"}, "mixture": mixture})
    graph = assemble(prepare(settings), ahead=False)  # Compiling is subtracted, so it must be within the timing.
    graph.verbose = False
    compiling = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds * event.endswith("backend_compile_duration"))
    )
    started = time.perf_counter()
    graph.run([Task(train=True, epochs=1, tags="train")])
    jax.block_until_ready(jax.tree.leaves(graph["*/model"].module))
    return time.perf_counter() - started - sum(compiling)


def trl_seconds(model: str, rows: list[dict[str, str]], folder: str, packing: bool) -> float:
    import datasets
    import torch
    import transformers
    import trl

    options = {"per_device_train_batch_size": 1 if packing else 8, "packing": packing, "num_train_epochs": 1}
    options |= {"gradient_checkpointing": False, "bf16": False, "use_cpu": True, "save_strategy": "no"}
    chats: Any = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in rows
    ]
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        trl.SFTConfig(folder, report_to="none", disable_tqdm=True, **options),
        train_dataset=datasets.Dataset.from_list(chats),
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(model),
    )
    return trainer.train().metrics["train_runtime"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--model", default=Workload.model)
    args = parser.parse_args()
    with open(args.data, encoding="utf-8") as file:
        rows = [json.loads(line) for line in itertools.islice(file, args.rows)]

    sides = {"easydel": (easydel_seconds,), "TRL": (trl_seconds, False), "TRL packed": (trl_seconds, True)}
    rates = []
    for function, *more in sides.values():
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as process:
            rates.append(len(rows) / process.submit(function, args.model, rows, folder, *more).result())
    table(list(sides), {"examples/s": rates})


if __name__ == "__main__":
    main()
