"""CPU stand-ins for the two calls that need a GPU. Everything around them runs unchanged."""

import threading

import jax
import numpy as np

from easydel.kernels import Device

A100, H100, TPU = Device("gpu", "A100", 80), Device("gpu", "H100", 90), Device("tpu", "TPU v6 lite")

_dot_product_attention = jax.nn.dot_product_attention
_interpreter = threading.Lock()


def cudnn_through_xla(*arrays, implementation, **options):
    assert implementation == "cudnn"
    return _dot_product_attention(*arrays, implementation="xla", **options)


def interpret_triton(kernel, grid, inputs, outputs, zeroed_outputs=(), **settings):
    """Run a kernel in Triton's interpreter. Results start as NaN, so an element that it leaves unwritten shows."""
    import torch

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs]

    def run(*arrays):
        results = [np.full(x.shape, 0 if i in zeroed_outputs else np.nan, x.dtype) for i, x in enumerate(shapes)]
        with _interpreter:  # It keeps its state in globals, and a mesh's devices call from threads of their own.
            kernel[grid](*(torch.from_numpy(x) for x in [*map(np.array, arrays), *results]), **settings)
        return results

    return jax.pure_callback(run, shapes, *inputs)
