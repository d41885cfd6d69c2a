"""JAX's splash attention, a Pallas kernel for TPUs."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from .._arrays import UNLIMITED, even_block, needs_full_precision, pad_to
from .problem import SAVED, Mask, Operands, Options, Result


def obstacle(operands: Operands, mask: Mask, options: Options) -> str | None:
    """Why this kernel can't take the call, if it can't."""
    if operands.q.dtype not in (jnp.bfloat16, jnp.float32):
        return f"takes bfloat16 or float32, not {operands.q.dtype}"
    if operands.bias is not None:
        return "takes no bias"
    if max(operands.q.shape[-1], operands.v.shape[-1]) > 512:
        return "takes head sizes up to 512"
    if needs_full_precision(operands.q.dtype, options.precision):
        return "has no precision setting"
    return None


def needs_dense_mask(operands: Operands, mask: Mask) -> bool:
    """Splash plans its blocks while tracing, unless it is handed the mask as an array."""
    queries, keys = operands.q.shape[1], operands.k.shape[1]
    return not mask.is_static or not 0 <= mask.offset <= keys - queries


def _positions(mask: Mask, dense: bool, heads: int, queries: int, keys: int) -> Array | splash.MultiHeadMask:
    """The mask without its segments, which splash takes separately."""
    if dense:
        return jnp.broadcast_to(mask.visible(jnp.arange(queries), jnp.arange(keys), None, None), (heads, queries, keys))
    side = None if mask.window == UNLIMITED else int(mask.window) - 1
    if side is None and not mask.causal:
        return splash.MultiHeadMask([splash.FullMask((queries, keys))] * heads)
    head = splash.LocalMask((queries, keys), (side, 0 if mask.causal else side), int(mask.offset))
    return splash.MultiHeadMask([head] * heads)


def attend(operands: Operands, mask: Mask, options: Options) -> Result:
    q, k, v, _, sinks = operands
    q_block, k_block = even_block(q.shape[1], 512, 128), even_block(k.shape[1], 512, 128)
    q_segments, kv_segments = mask.padded_segments(q, k, q_block, k_block)
    queries, keys, group = q_segments.shape[1], kv_segments.shape[1], q.shape[2] // k.shape[2]
    blocks = splash.BlockSizes(
        block_q=q_block,
        block_kv=k_block,
        block_q_dq=q_block,
        block_kv_dq=k_block,
        block_q_dkv=q_block,
        block_kv_dkv=k_block,
    )
    kernel = splash.make_splash_mqa_single_device(
        _positions(mask, needs_dense_mask(operands, mask), group, queries, keys),
        block_sizes=blocks,
        attn_logits_soft_cap=options.softcap,
        residual_checkpoint_name=SAVED,
        interpret=options.interpret,
    )
    # JAX 0.10 traces this flag with the mask, then tests it in Python to name a profiler scope.
    kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)

    # Splash takes no scale. In bfloat16 the scale itself would be rounded, which shifts every score one way.
    scaled = (q.astype(jnp.float32) * options.scale).astype(q.dtype)
    # The kernel takes one key head of one row, with the query heads that share it.
    over_rows_and_heads = jax.vmap(jax.vmap(kernel, (0, 0, 0, None, 0)), (0, 0, 0, 0, None))
    out = over_rows_and_heads(
        pad_to(scaled, q_block, 1).swapaxes(1, 2).reshape(len(q), -1, group, queries, q.shape[-1]),
        *(pad_to(x, k_block, 1).swapaxes(1, 2) for x in (k, v)),
        splash.SegmentIds(q_segments, kv_segments),
        None if sinks is None else sinks.reshape(-1, group),
    )
    out = out.reshape(len(q), -1, queries, v.shape[-1]).swapaxes(1, 2)[:, : q.shape[1]]
    # Splash treats padding as one more segment, and averages over a row that is fully masked.
    if (
        mask.q_segments is mask.kv_segments
        and isinstance(mask.offset, int)
        and mask.offset == 0 == q.shape[1] - k.shape[1]
    ):
        sees = q_segments[:, : q.shape[1]] != 0  # Itself, at least.
    else:
        sees = mask.dense(q, k).any(-1)
    return jnp.where(sees[..., None, None], out, 0)
