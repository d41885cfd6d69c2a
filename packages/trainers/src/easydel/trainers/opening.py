"""From the MODEL and the data that `eval` and `predict` are given to what they work on, with no config."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from easydel.core.hypergraph import find_checkpoint
from easydel.inference.loading import is_of_a_run, open_any
from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.elarge_model import Settings, build_model, find_model, load_settings
from easydel.infra.elarge_model.methods.embedding import EmbeddingSettings
from easydel.infra.elarge_model.problems import did_you_mean
from easydel.infra.elarge_model.schema import EvalSettings, TrainerSettings
from easydel.infra.elarge_model.schema.keys import declared
from easydel.infra.elarge_model.schema.metrics import WRITES_TEXT
from easydel.infra.elarge_model.validation import inspect_config
from easydel.infra.factory import TaskType
from easydel.infra.factory.hub import Json, ModelFiles
from easydel.trainers.data import data_kind
from easydel.trainers.data.kinds.recipe import Recipe, is_embedder
from easydel.trainers.data.kinds.retrieval import Retrieval
from easydel.trainers.data.sources.columns import column_name, listed
from easydel.trainers.data.sources.informs import open_sources
from easydel.trainers.run.folder import read_config
from easydel.trainers.run.stored import locate
from easydel.trainers.run.weights import local_folder, weights_digest
from easydel.trainers.scoring.predictor import Subject
from easydel.trainers.scoring.rows import Selection
from easydel.trainers.step.models import with_trained_vocabulary

_LONGEST_ROW = 4096  # tokens, unless trainer.max_length is given or the model has fewer positions
_DECISIVE = ("labels", "max_new_tokens", "temperature", "top_p", "system_instruction", "enable_thinking")
_CLASSIFIER = re.compile(r"(?<!Token)(?<!Frame)Classification")
_ZERO_SHOT = TaskType.ZERO_SHOT_IMAGE_CLASSIFICATION
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_ANY_MODEL = {"model": {"name_or_path": "any"}, "actions": []}


@dataclass(frozen=True)
class Exam:
    """A model and its rows. Nothing has read its weights until `load` is called."""

    subject: Subject
    rows: Selection
    load: Callable[[], EasyDeLBaseModule]
    run: Path | None
    """The run folder, if MODEL is one."""
    step: int | None
    weights: Callable[[], Any]
    """Gives JSON that changes with the weights."""

    @property
    def decisive(self) -> Json:
        """The settings that change a prediction, beyond those of the model and the data."""
        trainer, options = self.subject.settings.trainer, self.subject.settings.eval
        return {
            "trainer.max_length": trainer.max_length,
            "trainer.seed": trainer.seed if options.temperature else None,
            **{f"eval.{name}": getattr(options, name) for name in _DECISIVE},
        }


def open_exam(
    model: str | os.PathLike[str],
    data: Any,
    *,
    adapter: str | os.PathLike[str] | None = None,
    split: str | None = None,
    format_fields: Mapping[str, str] | None = None,
    overrides: Sequence[str] = (),
    **options: Any,
) -> Exam:
    """`options` are keys of the `eval` section, and win over `overrides`."""
    if not isinstance(model, str | os.PathLike):
        raise ValueError(f"model is a {type(model).__name__}; give a Hub id, or the folder of a model or a run.")
    if (path := Path(model).expanduser()).is_file():
        raise ValueError(f"{model} is a file. MODEL is a Hub id, or the folder of a model, an adapter or a run.")
    given = _eval_settings(options)
    run, source = locate(path, None) if path.is_dir() and is_of_a_run(path) else (None, None)
    inform = _inform(data, split, format_fields or {}, read_config(run) if run else None)
    opened = open_any(model, adapter=adapter, overrides=overrides)
    settings = opened.settings.with_value("eval", opened.settings.eval.model_copy(update=given))
    task, _, hf_config = find_model(settings)
    if embeds := _as_embedder(settings, run, hf_config):
        settings, task = embeds, TaskType.BASE_MODULE
    else:
        _check_head(model, task, None if run or settings.model.adapter else hf_config.get("architectures"))
    if settings.eval.labels and task is not _ZERO_SHOT:
        raise ValueError(f"eval.labels (--labels) is for a model such as CLIP, and {model} can't choose among texts.")

    hf_config = with_trained_vocabulary(settings, hf_config, opened.tokenizer.rows_needed if run else 0)
    subject = Subject(settings, opened.tokenizer, task, hf_config)
    if "max_length" not in settings.trainer.model_fields_set:
        context = (embeds and subject.kind(Retrieval).own_length(Recipe.of(settings))) or subject.context
        settings = settings.with_value("trainer.max_length", min(context or _LONGEST_ROW, _LONGEST_ROW))
    names = set() if inform.get("content_field") else _column_names(inform)
    endings = ("", "_messages") if opened.tokenizer.rules > 2 else ("",)
    if not embeds and any({f"chosen{ending}", f"rejected{ending}"} <= names for ending in endings):
        if task in WRITES_TEXT:
            inform["content_field"] = "chosen"
        else:
            trainer = {"trainer_type": "reward", "max_length": settings.trainer.max_length}
            settings = settings.with_value("trainer", load_settings(_ANY_MODEL | {"trainer": trainer}).trainer)
    settings = settings.with_value("mixture.informs", _with_data(inform).mixture.informs)
    rows = Selection.whole(open_sources(settings)).limited(settings.eval.limit)

    saved = source and find_checkpoint(source)

    def weights() -> Any:
        return [saved.step, saved.fingerprint] if saved else _weights(settings)

    step = saved.step if saved else None
    load: Callable[[], Any] = partial(build_model, settings) if embeds and not run else opened.load
    return Exam(subject._replace(settings=settings), rows, load, run if run == source else None, step, weights)


def _as_embedder(settings: Settings, run: Path | None, hf_config: Json) -> Settings | None:
    """With the keys of `embedding`, if the model is a run of that, is one by its files, or is said to be one."""
    saved, given = read_config(run)["trainer"] if run else {}, settings.trainer
    if run and saved["trainer_type"] != "embedding":
        return None
    if not run and not isinstance(given, EmbeddingSettings):
        has_head = settings.model.task not in (None, TaskType.BASE_MODULE.value) or "vision_config" in hf_config
        if has_head or _CLASSIFIER.search(str(hf_config.get("architectures"))) or not is_embedder(settings):
            return None
    own = [name for name in declared(EmbeddingSettings) if name not in declared(TrainerSettings)]
    keys = {name: saved[name] for name in ("max_length", *own) if saved.get(name) is not None}
    for name in ("max_length", *(own if isinstance(given, EmbeddingSettings) else ())):
        keys |= {name: getattr(given, name)} if name in given.model_fields_set else {}
    trainer = load_settings(_ANY_MODEL | {"trainer": keys | {"trainer_type": "embedding"}}).trainer
    if not isinstance(trainer, EmbeddingSettings):  # A plug-in has the name.
        return None
    return settings.with_value("trainer", trainer).with_value("model.task", TaskType.BASE_MODULE.value)


def _check_head(model: str | os.PathLike[str], task: TaskType, architectures: Any) -> None:
    """Training would give the checkpoint a new head, but the figures of a random one mean nothing."""
    if task in (TaskType.BASE_MODULE, TaskType.BASE_VISION):
        raise ValueError(f"{model} has no head, so it gives neither text nor classes. Train one, with model.task set.")
    saved_as = " or ".join(map(str, architectures)) if isinstance(architectures, list) else str(architectures or "")
    if saved_as and task not in (*WRITES_TEXT, _ZERO_SHOT) and not _CLASSIFIER.search(saved_as):
        raise ValueError(
            f"{model} is a {saved_as}, which has no head that classifies a whole row. Train one, with model.task "
            "set. If it does have one, mend `architectures` in its config.json, or in model.extra_kwargs."
        )


def _eval_settings(options: Json) -> Json:
    if unknown := next((name for name in options if name not in declared(EvalSettings)), None):
        raise ValueError(f"{unknown} is no key of the eval section{did_you_mean(unknown, declared(EvalSettings))}")
    checked = inspect_config(_ANY_MODEL | {"eval": options}).for_scoring().accept().eval
    return {name: getattr(checked, name) for name, value in options.items() if value is not None}


def _with_data(inform: Json) -> Settings:
    return load_settings(_ANY_MODEL | {"mixture": {"informs": [inform]}})


def _inform(data: Any, split: str | None, renames: Mapping[str, str], run: Json | None) -> Json:
    """Without `renames`, the columns mean what they did to the run, as far as the data has them."""
    on_hub = split and isinstance(data, str) and _HUB_ID.fullmatch(data) and not Path(data).parent.exists()
    inform = {"type" if on_hub else "data_files": data, "split": split}
    names = _column_names(inform)
    if missing := next((old for old, new in renames.items() if not {*map(column_name, (old, new))} & names), None):
        raise ValueError(f"format_fields renames {missing!r}, but the data's columns are {listed(sorted(names))}.")
    if renames or not run:
        return inform | {"format_fields": dict(renames)}
    for source in run["mixture"]["informs"]:
        kept = {
            old: new
            for old, new in (source["format_fields"] or {}).items()
            if {column_name(old), column_name(new)} & names
        }
        known = names | {column_name(name) for pair in kept.items() for name in pair}
        field = (
            source["content_field"]
            if source["content_field"] and column_name(source["content_field"]) in known
            else None
        )
        if field and data_kind(run, TaskType.CAUSAL_LM) == "prompts":
            kept, field = kept | {field: "prompt"}, None
        if kept or field:
            return inform | {"format_fields": kept, "content_field": field}
    return inform


def _column_names(inform: Json) -> set[str]:
    """Those of the first row that can be read."""
    (source,) = open_sources(_with_data(inform))
    rows = source.rows()
    if (first := next(rows, None)) is None:
        raise ValueError(f"{source.name} is empty: it has no rows.")
    values: Any = next((row.values for row in chain([first], rows) if not isinstance(row.values, ValueError)), {})
    return set(map(column_name, values)) if isinstance(values, Mapping) else {"text"}


def _weights(settings: Settings) -> list[Any]:
    model, loader = settings.model, settings.loader

    def identity(name: str, revision: str | None) -> Any:
        if folder := local_folder(name):
            return weights_digest(folder)
        return name, ModelFiles(name, revision, loader.token, loader.cache_dir).commit()

    return [identity(model.name_or_path, model.revision), model.adapter and identity(model.adapter, None)]
