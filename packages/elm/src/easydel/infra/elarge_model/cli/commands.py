"""The commands that need no JAX."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..files.writing import to_jsonable
from ..fit import check_fit
from ..normalizer import normalize
from ..schema import reference
from ..validation import inspect_config
from . import doctor
from .arguments import add_config_arguments

Command = Callable[[list[str]], int | None]

USER_ERRORS = (ValueError, OSError, ImportError, FloatingPointError)


def complain(error: object) -> None:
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
        except USER_ERRORS as error:
            complain(error)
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
    parser = _parser(_schema)
    parser.add_argument("--markdown", action="store_true", help="print the reference tables of docs/config.md")
    if parser.parse_args(argv).markdown:
        print(reference.markdown(), end="")
    else:
        _print_json(reference.json_schema())


def _doctor(argv: list[str]) -> int:
    """report installed parts, devices and clashes"""
    parser = _parser(_doctor)
    parser.add_argument("--kernels", action="store_true", help="check and time every kernel that can run here")
    return doctor.try_kernels() if parser.parse_args(argv).kernels else doctor.report()


BUILT_IN: dict[str, Command] = {"validate": _validate, "show": _show, "schema": _schema, "doctor": _doctor}


def _parser(command: Command) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"easydel {command.__name__.lstrip('_')}", description=command.__doc__)


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
