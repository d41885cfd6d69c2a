"""The warning that an adapter leaves frozen the rows of tokens that its base model never learned.

Pretraining moves the rows of all tokens that it never sees alike, so they end up almost equal, or stay at zero.
No change below the head can then make one of them likelier than the rest, and a model can't learn to stop.
"""

import json
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.base_module.hf.table import Entry
from easydel.infra.base_module.linear import einsum_float32
from easydel.infra.base_module.lora.factors import in_adapter
from easydel.infra.base_module.lora.tokens import can_train_tokens, rows_of, token_tables
from easydel.modules import lora
from easydel.trainers.job import Job
from easydel.trainers.wording import shortened

logger = logging.getLogger(__name__)

# Distances to the nearest other row, as shares of the spread of all rows. SmolLM2's <|im_end|> has 0.02 in the base
# model and 0.2 in the instruct model. A token that is only read needs far less to be told from others.
_ALIKE = 0.05
_EQUAL = 0.005
_SAMPLE_BYTES = 1 << 23  # of the first batches: some 700,000 tokens
_NAMED = 20


def warn_of_untrained_tokens(job: Job[Any], model: EasyDeLBaseModule) -> None:
    """Looks at the added tokens that the run uses. Call it in every process."""
    if not lora.has_adapter(model) or not can_train_tokens(model):
        return
    read, written = _used_tokens(job, model)
    if not (read or written):
        return
    embedding, head, tied = token_tables(model)
    padding, image = (getattr(model.config, key, None) for key in ("pad_token_id", "image_token_id"))
    inputs = _distances(model, embedding, read - {padding, image})  # Their rows are zero, or unused, by design.
    outputs = _distances(model, embedding if tied else head, written)
    unwritable = {token for token, distance in outputs.items() if distance < _ALIKE}
    if not unwritable and min(inputs.values(), default=1) >= _EQUAL:
        return
    ids = sorted(unwritable | {token for token, distance in inputs.items() if distance < _ALIKE})
    names = [json.dumps(job.tokenizer.backend.id_to_token(token), ensure_ascii=False) for token in ids]
    harm = "stop" if unwritable & set(job.tokenizer.stop_ids) else "write them" if unwritable else "tell them apart"
    logger.warning(
        f"The base model seems never to have learned some tokens of this run, and LoRA leaves their rows frozen, so "
        f"it may never learn to {harm}. List them in trainer.lora.trainable_tokens: [{shortened(names, _NAMED)}]"
        f"{' for a new adapter' if job.resolved.model.adapter else ''}, or start from an instruct model."
    )


def _used_tokens(job: Job[Any], model: EasyDeLBaseModule) -> tuple[set[int], set[int]]:
    """The added tokens that the model reads in the first batches, and those that it is to write."""
    trainer, tokenizer, writes = job.resolved.trainer, job.tokenizer, hasattr(model, "generate")
    batches = job.data.train.batches(0, trainer.total_batch_size, trainer.gradient_accumulation_steps)
    read, written, size = set[int](), set[int](), 0
    # By index where that works, since Grain's iterator reads far ahead.
    for batch in map(batches.__getitem__, range(len(batches))) if hasattr(batches, "__len__") else batches:
        if "input_ids" in batch:
            real = batch.get("segment_ids", batch.get("attention_mask", np.ones_like(batch["input_ids"]))) != 0
            read.update(np.unique(batch["input_ids"][real]).tolist())
        if writes and (targets := batch.get("targets", batch.get("labels"))) is not None:
            written.update(np.unique(targets).tolist())
        elif writes:  # Prompts alone: the replies that are sampled must end as the template's do.
            written.update(tokenizer.turn_ends)
        if (size := size + sum(getattr(array, "nbytes", 0) for array in batch.values())) > _SAMPLE_BYTES:
            break
    added = set(tokenizer.backend.get_added_tokens_decoder()) if read or written else set()
    return read & added, written & added


def _distances(model: EasyDeLBaseModule, entry: Entry | None, tokens: set[int]) -> dict[int, float]:
    """For those of `tokens` whose rows in this table the adapter can't change."""
    if not entry or in_adapter((), entry.variable) or (entry.linear and entry.linear.adapter):
        return {}
    if rows := rows_of(entry):
        tokens = tokens - set(np.asarray(rows.ids.get_value()).tolist())
    if not (ids := sorted(tokens)):
        return {}
    nearest = jax.jit(_nearest, static_argnums=2, out_shardings=model.runtime.weight_sharding((), ()))
    found = nearest(entry.variable.get_value(), np.array(ids), bool(entry.linear))
    return dict(zip(ids, np.asarray(found).tolist(), strict=True))


def _nearest(table: jax.Array, ids: jax.Array, transposed: bool) -> jax.Array:
    """Each row's distance to any other, to zero, or to the mean, which is where new tokens often start."""
    table = table.T if transposed else table
    squares, mean = jnp.square(table.astype(jnp.float32)).sum(1), table.mean(0, jnp.float32)
    rows = table[ids]
    others = squares[ids, None] + squares - 2 * einsum_float32("rw,vw->rv", rows, table, "highest")
    others = jnp.where(ids[:, None] == jnp.arange(len(table)), jnp.inf, others).min(1)
    least = jnp.stack([others, squares[ids], jnp.square(rows - mean).sum(1)]).min(0)
    return jnp.sqrt(least.clip(min=0) / (squares.mean() - jnp.square(mean).sum()))
