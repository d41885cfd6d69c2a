"""The grouped product for GPUs. Each program writes one block of the result, so no sum needs atomics."""

from typing import Any

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from .. import _triton, _work
from .problem import Options, Products, Rows, Sizes, Weights, cut, expected_tiles, most_tiles, tile_rows


@triton.jit
def _load(
    pointers: tl.tensor, wanted: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """A block, with zeros outside the wanted rows and beyond the last column."""
    if COLUMNS % BLOCK == 0:
        return tl.load(pointers, wanted[:, None], 0.0)
    else:
        return tl.load(pointers, wanted[:, None] & (columns < COLUMNS)[None, :], 0.0)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    # Hopper sums float8 products in fewer bits than float32 has, so that is allowed within a block only.
    return tl.dot(a, b, total, input_precision=PRECISION, max_num_imprecise_acc=a.shape[1])


@triton.jit
def grouped_by_row(
    x: tl.tensor, weights: tl.tensor, tiles: tl.tensor, out: tl.tensor,
    GROUPS: tl.constexpr, K: tl.constexpr, N: tl.constexpr, TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """`tiles` is [tiles, 3]: a group, a first row and a row to stop at. Group GROUPS has the spare rows."""
    # Columns change fastest, so programs that run together share their rows and their matrix in the cache.
    tile, columns = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N
    columns += tl.arange(0, BLOCK_N)
    group, start, stop = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
    rows = tl.arange(0, BLOCK_M)
    own = rows < stop - start
    x += start.to(tl.int64) * K
    weights += group.to(tl.int64) * K * N
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(tl.where((group < GROUPS) & (start < stop), tl.cdiv(K, BLOCK_K), 0)):
        inner = step * BLOCK_K + tl.arange(0, BLOCK_K)
        left = _load(x + rows[:, None] * K + inner[None, :], own, inner, K, BLOCK_K)
        if TRANSPOSED:
            right = tl.trans(_load(weights + columns[:, None] * K + inner[None, :], columns < N, inner, K, BLOCK_K))
        else:
            right = _load(weights + inner[:, None] * N + columns[None, :], inner < K, columns, N, BLOCK_N)
        total = _dot(left, right, total, PRECISION)
    out += start.to(tl.int64) * N
    tl.store(out + rows[:, None] * N + columns[None, :], total, own[:, None] & (columns < N)[None, :])


@triton.jit
def grouped_by_group(
    x: tl.tensor, d_out: tl.tensor, edges: tl.tensor, d_weights: tl.tensor,
    K: tl.constexpr, N: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Group g has the rows from `edges[g]` up to `edges[g + 1]`."""
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    inner, group = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K), tl.program_id(2)
    start, stop = tl.load(edges + group), tl.load(edges + group + 1)
    total = tl.zeros([BLOCK_K, BLOCK_N], tl.float32)
    for first in range(start, stop, BLOCK_M):
        rows = first + tl.arange(0, BLOCK_M).to(tl.int64)
        left = _load(x + rows[:, None] * K + inner[None, :], rows < stop, inner, K, BLOCK_K)
        right = _load(d_out + rows[:, None] * N + columns[None, :], rows < stop, columns, N, BLOCK_N)
        total = _dot(tl.trans(left), right, total, PRECISION)
    d_weights += group.to(tl.int64) * K * N
    tl.store(d_weights + inner[:, None] * N + columns[None, :], total, (inner < K)[:, None] & (columns < N)[None, :])


def _block(size: int, most: int) -> int:
    return min(max(triton.next_power_of_2(size), 32), most)


def _launch(
    kernel: Any, grid: tuple[int, ...], inputs: list[Array], shape: tuple[int, ...], options: Options, **sizes: Any
) -> Array:
    rows, groups = len(inputs[0]), sizes.get("GROUPS") or shape[0]
    m, k, n = (sizes[f"BLOCK_{axis}"] for axis in "MKN")
    padded = expected_tiles(rows, groups, m) * m * triton.cdiv(sizes["K"], k) * k * triton.cdiv(sizes["N"], n) * n
    warps = 8 if (m if len(shape) == 2 else k) * n >= 128**2 else 4
    precision = _triton.input_precision(inputs[0].dtype, options.precision)
    with _work.flops(2 * padded):
        result = ShapeDtypeStruct(shape, options.dtype)
        return _triton.launch(
            kernel, grid, inputs, [result], **sizes, PRECISION=precision, num_warps=warps, num_stages=3
        )[0]


def by_row(x: Rows, weights: Weights, sizes: Sizes, options: Options, transposed: bool) -> Products:
    (rows, k), groups, n = x.shape, len(weights), weights.shape[1 if transposed else 2]
    size = tile_rows(rows, groups, 16, 128)
    tiles = cut(jnp.append(sizes, rows - sizes.sum()), size, most_tiles(rows, groups + 1, size))
    blocks = {"BLOCK_M": size, "BLOCK_K": _block(k, 128 // x.dtype.itemsize), "BLOCK_N": _block(n, 128)}
    grid, inputs = (len(tiles.group) * triton.cdiv(n, blocks["BLOCK_N"]),), [x, weights, jnp.stack(tiles, 1)]
    return _launch(
        grouped_by_row, grid, inputs, (rows, n), options, GROUPS=groups, K=k, N=n, TRANSPOSED=transposed, **blocks
    )


def by_group(x: Rows, d_out: Products, sizes: Sizes, options: Options) -> Weights:
    k, n = x.shape[1], d_out.shape[1]
    blocks = {"BLOCK_M": min(128 // x.dtype.itemsize, 64), "BLOCK_K": _block(k, 128), "BLOCK_N": _block(n, 128)}
    grid = triton.cdiv(n, blocks["BLOCK_N"]), triton.cdiv(k, blocks["BLOCK_K"]), len(sizes)
    inputs = [x, d_out, jnp.cumulative_sum(sizes, include_initial=True)]
    return _launch(grouped_by_group, grid, inputs, (len(sizes), k, n), options, K=k, N=n, **blocks)
