"""The keys of TRL's two trainers with a teacher. `trl distillation` is `gkd` with `lmbda: 1`."""

from typing import Any

from .arguments import IDLE_LOADING
from .rules import (
    Draft,
    NoEffect,
    Rule,
    Unsupported,
    carry,
    count,
    flag,
    lacking,
    mapping,
    method,
    number,
    prompt_room,
    text,
)

_DEFAULTS: dict[str, dict[str, Any]] = {
    "gkd": {"learning_rate": 2e-5},
    "distillation": {"learning_rate": 1e-6, "lmbda": 1, "beta": 1, "temperature": 1, "max_completion_length": 512}
    | {"disable_dropout": False},
}
METHODS = tuple(_DEFAULTS)


def guess_method(draft: Draft) -> str | None:
    if draft.given.keys() & {"lmbda", "seq_kd"}:
        return "gkd"
    if "teacher_model_name_or_path" not in draft.given:
        return None
    guess = "gkd" if draft.given.keys() & {"max_new_tokens", "max_length"} else "distillation"
    draft.note(f"taken for a config of TRL's {guess} trainer; if it is another's, pass --method")
    return guess


def begin(draft: Draft) -> None:
    if draft.method not in METHODS:
        return
    draft.given = given = _DEFAULTS[draft.method] | draft.given
    if draft.method == "distillation":
        with draft.reading("max_completion_length"):
            given["max_length"] = count(given["max_completion_length"]) + prompt_room(draft)
        with draft.reading("temperature"):
            if number(given["temperature"]) != 1:
                raise Unsupported("`trl distillation` softens the loss by it too, and gkd only the samples")
    draft.method = "gkd"
    for rule in _OWN:  # Other methods' rules would take these keys.
        if rule.keys in given:
            with draft.reading(rule.keys):
                rule.action(draft, given.pop(rule.keys))


def _loading(draft: Draft, value: Any) -> None:
    if mapping(value).keys() - IDLE_LOADING:
        raise Unsupported("the teacher is loaded in loader's formats, with teacher_model's revision and extra_kwargs")
    raise NoEffect


_OWN = (
    carry("beta", "trainer.beta"),
    carry("temperature", "trainer.temperature"),
    carry("max_completion_length", "trainer.max_completion_length", count),
    carry("shuffle_dataset", "trainer.shuffle_train_dataset", flag),
    lacking("top_k", "gkd samples among all tokens"),
    lacking("top_p", "gkd samples among all tokens", 1),
)
_GKD = method("gkd")
RULES = (
    carry("teacher_model_name_or_path", "teacher_model.name_or_path", text, _GKD),
    carry("teacher_model_revision", "teacher_model.revision", text, _GKD),
    Rule("teacher_model_init_kwargs", "Unsupported if it changes the teacher", _loading, _GKD),
    carry("lmbda", "trainer.lmbda", when=_GKD),
    carry("seq_kd", "trainer.seq_kd", flag, _GKD),
    carry("max_new_tokens", "trainer.max_new_tokens", count, _GKD),
)
