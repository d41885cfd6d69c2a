"""Notes in a program's text about the products that its instructions don't show. `easydel plan` adds them up."""

from typing import Any

import jax


def flops(count: float) -> Any:
    """Around a kernel's call: what its tiles multiply."""
    return jax.named_scope(f"flops={round(count)}")


def trips(count: float) -> Any:
    """Around a loop whose length depends on the data: how often it is expected to go round."""
    return jax.named_scope(f"trips={count:.3f}")
