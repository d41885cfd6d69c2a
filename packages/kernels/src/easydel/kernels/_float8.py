"""Matrix products in float8, with a scale for each tensor that follows its largest value."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

VALUES, GRADIENTS = jnp.float8_e4m3fn, jnp.float8_e5m2


def narrow(x: Float[Array, "*shape"], dtype: DTypeLike) -> tuple[Array, Array]:
    """`x` as float8 times a scale. The scale is a power of two, so applying it to a product rounds nothing."""
    largest = jnp.max(abs(x), initial=0).astype(jnp.float32)
    exponent = jnp.frexp(largest / float(jnp.finfo(dtype).max))[1].clip(-60, 60)
    scale = jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
    return (x.astype(jnp.float32) * (1 / scale)).astype(dtype), scale


def sum_dtype(dtype: DTypeLike) -> DTypeLike:
    """The type of a product before it is scaled. That needs float32's range, which bfloat16 has in half the size."""
    return jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32


def rescale(
    product: Float[Array, "*shape"], first: Float[Array, ""], second: Float[Array, ""], dtype: DTypeLike
) -> Array:
    return (product.astype(jnp.float32) * (first * second)).astype(dtype)


def _product(a: tuple[Array, Array], b: tuple[Array, Array], axes: tuple[int, int], dtype: DTypeLike) -> Array:
    # The operands must reach the product as float8: XLA removes a round trip through it.
    result = sum_dtype(dtype)
    contracted = ((axes[0],), (axes[1],)), ((), ())
    return rescale(jax.lax.dot_general(a[0], b[0], contracted, preferred_element_type=result), a[1], b[1], dtype)


def _forward(x: Float[Array, "rows k"], matrix: Float[Array, "k n"]) -> tuple[Array, tuple]:
    operands = narrow(x, VALUES), narrow(matrix, VALUES)
    return _product(*operands, (1, 0), x.dtype), operands


def _backward(operands: tuple, d_out: Float[Array, "rows n"]) -> tuple[Array, Array]:
    (x, matrix), gradient = operands, narrow(d_out, GRADIENTS)
    return _product(gradient, matrix, (1, 1), d_out.dtype), _product(x, gradient, (0, 0), d_out.dtype)


@jax.custom_vjp
def _multiply(x: Float[Array, "rows k"], matrix: Float[Array, "k n"]) -> Float[Array, "rows n"]:
    return _forward(x, matrix)[0]


_multiply.defvjp(_forward, _backward)


def float8_matmul(x: Float[Array, "rows k"], matrix: Float[Array, "k n"]) -> Float[Array, "rows n"]:
    """`x @ matrix` with both rounded to e4m3, and the result's gradient to e5m2. Sums are kept in float32."""
    if not x.ndim == matrix.ndim == 2 or x.shape[1] != len(matrix):
        raise ValueError(
            f"float8_matmul takes x [rows, k] and matrix [k, n], but they are {x.shape} and {matrix.shape}."
        )
    return _multiply(x, matrix.astype(x.dtype))
