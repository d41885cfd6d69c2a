import json

import jsonschema
import pytest
import yaml

from easydel.infra.elarge_model import (
    ConfigError,
    load_elm_config,
    load_settings,
    resolve_config,
    to_jsonable,
    validate,
)
from easydel.infra.elarge_model.schema.reference import json_schema
from easydel.infra.elarge_model.types import schema_keys

MODEL = {"model": {"name_or_path": "m"}}

EASYDEL_CONFIG = """\
config:
  model: {name_or_path: student, task: causal_lm, extra_kwargs: {trust_remote_code: true}}
  teacher: {name_or_path: big}
  loader: {dtype: bf16, precision: fastest, trust_remote_code: true}
  sharding: {axis_dims: [1, -1, 1, 1, 1], auto_shard_model: true}
  base_config:
    values: {mask_max_position_embeddings: 256, gradient_checkpointing: "", blocksize_q: 128}
  esurge: {hbm_utilization: 0.5, min_input_pad: 16}
  eval: {max_new_tokens: 9}
  mixture:
    informs: [{type: org/chats, split: train, content_field: chosen}]
    batch_size: 6
    tokenization: {max_length: 256, truncation: true, padding: max_length}
  trainer:
    trainer_type: distillation
    lr_scheduler_type: cosine
    warmup_ratio: 0.1
    max_steps: 30
    esurge_page_size: 32
    generation_top_p: 0.9
actions: [validate, print, train, eval: {tasks: [gsm8k]}]
"""


def problems(*overrides, config=MODEL):
    with pytest.raises(ConfigError) as raised:
        resolve_config(config, overrides)
    return [str(problem).removeprefix("override: ") for problem in raised.value.problems]


