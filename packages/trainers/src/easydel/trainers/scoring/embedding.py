"""An embedding model's vectors, which are its prediction for each row."""

from collections.abc import Iterator, Sequence

import numpy as np

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.trainers.data.kinds.base import NO_TOKENS, Draft, Example
from easydel.trainers.data.kinds.recipe import Role
from easydel.trainers.data.kinds.retrieval import POSITIVE, QUERY, Retrieval
from easydel.trainers.data.sources.columns import TEXT, Columns, as_text, filled, find, lacking
from easydel.trainers.data.sources.readers import Row
from easydel.trainers.methods.embedding import embed
from easydel.trainers.scoring.predictor import Answer, Predictor, Subject, compiled_for
from easydel.trainers.scoring.rows import Reading, Selection

_ROLES: dict[Role, Sequence[str]] = {"text": TEXT, "query": QUERY, "document": POSITIVE}


class Vectors:
    def __init__(self, subject: Subject, rows: Selection, kind: Retrieval) -> None:
        self._subject, self._kind = subject, kind
        self.reading = Reading(kind, rows, subject.settings.mixture.skip_broken_rows)
        self._embed = compiled_for(lambda model, texts: embed(model, texts, kind.recipe)[0])

    def _vectors(self, model: EasyDeLBaseModule, texts: Sequence[np.ndarray], role: Role) -> np.ndarray:
        size, recipe = self._subject.batch_size(self.reading, model), self._kind.recipe
        vectors = np.empty((len(texts), recipe.width * len(recipe.pooling)), np.float32)
        for numbers, rows, width in self.reading.batches(list(map(Example, texts)), size):
            side = self._kind.side([row[0].first if row else NO_TOKENS for row in rows], width, role)
            vectors[numbers] = self._embed(model, side)[: len(numbers)]
        return vectors[:, : recipe.truncate_dim]


class _Texts(Retrieval):
    """One text a row. The name of its column chooses the prompt."""

    keeps_columns = True

    def draft(self, columns: Columns, row: Row) -> Draft:
        named = {"query": self._fields[0], "document": self._fields[1]}
        free = {name: value for name, value in columns.items() if name not in self._fields}
        for role, names in _ROLES.items():
            if name := named[role] if named.get(role) in columns else find(free, names):
                passage = self.passage(as_text(filled(columns, name), name), role)
                return Draft([passage], Example(extra={"role": role}), used=[name])
        raise lacking(columns, "the input is in text, query or document")

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        return [self._with_text(draft.example, tokens[0])]


class Embedder(Vectors, Predictor):
    def __init__(self, subject: Subject, rows: Selection) -> None:
        (kind := subject.kind(_Texts)).configure(subject.settings)
        super().__init__(subject, rows, kind)

    def answers(self, model: EasyDeLBaseModule, start: int = 0, spend: bool = False) -> Iterator[Answer]:
        for window in self.reading.windows(self.reading.items(start), self._subject.batch_size(self.reading, model)):
            usable = [item.examples[0] for item in window if item.examples]
            vectors = {
                role: iter(self._vectors(model, [one.first for one in usable if one.extra["role"] == role], role))
                for role in _ROLES
            }
            for row, examples, problem in window:
                yield Answer(
                    row, next(vectors[examples[0].extra["role"]]).tolist() if examples else None, problem=problem
                )
