"""The model card. It is built from what is known to be harmless, so that no token or local path can get into it."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import yaml

from easydel.infra.factory.hub import Json
from easydel.trainers.run.fingerprint import FREE_TO_CHANGE, OURS_FREE_TO_CHANGE, trainer_defaults
from easydel.trainers.wording import shortened

logger = logging.getLogger(__name__)

CARD = "README.md"
CARDS = (CARD, f"adapter/{CARD}")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SEAL = "\n<!-- Written by easydel. Once edited, this file is never replaced. {} -->\n"
_ALWAYS = ("trainer_type", "total_batch_size", "max_length", "learning_rate", "optimizer", "scheduler", "seed")
_LIBRARIES = {"hf": "transformers", "adapter": "peft", "gguf": "gguf"}


def model_card(
    config: Json, history: list[Json], step: int | None, format: str, dtype: str | None, embeds: bool = False
) -> str:
    """`config` is a run's stored config, and `history` the lines of its metrics."""
    model, informs = config["model"], config["mixture"]["informs"] or []
    base = _on_the_hub(model["name_or_path"], model)
    header = {"library_name": _LIBRARIES[format], "tags": ["easydel"]}
    if embeds:
        header |= {"library_name": "sentence-transformers", "pipeline_tag": "sentence-similarity"}
    if base and not model["from_scratch"]:
        header |= {"base_model": base, "base_model_relation": "adapter" if format == "adapter" else "finetune"}
    if data_sets := list(filter(None, map(_hub_data_set, informs))):
        header["datasets"] = list(dict.fromkeys(data_sets))
    origin = _at_commit(base, model) if base else "a local model"
    start = f"random weights, with the architecture of {origin}" if model["from_scratch"] else origin
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# {'A LoRA adapter' if format == 'adapter' else 'A trained model'}\n",
        f"Trained with easydel from {start}{', with an earlier adapter' if model['adapter'] else ''}.",
        *[f"These are the weights of step {step}."] * (step is not None),
        *[f"They are stored in {dtype}."] * bool(dtype),
        "\n## Data\n",
        *(f"- {_source(inform)}" for inform in informs),
        *_table("Settings", ("setting", "value"), _settings(config)),
        *_table("Figures", ("figure", "first", "last"), _figures(history, step)),
    ]
    return _sealed("\n".join(lines) + "\n")


def write_card(card: str, staging: Path, folder: Path) -> None:
    """Into `staging`, whose files will go to `folder`, unless the user has a README there."""
    if (found := folder / CARD).exists() and not is_unedited(found):
        logger.warning("%s is not a model card as an export writes it, so it stays as it is.", found)
    else:
        (staging / CARD).write_bytes(card.encode())


def _sealed(text: str) -> str:
    return text + _SEAL.format(hashlib.sha256(text.encode()).hexdigest()[:16])


def is_unedited(card: Path) -> bool:
    text = card.read_bytes().decode(errors="replace") if card.is_file() else ""
    return _sealed(text.rpartition(_SEAL.partition("{")[0])[0]) == text


def _on_the_hub(name: str | None, section: Json) -> str | None:
    """A path may look like an id, but only what is on the Hub is pinned to a commit."""
    is_pinned = re.fullmatch("[0-9a-f]{40}", section.get("revision") or "")
    return name if name and is_pinned and _HUB_ID.fullmatch(name) and not os.path.exists(name) else None


def _hub_data_set(inform: Json) -> str | None:
    return _on_the_hub(inform["data_files"] if isinstance(inform["data_files"], str) else inform["type"], inform)


def _at_commit(name: str, section: Json) -> str:
    return f"{_code(name)} at {_code(section['revision'])}"


def _source(inform: Json) -> str:
    if name := _hub_data_set(inform):
        parts = (f", {key} {_code(inform[key])}" for key in ("name", "split") if inform.get(key))
        return _at_commit(name, inform) + "".join(parts)
    names = sorted(
        {PurePosixPath(urlsplit(path.replace("\\", "/")).path).name for path in _paths(inform["data_files"])}
    )
    files = [_code(name) for name in names if re.search(r".\.(jsonl?|csv|tsv|txt|parquet|arrow)(\.\w+)?$", name)]
    return shortened(files, 5) or "unnamed data"


def _paths(given: object) -> list[str]:
    if isinstance(given, dict):  # by split
        return [path for split in given.values() for path in _paths(split)]
    return [one for one in (given if isinstance(given, list) else [given]) if isinstance(one, str)]


def _settings(config: Json) -> Iterator[tuple[object, ...]]:
    """The main ones, and every number or flag that shaped the weights and is not the default."""
    trainer, defaults = config["trainer"], trainer_defaults()
    for key, value in trainer.items():
        is_set = key not in (*FREE_TO_CHANGE, *OURS_FREE_TO_CHANGE) and value != defaults.get(key)
        if key in _ALWAYS or (is_set and (isinstance(value, int | float) or key == "loss_type")):
            yield key, value
    yield from ((f"lora.{key}", value) for key, value in (trainer["lora"] or {}).items() if value)
    yield "loader.dtype", config["loader"]["dtype"]
    if scheme := config["quantization"]["model"]:
        yield "quantization.model", scheme


def _figures(history: list[Json], step: int | None) -> Iterator[tuple[object, ...]]:
    seen: dict[str, list[str]] = {}
    for line in (line for line in history if step is None or line["step"] <= step):
        for key, value in line.items():
            if (key == "loss" or key.startswith("eval_")) and isinstance(value, int | float):
                seen.setdefault(key, []).append(f"{value:.4g} at step {line['step']}")
    return ((key, values[0], values[-1]) for key, values in seen.items())


def _table(title: str, columns: tuple[str, ...], rows: Iterator[tuple[object, ...]]) -> list[str]:
    cells = [list(map(_code, row)) for row in rows]
    lines = [f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *cells)]
    return [f"\n## {title}\n", *lines] if cells else []


def _code(value: object) -> str:
    """As a code span that nothing in it can end, nor its table's cell."""
    return "`" + re.sub(r"[`|\s]+", " ", value if isinstance(value, str) else json.dumps(value)).strip() + "`"
