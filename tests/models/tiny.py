"""A tiny Llama checkpoint, and its forward pass in float64 NumPy to compare with."""

import json

import numpy as np
from safetensors.numpy import save_file

VOCABULARY, WIDTH, HIDDEN, HEADS, KV_HEADS, DIM = 37, 16, 24, 4, 2, 4
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "tie_word_embeddings": False,
}


def _weights():
    layer = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        "self_attn.q_proj": (HEADS * DIM, WIDTH),
        "self_attn.k_proj": (KV_HEADS * DIM, WIDTH),
        "self_attn.v_proj": (KV_HEADS * DIM, WIDTH),
        "self_attn.o_proj": (WIDTH, HEADS * DIM),
        "mlp.gate_proj": (HIDDEN, WIDTH),
        "mlp.up_proj": (HIDDEN, WIDTH),
        "mlp.down_proj": (WIDTH, HIDDEN),
    }
    shapes = {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (VOCABULARY, WIDTH), "model.norm": (WIDTH,), "lm_head": (VOCABULARY, WIDTH)}
    random = np.random.default_rng(0)
    return {f"{name}.weight": random.normal(len(s) == 1, 0.3, s).astype(np.float32) for name, s in shapes.items()}


WEIGHTS = _weights()


def save(folder, weights=WEIGHTS, generation=None, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    save_file(weights, folder / "model.safetensors")
    return folder


def logits(ids, weights=WEIGHTS):
    """For one sequence of ids. A layer may have a short convolution in place of attention."""
    w, length = {name.removesuffix(".weight"): value.astype(float) for name, value in weights.items()}, len(ids)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * w[name]

    def heads(x, name, turn):
        x = (x @ w[name].T).reshape(length, -1, DIM)
        phases = np.arange(length)[:, None, None] * 1e4 ** (-np.arange(0, DIM, 2) / DIM) * turn
        turned = (x[..., : DIM // 2] + 1j * x[..., DIM // 2 :]) * np.exp(1j * phases)
        return np.concatenate([turned.real, turned.imag], -1).repeat(HEADS // x.shape[1], 1)

    def attend(h, layer):
        q, k, v = (heads(h, f"{layer}self_attn.{name}_proj", name != "v") for name in "qkv")
        scores = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / DIM**0.5))
        context = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v)
        return context.reshape(length, -1) @ w[layer + "self_attn.o_proj"].T

    def convolve(h, layer):
        channels = [np.convolve(values, taps)[:length] for values, taps in zip(h.T, w[layer + "conv"].T, strict=True)]
        return np.transpose(channels) @ w[layer + "conv.out_proj"].T

    x = w["model.embed_tokens"][list(ids)]
    for layer in (f"model.layers.{index}." for index in range(sum("input_layernorm" in name for name in w))):
        x = x + (convolve if layer + "conv" in w else attend)(norm(x, layer + "input_layernorm"), layer)
        h = norm(x, layer + "post_attention_layernorm")
        gate, up = h @ w[layer + "mlp.gate_proj"].T, h @ w[layer + "mlp.up_proj"].T
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[layer + "mlp.down_proj"].T
    return norm(x, "model.norm") @ w["lm_head"].T


def greedy(prompt, count, penalty=1.0):
    ids = list(prompt)
    for _ in range(count):
        scores, seen = logits(ids)[-1], list(set(ids))
        scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        ids.append(int(scores.argmax()))
    return ids[len(prompt) :]
