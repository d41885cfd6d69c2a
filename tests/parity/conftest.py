import gc

import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_programs(request):
    """Over the slow tier a worker's programs would come to 12 GB, and LLVM would fail to allocate the next."""
    yield
    if request.config.option.markexpr == "slow":
        jax.clear_caches()
        gc.collect()
