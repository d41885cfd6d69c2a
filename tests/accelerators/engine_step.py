"""The text of one of the engine's steps: `engine_step TARGET SIZES STEP`. For "tpu" it is only lowered."""

import functools
import json
import sys
import tempfile
from pathlib import Path

import jax

from easydel import kernels
from easydel.inference.layout import Layout
from easydel.inference.paged_runner import PagedRunner
from easydel.inference.programs import Programs
from easydel.inference.weights import Weights
from easydel.modules import build_mesh, load_model
from easydel.trainers.plan.target import find_target
from tests.kernels.stand_ins import TPU

PAGES = 1001

if __name__ == "__main__":
    name, sizes, step = sys.argv[1:]
    if name == "tpu":
        jax.stages.Traced.lower = functools.partialmethod(jax.stages.Traced.lower, lowering_platforms=("tpu",))
        target, device, devices = None, TPU, jax.devices()
    else:
        devices = (target := find_target(name)).devices
        device = kernels.Device.of(devices[0], local=False)
    with tempfile.TemporaryDirectory() as folder, kernels.compiling_for(device):
        Path(folder, "config.json").write_text(sizes)
        mesh = build_mesh({"axis_names": ["tp"], "axis_dims": [-1]}, devices=devices)
        model = load_model(folder, abstract=True, sharding=mesh, dtype="bfloat16", param_dtype="bfloat16")
        weights = Weights(model, own=True)
        programs = Programs(weights.model.runtime)
        PagedRunner(weights, Layout(8192, 32, 128, 64, 32, True), programs, 0.8, PAGES - 1)
        lowered = programs.lower((step, 32))
    if target is None:
        print(json.dumps({"text": lowered.as_text(debug_info=True)}))
    else:
        compiled = lowered.compile(target.compiler_options)
        memory = compiled.memory_analysis()
        sizes = {"temporary": memory.temp_size_in_bytes, "in_place": memory.alias_size_in_bytes}
        print(json.dumps({"text": compiled.as_text(), **sizes}))
