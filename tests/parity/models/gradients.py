"""Our side of a comparison of gradients. Run as a program, it takes the model's folder and uses eight devices."""

import contextlib
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from easydel.modules import load_model

MESH = {"axis_names": ("ep", "tp", "sp"), "axis_dims": (2, 2, 2)}  # Weights are split along sp, and rows along ep.


def quickly_compiled(function, *arguments):
    """A tiny model's time is all compilation, and this takes a tenth of it."""
    lowered, options = jax.jit(function).lower(*arguments), {"xla_backend_optimization_level": 0}
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # A later XLA may lack its older, quicker emitters.
        return lowered.compile(options | {"xla_cpu_use_fusion_emitters": False})
    return lowered.compile(options)


def differentiate(model, inputs, name, direction, scratch):
    """Returns the output. Exported as if they were weights, its gradients reach transformers' names and layouts."""
    graph, weights, rest = nnx.split(model, nnx.Param, ...)

    def loss(weights, inputs):
        output = getattr(nnx.merge(graph, weights, rest)(**inputs), name)
        return (output * direction).sum(), output

    gradients, output = quickly_compiled(jax.grad(loss, has_aux=True), weights, inputs)(weights, inputs)
    nnx.merge(graph, gradients, rest).save_pretrained(scratch)
    return np.asarray(output)


if __name__ == "__main__":
    folder, name, scratch = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    model, inputs = load_model(folder, sharding=MESH), dict(np.load(scratch / "inputs.npz"))
    assert any(not weight.sharding.is_fully_replicated for weight in jax.tree.leaves(nnx.state(model, nnx.Param)))
    np.save(scratch / "output.npy", differentiate(model, inputs, name, np.load(scratch / "direction.npy"), scratch))
