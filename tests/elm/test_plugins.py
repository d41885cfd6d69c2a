"""Methods, keys, commands and weight formats that other packages register."""

import functools

import pytest

from easydel.infra.elarge_model import ConfigError, load_settings, normalize, resolve_config
from easydel.infra.elarge_model.cli import commands
from easydel.infra.elarge_model.files import document
from easydel.infra.elarge_model.methods.preferences import ORPOSettings
from easydel.infra.elarge_model.schema import registry

MODEL = {"model": {"name_or_path": "m"}}

TYPED = """
from easydel.infra.elarge_model.schema import MethodSettings, Traits, key


class SimPOSettings(MethodSettings):
    method_traits = Traits("my_package.simpo:SimPO", kind="pairs", uses=("trainer.max_prompt_length",))

    beta: float = key("Scales the reward.", 2.0, gt=0)
    gamma: float = key("The margin between chosen and rejected.", 0.5, ge=0)

    def check_rules(self, settings, found):
        if self.gamma > self.beta:
            found.error("trainer.gamma", "must not pass trainer.beta")
"""

TYPED_DICT = """
import enum
from typing import Annotated, Literal, Required, TypedDict

from easydel.infra.elarge_model.types import Key


class Mode(enum.Enum):
    SOFT = "soft"
    HARD = "hard"


class Ramp(TypedDict, total=False):
    steps: Annotated[list[int], Key("", [1], ge=1, aliases=("at",))]


class Focal(TypedDict, total=False):
    gamma: Required[Annotated[float, Key("The exponent.", ge=0)]]
    mode: Annotated[Mode, Key("", "soft")]
    ramp: Ramp
    floor: float
    kind: Literal["a", "b"] | None
    learning_rate: Annotated[float, Key("", 1e-6)]
    deterministic: Annotated[bool, Key("Whether ties are broken in order.", True)]
"""


def problems(config, *overrides):
    with pytest.raises(ConfigError) as raised:
        resolve_config(config, overrides)
    return [str(problem).removeprefix("override: ") for problem in raised.value.problems]


@pytest.fixture
def simpo(write, install):
    write("typed_settings.py", TYPED)
    install("simpo", {"easydel.method_settings": {"simpo": "typed_settings:SimPOSettings"}})
    return MODEL | {"trainer": {"trainer_type": "SimPO"}}


@pytest.fixture
def focal(write, install):
    write("dict_settings.py", TYPED_DICT)
    points = {"easydel.method_settings": {"focal": "dict_settings:Focal"}, "easydel.methods": {"focal": "focal:Focal"}}
    install("focal", points)
    return MODEL | {"trainer": {"trainer_type": "Focal", "gamma": "2"}}


def test_one_entry_point_gives_a_method_its_keys_and_class(simpo, caplog):
    trainer = load_settings(simpo, ["trainer.max_prompt_length=9", "trainer.top_k=3"]).trainer
    assert (trainer.trainer_type, trainer.beta, trainer.gamma, trainer.max_prompt_length) == ("simpo", 2, 0.5, 9)
    assert (trainer.method_traits.method, trainer.method_traits.takes_dict) == ("my_package.simpo:SimPO", False)
    assert caplog.messages == ["these keys have no effect: trainer.top_k"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.gamma=-1", "expected a number >= 0"),
        ("trainer.gama=1", "did you mean 'gamma'?"),
        ("trainer.gamma=3", "must not pass trainer.beta"),
        ("trainer.trainer_type=simp", "did you mean 'simpo'?"),
        ("mixture.pack_tokens=true", "the rows of simpo can't be packed"),
        ("model.task=image-classification", "simpo needs the task causal-language-model"),
    ],
)
def test_a_plugins_method_is_checked_like_ours(simpo, override, message):
    (found,) = problems(simpo, override)
    assert message in found


def test_a_typed_dict_and_a_class_register_a_method_too(focal, caplog):
    overrides = ["trainer.mode=HARD", "trainer.ramp.at=3", "trainer.beta=2", "trainer.kind=B"]
    settings = load_settings(focal, overrides)
    expected = {"gamma": 2.0, "mode": "hard", "ramp": {"steps": [3]}, "floor": None, "kind": "b", "beta": 2.0}
    assert (expected | {"learning_rate": 1e-6, "loss_type": "sigmoid"}).items() <= settings.trainer.to_dict().items()
    assert (settings.trainer.method_traits.method, settings.trainer.method_traits.takes_dict) == ("focal:Focal", True)
    assert resolve_config(settings.to_dict()) == settings.to_dict() and not caplog.messages
    assert normalize(focal)["trainer"] == {"trainer_type": "focal", "gamma": 2.0}


