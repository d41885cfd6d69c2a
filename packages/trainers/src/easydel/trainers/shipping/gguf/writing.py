"""One GGUF file, written a tensor at a time."""

import contextlib
import math
from pathlib import Path

import gguf
import jax
import numpy as np

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.base_module.hf.export import merged_tensors
from easydel.infra.base_module.hf.precision import rounded
from easydel.infra.base_module.hf.table import entries
from easydel.infra.base_module.text import Tokenizer
from easydel.trainers.shipping.gguf.network import Network
from easydel.trainers.shipping.gguf.vocabulary import Vocabulary

_Type = gguf.GGMLQuantizationType
_File = gguf.LlamaFileType
_TYPES = {
    "fp32": (_Type.F32, _File.ALL_F32),
    "fp16": (_Type.F16, _File.MOSTLY_F16),
    "bf16": (_Type.BF16, _File.MOSTLY_BF16),
    "q8_0": (_Type.Q8_0, _File.MOSTLY_Q8_0),
}


class GGUFFile:
    """Making one refuses a model or a tokenizer that llama.cpp can't follow."""

    def __init__(self, model: EasyDeLBaseModule, tokenizer: Tokenizer, dtype: str | None) -> None:
        self._model, self._network = model, Network(model)
        self._vocabulary = Vocabulary(tokenizer, self._network.vocabulary_size)
        own = {"bfloat16": "bf16", "float16": "fp16"}.get(np.dtype(model.runtime.param_dtype).name, "fp32")
        self._matrices, self._label = _TYPES[dtype or own]

    def write(self, path: Path, card: str) -> None:
        """All processes take part, and the first one writes."""
        network = self._network
        tensors = (pair for entry in entries(self._model) for pair in merged_tensors(entry))
        if jax.process_index():
            for _ in tensors:
                pass
            return
        tables = network.tables()
        with contextlib.closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[network.architecture])) as writer:
            writer.add_description(card)
            writer.add_file_type(self._label)
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            network.describe(writer)
            self._vocabulary.describe(writer)
            for name, shape in ({name: table.shape for name, table in tables.items()} | self._shapes()).items():
                size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind := self._type(shape)))
                writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for table in tables.values():
                writer.write_tensor_data(table)
            for stored, tensor in tensors:
                if found := network.name(stored):
                    writer.write_tensor_data(self._encode(stored, network.convert(found, tensor.astype(np.float32))))

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        named = ((self._network.name(name), entry) for entry in entries(self._model) for _, name in entry.tensors())
        return {name: entry.stored_shape(entry.shape) for name, entry in named if name}

    def _type(self, shape: tuple[int, ...]) -> _Type:
        """llama.cpp wants norms and biases in float32, and rows of whole blocks."""
        if len(shape) == 1:
            return _Type.F32
        return _Type.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[self._matrices][0] else self._matrices

    def _encode(self, name: str, tensor: np.ndarray) -> np.ndarray:
        kind = self._type(tensor.shape)
        return rounded(name, tensor, np.float16) if kind == _Type.F16 else gguf.quantize(tensor, kind)
