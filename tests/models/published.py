"""The quantized checkpoints in fixtures/quantized, and the weights that their own libraries read from them."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from easydel.infra.base_module.hf.source import Source

FIXTURES = Path(__file__).with_name("fixtures") / "quantized"
NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/decoded.npz"))
IDS = np.random.default_rng(0).integers(3, 40, (4, 8))


def read(folder):
    return {name: tensor.raw() for name, tensor in Source(folder).tensors().items()}


def decoded(name):
    """Every tensor of the unquantized checkpoint, in float32."""
    weights, stored = dict(np.load(FIXTURES / name / "decoded.npz")), read(FIXTURES / name)
    modules = tuple(key.replace(".weight", ".") for key in weights)
    biased = name in ("mxfp4", "nf4_gpt2")
    plain = [key for key in stored if not key.startswith(modules) or (biased and key.endswith("bias"))]
    return weights | {key: stored[key].astype(np.float32) for key in plain}


def copy(name, folder, tensors=None, quantization=None, **config):
    """`tensors` replace all of the checkpoint's, `quantization` keys of its quantization_config."""
    shutil.copytree(FIXTURES / name, folder, ignore=shutil.ignore_patterns("*.npz"))
    saved = json.loads((folder / "config.json").read_text())
    saved["quantization_config"] |= quantization or {}
    (folder / "config.json").write_text(json.dumps(saved | config))
    if tensors:
        save_file({key: np.asarray(value, order="C") for key, value in tensors.items()}, folder / "model.safetensors")
    return folder


def unquantized(name, folder):
    return copy(name, folder, decoded(name), quantization_config=None)
