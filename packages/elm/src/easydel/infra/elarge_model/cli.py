"""The `easydel` command. It holds the commands that need no JAX, and finds the rest through entry points."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .fit import check_fit
from .normalizer import normalize
from .problems import did_you_mean
from .types import ELMConfig
from .validation import inspect_config, resolve_config
from .writing import to_jsonable

__all__ = ["add_config_arguments", "config_from_arguments", "main"]

Command = Callable[[list[str]], int | None]

_GROUP = "easydel.commands"
_USER_ERRORS = (ValueError, OSError, ImportError, FloatingPointError)
_TRAINERS_COMMANDS = {
    "data": "show rendered examples and their targets",
    "plan": "estimate parameters, memory and FLOPs",
    "train": "train, or resume",
    "eval": "evaluate on held-out rows",
    "run": "carry out a config's actions",
    "generate": "stream a model's reply",
    "export": "write a checkpoint as a Hugging Face folder",
}


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds `CONFIG [section.key=value ...]`. Parse with `parse_intermixed_args`, so options may come in between."""
    parser.add_argument("config", metavar="CONFIG", help="a JSON, YAML or TOML file")
    parser.add_argument("overrides", nargs="*", default=[], metavar="section.key=value", help="wins over the file")


def config_from_arguments(args: argparse.Namespace) -> ELMConfig:
    """The resolved config that those arguments name."""
    return resolve_config(args.config, args.overrides)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. A user's mistake prints no traceback unless `EASYDEL_DEBUG=1`."""
    name, *arguments = list(sys.argv[1:] if argv is None else argv) or [""]
    logger, handler = logging.getLogger("easydel"), _Notices()
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # libraries give the root logger a handler, which would print each notice again
    try:
        return _find_command(name)(arguments) or 0
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _USER_ERRORS as error:
        if os.environ.get("EASYDEL_DEBUG", "0") not in ("", "0"):
            raise
        _complain(error)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        print(label + self.format(record), file=sys.stderr)


def _complain(error: object) -> None:
    if isinstance(error, OSError) and error.filename and error.strerror:
        error = f"{error.filename}: {error.strerror}"
    _tell("error", [error])


def _tell(label: str, messages: Sequence[object]) -> None:
    for message in messages:
        print(f"{label}: {message}", file=sys.stderr)


def _validate(argv: list[str]) -> int:
    """report every problem in one or more configs"""
    parser = _parser(_validate)
    parser.add_argument("words", nargs="+", metavar="CONFIG", help="files, then any section.key=value overrides")
    parser.add_argument("--devices", type=int, metavar="N", help="check that the mesh and the batch suit N devices")
    parser.add_argument("--check-model", action="store_true", help="check against each model's config.json")
    parser.add_argument("--lenient", action="store_true", help="make unknown keys warnings")
    args = parser.parse_intermixed_args(argv)
    overrides = [word for word in args.words[1:] if "=" in word and not os.path.exists(word)]
    if args.devices is not None and args.devices < 1:
        parser.error("--devices must be at least 1")
    failed = False
    for path in (word for word in args.words if word not in overrides):
        try:
            inspection = inspect_config(path, overrides)
        except _USER_ERRORS as error:
            _complain(error)
            failed = True
            continue
        check_fit(inspection, args.devices, args.check_model)
        errors = inspection.errors(args.lenient)
        _tell("error", errors)
        _tell("warning", inspection.warnings(args.lenient))
        _tell("note", inspection.found.notes)
        if not errors:
            print(f"{path}: ok")
        failed |= bool(errors)
    return int(failed)


def _show(argv: list[str]) -> None:
    """print a config as JSON, after extends and overrides"""
    parser = _parser(_show)
    add_config_arguments(parser)
    parser.add_argument("--resolved", action="store_true", help="with every default, as a run reads it")
    args = parser.parse_intermixed_args(argv)
    inspection = inspect_config(args.config, args.overrides)
    resolved = inspection.accept()
    _print_json(to_jsonable(resolved if args.resolved else normalize(inspection.document.data)))


def _schema(argv: list[str]) -> None:
    """print the JSON Schema of a config"""
    from . import reference

    parser = _parser(_schema)
    parser.add_argument("--markdown", action="store_true", help="print the reference tables of docs/config.md")
    if parser.parse_args(argv).markdown:
        print(reference.markdown(), end="")
    else:
        _print_json(reference.json_schema())


def _doctor(argv: list[str]) -> int:
    """report installed parts, devices and clashes"""
    from . import doctor

    parser = _parser(_doctor)
    parser.add_argument("--kernels", action="store_true", help="check and time every kernel that can run here")
    return doctor.try_kernels() if parser.parse_args(argv).kernels else doctor.report()


_BUILT_IN: dict[str, Command] = {"validate": _validate, "show": _show, "schema": _schema, "doctor": _doctor}


def _parser(command: Command) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"easydel {command.__name__.lstrip('_')}", description=command.__doc__)


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def _find_command(name: str) -> Command:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    from importlib.metadata import entry_points, version

    installed = entry_points(group=_GROUP)
    if name in installed.names:
        return installed[name].load()
    if name in _TRAINERS_COMMANDS:
        raise ImportError(f"`easydel {name}` comes with the easydel-trainers package, which is not installed")
    if name == "--version":
        return lambda _: print(f"easydel-elm {version('easydel-elm')}")
    summaries = {name: command.__doc__ for name, command in _BUILT_IN.items()}
    for other, summary in _TRAINERS_COMMANDS.items():
        summaries[other] = summary if other in installed.names else f"{summary} (needs easydel-trainers)"
    summaries |= {point.name: f"from {point.module}" for point in installed if point.name not in summaries}
    if name not in ("", "-h", "--help", "help"):
        raise ValueError(f"unknown command {name!r}{did_you_mean(name, summaries) or '; see `easydel --help`'}")
    lines = "".join(f"\n  {other:<10} {summary}" for other, summary in summaries.items())
    return lambda _: print(f"usage: easydel COMMAND [--help] ...\n\ncommands:{lines}")