def test_every_problem_is_reported_at_once(write):
    text = """\
model: {name_or_path: m}
loader: {dtype: bf61}
sharding:
  axis_dims: [-1, -1, 1, 1, 1]
trainr: {}
trainer:
  lerning_rate: 1e-4
  seed: 1
  seed: 2
  max_length: long
  dtype: fp32
"""
    found = problems(config=write("run.yaml", text))
    assert found[0].startswith("run.yaml:2: loader.dtype: 'bf61' is not one of") and found[0].endswith("mean 'bf16'?")
    assert found[1:] == [
        "run.yaml:4: sharding.axis_dims: at most one size may be -1; got 2",
        "run.yaml:5: trainr: unknown key; did you mean 'trainer'?",
        "run.yaml:7: trainer.lerning_rate: unknown key; did you mean 'learning_rate'?",
        "run.yaml:9: trainer.seed: repeated key, first on line 8",
        "run.yaml:10: trainer.max_length: expected an integer >= 2, got 'long'",
        "run.yaml:11: trainer.dtype: unknown key; did you mean loader.dtype?",
    ]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("trainer.learning_rate=-1", "trainer.learning_rate: expected a number >= 0"),
        ("trainer.learning_rate=1e999", "got inf"),
        ("trainer.learning_rate=null", "got null"),
        ("trainer.total_batch_size=true", "expected an integer >= 1, got true"),
        ("trainer.total_batch_size=2.5", "expected an integer"),
        ("trainer.keep_best=1", "expected true or false"),
        ("trainer.lora.dropout=1", "< 1"),
        ("trainer.optimizer=adam", "did you mean 'adamw'?"),
        ("trainer.lr=1", "did you mean trainer.learning_rate?"),
        ("learning_rate=1", "did you mean trainer.learning_rate?"),
        ("loader.learning_rate=1", "did you mean trainer.learning_rate?"),
        ("trainer.gradient_checkpointing=x", "did you mean base_config.values.gradient_checkpointing?"),
        ("base_config.values.vocab_size=1", "model.extra_kwargs"),
        ("model.task=casual-lm", "did you mean 'causal_lm'?"),
        ("model=m", "model: expected a mapping"),
        ("model.name_or_path=", "is empty"),
        ("teacher_model.task=lm", "teacher_model.name_or_path: is required"),
        ("sharding.axis_dims=1,-1", "must match sharding.axis_names in length: 5, not 2"),
        ("sharding.axis_dims=1,0,1,1,1", "got 0"),
        ("sharding.axis_dims=1,-2,1,1,1", "axis_dims[1]"),
        ("sharding.dcn_axis_dims=[2]", "sharding.dcn_axis_dims: must match"),
        ("sharding.axis_names=dp,dp,ep,tp,sp", "dp is named more than once"),
        ("sharding.axis_names=dp,fdsp,ep,tp,sp", "did you mean 'fsdp'?"),
        ("sharding.axis_names=dp sharding.axis_dims=-1 sharding.partition_axis.embed=tp", "tp is not among"),
        ("quantization.block_size=64", "needs quantization.model"),
        ("quantization.apply_quantization=true", "contradicts"),
        ("quantization.model=nf4 quantization.apply_quantization=false", "contradicts"),
        ("quantization.model=nf4 quantization.block_size=3", "even"),
        ("quantization.model=nf8 quantization.block_size=64", "did you mean 'nf4'?"),
        ("quantization.model=nf4 trainer.max_steps=1", "add trainer.lora"),
        ("quantization.kv_cache.dtype=nf4", "is not supported"),
        ("trainer.trainer_type=ppo", "EasyDeL's 'ppo' is not implemented"),
        ("trainer.trainer_type=Nash-MD", "is not implemented"),
        ("trainer.trainer_type=distillation", "needs a teacher"),
        ("trainer.trainer_type=grpo", "needs a reward"),
        ("trainer.trainer_type=dpo model.task=image-classification", "dpo needs the task causal-language-model"),
        ("trainer.trainer_type=reward model.task=lm", "needs the task sequence-classification"),
        ("trainer.trainer_type=reward model.extra_kwargs.num_labels=2", "must be 1"),
        ("trainer.trainer_type=dpo trainer.beta=0", "above 0"),
        ("trainer.trainer_type=dpo trainer.loss_type=kto", "not one of sigmoid"),
        ("trainer.label_smoothing=0.1", "only trainer_type dpo"),
        ("trainer.trainer_type=grpo trainer.reward_funcs.0.type=regex", "pattern: is required"),
        ("trainer.trainer_type=grpo trainer.reward_funcs.0.type=regex trainer.reward_funcs.0.pattern=(", "regular"),
        ("trainer.custom_scheduler=mine", "would change the result; use scheduler"),
        ("trainer.frozen_parameters=['*.mlp']", "is not a regular expression"),
        ("model.special_tokens.eos=x", "is no role; use bos_token, eos_token"),
        ("model.special_tokens.eos_token=[a,b]", "eos_token is one token"),
        ("model.special_tokens=['']", "has an empty token"),
        ("trainer.warmup_steps=1 trainer.warmup_ratio=0.1", "keep one"),
        ("mixture.informs.0.split=train", "mixture.informs[0]: needs data_files"),
        ("mixture.informs.0.type=org/set mixture.streaming=true", "set trainer.max_training_steps"),
        ("mixture.eval_fraction=1.0", "fraction below 1"),
        ("mixture.eval_fraction=0.1 mixture.streaming=true trainer.max_steps=1", "a stream takes eval_files"),
        ("trainer.trainer_type=embedding mixture.pack_tokens=true", "can't be packed"),
        ("trainer.early_stopping_patience=2", "set trainer.evaluation_steps"),
        ("trainer.save_directory=''", "is empty"),
        ("trainer.save_directory=gs://bucket/run", "is a URL"),
        ("trainer.optimizer=lion trainer.adam_epsilon=1e-6", "means nothing to the lion optimizer"),
        ("trainer.lora.rank=4 model.adapter=a", "trained further with its own settings"),
        ("trainer.trainer_type=dpo trainer.loss_type=ipo trainer.label_smoothing=0.1", "applies to the sigmoid loss"),
        ("base_config.values.attn_mechanism=page_attention", "'page_attention' has no kernel here"),
        ("base_config.values.partition_axis.embed=[tp,pt]", "partition_axis.embed[1]: 'pt' is not one of"),
        ("mixture.informs.0.data_files=a mixture.informs.0.encoding=hex", "'hex' is not an encoding"),
        ("model.name=m", "did you mean 'name_or_path'?"),
        ("actions=[serve,train]", "actions[1]: would never run"),
        ("actions=[serve] esurge.page_size=48", "esurge.page_size: expected a power of two, got 48"),
        ("actions=[serve] esurge.hbm_utilization=80", "esurge.hbm_utilization: expected a number > 0 and <= 1"),
        ("serve.host=", "serve.host: is empty"),
        ("serve.admin_key=secret", "set EASYDEL_API_KEY"),
        ("esurge=fast", "esurge: expected a mapping"),
        ("actions=[trian]", "did you mean 'train'?"),
        ("trainer", "expected section.key=value"),
        ("mixture.informs.1.split=a", "the next index is 0"),
        ("mixture.informs.0.type=a mixture.informs.split=a", "give an index"),
    ],
)
def test_one_mistake_gives_one_problem(overrides, expected):
    (found,) = problems(*overrides.split())
    assert expected in found


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("mixture.informs.0.type=CSV", "mixture.informs[0]: needs data_files"),
        ("mixture.informs.0.data_files=a mixture.informs.0.type=cvs", "with data_files it must be one of json"),
        ("mixture.informs.0.data_files=a mixture.informs.0.split=train[1]", "must look like train, train[:100]"),
        ("mixture.informs.0.data_files=a trainer.keep_best=true", "trainer.keep_best: needs held-out rows"),
        ("mixture.streaming=true trainer.max_steps=1 trainer.num_train_epochs=1", "epochs: a stream has no length"),
    ],
)
def test_what_only_training_cannot_do_is_warned_of_once(overrides, expected, caplog):
    load_settings(load_settings(MODEL, overrides.split()), ["trainer.seed=1"])
    (warning,) = caplog.messages
    assert expected in warning


