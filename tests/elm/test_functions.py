"""Reward functions in a file: by import path, or as a placeholder for what only Python can pass."""

import functools
import json
import sys

import pytest

from easydel.infra.elarge_model import ConfigError, load_settings, to_jsonable


def grpo(*rewards):
    return {"model": {"name_or_path": "m"}, "trainer": {"trainer_type": "grpo", "reward_funcs": list(rewards)}}


class Judge:
    def __call__(self, **columns): ...
    def method(self, **columns): ...


def test_a_runs_config_is_valid_whatever_its_rewards_are(write, easydel):
    def local(**columns): ...

    script = {"__name__": "__main__"}
    exec("def in_script(**columns): ...", script)
    here = "test_a_runs_config_is_valid_whatever_its_rewards_are.<locals>"
    forms = {
        json.dumps: "json:dumps",
        json.JSONEncoder.encode: "json.encoder:JSONEncoder.encode",
        local: f"<{here}.local>",
        (lambda **columns: None): f"<{here}.<lambda>>",
        functools.partial(local, a=1): "<partial>",
        functools.wraps(json.loads)(lambda **columns: None): "<loads>",
        Judge(): "<Judge>",
        Judge().method: "<Judge.method>",
        script["in_script"]: "<in_script>",
    }
    stored = to_jsonable(load_settings(grpo(*forms)))
    assert stored["trainer"]["reward_funcs"] == list(forms.values())
    assert easydel("validate", write("config.json", json.dumps(stored))).status == 0
    assert to_jsonable(load_settings("config.json")) == stored


def test_the_first_releases_form_can_be_written_and_read():
    stored = to_jsonable(grpo(json.dumps), import_paths=False)
    assert load_settings(stored).trainer.reward_funcs == ["<dumps>"]


def test_an_import_path_is_not_imported(write, easydel, monkeypatch):
    write("my_rewards.py", "raise SystemExit('imported')")
    monkeypatch.syspath_prepend(".")
    path = write("run.json", json.dumps(grpo("my_rewards:Brevity", "Exact-Match")))
    assert easydel("validate", path).status == 0
    assert json.loads(easydel("show", "--resolved", path).out)["trainer"]["reward_funcs"] == [
        "my_rewards:Brevity",
        "exact_match",
    ]
    assert "my_rewards" not in sys.modules


@pytest.mark.parametrize("name", ["exact_mach", "rewards.brevity", "a/rewards.py:f", "rewards:", ":f", ".a:f", "a:f()"])
def test_other_text_is_refused(name):
    with pytest.raises(ConfigError, match=r"reward_funcs\[0\].*package.module:function"):
        load_settings(grpo(name))
