"""The output head for GPUs: cuBLAS forms the products, and Triton makes one pass over the logits each way."""

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from .. import _triton
from .._arrays import product
from .._triton import cap, cap_gradient
from .problem import Gradients, Hidden, Labels, Options, PerToken, Softmax, Weight

BLOCK = 4096


@triton.jit
def loss_statistics(
    logits: tl.tensor, labels: tl.tensor, lse: tl.tensor, picked: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, SOFTCAP: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    logits += token * VOCABULARY
    peak, total = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        block = cap(tl.load(logits + ids, ids < VOCABULARY, 0.0), SOFTCAP)
        block = tl.where(ids < VOCABULARY, block, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(block))
        peak, total = new_peak, total * tl.exp(peak - new_peak) + tl.sum(tl.exp(block - new_peak))
    label = tl.load(labels + token)
    tl.store(lse + token, peak + tl.log(total))
    tl.store(picked + token, cap(tl.load(logits + label, (label >= 0) & (label < VOCABULARY), 0.0), SOFTCAP))


@triton.jit
def loss_gradient(
    labels: tl.tensor, logits: tl.tensor, lse: tl.tensor, d_lse: tl.tensor, d_picked: tl.tensor, d_logits: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, SOFTCAP: tl.constexpr,
) -> None:  # fmt: skip
    token, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    block = cap(tl.load(logits + token * VOCABULARY + ids, ids < VOCABULARY, 0.0), SOFTCAP)
    gradient = tl.load(d_lse + token) * tl.exp(block - tl.load(lse + token))
    gradient += tl.where(ids == tl.load(labels + token), tl.load(d_picked + token), 0.0)
    tl.store(d_logits + token * VOCABULARY + ids, cap_gradient(gradient, block, SOFTCAP), ids < VOCABULARY)


def _settings(weight: Weight, options: Options) -> dict:
    return {"VOCABULARY": len(weight), "BLOCK": BLOCK, "SOFTCAP": options.softcap, "num_warps": 8}


def forward(hidden: Hidden, weight: Weight, labels: Labels, options: Options) -> tuple[PerToken, PerToken, Array]:
    logits = product("tw,vw->tv", hidden, weight, options.precision)
    result = ShapeDtypeStruct(labels.shape, jnp.float32)
    settings = _settings(weight, options)
    lse, picked = _triton.launch(loss_statistics, labels.shape, [logits, labels], [result, result], **settings)
    return lse, picked, logits


def backward(hidden: Hidden, weight: Weight, softmax: Softmax, d_weight: Weight | None, options: Options) -> Gradients:
    grid = len(hidden), triton.cdiv(len(weight), BLOCK)
    result = ShapeDtypeStruct(softmax.logits.shape, hidden.dtype)
    (d_logits,) = _triton.launch(loss_gradient, grid, [*softmax], [result], **_settings(weight, options))
    if d_weight is not None:
        d_weight += product("tv,tw->vw", d_logits, hidden, options.precision)
    return product("tv,vw->tw", d_logits, weight, options.precision), d_weight
