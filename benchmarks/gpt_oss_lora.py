"""LoRA on gpt-oss-20b in MXFP4 at 4,096 tokens, with random weights: `python -m benchmarks.gpt_oss_lora`.

It writes a checkpoint of 14 GB in the published layout, loads it, and makes the step that `easydel plan` compiles in
tests/accelerators. It prints each step's time and the device's peak memory. `--tiny` checks the script on a CPU, and
any other argument overrides the config.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

from easydel.core.hypergraph import Task
from easydel.infra.base_module.hf.table import entries
from easydel.infra.elarge_model import load_settings
from easydel.modules import load_model
from easydel.trainers.preparation import prepare
from easydel.trainers.step.assembly import assemble
from tests.accelerators.plans import LORA, RECOMPUTED
from tests.accelerators.test_quantized import GPT_OSS_20B

STEPS, TOKENS = 6, 256
TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8, "vocab_size": 256}


def write_checkpoint(folder: Path, config: dict[str, Any]) -> None:
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 0}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "0"}))
    Tokenizer(models.WordLevel({str(id): id for id in range(TOKENS)}, "0")).save(str(folder / "tokenizer.json"))
    random, files = np.random.default_rng(0), {}
    for number, entry in enumerate(entries(load_model(folder, abstract=True, widen=True))):
        shape = entry.stored_shape(entry.variable.shape)
        if entry.linear and entry.linear.groups:
            blocks = (shape[0], shape[2], shape[1] // 32)
            codes = random.integers(256, size=(*blocks, 16), dtype=np.uint8)
            parts = {"_blocks": codes, "_scales": np.full(blocks, 120, np.uint8)}
        else:
            values = 0.02 * random.standard_normal(shape, np.float32) + (entry.variable.kind == "norm")
            parts = {"": values.astype(jax.numpy.bfloat16)}
        tensors = {name + suffix: part for _, name in entry.tensors() for suffix, part in parts.items()}
        save_file(tensors, folder / f"{number}.safetensors")
        files |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def main(arguments: list[str]) -> None:
    tiny, overrides = "--tiny" in arguments, [word for word in arguments if word != "--tiny"]
    length = 64 if tiny else 4096
    rows = [{"input_ids": row} for row in np.random.default_rng(0).integers(1, TOKENS, (STEPS, length)).tolist()]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        write_checkpoint(Path(folder), GPT_OSS_20B | (TINY if tiny else {}))
        config = {
            "model": {"name_or_path": folder},
            "mixture": {"informs": [{"data_files": rows}], "cache_dir": cache},
            "trainer": {"total_batch_size": 1, "max_length": length, "max_training_steps": STEPS},
        }
        times = [time.perf_counter()]

        def report(what: str) -> None:
            times.append(time.perf_counter())
            peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
            print(
                f"{what}: {times[-1] - times[-2]:.2f} s" + (f", peak {peak / 1e9:.2f} GB" if peak else ""), flush=True
            )

        def after_step(graph: Any) -> None:
            jax.block_until_ready(jax.tree.leaves(graph["*/model"].module))
            report(f"step with loss {float(graph['*/objective'].forward()):.3f}")

        graph = assemble(prepare(load_settings(config, [RECOMPUTED, *LORA, *overrides])))
        report("loading")
        graph.verbose, graph["*/objective"].keep = False, True
        graph.run([Task(train=True, steps=STEPS, tags="train", every=[(1, [after_step])])])


if __name__ == "__main__":
    main(sys.argv[1:])
