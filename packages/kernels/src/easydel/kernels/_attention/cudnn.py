"""cuDNN's fused attention, through `jax.nn.dot_product_attention`."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from .. import _work
from .._arrays import UNLIMITED
from .._device import current_device
from .problem import SAVED, Mask, Operands, Options, Result


def obstacle(operands: Operands, mask: Mask, options: Options) -> str | None:
    """Why this kernel can't take the call, if it can't."""
    q, k, v, bias, sinks = operands
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"takes bfloat16 or float16, not {q.dtype}"
    if options.softcap is not None or sinks is not None or bias is not None:
        return "takes no soft cap, sinks or bias"
    if (generation := current_device().capability // 10) < 8:
        return "needs an NVIDIA GPU from Ampere on"
    limit = 256 if generation == 9 else 128
    if q.shape[-1] != v.shape[-1] or q.shape[-1] % 8 or q.shape[-1] > limit:
        return f"needs one head size, a multiple of 8 up to {limit}, not {q.shape[-1]} and {v.shape[-1]}"
    if needs_dense_mask(operands, mask) and (q.shape[1] % 2 or k.shape[1] % 2):
        return f"needs even lengths with this mask, not {q.shape[1]} and {k.shape[1]}"
    return None


def _on_diagonal(operands: Operands, mask: Mask) -> bool:
    """Whether cuDNN's own causal rule, under which query i sits at key i, is ours."""
    return (
        mask.causal and isinstance(mask.offset, int) and not mask.offset and operands.q.shape[1] == operands.k.shape[1]
    )


def needs_dense_mask(operands: Operands, mask: Mask) -> bool:
    if mask.q_segments is not None or not mask.is_static:
        return True
    return not _on_diagonal(operands, mask) and (mask.causal or int(mask.window) < UNLIMITED)


def attend(operands: Operands, mask: Mask, options: Options) -> Result:
    q, k, v, _, _ = operands
    causal = _on_diagonal(operands, mask)
    block = 128  # cuDNN's own is not published.
    tiles = options.tiles(q.shape[1], k.shape[1], block, block) * len(q) * q.shape[2]
    fused = partial(jax.nn.dot_product_attention, scale=options.scale, is_causal=causal, implementation="cudnn")
    fused = _work.flops(4 * tiles * block**2 * q.shape[3])(fused)
    if needs_dense_mask(operands, mask):
        # A query that sees nothing is shown everything, which keeps its row finite, and then zeroed.
        visible = mask.dense(q, k)
        blind = ~visible.any(-1, keepdims=True)
        out = jnp.where(blind[..., None], 0, fused(q, k, v, mask=(visible | blind)[:, None]))
    else:
        out = fused(
            q, k, v, local_window_size=(int(mask.window) - 1, 0) if causal and mask.window < k.shape[1] else None
        )
    return checkpoint_name(out, SAVED)
