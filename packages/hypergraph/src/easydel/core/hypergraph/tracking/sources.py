"""A copy of the scripts that made a run."""

import shutil
import sys
from collections.abc import Iterable
from pathlib import Path


def copy_sources(entrypoints: Iterable[Path], target: Path) -> None:
    """Copies each entry point, the Python files beside it, and the imported ones below it."""
    imported = [Path(file) for module in list(sys.modules.values()) if (file := vars(module or sys).get("__file__"))]
    for entrypoint in entrypoints:
        root = entrypoint.parent
        below = [path for path in imported if path.is_relative_to(root) and "site-packages" not in path.parts]
        for path in {entrypoint, *root.glob("*.py"), *below}:
            if path.is_file():
                (target / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target / path.relative_to(root))
