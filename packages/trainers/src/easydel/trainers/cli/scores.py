"""`easydel eval` and `easydel predict`. Each reads its arguments before it imports anything heavy."""

import argparse
import json
import logging
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from easydel import trainers
from easydel.inference.cli import add_model_arguments
from easydel.inference.host.reports import check_report, write_report
from easydel.infra.elarge_model.schema.metrics import NAMES, objection
from easydel.infra.elarge_model.validation import inspect_config
from easydel.infra.etils.terminal import Parser, say
from easydel.infra.factory.hub import Json

if TYPE_CHECKING:
    from easydel.trainers.opening import Exam

logger = logging.getLogger(__name__)

_MARK = '"scores_version"'
_MOST_TABULATED = 20  # classes
_EVAL_FLAGS = ("labels", "limit", "max_new_tokens", "temperature", "system_instruction", "metrics", "pattern")
_EVAL_USAGE = """\
%(prog)s MODEL --data FILE [--metric NAME]... [options] [section.key=value ...]
       %(prog)s MODEL --tasks A,B [options]   (lm-eval; add --help for its options)
       %(prog)s CONFIG [--metric NAME]... [section.key=value ...]"""


def evaluate(argv: list[str]) -> int | None:
    """Prints figures as JSON: a model's on a file or on lm-eval's tasks, or a config's on its held-out rows."""
    if any(word.partition("=")[0] == "--tasks" for word in argv):
        from easydel.inference.harness import command

        return command(argv)
    parser = Parser("easydel eval", usage=_EVAL_USAGE, description=evaluate.__doc__)
    _add_arguments(parser, required=False)
    meaning = f"{', '.join(NAMES)} or package.module:function; may be repeated"
    parser.add_argument("--metric", dest="metrics", action="extend", type=_words, metavar="NAME", help=meaning)
    parser.add_argument("--pattern", metavar="REGEX", help="exact_match compares what it last captures in each text")
    parser.add_argument("--output", type=_path, metavar="FILE.json", help="keep figures and samples, for `compare`")
    args = parser.parse_intermixed_args(argv)
    if why := objection(args.metrics or []):
        raise ValueError(f"--metric: {why}")
    if args.data is None:
        say(json.dumps(_evaluate_config(args)))
        return None
    if args.output:
        check_report(args.output, _MARK)

    from easydel.trainers.evaluation import examine
    from easydel.trainers.scoring.prediction_file import strict

    exam = _open(args)
    figures, samples = strict(examine(exam))
    _show_classes(figures)
    say(json.dumps(figures))
    name = Path(args.data).name + ("" if not args.split else args.split if args.split[0] == "[" else f" {args.split}")
    record = {"scores_version": 1, "model": args.model, "step": exam.step, "data": name}
    record["settings"] = exam.decisive | {"eval.pattern": exam.subject.settings.eval.pattern}
    text = json.dumps(record | {"figures": figures, "samples": samples}, indent=2, ensure_ascii=False) + "\n"
    if args.output:
        write_report(args.output, _MARK, text)
    if exam.run:
        try:
            write_report(exam.run / "scores" / (re.sub(r"[^-.\w]", "_", name) + ".json"), _MARK, text)
        except OSError as error:
            logger.warning("The run folder doesn't keep these scores. %s", error)
    return None


def predict(argv: list[str]) -> None:
    """Writes a line for each row, in order: the row and its prediction. The same command again goes on."""
    parser = Parser("easydel predict", description=predict.__doc__)
    _add_arguments(parser, required=True)
    parser.add_argument("--output", type=_path, required=True, metavar="FILE.jsonl", help="the file to write")
    args = parser.parse_intermixed_args(argv)

    from easydel.trainers.prediction import write_predictions

    write_predictions(_open(args), args.output)
    say(f"The predictions are in {args.output}")


def _add_arguments(parser: argparse.ArgumentParser, required: bool) -> None:
    add_model_arguments(parser, overrides=True)
    add = parser.add_argument
    add("--data", required=required, metavar="FILE", help="a file, folder or glob; or with --split, a Hub data set")
    add("--split", help="a split or a slice, such as test or train[:10%%]")
    add(
        "--format-fields",
        action="extend",
        type=_words,
        metavar="OLD=NEW,...",
        help="renames columns (default: as the run did)",
    )
    add("--limit", type=float, metavar="N", help="take only the first N rows")
    add("--max-new-tokens", type=int, metavar="N", help="of a reply (default: 256)")
    add("--temperature", type=float, help="(default: 0, which is greedy)")
    add("--system", dest="system_instruction", metavar="TEXT", help="the system prompt of each row that has none")
    add("--labels", type=_words, metavar="A,B,...", help="the classes that a model such as CLIP chooses among")


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: value for name in _EVAL_FLAGS if (value := getattr(args, name, None)) is not None}
    return options | ({"limit": int(args.limit)} if args.limit is not None and args.limit.is_integer() else {})


def _open(args: argparse.Namespace) -> "Exam":
    from easydel.trainers.opening import open_exam

    if wrong := next((pair for pair in args.format_fields or () if "=" not in pair), None):
        raise ValueError(f"--format-fields takes OLD=NEW, as in review=text, not {wrong!r}")
    renames = dict(pair.rsplit("=", 1) for pair in args.format_fields or ())
    given = {"adapter": args.adapter, "split": args.split, "format_fields": renames, "overrides": args.overrides}
    return open_exam(args.model, args.data, **given, **_options(args))


def _evaluate_config(args: argparse.Namespace) -> Json:
    path = _path(args.model)
    if path.is_dir() or not (path.exists() or path.suffix.lower() in (".json", ".yaml", ".yml", ".toml")):
        raise ValueError(f"{args.model} is no config file. To score a model, add --data FILE or --tasks A,B.")
    if given := next((name for name in ("adapter", "split", "format_fields", "output") if getattr(args, name)), None):
        raise ValueError(f"--{given.replace('_', '-')} goes with MODEL --data FILE, and not with a config.")
    overrides = [f"eval.{name}={json.dumps(value, ensure_ascii=False)}" for name, value in _options(args).items()]
    settings = inspect_config(args.model, [*args.overrides, *overrides]).accept()

    from easydel.trainers.scoring.prediction_file import strict

    return strict(trainers.evaluate(settings))


def _show_classes(figures: Json) -> None:
    """On standard error, so that standard output stays one JSON object."""
    classes = figures.get("classes", {})
    if not 0 < len(classes) <= _MOST_TABULATED:
        return
    names, matrix = [" ".join(name.split())[:20] for name in classes], figures.get("confusion_matrix")
    lines = [["", "precision", "recall", "f1", "rows", *(f"as {name}" for name in names if matrix)]]
    for index, (name, one) in enumerate(zip(names, classes.values(), strict=True)):
        shares = (f"{one[key]:.3f}" for key in ("precision", "recall", "f1"))
        lines.append([name, *shares, *map(str, [one["support"], *(matrix[index] if matrix else ())])])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        say("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]), file=sys.stderr)
