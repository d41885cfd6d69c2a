"""The tiny Llama that the engine runs, with its forward pass in float64."""

import functools

import numpy as np
from safetensors.numpy import load_file

from tests.models import tiny
from tests.trainers.tiny import write_model

SMALL = {"max_model_len": 96, "max_num_seqs": 4, "page_size": 4, "num_pages": 30, "max_num_batched_tokens": 32}
PROMPTS = [np.random.default_rng(length).integers(0, 256, length).tolist() for length in (1, 5, 17, 50, 33, 9)]

write_llama = functools.partial(
    write_model, hidden_size=tiny.WIDTH, intermediate_size=tiny.HIDDEN, initializer_range=0.3
)


def logits_of(folder):
    return functools.partial(tiny.logits, weights=load_file(folder / "model.safetensors"))
