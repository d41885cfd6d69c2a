"""A config that `validate` accepts is never refused by `train` for a reason that needs no weights or data.

The model and the data here suit every config, so that any refusal is such a reason.
"""

import json
import random
from pathlib import Path

import pytest

from easydel.infra.elarge_model import check_training, load_settings
from easydel.infra.elarge_model.cli import main
from easydel.trainers import train
from easydel.trainers.plan.estimate import lower_step
from easydel.trainers.preparation import prepare
from easydel.trainers.run.evaluations import Evaluations
from tests.trainers import tiny

REWARDED = ("grpo", "gspo", "rloo")
TAUGHT = ("distillation", "on_policy_distillation", "seq_kd", "gkd")
METHODS = {
    "sft": [],
    "dpo": [],
    "orpo": [],
    "cpo": [],
    "kto": [],
    "reward": ["model.from_scratch=true"],
    **{name: ["trainer.reward_funcs=exact_match"] for name in REWARDED},
    **{name: ["teacher_model.name_or_path=$MODEL"] for name in TAUGHT},
    "embedding": [],
}
FIGURES = "loss eval_f1 accuracy eval_perplexity kl margin reward eval_odds_ratio cross_entropy completion_length"
# Values at and around each key's edges, right and wrong alike.
VALUES = {
    "loader.dtype": "bf16 fp16 fp8 fp8_e4m3fn fp64",
    "loader.param_dtype": "bf16 fp16 fp8 fp64",
    "loader.precision": "default highest",
    "platform.platform": "jax",
    "platform.backend": "cpu",
    "sharding.partition_axis": '{"batch":"dp"} {"embd":"tp"} {"head_axis":null} {"colour":"tp"} {"mlp":["tp","sp"]}',
    "sharding.axis_dims": "1,1,1,1,1 -1,1,1,1,1 2,1,1,1,1 1,-1",
    "sharding.dcn_axis_dims": "1,1,1,1,1 -1,1,1,1,1 2,1,1,1,1",
    "quantization.model": "nf4 int8",
    "quantization.block_size": "2 3 7 4096",
    "base_config.values.attn_mechanism": "vanilla blockwise sdpa ring flash_attn2 page_attention",
    "base_config.values.attn_dtype": "bf16 fp8 fp64",
    "base_config.values.kvdtype": "bf16 fp8 fp64",
    "base_config.values.gradient_checkpointing": "nothing_saveable save_only_these_names save_from_both_policies",
    "base_config.values.gradient_checkpointing_targets": "mlp_up moe_output []",
    "base_config.values.offload_activations": "true",
    "base_config.values.scan_layers": "false",
    "model.task": "lm text-generation text-classification",
    "model.from_scratch": "true",
    "model.chat_template_date": "2026-02-03 2026-02-30",
    "reference_model.name_or_path": "$MODEL",
    "mixture.informs": "[]",
    "mixture.informs.0.type": "json cvs",
    "mixture.informs.0.split": "train[:20] train[1] other",
    "mixture.informs.0.eval_split": "train[20:] train train[:] test",
    "mixture.informs.0.eval_files": "$ROWS []",
    "mixture.informs.0.revision": "main",
    "mixture.informs.0.num_rows": "20 1e18 1e19",
    "mixture.informs.0.weight": "0 2",
    "mixture.informs.0.encoding": "utf-8 hex",
    "mixture.eval_fraction": "0.2 2 1.0",
    "mixture.pack_tokens": "true false",
    "mixture.streaming": "true",
    "mixture.rules": "1 2",
    "trainer.optimizer": "adafactor lion rmsprop muon mars adamw_8bit",
    "trainer.scheduler": "linear cosine wsd constant_with_warmup",
    "trainer.decay_steps": "0 1 1e15 1e30",
    "trainer.decay_ratio": "0 1",
    "trainer.evals_per_epoch": "1 1e30",
    "trainer.saves_per_epoch": "1 1e30",
    "trainer.training_time_limit": "0 1h soon",
    "trainer.learning_rate": "0",
    "trainer.learning_rate_end": "1e-2",
    "trainer.warmup_steps": "1 1e15 1e30",
    "trainer.warmup_ratio": "0.5 1",
    "trainer.clip_grad": "0 null",
    "trainer.adam_beta1": "0",
    "trainer.adam_epsilon": "1e-6",
    "trainer.total_batch_size": "1 3",
    "trainer.eval_batch_size": "1 3",
    "trainer.gradient_accumulation_steps": "2 1e9",
    "trainer.max_length": "128 1e9",
    "trainer.max_prompt_length": "40 96 200",
    "trainer.max_completion_length": "4 95 96 200",
    "trainer.max_training_steps": "null 1e15 1e30",
    "trainer.num_train_epochs": "1e-9 1 1e9 1e30",
    "trainer.seed": "4294967295 4294967296",
    "trainer.lora": '{} {"rank":1} {"dropout":0.5} {"target_modules":[]} {"target_modules":"("}',
    "trainer.lora.trainable_tokens": "-1 5",
    "trainer.evaluation_steps": "1 1e30",
    "trainer.early_stopping_patience": "1",
    "trainer.keep_best": "true",
    "trainer.metric_for_best_model": FIGURES,
    "trainer.sample_prompts": "Hi",
    "trainer.save_steps": "1 1e30",
    "trainer.save_interval_minutes": "0 null 1e30",
    "trainer.log_steps": "1e30",
    "trainer.router_aux_loss_coef": "0.1",
    "trainer.beta": "0 0.1",
    "trainer.alpha": "0 1",
    "trainer.temperature": "0 0.5 1e300",
    "trainer.loss_type": "ipo hinge triplet",
    "trainer.top_k": "0 1000 1e30",
    "trainer.num_return_sequences": "1 2",
    "trainer.num_generations_per_prompt": "2",
    "trainer.lmbda": "0 1",
    "trainer.max_new_tokens": "1 200",
    "trainer.max_negatives": "0 2",
}


