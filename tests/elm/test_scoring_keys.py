"""The `eval` section, the actions that take options, and the names of metrics."""

import pytest

from easydel.infra.elarge_model import ConfigError, check_training, load_settings, resolve_config
from easydel.infra.elarge_model.validation import inspect_config
from easydel.infra.factory import TaskType

MODEL = {"model": {"name_or_path": "m"}}
RUN = MODEL | {"mixture": {"informs": [{"data_files": "a.jsonl"}], "eval_fraction": 2}}


def test_actions_keep_what_they_take(caplog):
    written = ["show", {"save_json": "a.json"}, {"to_yaml": {"path": "b.yaml"}}, "eval"]
    lm_eval = {"tasks": "gsm8k", "num_fewshot": "5", "engine": "esurge"}
    config = resolve_config(MODEL | {"actions": [*written, {"eval": lm_eval}]})
    options = {"tasks": ["gsm8k"], "num_fewshot": 5, "output_path": None}
    assert config["actions"] == ["print", {"to_json": "a.json"}, {"to_yaml": "b.yaml"}, "eval", {"eval": options}]
    assert resolve_config(config) == config
    assert caplog.messages == ["these keys have no effect: actions[4].eval.engine"]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("eval.limit=0", "eval.limit: expected"),
        ("eval.limit=2.5", "eval.limit: expected a share below 1"),
        ("eval.batch_size=0", "eval.batch_size: expected"),
        ("eval.pattern=(", "eval.pattern: is not a regular expression"),
        ("esurge.page_size=3", "esurge.page_size: expected a power of two"),
        ("actions=[{eval: {num_fewshot: 2}}]", "actions[0].eval.tasks: is required"),
        ("actions=[{eval: {tasks: [a], num_fewshot: -1}}]", "actions[0].eval.num_fewshot: expected an integer >= 0"),
    ],
)
def test_a_bad_value_stops_only_what_scores(override, expected, caplog):
    load_settings(MODEL, [override])
    assert expected in caplog.text
    with pytest.raises(ConfigError) as raised:
        inspect_config(MODEL, [override]).for_scoring().accept()
    assert expected in str(raised.value)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("trainer.metric_for_best_model=accuracy", []),
        ("trainer.metric_for_best_model=eval_f1", ["f1"]),
        ("trainer.metric_for_best_model=mine:judge eval.metrics=[rouge]", ["rouge", "mine:judge"]),
        ("trainer.metric_for_best_model=eval_judge eval.metrics=[mine:judge]", ["mine:judge"]),
    ],
)
def test_the_watched_metric_is_computed_unless_the_method_reports_it(overrides, expected):
    check_training(settings := load_settings(RUN, overrides.split()))
    assert settings.metrics == expected


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("eval.metrics=[rogue]", "eval.metrics: 'rogue' is none of the metrics .* did you mean 'rouge'"),
        ("eval.metrics=[f1]", "eval.metrics: f1 is for a model that gives a class"),
        ("eval.metrics=[mine:loss]", "would be reported as eval_loss"),
        ("trainer.metric_for_best_model=f1", "metric_for_best_model: f1 is for a model that gives a class"),
    ],
)
def test_a_metric_that_cannot_be_computed_stops_training(override, expected):
    with pytest.raises(ConfigError, match=expected):
        check_training(load_settings(RUN, [override]), TaskType.CAUSAL_LM)
