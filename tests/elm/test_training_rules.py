"""`validate` refuses what `train` would, and the commands that only load or plan a model go on."""

import datetime
import itertools
import json

import jsonschema
import pytest

from easydel.infra.elarge_model import (
    ConfigError,
    check_training,
    load_settings,
    normalize_task,
    resolve_config,
    resolve_task,
    to_jsonable,
    validate,
)
from easydel.infra.elarge_model.compat import upstream
from easydel.infra.elarge_model.schema.limits import LIMITS
from easydel.infra.elarge_model.schema.reference import json_schema
from easydel.infra.elarge_model.schema.registry import catalog
from easydel.infra.factory import TaskType

MODEL = {"model": {"name_or_path": "m"}}
RUN = MODEL | {"mixture": {"informs": [{"data_files": "rows.jsonl"}]}, "trainer": {"learning_rate": 1e-6}}
GRPO = "trainer.trainer_type=grpo trainer.reward_funcs=exact_match"


@pytest.fixture
def check(write, easydel):
    def check(overrides, config=RUN):
        return easydel("validate", write("run.json", json.dumps(config)), *overrides.split())

    return check


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("mixture.informs=[]", "mixture.informs: is empty"),
        ("mixture.informs=null", "mixture.informs: is empty"),
        ("trainer.keep_best=true", "trainer.keep_best: needs held-out rows"),
        ("trainer.evaluation_steps=2", "trainer.evaluation_steps: needs held-out rows"),
        ("trainer.metric_for_best_model=eval_f2", "this method has eval_loss, eval_perplexity, eval_accuracy"),
        ("trainer.metric_for_best_model=accuracy model.task=lm", "this method has eval_loss, eval_perplexity"),
        ("trainer.metric_for_best_model=kl trainer.trainer_type=dpo", "has eval_loss, eval_accuracy, eval_margin"),
        (f"{GRPO} trainer.max_prompt_length=1024", "max_prompt_length: leaves no room for a completion"),
        (f"{GRPO} trainer.max_completion_length=1024", "max_completion_length: leaves no room for a prompt"),
        ("trainer.trainer_type=kto trainer.total_batch_size=1", "total_batch_size: must be at least 2"),
        ("model.task=zero-shot-image-classification trainer.total_batch_size=1", "must be at least 2"),
        ("trainer.trainer_type=reward trainer.sample_prompts=Hi", "doesn't generate text"),
        ("model.task=seq2seq mixture.pack_tokens=true", "can't be packed"),
        ("mixture.streaming=true trainer.max_steps=1 trainer.num_train_epochs=1", "a stream has no length"),
        ("trainer.lora.target_modules=[]", "target_modules: is empty"),
        ("trainer.lora.target_modules=*_proj", "is not a regular expression"),
        ("trainer.trainer_type=dpo mixture.informs.0.content_field=chosen", "dpo reads several"),
        ("mixture.informs.0.type=cvs", "with data_files it must be one of"),
        ("mixture.informs=[] mixture.informs.0.type=gsm8k", "a Hub id (owner/name)"),
        ("mixture.informs.0.split=train[1]", "must look like train"),
        ("mixture.informs.0.eval_split=test", "data_files has no splits"),
        ("mixture.informs.0.eval_files=[]", "eval_files: is empty"),
        ("mixture.informs.0.data_files.test=a.jsonl", "only test"),
        ("mixture.informs.0.data_files=memory://rows.jsonl", "takes local files"),
    ],
)
def test_what_stops_training(check, overrides, expected):
    result = check(overrides)
    assert (result.status, result.err.count("error:")) == (1, 1) and expected in result.err
    settings = load_settings(RUN, overrides.split())
    with pytest.raises(ConfigError) as raised:
        check_training(settings.with_value("actions", ["eval"]))
    assert expected in str(raised.value)


