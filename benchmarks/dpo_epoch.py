"""One epoch of DPO against TRL's DPOTrainer.

python -m benchmarks.dpo_epoch --data gsm8k-test.jsonl

The data is JSON Lines with `question` and `answer`. A question's own answer is chosen, and the next one's rejected.
Both sides make the same steps on the same tokens: every weight trained by AdamW against a frozen copy, in float32,
with nothing recomputed. TRL pads a batch to its longest sequence only. Each side is a process of its own, and only
the steps are timed: no loading, tokenizing or compiling.
"""

import argparse
import itertools
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from benchmarks.report import table
from benchmarks.steppers import Workload

RATE, BETA = 1e-6, 0.1
Pairs = list[dict[str, str]]


class Epoch(NamedTuple):
    seconds: float
    positions: int  # that one model's layers compute
    losses: list[float]


def make_pairs(model: str, rows: list[dict[str, str]]) -> Pairs:
    """As text, since the two would end a chat's reply differently: TRL trains on the template's last line break."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return [
        {
            "prompt": str(
                tokenizer.apply_chat_template(
                    [{"role": "user", "content": row["question"]}], tokenize=False, add_generation_prompt=True
                )
            ),
            "chosen": f"{row['answer']}{tokenizer.eos_token}",
            "rejected": f"{other['answer']}{tokenizer.eos_token}",
        }
        for row, other in itertools.pairwise(rows)
    ]


def easydel_epoch(model: str, pairs: Pairs, batch: int, folder: str) -> Epoch:
    import jax

    from easydel.core.hypergraph import Task
    from easydel.infra.elarge_model import load_settings
    from easydel.trainers.methods.pairs import packing_of
    from easydel.trainers.preparation import prepare
    from easydel.trainers.step.assembly import assemble

    trainer = {"trainer_type": "dpo", "beta": BETA, "total_batch_size": batch, "shuffle_train_dataset": False}
    trainer |= {"learning_rate": RATE, "weight_decay": 0, "clip_grad": 1, "num_train_epochs": 1, "max_length": 1024}
    config = {"model": {"name_or_path": model}, "loader": {"dtype": "fp32"}, "trainer": trainer}
    job = prepare(load_settings(config | {"mixture": {"informs": [{"data_files": pairs}], "cache_dir": folder}}))
    graph = assemble(job, ahead=False)  # Compiling is subtracted, so all of it must be within the timing.
    graph.verbose = False
    compiling, losses = [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds * event.endswith("backend_compile_duration"))
    )
    started = time.perf_counter()
    task = Task(train=True, epochs=1, tags="train")
    graph.run([task], log_steps=1, after_step=lambda line: losses.append(line["loss"]))
    jax.block_until_ready(jax.tree.leaves(graph["*/model"].module))
    seconds = time.perf_counter() - started - sum(compiling)
    packing = packing_of(job.resolved, job.method, graph["*/model"].module)
    steps = (job.data.train.packed(packing) if packing else job.data.train).batches(0, batch)
    print(f"easydel compiled for {sum(compiling):.0f} s")
    return Epoch(seconds, sum(step.get("distinct", step["input_ids"]).size for step in steps), losses)


def trl_epoch(model: str, pairs: Pairs, batch: int, folder: str) -> Epoch:
    import datasets
    import torch
    import transformers
    import trl

    options = {"per_device_train_batch_size": batch, "num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    options |= {"learning_rate": RATE, "beta": BETA, "lr_scheduler_type": "constant", "logging_steps": 1}
    options |= {"gradient_checkpointing": False, "bf16": False, "use_cpu": True, "pad_to_multiple_of": None}
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32) for _ in "12")
    trainer = trl.DPOTrainer(
        policy,
        reference,
        trl.DPOConfig(folder, report_to="none", disable_tqdm=True, save_strategy="no", **options),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(model),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    seconds = trainer.train().metrics["train_runtime"]
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return Epoch(seconds, sum(step["input_ids"].numel() for step in trainer.get_train_dataloader()), losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--pairs", type=int, default=12)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--model", default=Workload.model)
    args = parser.parse_args()
    with open(args.data, encoding="utf-8") as file:
        pairs = make_pairs(args.model, [json.loads(line) for line in itertools.islice(file, args.pairs + 1)])

    epochs = {}
    for name, function in {"easydel": easydel_epoch, "TRL": trl_epoch}.items():
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as process:
            epochs[name] = process.submit(function, args.model, pairs, args.batch, folder).result()
        print(f"{name}: {epochs[name].positions} positions, losses", *(f"{loss:.4f}" for loss in epochs[name].losses))
    table(list(epochs), {"pairs/minute": [60 * len(pairs) / epoch.seconds for epoch in epochs.values()]})


if __name__ == "__main__":
    main()
