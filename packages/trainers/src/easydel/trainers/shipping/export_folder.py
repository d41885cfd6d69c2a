"""The folder of an export: which of its files are ours to replace, and replacing them all or none."""

import contextlib
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from easydel.core.hypergraph import find_checkpoint
from easydel.core.hypergraph.checkpoint.index import sync
from easydel.infra.base_module.text import tokenizer
from easydel.infra.factory.hub import Json
from easydel.trainers.data.kinds import recipe
from easydel.trainers.run.folder import is_run_folder
from easydel.trainers.run.weights import files_digest, sampled_identity, weights_digest
from easydel.trainers.shipping.card import CARDS, is_unedited
from easydel.trainers.shipping.staging import files_in, move_files, staging_for, swap
from easydel.trainers.wording import shortened

MARK = ".easydel-export.json"
FORMAT_VERSION = 2  # 1 knew the weights by samples
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
MAIN_FILES = {"hf": "config.json", "adapter": "adapter_config.json", "gguf": "model.gguf"}  # Nothing loads without.
_GGUF = MAIN_FILES["gguf"]

# Left beside a new export, any of these would change what transformers loads.
OVERRIDING = (
    *("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors", "adapter_config.json"),
    *tokenizer.OVERRIDING,
)


def check(folder: Path, names: Collection[str], read: Collection[Path], force: bool) -> None:
    """Refuses an export of `names` that would cost a file of the user's. `read` are the run's files and folders."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file: an export needs a folder.")
    ours, read = _ours(folder), {path.resolve() for path in read if os.path.exists(path)}
    lost = sorted(_present(folder, [*names, *ours, *OVERRIDING]))
    if needed := [name for name in lost if {(folder / name).resolve(), (folder / name).parent.resolve()} & read]:
        raise FileExistsError(
            f"An export to {folder} would replace what the run reads ({shortened(needed)}). Choose another folder."
        )
    if (foreign := [name for name in lost if name not in ours]) and not force:
        raise FileExistsError(
            f"An export to {folder} would replace files that are not of an earlier export ({shortened(foreign)}). "
            "Choose another folder, or replace them with --force."
        )
    for format, name in MAIN_FILES.items():
        if name in ours and name not in names and not force:
            raise FileExistsError(
                f"{folder} holds an export in the format {format}. Choose another folder, or replace it with --force."
            )


def check_file(path: Path, force: bool) -> None:
    """The same for an export that is one file, which has no mark."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, but its name is that of a file.")
    if path.exists() and not force:
        raise FileExistsError(f"{path} exists. Name another file, or replace it with --force.")


@contextlib.contextmanager
def replacing(folder: Path, origin: Json) -> Iterator[Path]:
    """Gives an empty folder to write in. Its files then take the place of the export in `folder`.

    `origin` goes into the mark: the `step` of the weights and, from `train`, the `run`.
    """

    def write_mark(path: Path, files: Collection[str], weights: str | None) -> Path:
        mark = {"format_version": FORMAT_VERSION, "files": sorted({*files} - {*CARDS}), "weights": weights}
        path.write_text(json.dumps(mark | (origin if weights else {}), indent=2) + "\n", encoding="utf-8")
        return path

    with staging_for(folder := folder.resolve()) as staging:
        yield staging
        new = set(files_in(staging))
        old = _present(folder, [*new, *_ours(folder), *OVERRIDING])
        during = write_mark(staging.with_name("during"), old | new, None)
        write_mark(staging / MARK, new, _digest(staging, new, remember=False))
        if not swap(staging, folder, {*old, MARK}):
            after = (staging / MARK).rename(staging.with_name("after"))
            during.replace(folder / MARK)
            move_files(staging, folder, old, MAIN_FILES.values())
            after.replace(folder / MARK)


@contextlib.contextmanager
def replacing_adapter(folder: Path) -> Iterator[Path]:
    """The same for a run's `adapter`, which needs no mark."""
    with staging_for(folder := folder.resolve()) as staging:
        yield staging
        if not swap(staging, folder, old := set(files_in(staging))):
            move_files(staging, folder, old, MAIN_FILES.values())


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Gives a path to write, which then takes the place of `path`."""
    with staging_for(path := path.resolve()) as staging:
        yield staging / path.name
        sync(staging / path.name)
        (staging / path.name).replace(path)


def export_is_current(run: Path, exact: bool = True) -> bool:
    """Whether a run's `export` is whole, and no checkpoint is newer. Format 1 didn't record an export's step.

    With `exact`, one in another dtype or format counts only if it is all that is left of the weights.
    """
    saved, mark = find_checkpoint(run), read_mark(run / "export", verify=False)
    newest = saved is None or (mark["step"] == saved.step if "step" in mark else saved.finished)
    if exact and saved and mark.get("converted"):
        return False
    return newest and bool(_present(run / "export", ["config.json"] if exact else MAIN_FILES.values()))


def _ours(folder: Path) -> set[str]:
    """The files that an earlier export wrote. In a run's `export`, those are all that one could have."""
    possible = _present(folder, [*tokenizer.ALL_FILES, *(f"adapter/{name}" for name in ADAPTER_FILES), *OVERRIDING])
    # A user may have put any of these into a run's `export`.
    others = _present(folder, [_GGUF, *ADAPTER_FILES, *(f"adapter/{name}" for name in tokenizer.FILES)])
    own = folder.resolve().name == "export" and is_run_folder(folder.resolve().parent)
    others |= _present(folder, [*recipe.FILES, *(f"adapter/{name}" for name in recipe.FILES)])
    listed = set(map(str, read_mark(folder, verify=not own).get("files", ())))
    cards = {name for name in CARDS if is_unedited(folder / name)}  # No mark lists them, as users may edit them.
    return (possible if own else possible & listed) | (others & listed) | cards


def read_mark(folder: Path, verify: bool = True) -> Json:
    """Empty unless it describes the weights that are there: something else may have saved over them since."""
    try:
        mark = json.loads((folder / MARK).read_bytes())
        usable = mark["format_version"] <= FORMAT_VERSION and isinstance(mark["files"], list)
        if usable and verify and mark["weights"] and _present(folder, ["*.safetensors", _GGUF]):
            found = sampled_identity(str(folder)) if mark["format_version"] == 1 else _digest(folder, mark["files"])
            usable = mark["weights"] == found
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return mark if usable else {}


def _digest(folder: Path, files: Collection[str], remember: bool = True) -> str:
    return files_digest([folder / _GGUF], remember) if _GGUF in files else weights_digest(folder, remember)


def _present(folder: Path, patterns: Collection[str]) -> set[str]:
    return {path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)}
