"""The arguments that name a config, for any command."""

import argparse

from ..schema import Settings
from ..types import ELMConfig
from ..validation import load_settings, resolve_config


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
