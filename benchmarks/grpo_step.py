"""Steps of GRPO against TRL's GRPOTrainer: sampling, scoring and the update.

python -m benchmarks.grpo_step --data gsm8k-test.jsonl

The data is JSON Lines with `question`. Both sides take the same prompts, and train every weight by AdamW in float32
with nothing recomputed. Each draws its own samples, so their mean lengths are printed. The reward tells all samples
apart, so that none is left out of our step. Each side is a process. The first step and compiling aren't counted.
"""

import argparse
import itertools
import json
import multiprocessing
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks.report import table
from benchmarks.steppers import Workload

RATE = 1e-6
Steps = list[tuple[float, float]]  # when each ended, and its samples' mean length


def arbitrary(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def easydel_steps(args: argparse.Namespace, rows: list[Any], folder: str) -> Steps:
    import jax

    from easydel.core.hypergraph import Task
    from easydel.infra.elarge_model import load_settings
    from easydel.trainers.preparation import prepare
    from easydel.trainers.step.assembly import assemble

    trainer = {"trainer_type": "grpo", "reward_funcs": [arbitrary], "learning_rate": RATE, "weight_decay": 0}
    trainer |= {"total_batch_size": args.prompts, "num_return_sequences": args.samples, "clip_grad": 1}
    trainer |= {"max_prompt_length": 192, "max_completion_length": args.tokens, "shuffle_train_dataset": False}
    config = {"model": {"name_or_path": args.model}, "loader": {"dtype": "fp32"}, "trainer": trainer}
    mixture = {"informs": [{"data_files": rows}], "cache_dir": folder}
    graph = assemble(prepare(load_settings(config | {"mixture": mixture})))
    graph.verbose = False
    compiling: list[float] = []
    steps: Steps = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds * event.endswith("backend_compile_duration"))
    )
    graph.run(
        [Task(train=True, epochs=1, tags="train")],
        after_step=lambda line: steps.append((time.perf_counter() - sum(compiling), line["completion_length"])),
    )
    print(f"easydel compiled for {sum(compiling):.0f} s")
    return steps


def trl_steps(args: argparse.Namespace, rows: list[Any], folder: str) -> Steps:
    import datasets
    import torch
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                steps.append((time.perf_counter(), logs["completions/mean_length"]))

    steps: Steps = []
    options = {"per_device_train_batch_size": args.prompts * args.samples, "num_generations": args.samples}
    options |= {"max_completion_length": args.tokens, "num_train_epochs": 1, "shuffle_dataset": False}
    options |= {"learning_rate": RATE, "lr_scheduler_type": "constant", "logging_steps": 1}
    options |= {"gradient_checkpointing": False, "bf16": False, "use_cpu": True, "pad_to_multiple_of": None}
    trainer = trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        arbitrary,
        trl.GRPOConfig(folder, report_to="none", disable_tqdm=True, save_strategy="no", **options),
        train_dataset=datasets.Dataset.from_list(rows),
        callbacks=[Clock()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--prompts", type=int, default=2, help="in a step")
    parser.add_argument("--samples", type=int, default=8, help="for each prompt")
    parser.add_argument("--tokens", type=int, default=64, help="the most in a sample")
    parser.add_argument("--steps", type=int, default=4, help="after the first")
    parser.add_argument("--model", default=Workload.model)
    args = parser.parse_args()
    with open(args.data, encoding="utf-8") as file:
        lines = itertools.islice(file, args.prompts * (args.steps + 1))
        rows = [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines]

    rates = {}
    for name, function in {"easydel": easydel_steps, "TRL": trl_steps}.items():
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as process:
            ends, lengths = np.array(process.submit(function, args, rows, folder).result()).T
        print(f"{name}: {lengths[1:].mean():.1f} tokens a sample; seconds a step:", *np.diff(ends).round(1))
        rates[name] = 60 / np.diff(ends).mean()
    table(list(rates), {"steps/minute": list(rates.values())})


if __name__ == "__main__":
    main()