def test_a_key_under_two_names_must_agree():
    (found,) = problems(config=MODEL | {"trainer": {"max_steps": 1, "max_training_steps": 2}})
    assert "its other name" in found
    validate(MODEL | {"trainer": {"max_steps": 2, "max_training_steps": 2}})


def test_any_subset_of_axes_is_valid():
    config = resolve_config(MODEL | {"sharding": {"axis_dims": [2, -1], "axis_names": ["TP", "dp"]}})
    assert (config["sharding"]["axis_dims"], config["sharding"]["axis_names"]) == ((2, -1), ("tp", "dp"))


def test_lenient_forgives_only_unknown_keys(caplog):
    validate(MODEL | {"trainr": {}}, lenient=True)
    assert "did you mean 'trainer'?" in caplog.text
    with pytest.raises(ValueError, match="dtype"):
        validate(MODEL | {"loader": {"dtype": "bf61"}}, lenient=True)


def test_a_config_written_for_easydel(write, caplog):
    config = resolve_config(write("run.yaml", EASYDEL_CONFIG))
    trainer = config["trainer"]
    assert (trainer["scheduler"], trainer["max_training_steps"], trainer["warmup_ratio"]) == ("cosine", 30, 0.1)
    assert (trainer["total_batch_size"], trainer["max_length"]) == (6, 256)
    assert (config["loader"]["dtype"], config["loader"]["precision"]) == ("bfloat16", "default")
    assert (config["model"]["task"], config["model"]["extra_kwargs"]) == ("causal-language-model", {})
    assert (config["teacher_model"]["name_or_path"], config["eval"]["max_new_tokens"]) == ("big", 9)
    lm_eval = {"eval": {"tasks": ["gsm8k"], "num_fewshot": None, "output_path": None}}
    assert config["actions"] == ["validate", "print", "train", lm_eval]
    assert (config["esurge"]["max_model_len"], config["esurge"]["hbm_utilization"]) == (256, 0.5)
    assert resolve_config(config) == config
    (warning,) = caplog.messages
    assert {name.split(".")[-1] for name in warning.partition("no effect: ")[2].split(", ")} == {
        *("trust_remote_code", "auto_shard_model", "blocksize_q", "min_input_pad"),
        *("truncation", "padding", "esurge_page_size", "generation_top_p"),
    }
    assert resolve_config(load_elm_config("run.yaml")) == config