def test_a_model_that_writes_no_text_is_not_trained_to_be_served(check):
    assert "can't be served" in check("trainer.trainer_type=reward actions=[train,serve]").err
    for task in TaskType.IMAGE_CLASSIFICATION, TaskType.SPEECH_SEQUENCE_TO_SEQUENCE:
        with pytest.raises(ConfigError, match="can't be served"):
            check_training(load_settings(RUN, ["actions=[train,serve]"]), task)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("loader.dtype=float64", "loader.dtype: float64 is not supported"),
        ("loader.param_dtype=fp8", "param_dtype: float8_e5m2 is not supported"),
        ("base_config.values.kvdtype=fp64", "float64 is not supported"),
        ("sharding.partition_axis.embd=tp", "did you mean 'embed'?"),
        ("base_config.values.partition_axis.bacth_axis=dp", "did you mean 'batch'?"),
        ("sharding.partition_axis.colour=tp", "colour: is not a logical axis"),
        ("sharding.partition_axis.batch=[dp,dp]", "names a mesh axis twice"),
        ("model.chat_template_date=2026-02-30", "is not a date"),
        ("model.chat_template_date=20260203", "YYYY-MM-DD"),
        ("mixture.informs.0.data_files=a mixture.informs.0.revision=main", "only a data set on the Hub"),
        ("mixture.informs.0.data_files=a mixture.informs.0.num_rows=1e19", "is above the limit"),
        ("trainer.max_length=1e9", "trainer.max_length: is above the limit of 16,777,216"),
        ("mixture.pack_seq_length=1e9", "is above the limit of 16,777,216"),
        ("base_model=m", "did you mean model.name_or_path?"),
        ("model.model_name_or_path=m", "did you mean"),
        ("sequence_len=9", "did you mean trainer.max_length?"),
        ("model.task=token-classification", "no model here has a head for token-classification"),
    ],
)
def test_what_no_command_could_use(check, registry, overrides, expected):
    result = check(overrides, MODEL)
    assert (result.status, result.err.count("error:")) == (1, 1) and expected in result.err


@pytest.mark.parametrize(
    "overrides",
    [
        "trainer.total_batch_size=1e7 trainer.num_train_epochs=1e9 trainer.max_length=1e7",
        "trainer.keep_best=true mixture.informs.0.split=train[:9] mixture.informs.0.eval_split=train[9:]",
        "trainer.keep_best=true mixture.informs.0.data_files=folder mixture.informs.0.eval_split=test",
        "trainer.keep_best=true actions=eval",
        f"{GRPO} trainer.max_prompt_length=1024 trainer.max_completion_length=1024",
        "trainer.trainer_type=orpo trainer.metric_for_best_model=odds_ratio",
        "sharding.partition_axis.hidden_state_axis=tp loader.dtype=fp8 base_config.values.kvdtype=fp8",
        "--devices 8 sharding.axis_dims=2,4,1,1,1 trainer.total_batch_size=2 sharding.partition_axis.batch=dp",
        "mixture.informs=[] mixture.informs.0.type=a/b mixture.informs.0.revision=main",
    ],
)
def test_what_is_sound_passes_in_silence(check, overrides):
    assert vars(check(overrides)) == {"status": 0, "out": "run.json: ok\n", "err": ""}


def test_a_config_with_no_data_still_describes_a_model(check):
    assert check("", MODEL).err == ""
    result = check("trainer.max_length=64", MODEL)
    assert result.status == 0 and result.err == "note: to train, this config needs data in mixture.informs\n"
    validate(resolve_config(MODEL, ["trainer.max_length=64"]))
    with pytest.raises(ConfigError, match="informs: is empty"):
        validate(MODEL | {"mixture": {"informs": []}})
    with pytest.raises(ConfigError, match="informs: is empty"):
        check_training(load_settings(MODEL))


def test_a_task_that_only_config_json_shows(write, check):
    write("m/config.json", '{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}')
    assert check("trainer.metric_for_best_model=accuracy").status == 0
    assert "has eval_loss, eval_perplexity\n" in check("--check-model trainer.metric_for_best_model=accuracy").err
    with pytest.raises(ConfigError, match="doesn't generate text"):
        check_training(load_settings(RUN, ["trainer.sample_prompts=Hi"]), TaskType.IMAGE_CLASSIFICATION)


def test_kernels_are_judged_as_the_kernels_package_does():
    from easydel.kernels import _platform

    for mechanism, platform, backend in itertools.product(_platform.MECHANISMS, _platform.PLATFORMS, ("gpu", "tpu")):
        config = MODEL | {"platform": {"platform": platform, "backend": backend}}
        verdicts = []
        for judge, arguments in (
            (validate, [config | {"base_config": {"values": {"attn_mechanism": mechanism}}}]),
            (_platform.resolve_mechanism, [platform, mechanism, backend]),
        ):
            try:
                judge(*arguments)
            except ValueError:
                verdicts.append("refused")
            except ImportError:  # jax-triton is a matter of the machine.
                pass
        assert len(verdicts) != 1, (mechanism, platform, backend)


def test_the_first_releases_runs_go_on_and_stay_readable():
    check_training(load_settings(RUN, ["trainer.trainer_type=kto", "trainer.total_batch_size=1", "mixture.rules=1"]))
    stored = to_jsonable(resolve_config(RUN)) | {"format_version": 1}
    assert load_settings(stored, ["trainer.max_length=1e9"]).trainer.max_length == 10**9


