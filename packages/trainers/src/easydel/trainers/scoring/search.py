"""Scores an embedding model by searching the rows' documents with their queries."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.elarge_model.methods.embedding import KIND, RANKINGS
from easydel.trainers.data.kinds.recipe import Role
from easydel.trainers.data.kinds.retrieval import Retrieval, documents_of
from easydel.trainers.data.prepare import make_kind
from easydel.trainers.scoring.embedding import Vectors
from easydel.trainers.scoring.predictor import Subject
from easydel.trainers.scoring.rows import Selection
from easydel.trainers.scoring.scorer import Scores

_DEPTH = 10
_SCORES_AT_ONCE = 2**24


class Search(Vectors):
    """Each distinct query searches all the rows' distinct documents, negatives included."""

    def __init__(self, subject: Subject, rows: Selection) -> None:
        kind = make_kind(subject.settings, subject.tokenizer, KIND, subject.hf_config)
        super().__init__(subject, rows, cast(Retrieval, kind))
        self._documents: dict[bytes, int] = {}
        self._matches: dict[bytes, set[int]] = {}
        for example in (example for item in self.reading.items() for example in item.examples):
            numbers = [self._documents.setdefault(one.tobytes(), len(self._documents)) for one in documents_of(example)]
            self._matches.setdefault(example.first.tobytes(), set()).add(numbers[0])

    def __call__(self, model: EasyDeLBaseModule, quiet: bool = False) -> Scores:
        def vectors(texts: dict[bytes, Any], role: Role) -> np.ndarray:
            found = self._vectors(model, [np.frombuffer(text, np.uint32) for text in texts], role)
            return (
                found / np.linalg.norm(found, axis=1, keepdims=True).clip(min=1e-12)
                if self._kind.recipe.cosine
                else found
            )

        queries, documents = vectors(self._matches, "query"), vectors(self._documents, "document")
        return Scores(rankings(queries, documents, [*self._matches.values()]), None, {}, [])


def rankings(queries: np.ndarray, documents: np.ndarray, matches: Sequence[set[int]]) -> dict[str, float]:
    """A match ranks below the wrong documents that tie with it, so equal or broken vectors find nothing."""
    figures, step = [], max(_SCORES_AT_ONCE // len(documents), 1)
    for start in range(0, len(queries), step):
        for scores, right in zip(queries[start : start + step] @ documents.T, matches[start:], strict=False):
            best, wrong = -np.sort(-scores[[*right]]), np.delete(scores, [*right])
            ideal = np.arange(len(best)) + 1
            ranks = ideal + (~(wrong < best[:, None])).sum(1)
            top = ranks[ranks <= _DEPTH]
            gain = (1 / np.log2(top + 1)).sum() / (1 / np.log2(ideal[:_DEPTH] + 1)).sum()
            figures.append([np.mean(ranks == 1), len(top) / len(ranks), 1 / top[0] if len(top) else 0, gain])
    return {f"eval_{name}": float(mean) for name, mean in zip(RANKINGS, np.mean(figures, 0), strict=True)}
