"""`embedding`: a model that gives each text a vector, nearer to those of its matches than to others."""

from typing import Literal

from easydel.infra.factory import TaskType

from ..schema import Findings, MethodSettings, Settings, Traits, key
from ..schema.obstacles import check_rows_to_compare

KIND = "retrieval"
RANKINGS = ("recall_at_1", "recall_at_10", "mrr_at_10", "ndcg_at_10")
"""The figures for which each held-out query searches all held-out documents."""
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
"""As sentence-transformers names them, in the order in which its older files join them."""
_SPELLINGS = {name: name for name in POOLINGS} | {"first": "cls", "last": "lasttoken", "weighted_mean": "weightedmean"}


class EmbeddingSettings(MethodSettings):
    method_traits = Traits(
        "easydel.trainers.methods.embedding:Embedding", KIND, (TaskType.BASE_MODULE,), figures=("accuracy", *RANKINGS)
    )

    max_length: int = key(
        "Tokens per text. Unset: the model's own.", ge=2, usual=1024, aliases=("max_sequence_length",)
    )
    loss_type: Literal["infonce", "mnrl", "triplet"] = key("The loss on a query; `mnrl` is `infonce`.", "infonce")
    temperature: float | None = key("Divides the similarities. Unset: 0.05, or 1 for dot products.", gt=0)
    margin: float = key("By how much `triplet` wants a negative further away than the positive.", ge=0, usual=0.2)
    matryoshka_dims: list[int] | None = key("The loss is summed over embeddings cut to each of these sizes.", ge=1)
    pooling_strategy: str | None = key("From tokens to one vector. Unset: the model's own.", choices=_SPELLINGS)
    normalize_embeddings: bool | None = key("Unit vectors and cosines, or dot products. Unset: the model's own.")
    query_prompt: str | None = key("Goes before each query. Unset: the model's own.")
    document_prompt: str | None = key("Goes before each document. Unset: the model's own.")
    query_field: str | None = key("The column of queries. Unset: found by its name.")
    positive_field: str | None = key("The column of matching documents. Unset: found by its name.")
    negative_field: str | None = key("The column of hard negatives. Unset: found by its name.")
    max_negatives: int | None = key("The hard negatives taken from a row. Unset: all.", ge=0, le=1024)

    def check_rules(self, settings: Settings, found: Findings) -> None:
        given = self.to_dict()
        idle = "temperature" if self.loss_type == "triplet" else "margin"
        if given[idle] not in (None, {"temperature": 0.05, "margin": 0.2}[idle]):  # EasyDeL writes both.
            found.error(f"trainer.{idle}", f"means nothing to the {self.loss_type} loss; leave it out")
        if self.loss_type == "triplet" and self.max_negatives == 0:
            found.error("trainer.max_negatives", "the triplet loss needs hard negatives")
        if self.loss_type != "triplet" and not self.max_negatives:
            check_rows_to_compare(settings, "a query's negatives are the other rows of its micro-batch", found)
        if (sizes := self.matryoshka_dims) and len(set(sizes)) < len(sizes):
            found.error("trainer.matryoshka_dims", "names a size twice")
        if self.export_format == "gguf":
            found.error("trainer.export_format", "an embedding model isn't written as GGUF; use hf or adapter")
        if settings.mixture.streaming and self.max_negatives is None:
            found.obstacle("trainer.max_negatives", "a stream can't be read ahead for its most; set it, to 0 for pairs")
        if settings.metrics:
            path = "eval.metrics" if settings.eval.metrics else "trainer.metric_for_best_model"
            figures = ", ".join(f"eval_{name}" for name in ("loss", *(self.method_traits.figures or ())))
            found.obstacle(path, f"{settings.metrics[0]} is not for an embedding model, which always reports {figures}")
        for index, source in enumerate(settings.mixture.informs):
            if source.content_field and settings.trains:
                cure = "use format_fields, or trainer.query_field and trainer.positive_field"
                found.obstacle(("mixture", "informs", index, "content_field"), f"names one column of several; {cure}")
