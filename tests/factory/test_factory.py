import json
import subprocess
import sys
from collections import OrderedDict
from fractions import Fraction

import pytest

from easydel.infra import factory
from easydel.infra.base_config import EasyDeLBaseConfig
from easydel.infra.factory import ConfigType, ModuleRegistration, Registry, TaskType


@pytest.fixture
def registry():
    registry = Registry()

    @registry.register_config("llama")
    class Config:
        def __init__(self):
            self.width = 8

    @registry.register_module(TaskType.CAUSAL_LM, Config, "llama", ["embed"], layernorm_names=["norm"])
    class Model:
        pass

    return registry


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_look_up(registry):
    entry = registry.get_module_registration("causal-language-model", "llama")
    assert (entry.module.__name__, entry.embedding_layer_names, entry.layernorm_names) == ("Model", ["embed"], ["norm"])
    assert (entry.module._model_task, entry.module._model_type) == (TaskType.CAUSAL_LM, "llama")
    assert entry.config is registry.get_config("llama") is registry.config_registry[ConfigType.MODULE_CONFIG]["llama"]
    assert registry.task_registry[TaskType.CAUSAL_LM] == {"llama": entry}
    assert str(entry.config()) == "Config(width=8)"
    assert registry.model_types() == ["llama"]
    assert Registry().model_types() == []


def test_errors_name_near_matches(registry):
    with pytest.raises(KeyError, match="Did you mean llama"):
        registry.get_config("lama")
    with pytest.raises(AssertionError, match="Did you mean llama"):
        registry.get_module_registration(TaskType.CAUSAL_LM, "lama")
    with pytest.raises(AssertionError, match="Did you mean causal-language-model"):
        registry.get_module_registration("casual-language-model", "llama")
    with pytest.raises(AssertionError, match="Its tasks are: causal-language-model"):
        registry.get_module_registration(TaskType.IMAGE_CLASSIFICATION, "llama")


def test_the_error_survives_optimized_mode():
    code = "from easydel.infra.factory import Registry; Registry().get_module_registration('lm', 'none')"
    assert "AssertionError" in python("-O", "-c", code).stderr


def test_decorators_belong_to_the_global_registry():
    assert factory.register_config.__self__ is factory.register_module.__self__ is factory.registry


def test_task_values():
    irregular = {
        "BASE_VISION": "vision-module",
        "CAUSAL_LM": "causal-language-model",
        "VISION_LM": "vision-language-model",
    }
    assert len(TaskType) == 12
    assert all(task == irregular.get(task.name, task.name.lower().replace("_", "-")) for task in TaskType)
    assert TaskType("causal_lm") is TaskType.CAUSAL_LM
    assert ConfigType.MODULE_CONFIG == "module-config"


def test_a_registration_round_trips():
    entry = ModuleRegistration(OrderedDict, Fraction, ["embed"])
    assert json.loads(entry.to_json(indent=2))["config"] == "fractions:Fraction"
    assert ModuleRegistration.from_json(entry.to_json()) == entry == ModuleRegistration.from_dict(entry.to_dict())
    assert entry.replace(layernorm_names=["n"]) == ModuleRegistration(OrderedDict, Fraction, ["embed"], ["n"]) != entry


def test_a_registration_needs_importable_classes(registry):
    with pytest.raises(ImportError, match="top level"):
        ModuleRegistration.from_json(registry.get_module_registration("lm", "llama").to_json())
    with pytest.raises(ValueError, match="not a class"):
        ModuleRegistration.from_dict({"module": "json:loads", "config": "fractions:Fraction"})


def test_a_registration_made_before_jax_is_imported_is_a_pytree():
    code = """
import sys
before = set(sys.modules)
from easydel.infra import base_config, etils, factory
entry = factory.ModuleRegistration(dict, list, ["embed"])
assert {name.split(".")[0] for name in set(sys.modules) - before} <= {"easydel", *sys.stdlib_module_names}
import jax
leaves, structure = jax.tree.flatten(entry)
assert leaves != [entry] and jax.tree.unflatten(structure, leaves) == entry
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr


def test_base_configs_compare_by_value():
    class Config(EasyDeLBaseConfig):
        model_type = "toy"

    values = {"width": 8, "rope": {"factors": [1, 2]}}
    config = Config(**values)
    assert config.to_dict() == {"model_type": "toy", **values}
    assert {config: 1}[Config.from_dict(config.to_dict())] == 1
    assert config != Config(width=8, rope={"factors": [2, 1]})
    values["rope"]["factors"].clear()
    assert config.rope == {"factors": [1, 2]}
