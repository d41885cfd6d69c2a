"""JAX's megablox, a Pallas kernel for TPUs."""

from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm

from .._arrays import even_block, pad_to
from .problem import Options, Products, Rows, Sizes, Weights, zero_spare_rows


def _blocks(*sizes: int) -> tuple[int, ...]:
    return tuple(even_block(size, 512, 128) for size in sizes)


def by_row(x: Rows, weights: Weights, sizes: Sizes, options: Options, transposed: bool) -> Products:
    blocks = _blocks(*x.shape, weights.shape[1 if transposed else 2])
    padded = pad_to(x, blocks[0])
    out = gmm(padded, weights, sizes, options.dtype, blocks, transpose_rhs=transposed, interpret=options.interpret)
    return zero_spare_rows(out[: len(x)], sizes)


def by_group(x: Rows, d_out: Products, sizes: Sizes, options: Options) -> Weights:
    blocks = _blocks(*x.shape, d_out.shape[1])
    x, d_out = pad_to(x, blocks[0]), pad_to(d_out, blocks[0])
    return tgmm(x.T, d_out, sizes, options.dtype, blocks, interpret=options.interpret)
