"""Settings of the whole process that make training start and run faster."""

import jax

from easydel.trainers.data.cache import cache_folder


def tune_process() -> None:
    """Keeps compiled programs between runs, unless the user has chosen a place for them or switched that off."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compilations"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
