import pydantic
import pytest

from easydel.infra.elarge_model import ConfigError, ELMConfig, Settings, load_settings, resolve_config, to_jsonable
from easydel.infra.elarge_model.fit import check_batch, check_models
from easydel.infra.elarge_model.methods.preferences import DPOSettings
from easydel.infra.factory import TaskType

MODEL = {"model": {"name_or_path": "m"}}


def test_settings_have_the_configs_names_and_are_frozen():
    overrides = ["trainer.lora.r=4", "mixture.informs.0.data_files=a", "loader.token=secret"]
    settings = load_settings(MODEL, overrides)
    assert (settings.trainer.lora.rank, settings.mixture.informs[0].data_files) == (4, "a")
    assert (settings.loader.dtype, settings.teacher_model) == ("bfloat16", None)
    assert settings.trainer.lora.to_dict() == {
        "rank": 4,
        "alpha": 16,
        "dropout": 0,
        "target_modules": None,
        "trainable_tokens": None,
        "modules_to_save": None,
        "use_rslora": None,
    }
    assert "secret" not in repr(settings) + str(to_jsonable(settings)) and settings.loader.token == "secret"
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        settings.trainer.seed = 1


def test_changing_a_copy_or_a_dict_leaves_the_settings_alone():
    settings = load_settings(MODEL)
    assert settings.with_value("trainer.seed", 3).trainer.seed == 3
    settings.to_dict()["model"]["extra_kwargs"]["x"] = 1
    assert (settings.trainer.seed, settings.model.extra_kwargs) == (0, {})


def test_settings_serve_wherever_a_mapping_does():
    settings = load_settings(MODEL, ["trainer.trainer_type=dpo"])
    assert isinstance(settings.trainer, DPOSettings) and load_settings(settings) is settings
    assert resolve_config(settings) == resolve_config(MODEL, ["trainer.trainer_type=dpo"])
    assert load_settings(settings, ["trainer.beta=2"]).trainer.beta == 2


@pytest.mark.parametrize(
    ("method", "key", "usual"),
    [("dpo", "beta", 0.1), ("grpo", "beta", 0), ("grpo", "temperature", 1), ("distillation", "temperature", 2)],
)
def test_a_methods_usual_value_stays_unset_in_the_dict(method, key, usual):
    config = MODEL | {"teacher": MODEL["model"], "trainer": {"trainer_type": method, "reward_funcs": [len]}}
    trainer = load_settings(config).trainer
    assert (getattr(trainer, key), trainer.to_dict()[key]) == (usual, None)
    assert resolve_config(config, [f"trainer.{key}={usual}"])["trainer"][key] == usual


def test_the_typed_dict_has_the_same_sections():
    assert list(ELMConfig.__annotations__) == list(Settings.model_fields)
    assert resolve_config(ELMConfig(model={"name_or_path": "m"})) == resolve_config(MODEL)


def test_a_batch_is_judged_by_partition_axis(write, easydel):
    text = "model: {name_or_path: m}\nsharding: {axis_dims: [2, 4, 1, 1, 1]}\ntrainer: {total_batch_size: 2}"
    validate = "validate", write("a.yaml", text), "--devices", "8"
    assert "2 rows don't divide over 8 shards (dp x fsdp x ep); use 8" in easydel(*validate).err
    assert easydel(*validate, "sharding.partition_axis.batch=dp").status == 0
    with pytest.raises(ConfigError, match=r"over 4 shards \(fsdp\); use 4"):
        check_batch(load_settings("a.yaml", ["sharding.partition_axis.batch=fsdp"]), {"dp": 2, "fsdp": 4})


def test_models_must_suit_their_parts():
    settings = load_settings(MODEL | {"teacher": MODEL["model"], "trainer": {"trainer_type": "distillation"}})
    student = TaskType.CAUSAL_LM, {"vocab_size": 8}
    check_models(settings, {"model": student, "teacher_model": student})
    unstated, stated = ((TaskType.CAUSAL_LM, {"text_config": inner}) for inner in ({}, student[1]))
    check_models(settings, {"model": stated, "teacher_model": unstated})
    with pytest.raises(ConfigError, match=r"(?s)needs the task causal.*vocabulary of 9 and model one of 8"):
        check_models(settings, {"model": student, "teacher_model": (TaskType.BASE_MODULE, {"vocab_size": 9})})
