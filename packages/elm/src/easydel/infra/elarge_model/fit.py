"""Checks of a config against facts outside it: a number of devices, and each model's config.json."""

import math
from collections.abc import Mapping
from typing import Any

from easydel.infra.factory.inference import task_of

from .builders import hf_config_of, registration_of
from .rules import MODEL_SECTIONS, lookup, task_mismatch, trains
from .validation import Inspection

_BATCH_AXES = ("dp", "fsdp", "ep")
_HEAD_COUNTS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_CONTEXT_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_ROW_LENGTHS = ("trainer.max_length", "mixture.tokenization.max_length", "mixture.pack_seq_length")


def check_fit(inspection: Inspection, devices: int | None, models: bool) -> None:
    """Adds to the findings whether mesh and batch suit `devices`, and whether the `models` suit the config."""
    sizes = _axis_sizes(inspection.config["sharding"], devices) if inspection.found.sound("sharding") else {}
    if devices and sizes:
        _check_devices(inspection, sizes, devices)
    for section in MODEL_SECTIONS if models else ():
        if inspection.config[section] and inspection.found.sound(section):
            _check_model(inspection, section, sizes.get("tp", 1))


def _check_devices(inspection: Inspection, sizes: dict[str, int], devices: int) -> None:
    config, found = inspection.config, inspection.found
    if math.prod(sizes.values()) != devices:
        dims = [*config["sharding"]["axis_dims"], *(config["sharding"]["dcn_axis_dims"] or ())]
        fixed = abs(math.prod(dims))
        needed = f"a multiple of {fixed}" if -1 in dims else fixed
        found.error("sharding.axis_dims", f"the mesh needs {needed} devices, not {devices}")
        return
    shards = math.prod(sizes.get(axis, 1) for axis in _BATCH_AXES)
    for name in ("total_batch_size", "eval_batch_size") if trains(config) or "trainer" in inspection.given else ():
        rows = config["trainer"][name]
        if rows and rows % shards and found.sound(f"trainer.{name}"):
            fitting = " or ".join(str(size) for size in (rows - rows % shards, rows - rows % shards + shards) if size)
            found.error(
                f"trainer.{name}", f"{rows} rows don't divide over {shards} shards (dp x fsdp x ep); use {fitting}"
            )


def _check_model(inspection: Inspection, section: str, tp: int) -> None:
    config, found = inspection.config, inspection.found
    try:
        hf_config = hf_config_of(config, section)
    except OSError as error:
        found.error(f"{section}.name_or_path", str(error))
        return
    text_config = hf_config.get("text_config")
    sizes = hf_config | (text_config if isinstance(text_config, dict) else {})
    if (heads := _first(sizes, _HEAD_COUNTS)) and heads % tp:
        fitting = ", ".join(str(size) for size in range(1, min(heads, 1024) + 1) if heads % size == 0)
        found.error("sharding.axis_dims", f"tp={tp} doesn't divide the {heads} heads of {section}; use {fitting}")
    _check_context(inspection, section, sizes)
    task = None if config[section]["task"] else task_of(hf_config)
    if task and (why := task_mismatch(config, section, task.value)):
        found.error(f"{section}.name_or_path", f"{why}, which its config.json shows; set {section}.task")
    try:
        registration_of(config[section], hf_config)
    except ValueError as error:
        found.error(f"{section}.name_or_path", str(error))
    except ImportError as error:
        found.notes.append(f"can't check the architecture of {section}. {error}")


def _axis_sizes(sharding: Mapping[str, Any], devices: int | None) -> dict[str, int]:
    """Devices per axis, over both networks. Without `devices`, -1 counts as 1."""
    inner = sharding["axis_dims"]
    pairs = list(zip(inner, sharding["dcn_axis_dims"] or (1,) * len(inner), strict=True))
    sizes = [abs(near * far) for near, far in pairs]
    if devices and (free := [index for index, pair in enumerate(pairs) if -1 in pair]):
        sizes[free[0]] *= max(devices // math.prod(sizes), 1)
    return dict(zip(sharding["axis_names"], sizes, strict=True))


def _check_context(inspection: Inspection, section: str, sizes: Mapping[str, Any]) -> None:
    limit = _first(sizes, _CONTEXT_LENGTHS)
    path = next((path for path in _ROW_LENGTHS if lookup(inspection.given, path)), None)
    if not limit or not (path or trains(inspection.config)):
        return
    rope = sizes.get("rope_scaling") or sizes.get("rope_parameters")
    if isinstance(rope, dict) and isinstance(rope.get("factor"), int | float):
        # Some configs give the length before scaling and some the length after, so take the longer.
        limit = max(limit, int(rope["factor"] * (_first(rope, ("original_max_position_embeddings",)) or limit)))
    if (length := inspection.config["trainer"]["max_length"]) > limit:
        message = f"{length} tokens is more than the context length of {section}, {limit}"
        if path:
            inspection.found.error(path, message)
        else:
            inspection.found.notes.append(f"trainer.max_length is unset, and its default of {message}")


def _first(values: Mapping[str, Any], names: tuple[str, ...]) -> int | None:
    return next((values[name] for name in names if isinstance(values.get(name), int)), None)
