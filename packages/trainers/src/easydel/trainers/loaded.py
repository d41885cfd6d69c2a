"""A run that starts from a model in memory. Its config is made to name files that hold that very model.

The run then pins those files as any other does, and can be resumed, scored and exported from its folder alone.
"""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import cast

import jax
import numpy as np

from easydel.core.hypergraph import find_checkpoint, lock_run_folder
from easydel.inference.host.cache import digest
from easydel.infra.base_module import EasyDeLBaseModule, Runtime
from easydel.infra.base_module.hf.export import reader, stored_tensors
from easydel.infra.base_module.hf.source import Source
from easydel.infra.base_module.hf.table import entries
from easydel.infra.base_module.staging import write_files
from easydel.infra.base_module.text.tokenizer import FILES
from easydel.infra.elarge_model import Settings, build_model, check_training, materialize_base_config
from easydel.infra.elarge_model.functions import PLACEHOLDER
from easydel.infra.elarge_model.runs import declared_model, run_config
from easydel.infra.factory import registry
from easydel.infra.factory.inference import infer_task
from easydel.modules import lora
from easydel.trainers.copies import making_copy
from easydel.trainers.data import check_sources
from easydel.trainers.data.kinds.recipe import Recipe
from easydel.trainers.process import tell
from easydel.trainers.run.pins import pin
from easydel.trainers.shipping import export_folder

logger = logging.getLogger(__name__)

_LAYOUT = {
    "mesh": "sharding",
    "remat": "base_config.values.gradient_checkpointing",
    "mechanism": "base_config.values.attn_mechanism",
    "scan_layers": "base_config.values.scan_layers",
    "platform": "platform.platform",
}


def adapt_settings(settings: Settings, model: EasyDeLBaseModule, given: Collection[str]) -> Settings:
    """With the model's own task and dtypes. `given` are the keys of `loader` that the config sets, which must agree."""
    if not isinstance(model, EasyDeLBaseModule):
        cure = "name it in the config's model.name_or_path, or pass what easydel.modules.load_model gives"
        raise ValueError(f"model is a {type(model).__name__}, not a loaded model: {cure}.")
    if not all(isinstance(leaf, jax.Array) and not leaf.is_deleted() for leaf in jax.tree.leaves(model)):
        raise ValueError("model has no weights: it is abstract, or an engine has taken them. Load it again.")
    runtime, loader = model.runtime, settings.loader
    float8 = loader.dtype if loader.dtype.startswith("float8") else "float8_e5m2"
    dtypes = {
        "dtype": float8 if runtime.float8 else np.dtype(runtime.dtype).name,
        "param_dtype": np.dtype(runtime.param_dtype).name,
    }
    for key, own in dtypes.items():
        if key in given and own != getattr(loader, key):
            raise _disagreement(f"loader.{key}", getattr(loader, key), own)
        settings = settings.with_value(f"loader.{key}", own)
    for key, value in settings.model.extra_kwargs.items():
        if (own := getattr(model.config, key, None)) != value:
            raise _disagreement(f"model.extra_kwargs.{key}", value, own)
    packed = lora.is_quantized(model)
    if settings.quantization.model and not packed:
        raise _disagreement("quantization.model", settings.quantization.model, "plain weights")
    if packed and not (settings.trainer.lora or lora.has_adapter(model)):
        raise ValueError(
            "The model's weights are quantized, and so frozen: add trainer.lora, or load plain ones (widen=True)."
        )
    if settings.trainer.lora and lora.has_adapter(model):
        raise ValueError("The model has an adapter, which is trained further as it is: leave trainer.lora out.")
    _compare_runtimes(settings, runtime)
    return settings.with_value("model.task", _task(model, settings.model.task))


def _disagreement(key: str, wanted: object, found: object) -> ValueError:
    cure = "Load the model that way, or leave the key out"
    return ValueError(f"{key} is {wanted}, but the model that was passed has {found}. {cure}.")


def _compare_runtimes(settings: Settings, own: Runtime) -> None:
    """A model runs as it was loaded. Of what else a config asks for, only the precision could change a result."""
    loader, sharding = settings.loader, settings.sharding
    mesh = own.mesh if sharding == type(sharding)() else sharding.to_dict()
    values = materialize_base_config(settings)
    asked = Runtime.from_settings(loader.dtype, loader.param_dtype, loader.precision, values, mesh)
    if loader.precision and asked.precision != own.precision:
        raise _disagreement("loader.precision", loader.precision, own.precision)
    usual = Runtime()
    idle = [key for name, key in _LAYOUT.items() if vars(asked)[name] not in (vars(own)[name], vars(usual)[name])]
    if idle:
        logger.warning("The model runs as it was loaded, so these keys have no effect on it: %s", ", ".join(idle))