@pytest.mark.parametrize(
    ("name", "value", "default"),
    [("page_size", 48, 128), ("page_size", "null", 128), ("max_num_seqs", "many", 32), ("hbm_utilization", 80, 0.8)],
)
def test_a_bad_engine_setting_stops_only_a_config_that_serves(name, value, default, write, easydel, caplog):
    write("run.yaml", f"model: {{name_or_path: m}}\nesurge: {{{name}: {value}}}")
    passed, refused = (easydel("validate", "run.yaml", f"actions=[{actions}]") for actions in ("train", "train, serve"))
    assert (passed.status, refused.status) == (0, 1)
    assert passed.err.startswith(f"warning: run.yaml:2: esurge.{name}: expected")
    assert refused.err == passed.err.replace("warning", "error")
    config = resolve_config("run.yaml")
    caplog.clear()
    assert config["esurge"][name] == default and resolve_config(config) == config and not caplog.messages


def test_the_serve_action_takes_easydels_options(write, easydel, caplog):
    options = "      host: 0.0.0.0\n      port: 8000\n      workers: 1\n      log_level: info\n"
    write("run.yaml", f"model: {{name_or_path: m}}\nactions:\n  - validate\n  - server:\n{options}")
    config = resolve_config("run.yaml", ["serve.port=9000"])
    assert config["actions"] == ["validate", "serve"]
    assert (config["serve"]["host"], config["serve"]["port"]) == ("0.0.0.0", 9000)
    assert resolve_config(config) == config == resolve_config(load_elm_config("run.yaml", ["serve.port=9000"]))
    assert "no effect: serve.workers, serve.log_level" in caplog.messages[0]
    write("bad.yaml", "model: {name_or_path: m}\nactions:\n  - serve:\n      port: 70000\n      ssl_keyfile: key.pem")
    port, tls = easydel("validate", "bad.yaml").err.splitlines()
    assert port.startswith("error: bad.yaml:4: serve.port: expected") and tls.startswith("error: bad.yaml:5: serve.ssl")
    assert "takes a mapping of options" in problems("actions=[{serve: 8000}]")[0]


def test_the_trainers_own_key_wins_over_a_synonym(caplog):
    config = resolve_config(MODEL, ["mixture.batch_size=2", "trainer.total_batch_size=8", "trainer.packing=false"])
    assert (config["trainer"]["total_batch_size"], config["mixture"]["pack_tokens"]) == (8, False)
    assert caplog.messages == ["these keys have no effect: mixture.batch_size"]


def test_another_methods_key_is_named_and_reset(caplog):
    assert resolve_config(MODEL, ["trainer.beta=0.2"])["trainer"]["beta"] is None
    assert caplog.messages == ["these keys have no effect: trainer.beta"]


def test_completions():
    overrides = "trainer.trainer_type=Reward trainer.lora={} quantization.model.quantization_method=8bit"
    config = resolve_config(MODEL, overrides.split())
    assert (config["model"]["task"], config["model"]["extra_kwargs"]) == ("sequence-classification", {"num_labels": 1})
    assert config["trainer"]["lora"] == {
        "rank": 8,
        "alpha": 16,
        "dropout": 0,
        "target_modules": None,
        "trainable_tokens": None,
        "modules_to_save": None,
        "use_rslora": None,
    }
    assert (config["quantization"]["model"], config["quantization"]["block_size"]) == ("int8", 64)
    assert (
        resolve_config(MODEL, ["trainer.trainer_type=kto", "trainer.loss_type=kto"])["trainer"]["trainer_type"] == "kto"
    )


def test_overrides_leave_their_source_alone():
    source = MODEL | {"mixture": {"informs": [{"data_files": "a"}]}, "trainer": {"max_training_steps": 9}}
    overrides = ["mixture.informs[0].data_files=[b, c]", "trainer.max_steps=3", "model.chat_template={% if a=b %}"]
    config = resolve_config(source, [*overrides, "model.extra_kwargs={rope_theta: 1e6, name: '1e6'}"])
    assert (config["mixture"]["informs"][0]["data_files"], config["trainer"]["max_training_steps"]) == (["b", "c"], 3)
    assert config["model"]["chat_template"] == "{% if a=b %}"
    assert config["model"]["extra_kwargs"] == {"rope_theta": 1e6, "name": "1e6"}
    assert source["mixture"] == {"informs": [{"data_files": "a"}]} and source["model"] == {"name_or_path": "m"}


