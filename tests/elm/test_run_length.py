"""The keys that say how long a run takes, and how its rate falls."""

import pytest

from easydel.infra.elarge_model.durations import seconds_of
from easydel.infra.elarge_model.validation import inspect_config

CONFIG = {"model": {"name_or_path": "any"}, "mixture": {"informs": [{"data_files": "rows.jsonl"}]}}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("2h30m", 9000), ("50min", 3000), ("1 Hour 5 s", 3605), ("1.5h", 5400), ("1d", 86400), ("90", 90)],
        *[("'90'", 90), ("02:30:00", 9000), ("1-00:00:01", 86401)],
    ],
)
def test_a_time_limit_is_read_as_people_write_it(text, seconds):
    trainer = inspect_config(CONFIG, [f"trainer.training_time_limit={text}"]).accept().trainer
    assert seconds_of(trainer.training_time_limit) == seconds


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        *[(f"training_time_limit={text}", "not a time above 0") for text in ("soon", "0m", "2h30", "5ms", "2:30")],
        ("training_time_limit=-5", "> 0"),
        ("num_train_epochs=0", "> 0"),
        ("saves_per_epoch=0.5", "an integer"),
        ("evals_per_epoch=1", "evals_per_epoch: needs held-out rows"),
        ("scheduler=wsd decay_steps=0 decay_ratio=0.1", "keep one"),
        ("scheduler=wsd decay_type=sqrt", "1-sqrt"),
    ],
)
def test_mistakes(overrides, message):
    (error,) = inspect_config(CONFIG, [f"trainer.{one}" for one in overrides.split()]).judge(()).errors()
    assert message in str(error)


def test_a_stream_has_no_epochs_to_divide():
    overrides = ["mixture.streaming=true", "trainer.max_steps=9", "trainer.saves_per_epoch=1"]
    assert "use trainer.save_steps" in str(*inspect_config(CONFIG, overrides).judge(()).errors())


def test_another_schedule_has_no_decay_keys_and_whole_epochs_stay_integers():
    found = inspect_config(CONFIG, ["trainer={scheduler: cosine, decay_steps: 5, num_train_epochs: 2.0}"])
    assert "no effect: trainer.decay_steps" in found.warnings()[0]
    assert (found.settings.trainer.decay_steps, repr(found.settings.trainer.num_train_epochs)) == (None, "2")


@pytest.mark.parametrize("off", [False, 0, {}])
def test_what_the_first_release_took_for_no_time_limit_is_none(off):
    config = CONFIG | {"trainer": {"training_time_limit": off}}
    assert inspect_config(config).accept().trainer.training_time_limit is None
