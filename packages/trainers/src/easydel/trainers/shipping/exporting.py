"""From a run to what others load: a Hugging Face folder, a PEFT adapter or a GGUF file."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import jax

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.base_module.hf.precision import precision_for
from easydel.infra.base_module.staging import write_files
from easydel.infra.base_module.text.tokenizer import MODEL_FILES
from easydel.infra.elarge_model import coerce_dtype
from easydel.infra.elarge_model.builders import hf_config_of
from easydel.infra.elarge_model.exports import ExportForm
from easydel.infra.elarge_model.schema import ModelSettings
from easydel.infra.factory.hub import Json
from easydel.modules import lora
from easydel.trainers.data import Tokenizer
from easydel.trainers.run.folder import inputs, read_config, read_history
from easydel.trainers.run.stored import StoredRun, is_adapted
from easydel.trainers.shipping import export_folder
from easydel.trainers.shipping.card import model_card, write_card
from easydel.trainers.shipping.gguf.network import check_family
from easydel.trainers.shipping.gguf.writing import GGUFFile
from easydel.trainers.together import meet


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    checkpoint: int | str | None = None,
    *,
    force: bool = False,
    dtype: str | None = None,
    format: str = "hf",
) -> Path:
    """Writes a checkpoint to the folder `out`, with its tokenizer and a model card.

    Args:
        run: A run folder or one of its checkpoints.
        checkpoint: A step or "best"; the default is the newest.
        force: Only the files of an earlier export in this format are replaced. With this, so are any others but those
            that the run reads.
        dtype: fp32, bf16 or fp16; fp8 for "hf", and q8_0 for "gguf". None is the type that the weights were held in.
        format: "hf" merges an adapter, and also writes it to out/adapter. "adapter" writes it alone. "gguf" writes
            out/model.gguf, or `out` itself if that ends in .gguf.
    """
    if "://" in os.fspath(out):
        raise ValueError(f"{out} is a URL: export to a local or mounted folder, and copy it from there.")
    form, out = ExportForm.of(format, dtype), Path(out).expanduser()
    if form.format != "gguf" and out.suffix.lower() == ".gguf" and not out.is_dir():
        raise ValueError(f"{out} names a GGUF file, and the format {form.format} is a folder: add --format gguf.")
    stored = StoredRun(run, checkpoint)
    if out.resolve() == stored.folder.resolve():
        raise ValueError(
            f"An export would replace the run's own config.json: choose a folder such as {out / 'export'}."
        )
    exporter = Exporter(form, stored.tokenizer, stored.settings.model, stored.folder, stored.recipe_files)
    exporter.check(out, stored.config, hf_config_of(stored.settings, "model"), force)
    model, step = stored.load()
    exporter.write(model, step, out, _origin(stored.folder, step, out))
    return out


def _origin(run: Path, step: int | None, out: Path) -> Json:
    """Only a run's own `export` says its step, so that in another run's it is never taken for that run's weights."""
    if out.resolve() != (run / "export").resolve():
        return {"step": None}
    mark = export_folder.read_mark(out, verify=False)
    return {"run": mark["run"], "step": step} if "run" in mark and mark.get("step") == step else {"step": step}