def test_a_typed_dicts_keys_are_checked(focal):
    assert problems(MODEL, "trainer.trainer_type=focal", "trainer.ramp.steps=[1, 0]", "trainer.mode=sfot") == [
        "trainer.gamma: is required",
        "trainer.mode: 'sfot' is not one of soft, hard; did you mean 'soft'?",
        "trainer.ramp.steps[1]: expected an integer >= 1, got 0",
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["schema", "model_config", "_hidden", "to_dict", "built_in", "lambda"])
def test_a_typed_dicts_key_may_have_any_name(write, install, name):
    fields = f"{{{name!r}: Annotated[int, Key('', 2)]}}"
    write(f"odd{name}.py", f"{TYPED_DICT}\nOdd = TypedDict('Odd', {fields})")
    install("odd", {"easydel.method_settings": {"odd": f"odd{name}:Odd"}})
    config = MODEL | {"trainer": {"trainer_type": "odd"}}
    assert resolve_config(config)["trainer"][name] == 2
    assert resolve_config(config, [f"trainer.{name}=3"])["trainer"][name] == 3
    assert problems(config, f"trainer.{name}=x") == [f"trainer.{name}: expected an integer, got 'x'"]


def test_a_plugins_key_wins_over_a_newer_one_of_ours(focal):
    theirs, ours = load_settings(focal).trainer, load_settings(MODEL, ["trainer.deterministic=true"]).trainer
    assert (theirs.deterministic, theirs.built_in("deterministic")) == (True, False)
    assert ours.built_in("deterministic") is True


def test_a_plugins_key_wins_over_a_newer_alias_of_ours(write, install, monkeypatch):
    write("own_group.py", f"{TYPED_DICT}\nOwn = TypedDict('Own', {{'num_generations': str, 'epsilon_low': float}})")
    install("own", {"easydel.method_settings": {"own": "own_group:Own"}})
    monkeypatch.setattr(document, "_renames", functools.cache(document._renames.__wrapped__))
    given = ["trainer.num_generations=6", "trainer.epsilon_low=0.5"]
    theirs = load_settings(MODEL, ["trainer.trainer_type=own", *given]).trainer
    assert (theirs.num_generations, theirs.epsilon_low, theirs.num_return_sequences) == ("6", 0.5, 4)
    ours = load_settings(MODEL, ["trainer.trainer_type=grpo", "trainer.reward_funcs=exact_match", *given]).trainer
    assert (ours.num_return_sequences, ours.epsilon) == (6, 0.5)


def test_a_plugins_method_wins_over_a_newer_one_of_ours(simpo, install, monkeypatch):
    ours = registry.built_in_methods() | {"simpo": ORPOSettings, "newer": ORPOSettings}
    registry.catalog()  # It is cached, and must not learn of these two.
    monkeypatch.setattr(registry, "built_in_methods", lambda: ours)
    install("rival", {"easydel.method_settings": {"dpo": "typed_settings:SimPOSettings"}})
    classes = {
        name: load_settings(MODEL, [f"trainer.trainer_type={name}"]).trainer.method_traits.method.partition(":")[2]
        for name in ("simpo", "newer", "dpo")
    }
    assert classes == {"simpo": "SimPO", "newer": "ORPO", "dpo": "DPO"}


def test_a_plugins_command_wins_over_a_newer_one_of_ours(write, install, easydel, monkeypatch):
    for name in ("convert", "sweep"):
        monkeypatch.setitem(commands.BUILT_IN, name, lambda argv: print("ours"))
    write("their_command.py", "def main(argv):\n    print('theirs')")
    install("a_newer_part", {"easydel.commands": {"serve": "easydel.trainers.absent:main"}})
    install("theirs", {"easydel.commands": dict.fromkeys(("convert", "serve", "schema"), "their_command:main")})
    assert [easydel(name).out for name in ("convert", "serve", "sweep")] == ["theirs\n", "theirs\n", "ours\n"]
    assert "ELM config" in easydel("schema").out
    assert "\n  serve      from their_command\n" in easydel("--help").out


def test_a_plugins_weight_format_is_known_by_its_name_alone(install):
    assert "is not one of nf4, int8" in problems(MODEL, "quantization.model=int3")[0]
    install("int3", {"easydel.weight_formats": {"int3": "never_imported:Int3"}})
    for key in ("model", "model.dtype"):
        quantization = load_settings(MODEL, [f"quantization.{key}=int3", "quantization.block_size=3"]).quantization
        assert (quantization.model, quantization.block_size) == ("int3", 3)
