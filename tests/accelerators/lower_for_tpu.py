"""`easydel plan`'s step, lowered for four TPUs by jaxlib alone. Prints the program's text."""

import argparse
import functools

import jax

from easydel import kernels
from easydel.infra.elarge_model.cli import add_config_arguments, settings_from_arguments
from easydel.trainers.plan import estimate
from tests.kernels.stand_ins import TPU

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    add_config_arguments(command := parser.add_subparsers().add_parser("plan"))
    settings = settings_from_arguments(parser.parse_args())
    # CPUs make the mesh, and so JAX has to be told what the program is for.
    jax.config.update("jax_num_cpu_devices", 4)
    jax.stages.Traced.lower = functools.partialmethod(jax.stages.Traced.lower, lowering_platforms=("tpu",))
    with kernels.compiling_for(TPU):
        print(estimate.lower_step(settings, {"abstract": True}, False).lowered.as_text(debug_info=True))
