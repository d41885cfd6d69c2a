"""Run as `python -m tests.parity.models.on_a_mesh FOLDER OUTPUT` with eight devices. FOLDER has `inputs.npz` too."""

import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from easydel.modules import load_model

MESH = {"axis_names": ("ep", "tp", "sp"), "axis_dims": (2, 2, 2)}  # Weights are split along sp, and rows along ep.


def output_and_gradients(folder, output, sharding):
    inputs = dict(np.load(folder / "inputs.npz"))
    real = inputs.pop("real")
    graph, weights, rest = nnx.split(load_model(folder, sharding=sharding), nnx.Param, ...)

    def loss(weights, rest):
        result = getattr(nnx.merge(graph, weights, rest)(**inputs), output) * real
        return (result**2).mean(), result

    return jax.jit(jax.grad(loss, has_aux=True))(weights, rest)


if __name__ == "__main__":
    sharded, alone = (output_and_gradients(Path(sys.argv[1]), sys.argv[2], sharding) for sharding in (MESH, None))
    assert any(not leaf.sharding.is_fully_replicated for leaf in jax.tree.leaves(sharded[0]))
    for (path, found), expected in zip(jax.tree.leaves_with_path(sharded), jax.tree.leaves(alone), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0, err_msg=jax.tree_util.keystr(path))
