"""Fills in what a config leaves to the moment, so that every start of a run reads what the first one did."""

import contextlib
import datetime
import json
from pathlib import Path
from typing import NamedTuple

from easydel.core.hypergraph import find_checkpoint
from easydel.infra.base_module.text import RULES
from easydel.infra.elarge_model import Settings
from easydel.infra.elarge_model.schema import MODEL_SECTIONS, InformSettings
from easydel.infra.factory.hub import Json, ModelFiles
from easydel.trainers.data.sources.informs import hub_commits
from easydel.trainers.run.weights import local_folder
from easydel.trainers.together import gathered


class Pins(NamedTuple):
    rules: int
    date: str
    commits: dict[str, str]  # by `reference`


def reference(name: object, revision: str | None) -> str:
    return f"{name}@{revision or ''}"


def pin(settings: Settings, checkpoint: Path | None) -> tuple[Settings, Pins]:
    """Sets each revision to a commit, the template's date and the data rules: as a run or checkpoint has them, or anew.

    What the config itself sets stays, for the fingerprint to compare.
    """
    earlier = _earlier(settings, checkpoint)
    commits = dict(earlier.commits)
    for section in filter(settings.__getattribute__, MODEL_SECTIONS):
        model, loader = getattr(settings, section), settings.loader
        if (name := reference(model.name_or_path, model.revision)) not in commits:
            files = ModelFiles(model.name_or_path, model.revision, loader.token, loader.cache_dir)
            commits |= {name: commit} if not Path(model.name_or_path).is_file() and (commit := files.commit()) else {}
    if informs := settings.mixture.informs:
        found = hub_commits(_with_commits(settings, commits))
        commits |= {_data_set(informs[index]): commit for index, commit in found.items()}
    date = str(settings.model.chat_template_date or earlier.date)
    # All take the first process's: hosts may be in different days, and a commit may arrive between their requests.
    pins = Pins(*gathered([settings.mixture.rules or earlier.rules, date, commits])[0])
    settings = _with_commits(settings, pins.commits).with_value("mixture.rules", pins.rules)
    return settings.with_value("model.chat_template_date", pins.date), pins


def _with_commits(settings: Settings, commits: dict[str, str]) -> Settings:
    for section in filter(settings.__getattribute__, MODEL_SECTIONS):
        model = getattr(settings, section)
        if commit := commits.get(reference(model.name_or_path, model.revision)):
            settings = settings.with_value(f"{section}.revision", commit)
    informs = [
        inform.with_value("revision", commits.get(_data_set(inform), inform.revision))
        for inform in settings.mixture.informs
    ]
    return settings.with_value("mixture.informs", informs)


def _data_set(inform: InformSettings) -> str:
    name = inform.data_files if isinstance(inform.data_files, str) else inform.type
    return reference(f"datasets/{name}", inform.revision)


def _earlier(settings: Settings, checkpoint: Path | None) -> Pins:
    saved = checkpoint and find_checkpoint(checkpoint)
    if not saved or not saved.fingerprint:
        return Pins(RULES, datetime.date.today().isoformat(), {})
    if recorded := saved.fingerprint.get("record"):
        return Pins(*(recorded[name] for name in Pins._fields))
    return Pins(1, _day_of_the_last_start(saved.folder), _cached_commits(saved.fingerprint, settings))


def _day_of_the_last_start(checkpoint: Path) -> str:
    """Format 1 has no date, but each start wrote config.json."""
    for config in (folder / "config.json" for folder in checkpoint.resolve().parents[:2]):
        with contextlib.suppress(OSError, ValueError, KeyError):
            written = datetime.date.fromtimestamp(config.stat().st_mtime).isoformat()
            return json.loads(config.read_bytes())["model"].get("chat_template_date") or written
    return datetime.date.today().isoformat()


def _cached_commits(fingerprint: Json, settings: Settings) -> dict[str, str]:
    """Format 1 has no commits. The Hub's cache knows which were read last, until the Hub is asked again."""
    from huggingface_hub import try_to_load_from_cache

    commits: dict[str, str] = {}
    for section in filter(fingerprint.get, MODEL_SECTIONS):
        name, revision = (fingerprint[section][key] for key in ("name_or_path", "revision"))
        if (model := getattr(settings, section)) and model.name_or_path == name and not local_folder(name):
            cached = try_to_load_from_cache(name, "config.json", settings.loader.cache_dir, revision)
            commits |= {reference(name, revision): Path(cached).parent.name} if isinstance(cached, str) else {}
    return commits
