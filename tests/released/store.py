"""Stores what a release promises. With that release installed: `python -m tests.released.store FOLDER`."""

import importlib
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import easydel.trainers
from easydel.infra.elarge_model import deep_merge, resolve_config, to_jsonable
from easydel.modules import load_model
from tests.released import surface
from tests.trainers import tiny

STEPS = 24
MODULES = """
    core.hypergraph infra.base_config infra.base_module infra.elarge_model infra.elarge_model.cli
    infra.elarge_model.defaults infra.elarge_model.normalizer infra.elarge_model.types infra.elarge_model.utils
    infra.etils infra.factory kernels modules modules.decoder modules.layers modules.lora trainers trainers.data
    trainers.methods"""
SMALL = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
EXPERTS = {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "dense": {},
    # Dense, dense, experts, twice: runs of equal layers, and a period.
    "mixed": EXPERTS | {"model_type": "qwen3_moe", "num_hidden_layers": 6, "decoder_sparse_step": 3},
    "acme": {"model_type": "acme", "architectures": ["AcmeForCausalLM"]},
    "running": {"model_type": "running", "architectures": ["RunningForCausalLM"]},
}
LORA = {"lora": {"rank": 2, "alpha": 4, "dropout": 0.1}}
GRPO = {"trainer_type": "grpo", "reward_funcs": [{"type": "regex", "pattern": "[a-z]"}], "max_completion_length": 4}
RUNS = {
    "full": ("dense", "chats", {}),
    "lora": ("dense", "chats", LORA),
    "experts": ("mixed", "chats", {}),
    "experts-lora": ("mixed", "chats", LORA),
    "dpo": ("dense", "pairs", {"trainer_type": "dpo", "beta": 0.2}),
    "grpo": ("dense", "pairs", GRPO | {"total_batch_size": 3, "gradient_accumulation_steps": 2, "beta": 0.1}),
    "plugin-method": ("acme", "pairs", {"trainer_type": "margin", "gap": 0.3}),
    "plugin-model": ("running", "chats", {}),
}


def store_surface(folder):
    (folder / "api").mkdir(exist_ok=True)
    for name in (f"easydel.{name}" for name in MODULES.split()):
        (folder / "api" / f"{name}.pyi").write_text(surface.stub(name))
    keys = sorted(surface.config_keys(json.loads(surface.printed("schema"))))
    methods = ("sft", "base", "dpo", "orpo", "kto", "reward", "grpo", "distillation")
    extras = {"grpo": {"trainer": {"reward_funcs": [{"type": "regex", "pattern": "a"}]}}}
    extras["distillation"] = {"teacher_model": {"name_or_path": "b"}}
    configs = [
        deep_merge({"model": {"name_or_path": "a"}, "trainer": {"trainer_type": name}}, extras.get(name, {}))
        for name in methods
    ]
    resolved = [[config, to_jsonable(resolve_config(config))] for config in configs]
    write(folder / "settings.json", {"commands": surface.commands(), "keys": keys, "resolved": resolved})


def store_runs():
    expected = {"generated": {}, "runs": {}}
    for name, config in MODELS.items():
        tiny.write_model(Path(name), **SMALL | {"moe_intermediate_size": 8, "initializer_range": 0.3} | config)
        expected["generated"][name] = load_model(name).generate([[5, 6, 7]], max_new_tokens=8).tolist()
    tiny.write_rows("chats.jsonl", tiny.chats())
    pairs = [{"prompt": f"{n}+{n}=", "chosen": f"{2 * n}", "rejected": "no" * (1 + n % 3)} for n in range(24)]
    tiny.write_rows("pairs.jsonl", pairs)
    for name, (model, rows, trainer) in RUNS.items():
        common = {"learning_rate": 3e-3, "total_batch_size": 2, "max_length": 96, "max_training_steps": STEPS}
        config = {
            "model": {"name_or_path": model},
            "loader": {"dtype": "fp32"},
            "mixture": {"informs": [{"data_files": f"{rows}.jsonl"}], "eval_fraction": 2},
            "trainer": common | {"scheduler": "cosine", "log_steps": 1, "save_directory": f"run-{name}"} | trainer,
        }
        write(Path(f"{name}.json"), config)
        with tempfile.TemporaryDirectory() as unbroken:
            easydel.trainers.train(deep_merge(config, {"trainer": {"save_directory": unbroken}}))
            expected["runs"][name] = tiny.losses(unbroken)
        threading.Thread(target=stop_soon, args=[Path(f"run-{name}/metrics.jsonl")]).start()
        with suppress(SystemExit):
            easydel.trainers.train(config)
        assert 2 <= len(tiny.losses(f"run-{name}")) < STEPS - 4, "The run ended before it could be stopped."
    write(Path("expected.json"), expected)


def make_portable():
    """Drops the chart and TensorBoard's files, which a run writes anew, and makes the models' paths relative."""
    for run in Path().glob("run-*"):
        shutil.rmtree(run / "tensorboard")
        (run / "loss.png").unlink()
        (run / "config.json").write_text((run / "config.json").read_text().replace(f"{Path.cwd()}/", ""))


def stop_soon(metrics):
    while not (metrics.exists() and metrics.read_text().count("\n") >= 3):
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGTERM)


def write(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    sys.path.append(str(Path("plugin").resolve()))
    importlib.invalidate_caches()
    store_surface(Path())
    store_runs()
    make_portable()
