"""Models of a few layers, wide enough that kernels take their real blocks, and how to read a program's text."""

import re

LAYERS, WIDTH, MLP, HEADS, KV_HEADS, DIM, VOCABULARY = 4, 1024, 3584, 8, 2, 128, 6400
DENSE = {
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": MLP,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": DIM,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": False,
}
EXPERTS, CHOSEN, EXPERT_MLP = 64, 8, 768
SPARSE = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": EXPERTS,
    "num_experts_per_tok": CHOSEN,
    "moe_intermediate_size": EXPERT_MLP,
}
# Every other layer of these two has a window.
CAPPED = DENSE | {"model_type": "gemma2", "head_dim": 512, "sliding_window": 512, "attn_logit_softcapping": 50.0}
SUNK = DENSE | {
    "model_type": "gpt_oss",
    "head_dim": 64,
    "sliding_window": 128,
    "intermediate_size": 512,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}

ATTENTION_WEIGHTS = LAYERS * 2 * WIDTH * (HEADS + KV_HEADS) * DIM
MLP_WEIGHTS = LAYERS * 3 * WIDTH * MLP
ONE_EXPERT = LAYERS * 3 * WIDTH * EXPERT_MLP
HEAD_WEIGHTS = WIDTH * VOCABULARY


def causal_product(length):
    """The FLOPs of one of attention's products, in every layer, over half of the square."""
    return LAYERS * HEADS * DIM * length**2


def arrays(text):
    """The type and shape of every array in a program."""
    found = re.findall(r"\b(pred|[a-z]+\d+\w*)\[([\d,]+)\]", text)
    return {(dtype, tuple(map(int, sizes.split(",")))) for dtype, sizes in found}


def squares(text, length):
    """The shapes in which two axes each span whole rows."""
    return {shape for _, shape in arrays(text) if sum(size and not size % length for size in shape) > 1}


def instructions(text, *opcodes):
    return [line for line in text.splitlines() if re.search(rf" ({'|'.join(opcodes)})(-start)?\(", line)]
