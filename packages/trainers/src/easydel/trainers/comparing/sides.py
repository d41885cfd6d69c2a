"""Reads what is compared: a run folder, or a file of scores."""

import json
import logging
import math
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from easydel.infra.elarge_model.methods.embedding import RANKINGS
from easydel.infra.elarge_model.schema.metrics import ERRORS, NAMES
from easydel.infra.elarge_model.schema.sections import EvalSettings
from easydel.infra.elarge_model.values import lookup
from easydel.infra.factory.hub import Json, read_json

logger = logging.getLogger(__name__)

TRAINING, HELD_OUT, UNNAMED = "Training", "Held-out", "Scores"
MAX_REPLIES = 20  # of each file or task
_UNTOLD = ("format_version", "trainer.save_directory", "model.extra_kwargs.label2id")
_DEEPEST = 6  # levels of a config that get rows of their own


class Figure(NamedTuple):
    value: float
    sign: int = 0  # 1 if more is better, -1 if less is, 0 if neither is known to be
    basis: object = None  # Figures of another basis measure something else, so that neither is the better.
    error: float | None = None


class Reply(NamedTuple):
    prompt: str
    text: str
    reference: str | None = None
    before: str | None = None  # training


@dataclass
class Side:
    """One column. Its dicts begin with a group, such as a data file or a task."""

    model: str | None = None
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    figures: dict[str, dict[str, Figure]] = field(default_factory=dict)
    replies: dict[str, dict[str, Reply]] = field(default_factory=dict)
    curves: dict[str, dict[float, float]] = field(default_factory=dict)  # each metric, by step


def read_side(path: Path) -> Side:
    if path.is_dir():
        return _run(path)
    if not path.exists():
        raise FileNotFoundError(
            f"There is no run folder or file at {path}. To compare a model that no run made, score it first: "
            "easydel eval MODEL ... --output FILE.json"
        )
    _add_scores(side := Side(), path)
    return side


def _run(folder: Path) -> Side:
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if not config.keys() >= {"format_version", "trainer"}:
        raise ValueError(f"{folder} is not a run folder: it has no config.json that `easydel train` wrote.")
    side = Side(_text(lookup(config, "model.name_or_path")))
    side.settings["config"] = {key: value for key, value in _flat(config) if key not in _UNTOLD}
    for line in _lines(folder / "metrics.jsonl", "step"):
        if (step := _number(line.pop("step"))) is not None:
            for name, value in line.items():  # A null is a value that was not finite.
                if (number := math.nan if value is None else _number(value)) is not None:
                    side.curves.setdefault(name, {})[step] = number
    last = {name: curve[max(curve)] for name, curve in side.curves.items()}
    training = {"steps": max(map(max, side.curves.values()), default=0), "loss, last logged": last.get("loss")}
    if speeds := [*filter(math.isfinite, side.curves.get("tokens_per_second", {}).values())]:
        training["tokens/s, median"] = statistics.median(speeds)
    side.figures[TRAINING] = {name: Figure(value) for name, value in training.items() if value is not None}
    basis = [lookup(config, key) for key in ("mixture", "trainer.trainer_type", "trainer.seed", "trainer.max_length")]
    side.figures[HELD_OUT] = _figures({name: value for name, value in last.items() if name.startswith("eval_")}, basis)
    untrained: dict[str, str] = {}
    for line in _lines(folder / "samples.jsonl", "prompt", "reply"):
        prompt, text, trained = _text(line["prompt"]) or "", _text(line["reply"]) or "", line.get("step") != 0
        untrained |= {} if trained else {prompt: text}
        before = untrained.get(prompt) if trained else None
        side.replies.setdefault(TRAINING, {})[prompt] = Reply(prompt, text, before=before)
    for path in sorted(folder.glob("scores/*.json")):
        try:
            _add_scores(side, path)
        except ValueError as error:
            logger.warning("%s. It is left out.", str(error).rstrip("."))
    return side


def _add_scores(side: Side, path: Path) -> None:
    """The file is what `easydel eval` wrote or printed, or lm-eval's own report."""
    found = read_json(path)
    if "scores_version" in found:
        if found["scores_version"] != 1:
            raise ValueError(f"{path} was written by a newer easydel-trainers: upgrade to open it.")
        _add_record(side, found)
    elif any(name.startswith("eval_") and _number(value) is not None for name, value in found.items()):
        _add_record(side, {"figures": found})
    elif _are_results(found.get("results")) or _are_results(found):
        _add_report(side, found if _are_results(found.get("results")) else {"results": found})
    else:
        raise ValueError(f"{path} has no scores. Name a run folder, or a file that `easydel eval` wrote or printed.")


