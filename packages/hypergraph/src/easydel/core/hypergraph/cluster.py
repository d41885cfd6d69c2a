"""This process's place among the processes of a run."""

import jax


def owns_run_folder() -> bool:
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def is_restart() -> bool:
    return False
