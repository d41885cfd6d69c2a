"""`easydel convert`. The expected values are worked out from each peer's documented defaults."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from easydel.infra.elarge_model import load_elm_config
from easydel.infra.elarge_model.convert import DIALECTS, convert
from easydel.infra.elarge_model.problems import dotted
from easydel.infra.elarge_model.values import lookup

PAGE = Path(__file__).parents[2] / "docs/switching.md"
AXOLOTL = "base_model: o/m\nlearning_rate: 2e-4\ndatasets: [{path: o/d, type: chat_template}]\n"
FACTORY = "model_name_or_path: o/m\ndataset: chats\n"
TRL = "model_name_or_path: o/m\ndataset_name: o/d\n"
INDEX = {
    "chats": {"file_name": "chats.jsonl", "formatting": "sharegpt", "columns": {"messages": "turns"}},
    "more": {"file_name": "more.jsonl", "formatting": "sharegpt", "columns": {"messages": "turns"}},
    "qa": {"file_name": "qa.json", "columns": {"prompt": "q", "response": "a"}},
    "hub": {"hf_hub_url": "o/d", "subset": "en", "split": "dev", "num_samples": 5},
    "seen": {"file_name": "chats.jsonl", "formatting": "sharegpt", "columns": {"images": "images"}},
    "odd": {"file_name": "chats.jsonl", "formatting": "sharegpt", "tags": {"user_tag": "customer"}},
}


@pytest.fixture
def converted(write):
    write("data/dataset_info.json", json.dumps(INDEX))
    write("data/qa.json", '[{"q": "1+1", "a": "2", "system": "Be brief.", "input": "x"}]')
    write("texts.jsonl", '{"prompt": "1+1=", "completion": "2"}')
    write("turns.jsonl", '{"prompt": [{"role": "user", "content": "?"}], "completion": []}')
    write("alpaca.json", '[{"instruction": "1+1", "output": "2", "text": "1+1 is 2"}]')
    write("pairs.csv", "prompt,chosen,rejected\n1+1,2,3")
    return lambda text, name="peer.yaml", **options: convert(write(name, text), **options)


def test_axolotls_defaults(converted):
    assert converted(AXOLOTL).config == {
        "model": {"name_or_path": "o/m"},
        "loader": {"dtype": "bf16", "param_dtype": "bf16"},
        "mixture": {"informs": [{"type": "o/d"}], "pack_tokens": False},
        "trainer": {"trainer_type": "sft", "scheduler": "cosine", "learning_rate": 2e-4, "warmup_ratio": 0.03}
        | {"total_batch_size": 1, "max_length": 512, "num_train_epochs": 1, "seed": 42}
        | {"save_directory": "./model-out", "saves_per_epoch": 1, "save_total_limit": 4},
    }


def test_llama_factorys_defaults(converted):
    source = {"data_files": "data/chats.jsonl", "format_fields": {"turns": "messages"}}
    assert converted(FACTORY).config == {
        "model": {"name_or_path": "o/m"},
        "loader": {"dtype": "fp32"},
        "base_config": {"values": {"gradient_checkpointing": "nothing_saveable"}},
        "mixture": {"informs": [source], "pack_tokens": False},
        "trainer": {"trainer_type": "sft", "scheduler": "linear", "learning_rate": 5e-5, "total_batch_size": 8}
        | {"max_length": 2048, "num_train_epochs": 3, "seed": 42, "lora": {"rank": 8, "alpha": 16}}
        | {"save_directory": "trainer_output", "save_steps": 500},
    }


def test_trls_trainers_with_a_teacher(converted):
    def outcome(keys, **options):
        result = converted(TRL + "teacher_model_name_or_path: o/t\n" + keys, **options)
        assert result.config["teacher_model"] == {"name_or_path": "o/t"}
        return result.config["trainer"], [dotted(one.path) for one in result.unsupported]

    trainer, unsupported = outcome("lmbda: 0.2\nbeta: 0.1\ntemperature: 0.5\nseq_kd: true\nmax_new_tokens: 9")
    wanted = {"trainer_type": "gkd", "lmbda": 0.2, "beta": 0.1, "temperature": 0.5, "seq_kd": True, "max_new_tokens": 9}
    assert trainer.items() >= (wanted | {"learning_rate": 2e-5}).items() and not unsupported
    trainer, unsupported = outcome("")
    wanted = {"trainer_type": "gkd", "lmbda": 1, "beta": 1, "temperature": 1, "max_completion_length": 512}
    assert trainer.items() >= (wanted | {"max_length": 1536, "learning_rate": 1e-6}).items() and not unsupported
    assert outcome("temperature: 2\ntop_k: 5")[1] == ["temperature", "top_k"]
    assert not outcome("temperature: 2", method="gkd")[1]


def test_trls_defaults(converted):
    lora = {"rank": 16, "alpha": 32, "dropout": 0.05, "target_modules": ["q_proj", "v_proj"]}
    assert converted(TRL + "use_peft: true").config == {
        "model": {"name_or_path": "o/m"},
        "loader": {"dtype": "bf16"},
        "base_config": {"values": {"gradient_checkpointing": "nothing_saveable"}},
        "mixture": {"informs": [{"type": "o/d"}], "pack_tokens": False},
        "trainer": {"trainer_type": "sft", "scheduler": "linear", "learning_rate": 2e-5, "total_batch_size": 8}
        | {"max_length": 1024, "num_train_epochs": 3, "seed": 42, "assistant_only_loss": False, "lora": lora}
        | {"save_directory": "trainer_output", "save_steps": 500},
    }


QLORA = "adapter: qlora\nload_in_4bit: yes\nlora_r: 4\nlora_alpha: 8\nlora_target_linear: true\n"
GRPO = "reward_funcs: [my.rewards.short]\nnum_generations: 4\n"
CASES = [
    (AXOLOTL + QLORA, {"lora": {"rank": 4, "alpha": 8}, "quantization.model": "nf4"}),
    (AXOLOTL + "adapter:\nlora_r: 4", {"lora": None}),
    (AXOLOTL + "adapter: lora\nlora_r: 4\nlora_model_dir: old", {"lora": None, "model.adapter": "old"}),
    (AXOLOTL + "micro_batch_size: 2\nbatch_size: 8", {"total_batch_size": 2, "gradient_accumulation_steps": 4}),
    (AXOLOTL + "cosine_min_lr_ratio: 0.1\nwarmup_steps: 5", {"learning_rate_end": 2e-5, "warmup_ratio": None}),
    (AXOLOTL + "optimizer: paged_adamw_8bit\nfp16: true", {"optimizer": "adamw_8bit", "loader.dtype": "fp16"}),
    (AXOLOTL + "val_set_size: 0\nevals_per_epoch: 4", {"evals_per_epoch": None}),
    (AXOLOTL + "val_set_size: 64\neval_steps: 0.25", {"evals_per_epoch": 4, "mixture.eval_fraction": 64}),
    (AXOLOTL + "max_steps: 30\nsave_steps: 0.25", {"save_steps": 8, "num_train_epochs": None}),
    (AXOLOTL + "max_steps: 30\nsaves_per_epoch: 2", {"save_steps": 15, "saves_per_epoch": None}),
    (AXOLOTL + "rl: orpo\norpo_alpha: 0.2\nsample_packing: false", {"trainer_type": "orpo", "beta": 0.2}),
    (AXOLOTL + "rl: orpo\nrl_beta: 0.3\norpo_alpha: 0.2", {"beta": 0.3}),
    (AXOLOTL + "rl: dpo\ntrl: {beta: 0.3}\nrl_beta: 0.2", {"beta": 0.3, "max_completion_length": None}),
    (AXOLOTL + "rl: grpo\nmicro_batch_size: 8\ntrl: {reward_funcs: [my.short]}", {"max_length": 512 + 256}),
    (AXOLOTL + "lr_scheduler: linear\ncosine_min_lr_ratio: 0.1", {"learning_rate_end": None}),
    (AXOLOTL + "use_wandb: true", {"use_wandb": True}),
    (
        "base_model: o/m\ndatasets: [{path: o/d, roles_to_train: [gpt, assistant], train_on_eos: turn}]",
        {"mixture.informs": [{"type": "o/d"}]},
    ),
    (AXOLOTL + QLORA + "rl: dpo\nlora_dropout: 0.1", {"lora.dropout": None}),
    (FACTORY + "stage: dpo\nlora_dropout: 0.1", {"lora.dropout": None}),
    (FACTORY + "stage: rm\nlora_dropout: 0.1", {"lora.dropout": 0.1}),
    (TRL + "use_peft: true\nbeta: 0.1", {"lora.dropout": None}),
    (TRL + "use_peft: true\nbeta: 0.1\ndisable_dropout: false", {"lora.dropout": 0.05}),
    (FACTORY + "lr_scheduler_type: warmup_stable_decay\nwarmup_ratio: 0.1", {"decay_ratio": 0.6}),
    (TRL + "test_split_size: 0.1", {"mixture.eval_fraction": None}),
    (
        TRL + "lr_scheduler_type: cosine_with_min_lr\nlr_scheduler_kwargs: '{\"min_lr_rate\": 0.1}'",
        {"learning_rate_end": 2e-6},
    ),
    (AXOLOTL + "train_on_inputs: on", {"assistant_only_loss": False}),
    (
        AXOLOTL + "special_tokens: {eos_token: <e>}\ntokens: [<a>]",
        {"model.special_tokens": {"eos_token": "<e>", "additional_special_tokens": ["<a>"]}},
    ),
    (
        AXOLOTL + "test_datasets: [{path: o/d, split: test, type: chat_template}]",
        {"mixture.informs": [{"type": "o/d", "eval_split": "test"}]},
    ),
    (
        "base_model: o/m\ndatasets: [{path: a.jsonl, type: completion, field: body}, {path: o/d, field_messages: t}]",
        {
            "mixture.informs": [
                {"data_files": "a.jsonl", "content_field": "body"},
                {"type": "o/d", "format_fields": {"t": "messages"}},
            ]
        },
    ),
    (FACTORY + "lora_rank: '32'\nlora_target: q, v", {"lora": {"rank": 32, "alpha": 64, "target_modules": ["q", "v"]}}),
    (FACTORY + "finetuning_type: full\nbf16: true", {"lora": None, "loader": {"dtype": "bf16"}}),
    (FACTORY + "stage: dpo\npref_loss: orpo\npref_beta: 0.3", {"trainer_type": "orpo", "beta": 0.3}),
    (
        FACTORY + "stage: kto\nper_device_train_batch_size: 1\ngradient_accumulation_steps: 9",
        {"total_batch_size": 3, "gradient_accumulation_steps": 3},
    ),
    (FACTORY + "val_size: 0.1\neval_strategy: steps\nlogging_steps: 7", {"evaluation_steps": 7}),
    (FACTORY + "val_size: 0.1\neval_strategy: no\neval_steps: 7", {"evaluation_steps": None}),
    (
        FACTORY + "eval_dataset: more",
        {
            "mixture.informs": [
                {"data_files": "data/chats.jsonl", "format_fields": {"turns": "messages"}}
                | {"eval_files": "data/more.jsonl"}
            ]
        },
    ),
    (
        "model_name_or_path: o/m\ndataset: qa,hub\nmax_samples: 9",
        {
            "mixture.informs": [
                {"data_files": "data/qa.json", "num_rows": 9}
                | {"format_fields": {"q": "instruction", "a": "output", "system": "unused", "input": "unused"}},
                {"type": "o/d", "name": "en", "split": "dev", "num_rows": 5},
            ]
        },
    ),
    (
        "model_name_or_path: o/m\ndataset: qa\nstage: PT",
        {"mixture": {"informs": [{"data_files": "data/qa.json", "content_field": "q"}], "pack_tokens": True}},
    ),
    (AXOLOTL + "unfrozen_parameters: [^lm_head, model.norm]", {"frozen_parameters": ["^(?!^lm_head|model[.]norm)"]}),
    (
        "model_name_or_path: o/m\ndataset_name: alpaca.json",
        {"mixture.informs": [{"data_files": "alpaca.json", "content_field": "text"}]},
    ),
    (TRL + "lr_scheduler_type: constant\nwarmup_steps: 9", {"scheduler": "none", "warmup_steps": None}),
    (TRL + "warmup_steps: 0.1\nmax_steps: -1\nnum_train_epochs: 0.5", {"warmup_ratio": 0.1, "num_train_epochs": 0.5}),
    (
        TRL + "lr_scheduler_type: warmup_stable_decay\nlr_scheduler_kwargs: {num_decay_steps: 9, min_lr_ratio: 0.5}",
        {"scheduler": "warmup_stable_decay", "decay_steps": 9, "learning_rate_end": 1e-5},
    ),
    (
        TRL + "num_processes: 4\nsave_strategy: epoch",
        {"total_batch_size": 32, "saves_per_epoch": 1, "save_steps": None},
    ),
    (TRL + "eval_strategy: epoch", {"evals_per_epoch": 1, "mixture.informs": [{"type": "o/d", "eval_split": "test"}]}),
    (TRL + "bf16: false\ndtype: bfloat16", {"loader": {"dtype": "bf16", "param_dtype": "bf16"}}),
    (TRL + "loss_type: [robust, sft]\nloss_weights: [1, 2]", {"loss_type": ["robust", "sft"], "loss_weights": [1, 2]}),
    (TRL + "loss_type: [aot]\nld_alpha: 0\nuse_weighting: false", {"trainer_type": "dpo", "ld_alpha": 0}),
    (TRL + "loss_type: alphapo\nalpha: 0.2\nbeta: 2", {"trainer_type": "cpo", "alpha": 0.2, "beta": 2}),
    (AXOLOTL + "rl: simpo\nrl_beta: 2\nsimpo_gamma: 1", {"loss_type": "simpo", "beta": 2, "simpo_gamma": 1}),
    (FACTORY + "stage: dpo\npref_loss: simpo\npref_beta: 2", {"trainer_type": "cpo", "cpo_alpha": 0, "beta": 2}),
    (TRL + "loss_type: [ipo]", {"trainer_type": "dpo", "loss_type": "ipo", "learning_rate": 1e-6}),
    (
        TRL + GRPO + "per_device_train_batch_size: 2\ngradient_accumulation_steps: 6",
        {"total_batch_size": 1, "gradient_accumulation_steps": 3, "max_completion_length": 512, "max_length": 1536}
        | {"reward_funcs": ["my.rewards:short"], "reward_format": "messages"},
    ),
    (
        TRL + GRPO + "per_device_train_batch_size: 2\ngradient_accumulation_steps: 6\ngeneration_batch_size: 24",
        {"gradient_accumulation_steps": 3, "steps_per_generation": 6},
    ),
    (
        TRL + GRPO + "loss_type: dr_grpo\nscale_rewards: false\nreward_model_name_or_path: o/r\nreward_weights: [2, 3]",
        {"loss_type": "dr_grpo", "scale_rewards": "none", "reward_weights": [3, 2]},
    ),
    (TRL + "reward_funcs: [my.short]\nnormalize_advantages: true", {"trainer_type": "rloo", "num_return_sequences": 2}),
    ("model_name_or_path: o/m\ndataset_name: pairs.csv", {"trainer_type": "dpo", "model.chat_template": "none"}),
    (
        "model_name_or_path: o/m\ndataset_name: texts.jsonl",
        {"assistant_only_loss": True, "model.chat_template": "none"},
    ),
    ("model_name_or_path: o/m\ndataset_name: turns.jsonl", {"assistant_only_loss": True, "model.chat_template": None}),
    ("model_name_or_path: o/m\ndataset_name: turns.jsonl\ncompletion_only_loss: false", {"assistant_only_loss": False}),
]


@pytest.mark.parametrize(("text", "expected"), CASES)
def test_what_is_carried_over(converted, text, expected):
    result = converted(text)
    assert result.unsupported == []
    config = result.config | result.config["trainer"]
    assert {path: lookup(config, path) for path in expected} == expected


@pytest.mark.parametrize(
    ("text", "key", "why"),
    [
        (AXOLOTL + QLORA + "peft_use_dora: true", "peft_use_dora", "plain LoRA"),
        (AXOLOTL + "lr_scheduler: rex", "lr_scheduler", "'rex' has no counterpart"),
        (AXOLOTL + "sequnce_len: 9", "sequnce_len", "did you mean 'sequence_len'"),
        (AXOLOTL + "micro_batch_size: [2]", "micro_batch_size", "expected a number"),
        (AXOLOTL + "weight_decay: -1", "weight_decay", "trainer.weight_decay"),
        (AXOLOTL + "load_in_4bit: true", "load_in_4bit", "nothing to train"),
        ("base_model: o/m\ndatasets: [{path: o/d, shards: 4}]", "datasets[0].shards", "no such option"),
        ("base_model: o/m\ndatasets: [{path: o/d, type: my.own}]", "datasets[0].type", "'my.own'"),
        ("base_model: o/m\ndatasets: [{path: o/d, train_on_eos: none}]", "datasets[0].train_on_eos", "'none'"),
        ("base_model: o/m\ndatasets: [{path: o/d, roles_to_train: []}]", "datasets[0].roles_to_train", "replies"),
        (
            "base_model: o/m\ndatasets: [{path: o/d, chat_template: chatml}, {path: o/e, chat_template: llama3}]",
            "datasets[1].chat_template",
            "one chat template",
        ),
        ("model_name_or_path: o/m\ndataset_name: imdb", "dataset_name", "owner/name"),
        (FACTORY + "stage: ppo", "stage", "'ppo'"),
        (FACTORY + "eval_dataset: qa", "eval_dataset.qa", "same columns"),
        ("model_name_or_path: o/m\ndataset: chat", "dataset.chat", "did you mean 'chats'"),
        ("model_name_or_path: o/m\ndataset: odd", "dataset.odd.tags", "'customer'"),
        (TRL + "max_length: null", "max_length", "always have a limit"),
        (TRL + GRPO + "per_device_train_batch_size: 6", "per_device_train_batch_size", "groups of 4"),
        (TRL + "center_rewards_coefficient: 0.1\nloss_type: hinge", "loss_type", "reward has only one loss"),
        (TRL + GRPO + "loss_type: vespo", "loss_type", "'vespo'"),
        (
            TRL + GRPO + "gradient_accumulation_steps: 2\nsteps_per_generation: 3",
            "steps_per_generation",
            "whole updates",
        ),
    ],
)
def test_what_is_unsupported(converted, text, key, why):
    (problem,) = converted(text).unsupported
    assert dotted(problem.path) == key and why in problem.message


@pytest.mark.parametrize("peer", DIALECTS)
@pytest.mark.parametrize("value", [None, -1, "x", [], [{"x": {}}]])
def test_no_value_of_any_key_crashes(converted, peer, value):
    keys = [key for rule in DIALECTS[peer].rules for key in rule.keys.split()]
    opened = {"adapter": "lora", "use_peft": True, "finetuning_type": "lora", "val_set_size": 0.1, "val_size": 0.1}
    for kept in ({}, opened):
        result = converted(json.dumps(dict.fromkeys(keys, value) | kept), "peer.json", peer=peer)
        assert result.unsupported
        assert value is not None or kept or {*keys} - {"max_length"} <= {*result.no_effect}


@pytest.mark.parametrize(
    ("text", "trained"),
    [
        ("dataset: seen", ["model.embed_tokens", "model.layers.1.mlp", "model.layers.11.mlp", "model.layers.11.attn"]),
        ("dataset: chats\nfinetuning_type: freeze", ["model.layers.11.mlp", "model.layers.11.attn"]),
        ("dataset: chats\nfinetuning_type: freeze\nfreeze_trainable_layers: -2", ["model.layers.1.mlp"]),
        (
            "dataset: chats\nfinetuning_type: freeze\nfreeze_trainable_modules: mlp\n"
            "freeze_extra_modules: embed_tokens",
            ["model.embed_tokens", "model.layers.11.mlp"],
        ),
    ],
)
def test_what_llama_factory_freezes(converted, write, text, trained):
    write("base/config.json", '{"num_hidden_layers": 12}')
    (pattern,) = converted("model_name_or_path: base\n" + text).config["trainer"]["frozen_parameters"]
    weights = ["model.embed_tokens", "model.layers.1.mlp", "model.layers.11.mlp", "model.layers.11.attn"]
    weights += ["model.vision_tower.head", "model.multi_modal_projector.linear"]
    assert [name for name in weights if not re.search(pattern, name)] == trained


def test_a_folder_or_an_option_names_trls_method(converted):
    assert converted(TRL, "recipes/kto/full.yaml").config["trainer"]["shuffle_train_dataset"] is False
    assert converted(TRL, "kto.yaml", method="reward").config["trainer"]["learning_rate"] == 1e-4


def test_a_first_row_is_seen_in_the_home_folder_and_under_any_letter_case(converted, write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("rows.TSV", "prompt\tchosen\trejected\n1+1\t2\t3")
    assert converted("model_name_or_path: o/m\ndataset_name: ~/rows.TSV").config["trainer"]["trainer_type"] == "dpo"


def test_dataset_info_is_found_above_the_config(write):
    write("repo/data/dataset_info.json", json.dumps(INDEX))
    result = convert(write("repo/examples/lora/sft.yaml", FACTORY))
    assert result.config["mixture"]["informs"][0]["data_files"] == "repo/data/chats.jsonl"


def test_the_command_lists_keys_and_fails_for_an_unsupported_one(write, easydel):
    text = AXOLOTL + "flash_attention: true\nhub_token: hf_secret\nwandb_name:\nrelora_steps: 5\nmicro_batch_size: 2"
    result = easydel("convert", write("a.yml", text), "--devices", "4")
    assert result.status == 1 and "hf_secret" not in result.out + result.err
    assert "no effect: flash_attention, hub_token, wandb_name\nunsupported: a.yml:7: relora_steps: " in result.err
    assert result.out.startswith("# Not converted in full. Unsupported: relora_steps\n")
    assert yaml.safe_load(result.out)["trainer"]["total_batch_size"] == 8


def test_a_url_is_not_repeated(converted):
    result = converted(TRL + "datasets: [{path: json, data_files: {train: 'https://host/a.json?token=hf_secret'}}]")
    assert "is a URL" in result.unsupported[0].message and "hf_secret" not in repr(result)


@pytest.mark.parametrize("name", ["new/out.yaml", "out.json", "out.toml"])
def test_the_output_validates_and_replaces_nothing(write, easydel, name):
    source = write("a.yml", AXOLOTL + QLORA + "chat_template: chatml")
    assert [easydel("convert", source, "-o", name).status for _ in range(2)] == [0, 0]
    assert easydel("validate", name).status == 0
    assert load_elm_config(name)["model"]["chat_template"] == convert(source).config["model"]["chat_template"]
    write(name, "edited")
    assert "--force" in easydel("convert", source, "-o", name).err and Path(name).read_text() == "edited"
    assert easydel("convert", source, "-o", name, "--force").status == 0
    assert "being converted" in easydel("convert", source, "-o", f"./{source}", "--force").err
    assert "ours already" in easydel("convert", name).err


@pytest.mark.parametrize(("text", "peer"), [(AXOLOTL, "Axolotl"), (FACTORY, "LLaMA-Factory"), (TRL, "TRL")])
def test_validate_points_to_convert(write, easydel, text, peer):
    result = easydel("validate", write("my run.yml", text))
    assert result.status == 1
    assert result.err == f"error: my run.yml: this config is {peer}'s; `easydel convert 'my run.yml'` makes it ours\n"


def test_it_needs_no_jax(write):
    code = "import sys; from easydel.infra.elarge_model.cli import main; assert not main(['convert', 'a.yml'])"
    write("a.yml", AXOLOTL)
    subprocess.run([sys.executable, "-c", code + "; assert 'jax' not in sys.modules"], check=True)


def test_the_page_is_current(write, easydel):
    page = PAGE.read_text()
    assert page[page.index("\n## Keys\n") + 1 :] == easydel("convert", "--table").out, "run: easydel convert --table"
    write("lora.yml", re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[0])
    command, *expected = re.findall(r"```console\n(.*?)```", page, re.DOTALL)[0].splitlines()
    assert easydel(*shlex.split(command)[2:]).err.splitlines() == expected


def test_a_token_for_the_processor_is_left_behind(converted):
    config = converted(AXOLOTL + "processor_kwargs: {token: hf_secret, max_pixels: 9}").config
    assert config["model"]["processor_kwargs"] == {"max_pixels": 9}
