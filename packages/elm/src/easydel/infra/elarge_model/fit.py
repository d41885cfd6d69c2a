"""Checks of a config against facts outside it: a number of devices, and each model's config.json."""

import math
from collections.abc import Iterator, Mapping

from easydel.infra.etils.axes import LOGICAL_AXES, axis_rules
from easydel.infra.factory import TaskType
from easydel.infra.factory.hub import Json
from easydel.infra.factory.inference import task_of

from .builders import hf_config_of, registration_of
from .problems import ConfigError, Problem, dotted, split
from .schema import MODEL_SECTIONS, Settings
from .schema.obstacles import check_task
from .schema.rules import task_mismatch
from .schema.sections import ShardingSettings
from .validation import Inspection
from .values import lookup

_HEAD_COUNTS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_CONTEXT_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_ROW_LENGTHS = ("trainer.max_length", "mixture.tokenization.max_length", "mixture.pack_seq_length")
_PADDING = 0.01  # of a vocabulary


def check_fit(inspection: Inspection, devices: int | None, models: bool) -> None:
    """Adds to the findings whether mesh and batch suit `devices`, and whether the `models` suit the config."""
    settings, found = inspection.settings, inspection.found
    sizes = _axis_sizes(settings.sharding, devices) if found.sound("sharding", "base_config") else {}
    if devices and sizes and math.prod(sizes.values()) != devices:
        dims = [*settings.sharding.axis_dims, *(settings.sharding.dcn_axis_dims or ())]
        needed = f"{'a multiple of ' * (-1 in dims)}{abs(math.prod(dims))}"
        found.error("sharding.axis_dims", f"the mesh needs {needed} devices, not {devices}")
    elif devices and sizes and (settings.trains or "trainer" in inspection.given):
        found.errors += [one for one in _batch_problems(settings, sizes) if found.sound(dotted(one.path))]
    read = {}
    for section in MODEL_SECTIONS if models else ():
        if getattr(settings, section) and found.sound(section) and (model := _check_model(inspection, section, sizes)):
            read[section] = model
    # An adapter may resize a vocabulary, which only its tensors show.
    adapted = any(getattr(settings, section).adapter for section in read)
    found.errors += _part_problems(settings, read, vocabularies=not adapted)
    if settings.trains and "model" in read and (task := read["model"][0]) and found.sound("model"):
        check_task(settings, task, found)


def check_batch(settings: Settings, mesh_shape: Mapping[str, int]) -> None:
    """Raises `ConfigError` unless each batch divides over a mesh with these sizes."""
    if problems := list(_batch_problems(settings, mesh_shape)):
        raise ConfigError(problems)


def check_models(settings: Settings, models: Mapping[str, tuple[TaskType, Json]]) -> None:
    """Raises `ConfigError` unless each section's model, given by its task and config.json, can play its part."""
    if problems := list(_part_problems(settings, models)):
        raise ConfigError(problems)


def _ways(settings: Settings, sizes: Mapping[str, int], logical: str) -> tuple[int, str]:
    """Over how many devices a logical axis is split, and along which mesh axes."""
    try:
        axes = dict(axis_rules(settings.base_config.values.partition_axis or settings.sharding.partition_axis))[logical]
    except ValueError:  # Names that we lack are for the model to accept or refuse.
        axes = LOGICAL_AXES[logical]
    return math.prod(sizes.get(axis, 1) for axis in axes), " x ".join(axes)


def _batch_problems(settings: Settings, sizes: Mapping[str, int]) -> Iterator[Problem]:
    shards, axes = _ways(settings, sizes, "batch")
    for path in ("trainer.total_batch_size", "trainer.eval_batch_size"):
        if (rows := lookup(settings, path)) and rows % shards:
            fitting = " or ".join(str(size) for size in (rows - rows % shards, rows - rows % shards + shards) if size)
            yield Problem(split(path), f"{rows} rows don't divide over {shards} shards ({axes}); use {fitting}")


