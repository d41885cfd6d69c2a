"""Compiles a run's first step in another thread, while this one reads the weights."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax

from easydel.trainers.job import Job
from easydel.trainers.methods import Method

logger = logging.getLogger(__name__)

Compiler = Callable[[jax.stages.Lowered], jax.stages.Compiled]
SMALLEST_BYTES = 2**28  # Fewer weights load in less time than it takes to trace the step a second time.


def can_compile_ahead(job: Job[Method]) -> bool:
    """The first batch must be known: a stream can't be read ahead cheaply, and a host node may need the weights."""
    plain = type(job.method).add_host_nodes is Method.add_host_nodes and not job.resolved.mixture.streaming
    return plain and job.loaded is None and job.weight_bytes >= SMALLEST_BYTES


def compile_ahead(lower: Callable[[], jax.stages.Lowered]) -> Compiler:
    """Starts on the step that `lower` expects. The compiler that it gives uses that for the very same program only."""
    try:
        # In this thread, since tracing times kernels on an idle device, and the processes agree on them in order.
        expected = lower()
    except Exception:  # A plug-in may need real weights. Any other mistake comes up again in the real step.
        logger.debug("The step can't be traced on shapes alone.", exc_info=True)
        return jax.stages.Lowered.compile
    text, worker = expected.as_text(), ThreadPoolExecutor(1, "compile")
    program = worker.submit(expected.compile)
    worker.shutdown(wait=False)

    def compiler(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        same = (lowered.in_tree, lowered.out_tree) == (expected.in_tree, expected.out_tree)
        return program.result() if same and lowered.as_text() == text else lowered.compile()

    return compiler
