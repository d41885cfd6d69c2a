"""Each operation's kernels against one another, and attention against PyTorch's."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.gpu.sizes import Sizes
from benchmarks.gpu.timing import random, seconds, show


def time_gradients(sizes: Sizes, function: Callable[..., Any], arrays: tuple, **traced: Any) -> float | str:
    """Seconds for forward plus backward, or the reason that this kernel can't run here."""
    import jax

    def both(arrays: tuple, traced: dict) -> Any:
        out, pull_back = jax.vjp(partial(function, **traced), *arrays)
        return out, pull_back(out)

    try:
        return seconds(partial(jax.jit(both), arrays, traced), jax.block_until_ready, sizes.repeats)
    except (ValueError, ImportError) as error:
        return str(error)


def time_torch_attention(sizes: Sizes) -> float:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = (
        torch.randn(1, heads, sizes.length, sizes.dim, dtype=torch.bfloat16, device=device, requires_grad=True)
        for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads)
    )

    def both() -> Any:
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return torch.autograd.grad(out, (q, k, v), out.detach())

    return seconds(both, lambda gradients: gradients[0][0, 0, 0, 0].item(), sizes.repeats)


def kernels(sizes: Sizes) -> None:
    import jax
    import jax.numpy as jnp

    from easydel.kernels import attention, grouped_matmul, linear_cross_entropy, rms_norm
    from easydel.kernels._loss import reference

    qkv = tuple(random(1, sizes.length, heads, sizes.dim) for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads))
    documents = 1 + jnp.arange(sizes.length)[None] * 4 // sizes.length
    choices = {
        "cudnn": {"mechanism": "cudnn"},
        "triton": {"platform": "triton"},
        "blockwise": {"mechanism": "blockwise"},
    }
    timings: dict[str, float | str] = {"PyTorch SDPA": time_torch_attention(sizes)}
    for suffix, ids in ("", None), (", four documents", documents):
        for name, choice in choices.items():
            timings[name + suffix] = time_gradients(sizes, partial(attention, **choice), qkv, segment_ids=ids)
    show("Causal attention, forward and backward", timings)

    def fused(platform: str, *arrays: Any, labels: Any) -> Any:
        return linear_cross_entropy(*arrays, labels, platform=platform)[0]

    hidden, labels = random(sizes.length, sizes.width), jnp.arange(sizes.length) % sizes.vocabulary
    head = hidden, random(sizes.vocabulary, sizes.width) * 0.02
    losses: dict[str, Callable[..., Any]] = {
        "plain": lambda *arrays, labels: -reference.token_logprobs(*arrays, labels).sum(),
        **{platform: partial(fused, platform) for platform in ("jax", "triton")},
    }
    show("Loss", {name: time_gradients(sizes, loss, head, labels=labels) for name, loss in losses.items()})
    norm = hidden, random(sizes.width)
    show(
        "RMS norm", {name: time_gradients(sizes, partial(rms_norm, platform=name), norm) for name in ("jax", "triton")}
    )

    sparse = sizes.with_experts()
    rows = sparse.chosen * sparse.length
    operands = random(rows, sparse.width), random(sparse.experts, sparse.width, sparse.mlp)
    groups = jnp.bincount(jax.random.randint(jax.random.key(0), [rows], 0, sparse.experts), length=sparse.experts)
    products: dict[str, Callable[..., Any]] = {
        "ragged_dot": jax.lax.ragged_dot,
        **{platform: partial(grouped_matmul, platform=platform) for platform in ("jax", "triton")},
    }
    show("Experts", {name: time_gradients(sizes, one, operands, group_sizes=groups) for name, one in products.items()})
