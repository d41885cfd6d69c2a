"""Peak memory while a model loads, above the bare process, as a multiple of its weights. The target is 1.3.

python -m benchmarks.load_memory [MODEL ...] [--param-dtype bfloat16] [--peer]

Each load runs in a fresh process. `--peer` measures transformers too, and needs the parity environment.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def ours(name, dtype):
    import jax
    from flax import nnx

    from easydel.modules import load_model

    load_model(name, abstract=True)  # imports and JAX's runtime belong to the bare process
    bare, start = peak_bytes(), time.perf_counter()
    weights = jax.tree.leaves(nnx.state(load_model(name, param_dtype=dtype), nnx.Param))
    return sum(weight.nbytes for weight in weights), peak_bytes() - bare, time.perf_counter() - start


def peer(name, dtype):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    bare, start = peak_bytes(), time.perf_counter()
    weights = list(AutoModelForCausalLM.from_pretrained(name, dtype=dtype).requires_grad_(False).parameters())
    for weight in weights:
        weight.sum()  # a mapped file is read only when it is touched
    return sum(weight.nbytes for weight in weights), peak_bytes() - bare, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
    parser.add_argument("--param-dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--peer", action="store_true")
    arguments = parser.parse_args()
    loaders = {"easydel": ours} | ({"transformers": peer} if arguments.peer else {})
    print(f"{'model':40} {'loader':13} {'weights':>10} {'peak':>10} {'ratio':>6} {'time':>7}")
    for name in arguments.models:
        for label, load in loaders.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                size, peak, seconds = pool.submit(load, name, arguments.param_dtype).result()
            print(f"{name:40} {label:13} {size / 1e6:7.0f} MB {peak / 1e6:7.0f} MB {peak / size:6.2f} {seconds:5.1f} s")


if __name__ == "__main__":
    main()