@dataclass(frozen=True)
class Exporter:
    """Exports the run in `run`. `base` is its `model` section: what an adapter says that it belongs on."""

    form: ExportForm
    tokenizer: Tokenizer
    base: ModelSettings
    run: Path
    recipe_files: Mapping[str, bytes] = field(default_factory=dict)
    """Those by which sentence-transformers makes an embedding model of the network."""

    def check(self, out: Path, config: Json, hf_config: Json, force: bool) -> None:
        """Raises if a run with this stored `config` can't be exported to `out`. It needs no weights."""
        beside = [*self.tokenizer.contents(), *self.recipe_files]
        adapter = [*beside, *export_folder.ADAPTER_FILES] if is_adapted(config) else []
        names = [*beside, *MODEL_FILES, *(f"adapter/{name}" for name in adapter)]
        if self.form.format == "gguf":
            if self.recipe_files:
                raise ValueError("An embedding model isn't written as GGUF. Export it in the format hf.")
            check_family(hf_config.get("model_type"))
            names = [export_folder.MAIN_FILES["gguf"]]
        elif self.form.format == "adapter" and not (names := adapter):
            raise ValueError(f"The run in {self.run} trained every weight, so it has no adapter to export.")
        if self._is_one_file(out):
            export_folder.check_file(out, force)
        else:
            export_folder.check(out, names, [*inputs(config), *self.tokenizer.sources], force)

    def check_model(self, model: EasyDeLBaseModule) -> None:
        """Raises if the model can't take this form, so that it need not be trained first."""
        if self.form.format == "gguf":
            GGUFFile(model, self.tokenizer, self.form.dtype)
        else:
            precision_for(model, self._dtype)

    def write(self, model: EasyDeLBaseModule, step: int | None, out: Path, origin: Json, inside: bool = True) -> None:
        """Call it in every process. `origin` is kept with the export, to tell what made it.

        Unless `inside`, an adapter goes to the run's own `adapter` instead, and the format "adapter" writes only that.
        """
        writes, format = jax.process_index() == 0, self.form.format
        describe = self._cards(step) if writes else lambda *_: ""
        card = describe(format, self.form.dtype)
        # First, since it is small, and a disk may have no room for the merged weights.
        if lora.has_adapter(model) and not inside:
            folder = self.run / "adapter"
            with export_folder.replacing_adapter(folder) if writes else contextlib.nullcontext(folder) as staging:
                self._write_adapter(model, staging, folder, describe)
        if self._is_one_file(out):
            with export_folder.replacing_file(out) if writes else contextlib.nullcontext(out) as path:
                GGUFFile(model, self.tokenizer, self.form.dtype).write(path, card)
        elif inside or format != "adapter":
            origin = origin | ({} if self.form == ExportForm() else {"converted": True})
            with export_folder.replacing(out, origin) if writes else contextlib.nullcontext(out) as staging:
                if format == "gguf":
                    name = export_folder.MAIN_FILES["gguf"]
                    GGUFFile(model, self.tokenizer, self.form.dtype).write(staging / name, card)
                elif format == "adapter":
                    self._write_adapter(model, staging, out, describe)
                else:
                    model.save_pretrained(staging, tokenizer=self.tokenizer, dtype=self._dtype)
                    write_files(staging, self.recipe_files if writes else {})
                    if inside and lora.has_adapter(model):
                        self._write_adapter(model, staging / "adapter", out / "adapter", describe)
                if writes and format != "adapter":
                    write_card(card, staging, out)
        meet("exported")

    def _cards(self, step: int | None) -> Callable[[str, str | None], str]:
        """From a format and a dtype to the model card."""
        config = read_config(self.run)
        config["model"]["revision"] = self.base.revision  # Format 1 stored no commit.
        return functools.partial(model_card, config, read_history(self.run), step, embeds=bool(self.recipe_files))

    def _write_adapter(
        self, model: EasyDeLBaseModule, staging: Path, folder: Path, describe: Callable[[str, str | None], str]
    ) -> None:
        """Beside merged weights it stays as it was trained."""
        dtype = self.form.dtype if self.form.format == "adapter" else None
        name, revision = self.base.name_or_path, self.base.revision
        lora.save_adapter(model, staging, base_model=name, revision=revision, dtype=dtype and self._dtype)
        if jax.process_index() == 0:
            write_files(staging, {**self.tokenizer.contents(), **self.recipe_files})
            write_card(describe("adapter", dtype), staging, folder)

    @property
    def _dtype(self) -> jax.typing.DTypeLike | None:
        return self.form.dtype if self.form.dtype in (None, "fp8") else coerce_dtype(self.form.dtype)

    def _is_one_file(self, out: Path) -> bool:
        return self.form.format == "gguf" and out.suffix.lower() == ".gguf"
