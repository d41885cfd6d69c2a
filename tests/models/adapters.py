"""Tiny models with adapters that do something."""

import json

import jax
import numpy as np
from flax import nnx
from safetensors.numpy import save_file

from easydel.infra.factory import TaskType, registry
from easydel.modules import lora

SIZES = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
    "initializer_range": 0.2,
}
IDS = np.random.default_rng(0).integers(3, 67, (4, 12))


def tiny(model_type="llama", task=TaskType.CAUSAL_LM, config=None, **settings):
    cls = registry.get_module_registration(task, model_type).module
    return cls.from_config(SIZES | (config or {}), **settings)


def perturb(model):
    """Moves every trainable weight, as training would."""
    random = np.random.default_rng(1)
    for _, weight in nnx.to_flat_state(nnx.state(model, lora.trainable_filter(model))):
        old = weight.get_value()
        new = np.asarray(old) + 0.1 * random.standard_normal(old.shape, np.float32)
        weight.set_value(jax.device_put(new.astype(old.dtype), old.sharding if model.mesh else None))
    return model


def adapted(model, **options):
    lora.add_lora(model, **{"rank": 4, "alpha": 6} | options)
    return perturb(model)


def logits(model):
    return np.asarray(model(IDS).logits)


def write_adapter(folder, tensors, **config):
    """A folder as PEFT writes it, with `tensors` beside factors that do nothing yet."""
    query = "model.layers.0.self_attn.q_proj"
    factors = {f"{query}.lora_A.weight": np.eye(4, 32, dtype="f"), f"{query}.lora_B.weight": np.zeros((32, 4), "f")}
    folder.mkdir(exist_ok=True)
    named = {f"base_model.model.{name}": tensor for name, tensor in (factors | tensors).items()}
    save_file(named, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4} | config))
    return folder
