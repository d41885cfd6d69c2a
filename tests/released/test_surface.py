"""Every name, argument, flag and config key of a release is still there."""

import ast
import json

import griffe

from easydel.infra.elarge_model import resolve_config, to_jsonable
from tests.released import surface


def breaks(name, then, now):
    old, new = (griffe.visit(name, None, text) for text in (then, now))
    return [f"{found.obj.path}: {found.kind.value}" for found in griffe.find_breaking_changes(old, new)]


def test_names_and_arguments_are_kept(release):
    stubs = {path.stem: path.read_text() for path in (release / "api").iterdir()}
    found = []
    for module, then in stubs.items():
        names = [getattr(node, "name", None) or node.targets[0].id for node in ast.parse(then).body]
        found += breaks(module, then, surface.stub(module, names))
    assert len(stubs) >= 19
    assert found == []


def test_the_check_notices_a_lost_name_and_a_changed_argument():
    now = surface.stub("easydel.kernels")
    then = now.replace("def rms_norm(x, weight, *, eps=1e-06", "def rms_norm(x, gain, *, eps=0.1") + "gone = ..."
    assert {line.partition(": ")[2] for line in breaks("kernels", then, now)} == {
        "Parameter was removed",
        "Parameter was added as required",
        "Parameter default was changed",
        "Public object was removed",
    }


def test_commands_and_flags_are_kept(release):
    now = surface.commands()
    for name, flags in json.loads((release / "settings.json").read_text())["commands"].items():
        assert set(flags) <= set(now[name]), name


def test_config_keys_are_kept(release):
    then = json.loads((release / "settings.json").read_text())["keys"]
    assert set(then) - surface.config_keys(json.loads(surface.printed("schema"))) == set()


def narrowed(now, then):
    """`now` without the keys that came later."""
    both = isinstance(now, dict) and isinstance(then, dict)
    return {key: narrowed(now[key], then[key]) for key in then if key in now} if both else now


def test_configs_resolve_to_what_they_did(release):
    for config, then in json.loads((release / "settings.json").read_text())["resolved"]:
        expected = then
        if then["trainer"]["trainer_type"] == "grpo":  # It had one loss, and showed DPO's default for this key.
            expected = then | {"trainer": then["trainer"] | {"loss_type": None}}
        for given in (config, then):
            assert narrowed(to_jsonable(resolve_config(given)), then) == expected
