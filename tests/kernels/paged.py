"""Calls of paged attention, on a cache in which all that no query sees is NaN."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from easydel.kernels import Pages, paged_attention
from tests.kernels import oracle


@dataclass
class Call:
    held: list
    counts: list
    length: int = 1
    heads: int = 4
    kv_heads: int = 2
    dim: int = 8
    value_dim: int | None = 8  # None is a latent cache
    page_size: int = 8
    window: int | None = None
    sinks: bool = False
    softcap: float | None = None
    scale: float | None = None
    latent_values: int = 4
    dtype: str = "float32"
    cache_dtype: str | None = None
    one_sequence: bool = False

    def empty(self, count):
        dtype = self.cache_dtype or self.dtype
        return Pages.empty(count, self.page_size, self.kv_heads, self.dim, self.value_dim, dtype)

    def options(self):
        sinks = np.linspace(-1, 3, self.heads, dtype=np.float32) if self.sinks else None
        return {"window": self.window, "softcap": self.softcap, "scale": self.scale, "sinks": sinks}

    def draw(self):
        """Queries, and whole sequences of keys and values, in float64 but exact in their own types."""
        rng, rows, places = np.random.default_rng(0), len(self.held), max(self.held) + self.length

        def normal(dtype, count, *shape):
            x = rng.standard_normal((count, *shape)).astype(jnp.dtype(dtype)).astype(np.float64)
            return np.broadcast_to(x, (rows, *shape))

        cached = partial(
            normal, self.cache_dtype or self.dtype, 1 if self.one_sequence else rows, places, self.kv_heads
        )
        q, k = normal(self.dtype, rows, self.length, self.heads, self.dim), cached(self.dim)
        return q, k, cached(self.value_dim) if self.value_dim else k[..., : self.latent_values]

    def arguments(self):
        """Those of `step`. NumPy fills the cache with the older tokens, so that `write` is checked as well."""
        (q, k, v), size = self.draw(), self.page_size
        width = -(-k.shape[1] // size) + 2
        ids = 1 + np.random.default_rng(1).permutation(len(q) * width).reshape(-1, width)
        table, like = np.zeros(ids.shape, np.int32), jax.eval_shape(lambda: self.empty(1 + ids.size))
        pools = [np.full(x.shape, np.nan, like.contents.dtype) for x in jax.tree.leaves(like)]
        for row, (held, count) in enumerate(zip(self.held, self.counts, strict=True)):
            for place in range(max(held - (self.window or held + 1) + 1, 0), held + count) if count else ():
                page = table[row, place // size] = ids[0 if self.one_sequence else row, place // size]
                for pool, x in zip(pools, (k, v), strict=False) if place < self.first_new(row) else ():
                    pool[page, :, place % size] = 0
                    pool[page, :, place % size, : x.shape[3]] = x[row, place]
        pages = jax.tree.map(
            lambda x, stored: x.view(stored.dtype), jax.tree.unflatten(jax.tree.structure(like), pools), like
        )
        real = (np.arange(self.length) < np.array(self.counts)[:, None])[..., None, None]
        new = np.arange(len(q))[:, None], np.array(self.held)[:, None] + np.arange(self.length)
        q, k, v = (np.where(real, x, np.nan).astype(jnp.dtype(self.dtype)) for x in (q, k[new], v[new]))
        return q, pages, k, v if self.value_dim else None, table, np.int32(self.held), np.int32(self.counts)

    def first_new(self, row):
        return self.held[0 if self.one_sequence else row]

    def step(self, q, pages, k, v, *places, **back_end):
        """What a layer does."""
        pages, width = pages.write(k, v, *places), self.value_dim or self.latent_values
        return paged_attention(q, pages, *places, value_dim=width, **self.options(), **back_end), pages

    def run(self, **back_end):
        with jax.default_matmul_precision("highest" if self.dtype == "float32" else None):
            out = jax.jit(lambda *arguments: self.step(*arguments, **back_end)[0])(*self.arguments())
        assert out.dtype == self.dtype
        return np.asarray(out, np.float64)

    def expect(self):
        return oracle.paged_attention(*self.draw(), self.held, self.counts, **self.options())

    def trace(self, count=2048, sharding=None, **back_end):
        """`step` with a donated cache of `count` pages and a table of 64 a row, from shapes alone."""
        rows, shaped = len(self.held), partial(jax.ShapeDtypeStruct, sharding=sharding)
        pages = jax.tree.map(lambda x: shaped(x.shape, x.dtype), jax.eval_shape(lambda: self.empty(count)))
        widths = (self.heads, self.dim), (self.kv_heads, self.dim), (self.kv_heads, self.value_dim)
        q, k, v = (dim and shaped((rows, self.length, heads, dim), self.dtype) for heads, dim in widths)
        places = (shaped(shape, jnp.int32) for shape in ((rows, 64), (rows,), (rows,)))
        return jax.jit(partial(self.step, **back_end), donate_argnums=1).trace(q, pages, k, v, *places)


def assert_matches(call, **back_end):
    expected = call.expect()
    np.testing.assert_allclose(call.run(**back_end), expected, rtol=0, atol=1e-5 * abs(expected).max())


def _served(rows, *sizes, dtype="bfloat16", **options):
    return Call([0] * rows, [1] * rows, *sizes, page_size=128, dtype=dtype, **options)


SERVED = {
    "decoding": _served(32, 1, 32, 8, 128, 128),
    "prompt": _served(8, 64, 64, 8, 64, 64, window=128, sinks=True),
    "long_prompt": _served(1, 2048, 16, 2, 256, 256, softcap=50.0),
    "latent": _served(1, 1, 128, 1, 576, None, latent_values=512),
    "latent_prompt": _served(4, 64, 16, 1, 576, None, latent_values=512),
    "float8": _served(4, 1, 16, 16, 192, 128, cache_dtype="float8_e4m3fn"),
    "float32": _served(2, 64, 9, 3, 80, 80, dtype="float32"),
}
"""The shapes of real models, which are only compiled."""
