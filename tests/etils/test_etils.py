import argparse
import sys
from typing import get_args

import pytest

from easydel.infra import etils
from easydel.infra.etils import EasyDeLGradientCheckPointers, EasyDeLSchedulers, define_flags_with_default

LOWERCASE_ENUMS = {
    etils.EasyDeLBackends: "cpu gpu tpu tt",
    etils.EasyDeLPlatforms: "jax pallas triton",
    etils.EasyDeLOptimizers: "adafactor adamw lion mars muon quad rmsprop skew",
}


@pytest.mark.parametrize("enum", LOWERCASE_ENUMS)
def test_members_are_strings(enum):
    assert {member.name: member for member in enum} == {name.upper(): name for name in LOWERCASE_ENUMS[enum].split()}


def test_irregular_members_keep_their_spelling():
    assert EasyDeLSchedulers.NONE == "None"
    assert EasyDeLGradientCheckPointers.NONE == ""
    assert EasyDeLGradientCheckPointers.CHECKPOINT_DOTS_WITH_NO_BATCH_DMIS == "checkpoint_dots_with_no_batch_dims"
    assert EasyDeLGradientCheckPointers.DOTS_WITH_NO_BATCH_DIMS_AVAILABLE == "dots_with_no_batch_dims_saveable"
    assert len(EasyDeLGradientCheckPointers) == 11


def test_enums_parse_any_letter_case():
    assert EasyDeLSchedulers("none") is EasyDeLSchedulers.NONE
    assert etils.EasyDeLOptimizers("AdamW") is etils.EasyDeLOptimizers.ADAMW
    for wrong in ("cosin", None, 1):
        with pytest.raises(ValueError):
            EasyDeLSchedulers(wrong)


@pytest.mark.parametrize(
    ("literal", "enum"),
    [
        (etils.AVAILABLE_OPTIMIZERS, etils.EasyDeLOptimizers),
        (etils.AVAILABLE_SCHEDULERS, EasyDeLSchedulers),
        (etils.AVAILABLE_GRADIENT_CHECKPOINTS, EasyDeLGradientCheckPointers),
    ],
)
def test_literals_cover_their_enums(literal, enum):
    assert set(map(enum, get_args(literal))) == set(enum)


def test_constants():
    assert etils.DEFAULT_ATTENTION_MECHANISM == "auto"
    assert "auto" in get_args(etils.AVAILABLE_ATTENTION_MECHANISMS)
    assert get_args(etils.AVAILABLE_SPARSE_MODULE_TYPES) == ("bcoo", "bcsr", "coo", "csr")


@pytest.fixture
def flags(monkeypatch):
    def parse(words, **defaults):
        monkeypatch.setattr(sys, "argv", ["script", *words])
        return define_flags_with_default(**defaults)

    return parse


def test_flags_take_the_type_of_their_default(flags):
    defaults = {"rate": 1e-3, "size": 32, "remat": True, "dims": (1, 1), "name": None, "sizes": [1], "kept": (2, 3)}
    line = "--rate 1e-4 --size 8 --remat false --dims 1,-1,2 --name 007 --sizes 3 4"
    arguments, returned = flags(line.split(), **defaults)
    assert vars(arguments) == {
        "rate": 1e-4, "size": 8, "remat": False, "dims": (1, -1, 2), "name": "007", "sizes": [3, 4], "kept": (2, 3)
    }  # fmt: skip
    assert returned == defaults


def test_a_tuple_may_start_with_a_negative_number(flags):
    assert flags(["--dims", "-1,1,2"], dims=(1,))[0].dims == (-1, 1, 2)


def test_required_flags(flags):
    assert flags(["--model_name", "m"], _required_fields=["model_name"])[0].model_name == "m"
    assert flags([], _required_fields=["seed"], seed=0)[0].seed == 0
    for words in ([], ["--model_name", ""]):
        with pytest.raises(ValueError, match="--model_name"):
            flags(words, _required_fields=["model_name"])


def test_bad_flag_values(flags, capsys):
    with pytest.raises(argparse.ArgumentTypeError, match="1,x"):
        flags(["--dims", "1,x"], dims=(1,))
    with pytest.raises(SystemExit):
        flags(["--remat", "maybe"], remat=True)
    assert "true or false" in capsys.readouterr().err