def test_a_reward_from_python_must_be_passed_in_again():
    with pytest.raises(ConfigError, match=r"reward_funcs\[0\]: <brevity> was passed from Python"):
        check_training(load_settings(RUN, [*GRPO.split(), "trainer.reward_funcs=<brevity>"]))


@pytest.mark.parametrize("path", LIMITS)
def test_each_limit_is_the_last_value_allowed(path):
    def too_large(value):
        overrides = [*GRPO.split(), "trainer.lora.rank=1", "quantization.model=int8"]
        try:
            load_settings(RUN, [*overrides, f"{path}={value}{',1,1,1,1' * path.endswith('dims')}"])
        except ConfigError as error:
            return str(error)

    assert too_large(LIMITS[path]) is None
    assert f"{path}: is above the limit" in too_large(LIMITS[path] + 1)


@pytest.mark.parametrize("method", [GRPO, "trainer.trainer_type=seq_kd teacher.name_or_path=t"])
def test_the_engines_length_is_said_not_to_limit_training(check, method):
    lengths = f"{method} trainer.max_prompt_length=40 trainer.max_completion_length=24 esurge.max_model_len="
    result = check(f"{lengths}63")
    assert result.status == 0 and "max_model_len: doesn't limit training" in result.err and "64 tokens" in result.err
    assert check(f"{lengths}64").err == check(f"{lengths}63 actions=serve").err == ""


@pytest.mark.parametrize("pattern", ["(", "a{99999999999999999999}", "(" * 2000], ids=["open", "count", "deep"])
def test_every_pattern_is_refused_alike(pattern):
    trainer = {"trainer_type": "grpo", "reward_funcs": [{"type": "regex", "pattern": pattern}]}
    trainer |= {"frozen_parameters": [pattern], "lora": {"target_modules": pattern}}
    with pytest.raises(ConfigError) as raised:
        validate(RUN | {"trainer": trainer, "eval": {"pattern": pattern}, "actions": ["train", {"eval": "task"}]})
    assert ["not a regular expression" in problem.message for problem in raised.value.problems] == [True] * 4


def test_a_rate_that_has_lost_its_minus_sign_is_warned_of(check):
    assert "1000 ruins a model" in check("trainer.learning_rate=1e3").err
    assert "ruins" not in check("trainer.learning_rate=1e-3").err


@pytest.mark.parametrize("method", ["dpo", "kto", "orpo", "grpo"])
def test_a_preference_method_with_no_rate_is_warned_of(method, caplog):
    trainer = {"trainer_type": method} | ({"reward_funcs": ["exact_match"]} if method == "grpo" else {})
    resolved = resolve_config(RUN | {"trainer": trainer})
    assert resolved["trainer"]["learning_rate"] == 5e-5
    for quiet in (to_jsonable(resolved), RUN | {"trainer": trainer | {"learning_rate": 5e-5}}, RUN | {"trainer": {}}):
        load_settings(quiet)
    (warning,) = caplog.messages
    assert warning.startswith("trainer.learning_rate: is unset") and "1e-06" in warning


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("text-classification", "sequence-classification"),
        ("Text_Generation", "causal-language-model"),
        ("summarization", "sequence-to-sequence"),
        ("automatic-speech-recognition", "speech-sequence-to-sequence"),
        ("image-to-text", "image-text-to-text"),
        ("feature-extraction", "base-module"),
    ],
)
def test_the_hubs_pipeline_names(name, task):
    config = {"model": {"name_or_path": "m", "task": name}}
    assert resolve_config(config)["model"]["task"] == resolve_task(config) == normalize_task(name) == task


def test_an_editor_takes_a_pipeline_name():
    jsonschema.validate({"model": {"name_or_path": "m", "task": "text-classification"}}, json_schema())


def test_a_date_may_be_bare(write):
    sources = (
        write("a.yaml", "model: {name_or_path: m, chat_template_date: 2026-02-03}"),
        write("a.toml", "[model]\nname_or_path = 'm'\nchat_template_date = 2026-02-03"),
        {"model": {"name_or_path": "m", "chat_template_date": datetime.date(2026, 2, 3)}},
    )
    assert {load_settings(source).model.chat_template_date for source in sources} == {"2026-02-03"}


def test_no_key_of_ours_is_listed_as_one_that_we_lack():
    lacking = [
        (section, name)
        for table in (upstream.NO_EFFECT, upstream.REFUSED)
        for section in table
        for name in table[section]
    ]
    assert not {f"{section}.{name}".lstrip(".") for section, name in lacking} & catalog().keys()
    assert set(upstream.HINTS.values()) <= catalog().keys()
