"""JAX's cache of compiled programs, made safe from a full disk and from a kill."""

import contextlib
import functools
import tempfile
from pathlib import Path

import jax

from easydel.infra.etils.notices import warn_once


def keep_compilations(folder: Path) -> None:
    """In `folder`, unless the user has chosen another."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    with contextlib.suppress(ImportError, AttributeError):  # A later JAX may move these private names, and still run.
        _write_whole_entries()


@functools.cache
def _write_whole_entries() -> None:
    """JAX writes an entry in place and never replaces one, so one that is cut short would stay broken for good."""
    from jax._src import compilation_cache, lru_cache

    class WholeEntries(lru_cache.LRUCache):
        def put(self, key: str, value: bytes) -> None:
            if self.eviction_enabled or "://" in str(self.path):  # JAX's own accounting, or the store, has the say.
                return super().put(key, value)
            try:
                with tempfile.TemporaryDirectory(prefix=".writing-", dir=self.path) as staging:
                    lru_cache.LRUCache(staging, max_size=-1).put(key, value)
                    for entry in Path(staging).iterdir():
                        entry.replace(Path(self.path, entry.name))
            except OSError as error:
                warn_once(f"Compiled programs can't be kept in {self.path}: {error.strerror}. This run goes on.")

    compilation_cache.LRUCache = WholeEntries  # type: ignore[misc]
