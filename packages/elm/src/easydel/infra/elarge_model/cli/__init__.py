"""The `easydel` command."""

from .commands import add_config_arguments, config_from_arguments, settings_from_arguments
from .dispatch import main

__all__ = ["add_config_arguments", "config_from_arguments", "main", "settings_from_arguments"]