@pytest.fixture(autouse=True)
def no_plug_ins(monkeypatch):
    """Other tests register families of their own, for whose sake `validate` would let any logical axis pass."""
    monkeypatch.setattr("easydel.infra.elarge_model.schema.runtime._are_ours", lambda model_types: True)


def accepted(tmp_path, llama, capsys, seed, count):
    """The settings of `count` random configs that `validate` accepts for this model and one device."""
    rng, refused = random.Random(seed), 0
    pairs = [{"prompt": f"{n}+{n}", "chosen": f"{2 * n}", "rejected": "no"} for n in range(24)]
    labelled = [{"text": f"{n}", "label": "ab"[n % 2]} for n in range(24)]
    while count:
        method, folder = rng.choice(list(METHODS)), tmp_path / str(count)
        drawn = [f"{key}={rng.choice(VALUES[key].split())}" for key in rng.sample(list(VALUES), 6)]
        rows = tiny.chats() if method in ("sft", *REWARDED, *TAUGHT) else pairs
        if method == "sft" and "model.task=text-classification" in drawn:
            rows, drawn = labelled, [*drawn, 'model.extra_kwargs.id2label={"0":"a","1":"b"}']
        config = tiny.config(folder, llama, rows, trainer={"trainer_type": method, "max_training_steps": 1})
        (path := folder / "run.json").write_text(json.dumps(config))
        overrides = [
            one.replace("$MODEL", str(llama)).replace("$ROWS", str(folder / "rows.jsonl"))
            for one in (*METHODS[method], *drawn)
        ]
        if main(["validate", str(path), *overrides, "--devices", "1", "--check-model"]):
            refused += 1
            continue
        capsys.readouterr()
        print(method, *overrides)  # for pytest to show if it fails
        yield load_settings(path, overrides)
        count -= 1
    assert refused


def start(settings):
    """All that `train` does before it loads weights."""
    check_training(settings)
    job = prepare(settings)
    Evaluations(job, Path(settings.trainer.save_directory))
    return job


@pytest.mark.parametrize(
    ("seed", "count"), [pytest.param(0, 100, marks=pytest.mark.heavy), pytest.param(1, 1000, marks=pytest.mark.slow)]
)
def test_accepted_configs_are_prepared(tmp_path, llama, capsys, seed, count):
    for settings in accepted(tmp_path, llama, capsys, seed, count):
        assert start(settings).total_steps >= 1


@pytest.mark.parametrize(
    ("seed", "count"), [pytest.param(2, 10, marks=pytest.mark.heavy), pytest.param(3, 80, marks=pytest.mark.slow)]
)
def test_accepted_configs_are_traced(tmp_path, llama, capsys, seed, count):
    for settings in accepted(tmp_path, llama, capsys, seed, count):
        assert lower_step(
            start(settings).resolved, {"abstract": True}, settings.loader.dtype == "float16"
        ).lowered.out_info


@pytest.mark.slow
def test_accepted_configs_train(tmp_path, llama, capsys):
    for settings in accepted(tmp_path, llama, capsys, seed=4, count=20):
        assert train(settings.with_value("trainer.max_training_steps", 1)).step == 1
