"""Imports the user's own code, which a config names as `package.module:name`."""

import os
import pkgutil
import sys
from typing import Any

from easydel.infra.elarge_model.functions import PLACEHOLDER


def imported(name: str, key: str) -> Any:
    """Looks in the working folder too. `key` is the config key that holds `name`, for messages."""
    if PLACEHOLDER.fullmatch(name):
        raise ValueError(
            f"{key}: {name} stands for what was passed from Python. Pass it again, or name it as package.module:name."
        )
    if os.getcwd() not in sys.path:  # Last, so that no file in the working folder hides an installed module.
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ImportError(f"{key}: can't import {name}: {error}") from error
