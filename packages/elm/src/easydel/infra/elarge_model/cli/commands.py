"""The commands that need no JAX, and the arguments by which any command names a config."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence

from easydel.infra.etils.terminal import Parser, say

from .. import builders
from ..files.writing import to_jsonable
from ..fit import check_fit
from ..normalizer import normalize
from ..schema import Settings, reference
from ..types import ELMConfig
from ..validation import inspect_config, load_settings, resolve_config
from . import converting, doctor

Command = Callable[[list[str]], int | None]

USER_ERRORS = (ValueError, OSError, ImportError, FloatingPointError)


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds `CONFIG [section.key=value ...]`. Parse with `parse_intermixed_args`, so options may come in between."""
    parser.add_argument("config", metavar="CONFIG", help="a JSON, YAML or TOML file")
    parser.add_argument("overrides", nargs="*", default=[], metavar="section.key=value", help="wins over the file")


def config_from_arguments(args: argparse.Namespace) -> ELMConfig:
    """The resolved config that those arguments name."""
    return resolve_config(args.config, args.overrides)


def settings_from_arguments(args: argparse.Namespace) -> Settings:
    """The same, as typed settings."""
    return load_settings(args.config, args.overrides)


def complain(error: object) -> None:
    if isinstance(error, OSError) and error.filename and error.strerror:
        error = f"{error.filename}: {error.strerror}"
    _tell("error", [error])


def _tell(label: str, messages: Sequence[object]) -> None:
    for message in messages:
        say(f"{label}: {message}", file=sys.stderr)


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
        errors = inspection.judge(builders.registry.model_types()).errors(args.lenient)
        _tell("error", errors)
        _tell("warning", inspection.warnings(args.lenient))
        _tell("note", inspection.found.notes)
        if not errors:
            say(f"{path}: ok")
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
    say(json.dumps(to_jsonable(resolved if args.resolved else normalize(inspection.document.data)), indent=2))


def _schema(argv: list[str]) -> None:
    """print the JSON Schema of a config"""
    parser = _parser(_schema)
    parser.add_argument("--markdown", action="store_true", help="print the reference tables of docs/config.md")
    if parser.parse_args(argv).markdown:
        say(reference.markdown(), end="")
    else:
        say(json.dumps(reference.json_schema(), indent=2))


def _doctor(argv: list[str]) -> int:
    """report installed parts, devices and clashes"""
    parser = _parser(_doctor)
    parser.add_argument("--kernels", action="store_true", help="check and time every kernel that can run here")
    return doctor.try_kernels() if parser.parse_args(argv).kernels else doctor.report()


BUILT_IN: dict[str, Command] = {
    "validate": _validate,
    "show": _show,
    "schema": _schema,
    "doctor": _doctor,
    "convert": converting.command,
}


def _parser(command: Command) -> argparse.ArgumentParser:
    return Parser(f"easydel {command.__name__.lstrip('_')}", description=command.__doc__)