def _add_record(side: Side, record: Json) -> None:
    group, figures = _text(record.get("data")) or UNNAMED, _mapping(record.get("figures"))
    side.model = side.model or _text(record.get("model"))
    figures |= {name: math.nan for name, value in figures.items() if value is None and name.startswith("eval_")}
    side.figures[group] = _figures({"step": record.get("step")} | figures, figures.get("rows"))
    if settings := _mapping(record.get("settings")):
        side.settings[f"of {group}"] = {f"{key}, for {group}": value for key, value in settings.items()}
    side.replies[group] = {
        f"{index} {prompt}": Reply(prompt, _text(row.get("prediction")) or "", _text(row.get("reference")))
        for index, row in enumerate(_rows(record.get("samples"))[:MAX_REPLIES])
        for prompt in [_text(row.get("prompt")) or ""]
    }


def _add_report(side: Side, report: Json) -> None:
    side.model = side.model or _text(report.get("model_name"))
    if config := _mapping(report.get("config")):  # The rest of lm-eval's own may have a key or a token in it.
        side.settings["lm-eval"] = {f"eval.{key}": config[key] for key in config if key in EvalSettings.model_fields}
    for task, results in report["results"].items():
        counts = {"rows": results.get("sample_len"), "shots": _mapping(report.get("n-shot")).get(task)}
        side.figures[task] = figures = _figures(counts, None)
        signs = _mapping(_mapping(report.get("higher_is_better")).get(task))
        for key, value in results.items():
            metric, comma, kind = key.partition(",")
            if comma and not metric.endswith("_stderr") and (number := _number(value)) is not None:
                sign = {True: 1, False: -1}[signs[metric]] if isinstance(signs.get(metric), bool) else _sign(metric)
                error = _number(results.get(f"{metric}_stderr,{kind}"))
                figures[metric if kind == "none" else f"{metric}, {kind}"] = Figure(number, sign, counts["rows"], error)
        replies = side.replies[task] = {}
        for sample in _rows(_mapping(report.get("samples")).get(task)):
            match sample:
                case {"arguments": [[str(prompt), *_], *_], "resps": [[str(text), *_], *_]} if (
                    len(replies) < MAX_REPLIES
                ):
                    key = f"{sample.get('doc_id')} {sample.get('doc_hash')}"
                    replies[key] = Reply(prompt, text, _text(sample.get("target")))


def _are_results(found: Any) -> bool:
    """lm-eval names each figure of a task `metric,filter`."""
    tasks = _mapping(found).values()
    return all(isinstance(task, dict) for task in tasks) and any("," in key for task in tasks for key in task)


def _figures(values: Json, basis: object) -> dict[str, Figure]:
    numbers = {name.removeprefix("eval_"): _number(value) for name, value in values.items()}
    return {name: Figure(number, _sign(name), basis) for name, number in numbers.items() if number is not None}


def _sign(name: str) -> int:
    if name in ERRORS or name.endswith(("loss", "perplexity", "bits_per_byte")):
        return -1
    if name == "rejected_reward":  # Only its distance from the chosen one says anything.
        return 0
    return int(name in (*NAMES, *RANKINGS, "acc", "acc_norm") or name.endswith(("accuracy", "margin", "reward")))


def _flat(value: Any, key: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth < _DEEPEST and isinstance(value, dict) and not key.endswith(("id2label", "label2id")):
        for name, item in value.items():
            yield from _flat(item, f"{key}.{name}" if key else name, depth + 1)
    elif key == "mixture.informs" and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flat(item, f"{key}[{index}]", depth + 1)
    else:
        yield key, value


def _lines(path: Path, *keys: str) -> Iterator[Json]:
    """The objects that have `keys`. A run that is going on may be halfway through its last line."""
    broken = []
    for number, text in enumerate(path.read_bytes().splitlines(keepends=True) if path.is_file() else (), 1):
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            line = None
        if _mapping(line).keys() >= set(keys):
            yield line
        elif text.strip() and text.endswith(b"\n"):
            broken.append(number)
    if broken:
        logger.warning(
            "%s: %d of its lines can't be read and are left out; the first is %d.", path, len(broken), broken[0]
        )


def _number(value: Any) -> float | None:
    is_number = isinstance(value, float) or (type(value) is int and abs(value) <= sys.float_info.max)
    return value if is_number else None


def _text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


def _mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _rows(value: Any) -> list[Json]:
    return [row for row in value if isinstance(row, dict)] if isinstance(value, list) else []
