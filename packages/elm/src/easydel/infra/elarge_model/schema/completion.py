"""Gives each setting one place and one form, and clears the idle ones, so that resolving again is silent."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from easydel.infra.factory import TaskType

from ..problems import Findings, regex_fault, split
from ..values import lookup
from .actions import tidy_actions
from .registry import catalog
from .sections import QuantizedFormatSettings
from .settings import MODEL_SECTIONS, Settings

Changes = Iterator[tuple[str, object]]

_DEFAULT_BLOCK_SIZE = 64


def complete(settings: Settings, given: Mapping[str, Any], found: Findings) -> Settings:
    """`given` is the config before defaults, which shows what the user set."""
    for path, value in _synonyms(settings, given, found):
        settings = settings.with_value(path, value)
    for step in (tidy_actions, _engine, _scoring, _models, _quantization, _epochs, _other_methods, _no_effect):
        for path, value in step(settings, found):
            settings = settings.with_value(path, value)
    return settings


def _synonyms(settings: Settings, given: Mapping[str, Any], found: Findings) -> Changes:
    moved: dict[str, object] = {}
    for path, one in catalog().items():
        if (target := one.key.read_as) is None or (value := lookup(settings, path)) is None:
            continue
        if lookup(given, target) is None and target not in moved:
            moved[target] = value
            yield target, value
        elif moved.get(target, lookup(settings, target)) != value:
            found.no_effect.append(split(path))
        yield path, None


def _engine(settings: Settings, found: Findings) -> Changes:
    """A mistake here stops only what starts the engine. Elsewhere, the default takes its place."""
    if (size := settings.esurge.page_size).bit_count() != 1:
        found.error("esurge.page_size", f"expected a power of two, got {size}")
        yield "esurge.page_size", catalog()["esurge.page_size"].key.default
    if "serve" not in settings.actions:
        found.defer("esurge")


def _scoring(settings: Settings, found: Findings) -> Changes:
    if isinstance(limit := settings.eval.limit, float) and limit >= 1:
        found.error("eval.limit", "expected a share below 1, or a whole count")
        yield "eval.limit", None
    if settings.eval.batch_size == "auto":
        yield "eval.batch_size", None
    if fault := regex_fault(settings.eval.pattern or ""):
        found.error("eval.pattern", f"is not a regular expression: {fault}")
    if not settings.metrics and found.sound("eval.metrics"):
        found.defer("eval")


def _models(settings: Settings, found: Findings) -> Changes:
    for section in MODEL_SECTIONS:
        if (model := getattr(settings, section)) is None:
            continue
        task, extra = None if model.task == TaskType.AUTO_BIND else model.task, dict(model.extra_kwargs)
        if extra.pop("trust_remote_code", None) is not None:
            found.no_effect.append((section, "extra_kwargs", "trust_remote_code"))
        if section == "reward_model" or (section == "model" and settings.trainer.method_traits.scores):
            task = task or TaskType.SEQUENCE_CLASSIFICATION.value
            if extra.setdefault("num_labels", 1) != 1:
                found.error(f"{section}.extra_kwargs.num_labels", "a reward model gives one score, so this must be 1")
        if section == "model" and settings.trainer.method_traits.kind == "retrieval":
            task = task or TaskType.BASE_MODULE.value
        yield section, model.model_copy(update={"task": task, "extra_kwargs": extra})


def _quantization(settings: Settings, found: Findings) -> Changes:
    given = settings.quantization
    format_ = given.model.dtype if isinstance(given.model, QuantizedFormatSettings) else given.model
    if given.apply_quantization not in (None, bool(format_)) and found.sound("quantization"):
        cure = "remove it or quantization.model" if format_ else "set quantization.model to nf4 or int8"
        found.error("quantization.apply_quantization", f"contradicts quantization.model; {cure}")
    yield "quantization.model", format_
    yield "quantization.apply_quantization", None
    if format_ and not given.block_size:
        yield "quantization.block_size", _DEFAULT_BLOCK_SIZE


def _epochs(settings: Settings, found: Findings) -> Changes:
    if isinstance(epochs := settings.trainer.num_train_epochs, float) and epochs.is_integer():
        yield "trainer.num_train_epochs", int(epochs)


def _other_methods(settings: Settings, found: Findings) -> Changes:
    uses = settings.trainer.method_traits.uses
    for path, one in catalog().items() if uses is not None else ():
        if not one.key.methods or path in (uses or ()) or lookup(settings, path) == one.key.default:
            continue
        if path in ("trainer.loss_type", "trainer.label_smoothing"):
            found.error(path, f"would change the loss, and only trainer_type {', '.join(one.key.methods)} has it")
            continue
        found.no_effect.append(split(path))
        if path not in MODEL_SECTIONS:  # build_model can still be asked for those
            yield path, deepcopy(one.key.default)


def _no_effect(settings: Settings, found: Findings) -> Changes:
    if settings.trainer.learning_rate_end and settings.trainer.scheduler == "None" and found.sound("trainer.scheduler"):
        found.no_effect.append(("trainer", "learning_rate_end"))
        yield "trainer.learning_rate_end", 0.0
    idle = [path for path, one in catalog().items() if one.key.no_effect and "." in path]
    if settings.trainer.scheduler != "warmup_stable_decay" and found.sound("trainer.scheduler"):
        names = "decay_steps", "decay_ratio", "decay_type"
        idle += [f"trainer.{name}" for name in names if settings.trainer.built_in(name) is not None]
    if not settings.base_config.values.gradient_checkpointing.startswith("save_"):
        idle.append("base_config.values.gradient_checkpointing_targets")
    for path in idle:
        if lookup(settings, path) is not None:
            found.no_effect.append(split(path))
            if not path.startswith(MODEL_SECTIONS):  # A reference that repeats `model` must stay equal to it.
                yield path, None
    yield from (("format_version", None), ("versions", None))  # a run folder writes these, so they deserve no warning
