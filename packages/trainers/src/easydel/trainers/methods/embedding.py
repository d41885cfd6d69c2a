"""`embedding`: each query is drawn to its positive, and away from every other document of its micro-batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from easydel.infra.elarge_model import Settings
from easydel.infra.elarge_model.methods.embedding import EmbeddingSettings
from easydel.trainers.data.kinds.recipe import Recipe
from easydel.trainers.methods.base import Batch, Method, Term, Terms, over_rows

Network = Callable[..., Any]
Queries = Float[Array, "rows size"]
Documents = Float[Array, "rows slots size"]
"""Each row's positive, then its hard negatives."""

_FAR = -1e30
_einsum = partial(jnp.einsum, precision="highest")  # A temperature of 0.05 would magnify the rounding twenty times.


class Embedding(Method[EmbeddingSettings, Network]):
    metrics = ("accuracy",)
    recipe: Recipe

    def look_up_model(self, settings: Settings) -> None:
        self.recipe = Recipe.of(settings)

    def terms(self, model: Network, batch: Batch, guidance: None) -> Terms:
        names, slots = ("input_ids", "attention_mask", "pooled"), batch["input_ids"].shape[:2]
        queries, first = embed(model, {name: batch[f"query_{name}"] for name in names}, self.recipe)
        documents, second = embed(model, {name: jax.lax.collapse(batch[name], 0, 2) for name in names}, self.recipe)
        balance = None if first is None or second is None else (first + second) / 2
        return Terms(self.compare(queries, documents.reshape(*slots, -1), batch), balance)

    def compare(self, queries: Queries, documents: Documents, batch: Batch) -> dict[str, Term]:
        """The loss is summed over the Matryoshka sizes, and the accuracy is that of the largest."""
        judge = self._triplet if self.settings.loss_type == "triplet" else self._ranking
        scaled, wrong, total = unit if self.recipe.cosine else jnp.asarray, negatives(batch), jnp.zeros(())
        for size in sorted(self.settings.matryoshka_dims or [queries.shape[-1]]):
            losses, right, counted = judge(scaled(queries[..., :size]), scaled(documents[..., :size]), wrong, batch)
            total += over_rows(losses, counted)[0]
        return {"objective": (total, counted.sum()), "accuracy": over_rows(right, counted)}

    def _ranking(self, queries: Queries, documents: Documents, wrong: Array, batch: Batch) -> tuple[Array, ...]:
        """sentence-transformers' MultipleNegativesRankingLoss."""
        queries /= self.settings.temperature or (0.05 if self.recipe.cosine else 1.0)
        own = _einsum("qe,qe->q", queries, documents[:, 0])
        others = jnp.where(wrong, _einsum("qe,rse->qrs", queries, documents), _FAR)
        return jnp.logaddexp(jax.nn.logsumexp(others, (1, 2)) - own, 0), own > others.max((1, 2)), batch["valid"]

    def _triplet(self, queries: Queries, documents: Documents, wrong: Array, batch: Batch) -> tuple[Array, ...]:
        """A hinge on squared distances, for each of a row's own negatives."""
        distances = jnp.square(queries[:, None] - documents).sum(-1)
        lead = distances[:, 1:] - distances[:, :1]
        counted = batch["attention_mask"][:, 1:, 0] * batch["valid"][:, None]
        return jax.nn.relu(self.settings.margin - lead), lead > 0, counted


def negatives(batch: Batch) -> Bool[Array, "queries rows slots"]:
    """Which documents are wrong for each query: not padding, not itself, and not a positive of it in any row."""

    def equal(these: Int[Array, "n 2"], those: Int[Array, "*any 2"]) -> Bool[Array, "n *any"]:
        return jax.vmap(lambda key: (key == those).all(-1))(these)

    asked, keys = batch["query_keys"], batch["keys"]
    twins, copies = equal(asked, asked), equal(keys[:, 0], keys)
    matches = jnp.einsum("qt,trs->qrs", twins.astype(jnp.float32), copies.astype(jnp.float32)) > 0
    return (batch["attention_mask"][..., 0] > 0) & ~matches & ~equal(asked, keys)


def embed(model: Network, texts: Batch, recipe: Recipe) -> tuple[Float[Array, "texts size"], Array | None]:
    """The vectors, and an expert model's balancing loss. `texts` are padded on the right."""
    output = model(input_ids=texts["input_ids"], attention_mask=texts["attention_mask"])
    hidden = output.last_hidden_state.astype(jnp.float32)
    vectors = jnp.concatenate([pool(hidden, texts["pooled"] > 0, mode) for mode in recipe.pooling], -1)
    return unit(vectors) if recipe.normalize else vectors, getattr(output, "aux_loss", None)


def pool(hidden: Float[Array, "texts length size"], kept: Bool[Array, "texts length"], mode: str) -> Array:
    """A text that only pads a batch gives zeros."""
    if mode == "max":
        return jnp.where(kept.any(1, keepdims=True), jnp.where(kept[..., None], hidden, _FAR).max(1), 0)
    seen, count = kept.cumsum(1), kept.sum(1, keepdims=True)
    weights = {"cls": seen == 1, "lasttoken": seen == count, "weightedmean": jnp.arange(kept.shape[1]) + 1}
    weight = kept * jnp.asarray(weights.get(mode, 1), jnp.float32)
    total = weight.sum(1, keepdims=True).clip(min=1)
    summed = (jnp.where(kept[..., None], hidden, 0) * weight[..., None]).sum(1)
    return summed / (jnp.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)


def unit(vectors: Array) -> Array:
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True).clip(min=1e-24))
