"""The folder of an export: which of its files are ours to replace, and replacing them all or none."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from easydel.infra.base_module.text.tokenizer import ALL_FILES, OVERRIDING
from easydel.infra.factory.hub import Json
from easydel.trainers.run.fingerprint import weights_identity
from easydel.trainers.run.folder import read_config

MARK = ".easydel-export.json"
FORMAT_VERSION = 1
ADAPTER_FILES = ("adapter/adapter_config.json", "adapter/adapter_model.safetensors")

# Left beside a new export, any of these would change what transformers loads.
_OVERRIDING = (
    *("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors", "adapter_config.json"),
    *OVERRIDING,
)
_STAGING = ".exporting-"


def check(folder: Path, names: Collection[str], read: Collection[Path], force: bool) -> None:
    """Refuses an export of `names` that would cost a file of the user's. `read` are the run's files and folders."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file: an export needs a folder.")
    ours, read = _ours(folder), {path.resolve() for path in read if os.path.exists(path)}
    lost = sorted(_present(folder, [*names, *ours, *_OVERRIDING]))
    if needed := [name for name in lost if {(folder / name).resolve(), (folder / name).parent.resolve()} & read]:
        raise FileExistsError(
            f"An export to {folder} would replace what the run reads ({_listed(needed)}). Choose another folder."
        )
    if (foreign := [name for name in lost if name not in ours]) and not force:
        raise FileExistsError(
            f"An export to {folder} would replace files that are not of an earlier export ({_listed(foreign)}). "
            "Choose another folder, or replace them with --force."
        )


def made_by(folder: Path) -> str | None:
    """The `run` that `replacing` was last given."""
    return _read_mark(folder).get("run")


@contextlib.contextmanager
def replacing(folder: Path, run: str | None) -> Iterator[Path]:
    """Gives an empty folder to write in. Its files then take the place of the export in `folder`.

    While they move there is no config.json, so what a kill leaves is never loaded as a mix of two models.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for leftover in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as scratch:
        yield (staging := Path(scratch, "new"))
        new = sorted(path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
        old = _present(folder, [*new, *_ours(folder), *_OVERRIDING])
        during, after = Path(scratch, "during"), Path(scratch, "after")
        for path, files, weights in (during, {*old, *new}, None), (after, new, weights_identity(str(staging))):
            mark = {"format_version": FORMAT_VERSION, "files": sorted(files), "weights": weights, "run": run}
            path.write_text(json.dumps(mark, indent=2) + "\n", encoding="utf-8")
        for name in new:
            (folder / name).parent.mkdir(exist_ok=True)
        during.replace(folder / MARK)
        for name in sorted(old, key=lambda name: name != "config.json"):
            (folder / name).unlink()
        for name in sorted(new, key=lambda name: name == "config.json"):
            (staging / name).replace(folder / name)
        after.replace(folder / MARK)


def _ours(folder: Path) -> set[str]:
    """The files that an earlier export wrote. In a run's `export`, those are all that one could have."""
    possible = _present(folder, [*ALL_FILES, *ADAPTER_FILES, *_OVERRIDING])
    if folder.resolve().name == "export":
        with contextlib.suppress(OSError, ValueError):
            read_config(folder.resolve().parent)
            return possible
    return {name for name in possible if name in _read_mark(folder).get("files", ())}


def _read_mark(folder: Path) -> Json:
    """Empty unless it describes the weights that are there: something else may have saved over them since."""
    try:
        mark = json.loads((folder / MARK).read_bytes())
        usable = mark["format_version"] == FORMAT_VERSION and isinstance(mark["files"], list)
        changed = any(folder.glob("*.safetensors")) and mark["weights"] not in (None, weights_identity(str(folder)))
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return mark if usable and not changed else {}


def _present(folder: Path, patterns: Collection[str]) -> set[str]:
    return {path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)}


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