def _part_problems(
    settings: Settings, models: Mapping[str, tuple[TaskType | None, Json]], vocabularies: bool = True
) -> Iterator[Problem]:
    for section, (task, hf_config) in models.items():
        if task and (why := task_mismatch(settings, section, task.value)):
            yield Problem((section, "name_or_path"), f"{why}, which its config.json shows; set {section}.task")
        if vocabularies and section in ("reference_model", "teacher_model") and "model" in models:
            ours, theirs = (_first(_text_sizes(one), ("vocab_size",)) for one in (models["model"][1], hf_config))
            if not (ours and theirs):  # A config.json may leave it to the family's default, as Gemma 3's does.
                continue
            # The sizes of one family pad a tokenizer's ids differently. Training compares the tokenizers.
            padded = section == "teacher_model" and abs(ours - theirs) <= _PADDING * ours
            if ours != theirs and not padded:
                yield Problem((section,), f"has a vocabulary of {theirs} and model one of {ours}: they must share one")


def _text_sizes(hf_config: Json) -> Json:
    inner = hf_config.get("text_config")
    return hf_config | (inner if isinstance(inner, dict) else {})


def _check_model(inspection: Inspection, section: str, mesh: Mapping[str, int]) -> tuple[TaskType | None, Json] | None:
    """Gives the task that config.json alone shows, and that file, if it can be read."""
    model, found = getattr(inspection.settings, section), inspection.found
    try:
        hf_config = hf_config_of(inspection.settings, section)
    except OSError as error:
        found.error(f"{section}.name_or_path", str(error))
        return None
    ways, axes = _ways(inspection.settings, mesh, "heads") if mesh else (1, "")
    sizes = _text_sizes(hf_config)
    if (heads := _first(sizes, _HEAD_COUNTS)) and heads % ways:
        fitting = ", ".join(str(size) for size in range(1, min(heads, 1024) + 1) if heads % size == 0)
        found.error("sharding.axis_dims", f"{axes}={ways} doesn't divide the {heads} heads of {section}; use {fitting}")
    _check_context(inspection, section, sizes)
    try:
        registration_of(model, hf_config)
    except ValueError as error:
        found.error(f"{section}.name_or_path", str(error))
    except ImportError as error:
        found.notes.append(f"can't check the architecture of {section}. {error}")
    return None if model.task else task_of(hf_config), hf_config


def _axis_sizes(sharding: ShardingSettings, devices: int | None) -> dict[str, int]:
    """Devices per axis, over both networks. Without `devices`, -1 counts as 1."""
    inner = sharding.axis_dims
    pairs = list(zip(inner, sharding.dcn_axis_dims or (1,) * len(inner), strict=True))
    sizes = [abs(near * far) for near, far in pairs]
    if devices and (free := [index for index, pair in enumerate(pairs) if -1 in pair]):
        sizes[free[0]] *= max(devices // math.prod(sizes), 1)
    return dict(zip(sharding.axis_names, sizes, strict=True))


def _check_context(inspection: Inspection, section: str, sizes: Json) -> None:
    limit = _first(sizes, _CONTEXT_LENGTHS)
    path = next((path for path in _ROW_LENGTHS if lookup(inspection.given, path)), None)
    # An embedding model with no max_length takes its own.
    has_default = inspection.settings.trains and inspection.settings.trainer.to_dict()["max_length"]
    if not limit or not (path or has_default):
        return
    rope = sizes.get("rope_scaling") or sizes.get("rope_parameters")
    if isinstance(rope, dict) and isinstance(rope.get("factor"), int | float):
        # Some configs give the length before scaling and some the length after, so take the longer.
        limit = max(limit, int(rope["factor"] * (_first(rope, ("original_max_position_embeddings",)) or limit)))
    if (length := inspection.settings.trainer.max_length) > limit:
        message = f"{length} tokens is more than the context length of {section}, {limit}"
        if path:
            inspection.found.error(path, message)
        else:
            inspection.found.notes.append(f"trainer.max_length is unset, and its default of {message}")


def _first(values: Json, names: tuple[str, ...]) -> int | None:
    return next((values[name] for name in names if isinstance(values.get(name), int)), None)