def _task(model: EasyDeLBaseModule, wanted: str | None) -> str:
    config = model.config.to_dict() | {"architectures": [type(model).__name__]}
    tasks = [task for task, cls in registry.classes(model.config.model_type).items() if isinstance(model, cls)]
    if not tasks:
        raise ValueError(
            f"No installed package registers {type(model).__name__}, so a run's files could not be loaded."
        )
    if wanted and wanted not in tasks:
        raise _disagreement("model.task", wanted, tasks[0].value)
    return wanted or (usual if (usual := infer_task(config, registry)) in tasks else tasks[0]).value


def put_on_record(settings: Settings, model: EasyDeLBaseModule, folder: Path) -> Settings:
    """Names the model's files in the `model` section. Unless those named there hold it, the run folder gets a copy."""
    check_training(settings)  # A copy may take minutes, so what is quick to refuse comes first.
    check_sources(settings)
    base, section = lora.without_adapter(model), declared_model(settings.model)
    name = None if PLACEHOLDER.fullmatch(section.name_or_path) else section.name_or_path
    if not (name and _is_named(base, settings, folder)):
        embeds = name and settings.trainer.method_traits.kind == "retrieval"
        recipe = Recipe.of(settings).files() if embeds else {}

        def write(to: Path) -> None:
            base.save_pretrained(to)
            write_files(to, recipe if jax.process_index() == 0 else {})

        copy = _keep(folder / "starting_model", _content(base), write)
        tokenizer = section.tokenizer or (None if any((copy / file).exists() for file in FILES) else name)
        whole: dict[str, object] = {"revision": None, "from_scratch": False, "extra_kwargs": {}}
        section = section.model_copy(update={"name_or_path": str(copy), "tokenizer": tokenizer, **whole})
        # The copy has the values that quantized weights stand for, and quantizing those again would round them.
        settings = settings.with_value("quantization", type(settings.quantization)())
    adapter = None
    if lora.has_adapter(model):
        frozen = set(map(id, jax.tree.leaves(base)))
        factors = sorted(_digest(reader(leaf)(())) for leaf in jax.tree.leaves(model) if id(leaf) not in frozen)
        origin = {"base_model": section.name_or_path, "revision": section.revision}
        adapter = _keep(folder / "starting_adapter", digest(factors), lambda to: lora.save_adapter(model, to, **origin))
    return settings.with_value("model", section.with_value("adapter", adapter and str(adapter)))


def _is_named(model: EasyDeLBaseModule, settings: Settings, folder: Path) -> bool:
    """Whether `model.name_or_path`, at the commit that the run reads, has this config and every one of these values."""
    if settings.model.from_scratch or run_config(settings.model.name_or_path):
        return False
    try:
        settings = pin(settings, folder)[0]
        named, loader, table = settings.model, settings.loader, model.weight_table
        if lora.is_quantized(model):  # Its values are not the files', so those are loaded too.
            other = cast(EasyDeLBaseModule, build_model(settings, adapter=None, sharding=model.mesh))
            return other.config == model.config and _content(other) == _content(model)
        source = Source(named.name_or_path, named.revision, loader.token, loader.cache_dir)
        config = model.config_class.with_overrides(source.config(), named.extra_kwargs)
        config.fit_checkpoint(source)
        if config != model.config:
            return False
        stored = {table.key(name): tensor for name, tensor in source.tensors().items()}
        return all(
            np.array_equal(stored[table.key(name)].raw().astype(values.dtype, copy=False), values)
            for name, values in _tensors(model)
        )
    except (OSError, ValueError, KeyError):
        return False


def _tensors(model: EasyDeLBaseModule) -> Iterator[tuple[str, np.ndarray]]:
    for entry in entries(model):
        yield from stored_tensors(entry, entry.merged())


def _content(model: EasyDeLBaseModule) -> str:
    return digest([model.config.exported(), {name: _digest(values) for name, values in _tensors(model)}])


def _digest(values: np.ndarray) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()


def _keep(copy: Path, content: str, write: Callable[[Path], None]) -> Path:
    """Has `write` fill the folder `copy`, unless an earlier start did so with the same `content`."""
    with lock_run_folder(copy.parent) as folder:
        if export_folder.read_mark(copy).get("content") == content:
            return folder / copy.name
        if saved := find_checkpoint(copy.parent):
            raise ValueError(
                f"can't resume from {saved.folder}, because the model that was passed is not the one that the run "
                "began with. Pass that one, as it was before training, or start afresh in another folder."
            )
        leads = jax.process_index() == 0
        replacing = export_folder.replacing(copy, {"content": content}) if leads else contextlib.nullcontext(copy)
        with making_copy(copy), replacing as staging:
            write(staging)
    tell(f"The config names no files that hold what was passed, so the run keeps a copy in {copy}")
    return folder / copy.name
