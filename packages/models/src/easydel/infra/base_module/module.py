"""The base class of every model."""

import contextlib
import copy
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from easydel import kernels
from easydel.infra.base_config import EasyDeLBaseConfig
from easydel.infra.factory.hub import Json, ModelFiles

from .config import ModelConfig
from .flops import mixing_flops, weight_flops
from .hf.carried import Carried, set_aside
from .hf.export import export, json_bytes
from .hf.loading import declare, fill, quantize, separate_layers
from .hf.precision import precision_for
from .hf.source import Source
from .hf.table import NamedWeights, entries
from .lora.factors import IN_USE, trainable_filter
from .lora.reading import AdapterSource, StoredAdapter
from .quant.choice import find_formats, take_quantization
from .runtime import Runtime
from .staging import local_folder, write_files
from .text import RULES
from .text.tokenizer import ALL_FILES, FILES, Tokenizer
from .text.tokenizer_class import with_same_ids

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _TextFiles:
    """Equal by content, so that models from two folders share compiled code, and outlive their folders."""

    contents: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)


class EasyDeLBaseModule(NamedWeights):
    """A model that reads and writes Hugging Face folders.

    A subclass has the name of its class in transformers. Its constructor only declares weights: get a model that
    has values from `from_pretrained` or `from_config`. It is a pytree, so it can be an argument of `jax.jit`.
    """

    config_class: ClassVar[type[ModelConfig]]
    config: ModelConfig
    rngs: nnx.Rngs
    _text_files = _TextFiles()
    _carried = Carried()

    def __init__(self, config: ModelConfig, runtime: Runtime) -> None:
        self.config = config
        self.runtime = runtime

    @property
    def mesh(self) -> Mesh | None:
        return self.runtime.mesh

    @property
    def kernel_options(self) -> dict[str, Any]:
        """Keyword arguments that make a loss kernel run as the model's own kernels do."""
        return self.runtime.kernel_options

    @property
    def aux_loss_coef(self) -> float:
        """The default weight of the experts' balancing loss."""
        return getattr(self.config, "router_aux_loss_coef", 0.0)

    def row_flops(self, length: int) -> tuple[int, int]:
        """Of the forward and the backward pass over one row, unquantized. Frozen weights cost no weight gradient."""
        every, trained = (weight_flops(self, which) for which in (IN_USE, trainable_filter(self)))
        mixing = mixing_flops(self, length)
        return length * (every + mixing), length * (every + trained + 2 * mixing)

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
        precision: jax.lax.PrecisionLike = None,
        base_config: Mapping[str, Any] | None = None,
        sharding: Mapping[str, Any] | Mesh | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        adapter: str | os.PathLike[str] | None = None,
        from_scratch: bool = False,
        abstract: bool = False,
        widen: bool = False,
        seed: int = 0,
        warn_of_new_weights: bool = True,
        **overrides: Any,
    ) -> Self:
        """Loads a folder or a Hub model, in evaluation mode and by default in float32 on one device.

        `from_scratch` draws random weights and `abstract` leaves shapes and shardings in their place; neither reads
        any weights. A quantized checkpoint stays packed, and so frozen, unless `widen`. Other keywords override
        config.json. docs/models.md describes `base_config` and `sharding`.
        """
        runtime = Runtime.from_settings(dtype, param_dtype, precision, base_config, sharding)
        source = Source(name_or_path, revision, token, cache_dir)
        values = source.config()
        if (found := values.get("model_type")) not in (None, cls.config_class.model_type):
            raise ValueError(f"{source} is a {found} model, which {cls.__name__} can't load; use load_model")
        quantized, wanted = take_quantization(values), (base_config or {}).get("quantization")
        held_as, stored_as = find_formats(wanted, None if from_scratch else quantized, source, widen)
        config = cls.config_class.with_overrides(values, overrides)
        config.fit_checkpoint(None if from_scratch or abstract else source)
        model = cls._declare(config, runtime, seed)
        separate_layers(model, held_as)
        if not abstract:
            model._text_files = _read_text_files(source)
        model._read_extras(source)
        stored = StoredAdapter(model, AdapterSource(adapter, None, token, cache_dir)) if adapter else None
        if abstract:
            for entry in list(entries(model)):
                quantize(entry, held_as, model.weight_table)
        else:
            heads = stored.task_heads() if stored else {}
            tensors, model._carried = None, Carried()  # It is set either way, so that both share compiled code.
            if not from_scratch:
                tensors, model._carried = set_aside(source.tensors() | heads, model, stored_as)
            fill(model, tensors, seed, held_as, stored_as, warn_of_new_weights)
        if stored:
            stored.install()
        return model

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | EasyDeLBaseConfig, *, seed: int = 0, **settings: Any) -> Self:
        """A model with random weights. `settings` are dtype, param_dtype, precision, base_config and sharding."""
        values = config.to_dict() if isinstance(config, EasyDeLBaseConfig) else copy.deepcopy(dict(config))
        take_quantization(values)
        model = cls._declare(cls.config_class(**values), Runtime.from_settings(**settings), seed)
        fill(model, None, seed, *find_formats((settings.get("base_config") or {}).get("quantization")))
        return model

    @classmethod
    def _declare(cls, config: ModelConfig, runtime: Runtime, seed: int) -> Self:
        for key, near in config.misspelt():
            logger.warning("Nothing reads %s in the %s config. Did you mean %r?", key, config.model_type, near)
        model = cls(config, runtime)
        declare(model)
        new_rngs = jax.jit(_new_rngs, out_shardings=runtime.weight_sharding((), ()))
        word = np.uint32(seed % 2**32)  # JAX takes a Python integer as an int32.
        model.rngs = new_rngs(word) if kernels.current_device().local else new_rngs.eval_shape(word)
        return model

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        *,
        tokenizer: Tokenizer | None = None,
        stop_ids: Iterable[int] = (),
        max_shard_bytes: int = 2 * 10**9,
        dtype: DTypeLike | None = None,
    ) -> None:
        """Writes a folder that transformers loads, with any adapter merged.

        `dtype` is float32, bfloat16, float16 or "fp8", which is compressed-tensors; None is the parameter dtype.
        Tensors of the checkpoint that the model doesn't run, such as an audio tower, are copied into it.
        With no `tokenizer`, the folder keeps its own, or else gets the one that the model was loaded with.
        `stop_ids` and `tokenizer`'s join those in the generation config. Call it in every process.
        """
        folder = local_folder(folder)
        precision = precision_for(self, dtype, self._carried.tensors)
        config = self.config.exported() | {"architectures": [type(self).__name__]} | precision.config()
        for stale in ("auto_map", "_name_or_path"):
            config.pop(stale, None)
        documents = {"config.json": config} | self._extras([*stop_ids, *(tokenizer.stop_ids if tokenizer else ())])
        files = {name: json_bytes(values) for name, values in documents.items()}
        if tokenizer:
            files |= tokenizer.contents()
        elif not any((folder / name).exists() for name in FILES):
            files |= self._text_files.contents
            with contextlib.suppress(ValueError):  # A damaged tokenizer is copied, and doesn't cost the weights.
                files = with_same_ids(files, config, RULES)
        export(self, self._carried, folder, files, precision, max_shard_bytes)
        if tokenizer and jax.process_index() == 0:
            tokenizer.check_leftovers(folder)

    def load_tokenizer(self) -> Tokenizer | None:
        """The one that the model was loaded with, if its folder had a tokenizer.json."""
        if "tokenizer.json" not in (files := dict(self._text_files.contents)):
            return None
        folder = Path(tempfile.mkdtemp(prefix="easydel-tokenizer-"))
        documents = {"config.json": self.config.exported()} | self._extras([])
        write_files(folder, files | {name: json_bytes(values) for name, values in documents.items()})
        tokenizer = Tokenizer(f"The {self.config.model_type} model", ModelFiles(folder).find_all(ALL_FILES))
        weakref.finalize(tokenizer, shutil.rmtree, folder, ignore_errors=True)
        return tokenizer

    def _read_extras(self, source: Source) -> None:
        """Reads what a subclass needs beside config.json and the weights."""

    def _extras(self, stop_ids: list[int]) -> dict[str, Json]:
        """More JSON documents to export, by file name."""
        return {}


def _read_text_files(source: Source) -> _TextFiles:
    try:
        return _TextFiles(tuple((name, path.read_bytes()) for name, path in source.find_all(FILES).items()))
    except OSError as error:  # The model runs without them.
        logger.warning("save_pretrained will need to be given a tokenizer: %s", error)
        return _TextFiles()


def _new_rngs(seed: int) -> nnx.Rngs:
    return nnx.Rngs(dropout=jax.random.key(seed))
