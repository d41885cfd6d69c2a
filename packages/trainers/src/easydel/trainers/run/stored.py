"""A run's trained model, from its folder alone."""

import os
from collections.abc import Callable
from pathlib import Path

from easydel.core.hypergraph import find_checkpoint, read_fingerprint
from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.elarge_model import Settings, load_settings
from easydel.infra.factory.hub import Json
from easydel.trainers.data import load_tokenizer
from easydel.trainers.data.kinds.recipe import recorded_files
from easydel.trainers.run.fingerprint import check_same_model, warn_of_other_files
from easydel.trainers.run.folder import load_weights, read_config
from easydel.trainers.run.pins import pin
from easydel.trainers.step.models import load_trained_model


class StoredRun:
    """`run` is a run folder or one of its checkpoints. `checkpoint` is a step or "best"; the default is the newest.

    `resolve` makes the settings from those sections of the run's config that shape the weights.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        checkpoint: int | str | None = None,
        resolve: Callable[[Json], Settings] = load_settings,
    ) -> None:
        self.folder, self._source = locate(Path(run).expanduser(), checkpoint)
        self.config = saved = read_config(self.folder)
        # Only what shapes the weights: the run's devices, data and reward functions need not be at hand.
        wanted = {"model": saved["model"], "loader": saved["loader"], "quantization": saved["quantization"]}
        wanted["trainer"] = {key: saved["trainer"][key] for key in ("lora", "seed")}
        self.settings, self._pins = pin(resolve(wanted | {"actions": ["export"]}), self._source)
        if self._source == self.folder and not any(self.folder.glob("checkpoints/[0-9]*")):
            raise FileNotFoundError(f"The run in {self.folder} has no checkpoint: `easydel train` it first.")
        self.tokenizer = load_tokenizer(self.settings.model, self.settings.loader, self._pins.rules)

    @property
    def recipe_files(self) -> dict[str, bytes]:
        return recorded_files((read_fingerprint(self._source) or {}).get("data", {}))

    def load(self) -> tuple[EasyDeLBaseModule, int | None]:
        """The model, and the step that it had reached."""
        if is_adapted(self.config):  # Such a checkpoint lacks the frozen weights.
            config = self.folder / "config.json"
            cure = f"Name the weights that the run started from in {config}, under model.name_or_path."
            check_same_model(self._source, self.settings, self._pins.commits, cure)
        warn_of_other_files(self._source, self.settings, self.tokenizer)
        model = load_trained_model(self.settings, warn_of_new_weights=False)
        loaded = find_checkpoint(load_weights(model, self._source))
        model.eval()
        return model, loaded.step if loaded else None


def is_adapted(config: Json) -> bool:
    return bool(config["trainer"]["lora"] or config["model"]["adapter"])


def locate(path: Path, checkpoint: int | str | None) -> tuple[Path, Path]:
    """The run folder, and the place to load from."""
    if not path.is_dir():
        raise FileNotFoundError(f"There is no run folder at {path}.")
    if checkpoint is None:
        if (path / "config.json").exists():  # A run may itself be in a folder called checkpoints.
            return path, path
        whole = path.resolve()
        if whole.parent.name in ("checkpoints", "set_aside"):
            return whole.parent.parent, path
        return (whole.parent if whole.name == "best" else path), path
    source = path / "best" if checkpoint == "best" else path / "checkpoints" / str(checkpoint)
    if not source.is_dir():
        kept = sorted((step.name for step in path.glob("checkpoints/[0-9]*")), key=lambda name: (len(name), name))
        kept += ["best"] * (path / "best").is_dir()
        raise FileNotFoundError(f"{path} has no checkpoint {checkpoint}; it has {', '.join(kept) or 'none'}.")
    return path, source