def test_python_objects_pass_through_uncopied():
    class Dataset:
        def __iter__(self):
            raise AssertionError("rows are not read")

    rows, dataset = [{"text": "a"}], Dataset()
    mixture = {"informs": [{"data_files": rows, "eval_files": dataset}]}
    config = resolve_config(MODEL | {"mixture": mixture, "trainer": {"trainer_type": "grpo", "reward_funcs": [len]}})
    source = config["mixture"]["informs"][0]
    assert source["data_files"] is rows and source["eval_files"] is dataset
    assert json.dumps(to_jsonable(config)["trainer"]["reward_funcs"]) == '["<len>"]'


def test_a_run_folders_config_loads_silently(caplog):
    config = resolve_config(MODEL)
    assert resolve_config(to_jsonable(config) | {"format_version": 1, "versions": {"jax": "0.10"}}) == config
    assert not caplog.messages


def test_schema_keys_say_which_keys_code_must_read():
    keys = schema_keys()
    assert {"trainer.lora.rank", "mixture.informs.split", "trainer.reward_funcs.pattern"} < keys.keys()
    assert "trainer" not in keys
    assert keys["teacher_model.tokenizer"].no_effect and not keys["esurge.max_model_len"].no_effect
    assert all(key.read_as in keys if key.read_as else key.doc for key in keys.values())


def test_the_json_schema_agrees():
    jsonschema.Draft202012Validator.check_schema(json_schema())
    checker = jsonschema.Draft202012Validator(json_schema())
    for good in (MODEL, yaml.safe_load(EASYDEL_CONFIG), to_jsonable(resolve_config(MODEL)), {"extends": "a.yaml"}):
        checker.validate(good)
    for section in ({"lerning_rate": 1}, {"seed": -1}, {"optimizer": "adam"}, {"custom_scheduler": "a"}):
        assert not checker.is_valid(MODEL | {"trainer": section})
    assert not checker.is_valid({"model": {}})


def test_the_json_schema_has_each_methods_values():
    checker = jsonschema.Draft202012Validator(json_schema())
    for keys in ("cpo loss_type=simpo alpha=-0.3", "embedding loss_type=triplet", "gspo loss_type=sapo", "grpo"):
        overrides = [f"trainer.{one}" for one in f"trainer_type={keys} reward_funcs=exact_match".split()]
        checker.validate(to_jsonable(resolve_config(MODEL, overrides)))
    assert not checker.is_valid(MODEL | {"trainer": {"loss_type": "simp"}})


def test_settings_that_the_run_would_ignore_are_named(caplog):
    overrides = ["trainer.trainer_type=dpo", "trainer.assistant_only_loss=false", "trainer.learning_rate_end=1e-6"]
    config = resolve_config(MODEL, overrides)
    assert resolve_config(config) == config
    assert caplog.messages == ["these keys have no effect: trainer.assistant_only_loss, trainer.learning_rate_end"]


def test_a_file_may_point_an_editor_to_the_schema():
    config = MODEL | {"$schema": "schema.json"}
    jsonschema.validate(config, json_schema())
    assert resolve_config(config) == resolve_config(MODEL)


def test_doubtful_sources_and_a_teachers_tokenizer_are_warned_of(write, caplog):
    text = """\
model: {name_or_path: m}
teacher: {name_or_path: t, tokenizer: other}
trainer: {trainer_type: distillation}
mixture:
  informs:
    - {data_files: a, eval_split: "train[90%:]"}
    - {data_files: b, name: subset}
    - {type: org/set, name: subset, split: "train[:90%]", eval_split: "train[90%:]"}
"""
    validate(write("a.yaml", text))
    assert [message.partition(";")[0] for message in caplog.messages] == [
        "a.yaml:6: mixture.informs[0]: the rows of eval_split are trained on too",
        "a.yaml:7: mixture.informs[1].name: has no effect: only a data set given as type has subsets",
        "a.yaml: these keys have no effect: teacher_model.tokenizer",
    ]


def test_a_mistake_under_an_alias_in_a_list_has_its_own_line(write):
    text = "model: {name_or_path: m}\nmixture:\n  informs:\n    - type: org/set\n      dataset_split_name: [a]"
    assert problems(config=write("a.yaml", text)) == [
        "a.yaml:5: mixture.informs[0].dataset_split_name: expected text, got a list"
    ]
