"""Of a run's processes, the first is the one that speaks."""

import contextlib

import jax

from easydel.infra.etils.terminal import say


def tell(message: str) -> None:
    """A result for the user, from the first process alone."""
    if jax.process_index() == 0:
        with contextlib.suppress(OSError):  # A run outlives its terminal, at least until it has saved.
            say(message)
