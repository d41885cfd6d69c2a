"""The kind of batch for embedding models: a query, a document that matches it, and perhaps some that don't."""

import ast
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from easydel.infra.elarge_model import Settings
from easydel.infra.elarge_model.methods.embedding import EmbeddingSettings
from easydel.infra.etils.notices import warn_once
from easydel.infra.factory.hub import Json
from easydel.trainers.data.chat.passages import Passage, text_passage
from easydel.trainers.data.kinds.arrays import pad, round_up, validity
from easydel.trainers.data.kinds.base import NO_TOKENS, Batch, Draft, Example, ids_of
from easydel.trainers.data.kinds.recipe import Recipe, Role
from easydel.trainers.data.kinds.tasks import Encoded
from easydel.trainers.data.sources.columns import (
    Columns,
    as_text,
    column_name,
    describe,
    filled,
    find,
    is_blank,
    structured,
    unknown_columns,
)
from easydel.trainers.data.sources.readers import Row

_FIRSTS = ("sentence1", "sentence_1", "text1", "text_1", "question1", "premise")
QUERY = ("query", "anchor", "question", "prompt", "instruction", *_FIRSTS, "title")
POSITIVE = (
    *("positive", "pos", "positives", "positive_passages", "positive_ctxs", "positive_1", "chosen"),
    *("document", "passage", "context", "answer", "response", "completion", "output"),
    *("sentence2", "sentence_2", "text2", "text_2", "question2", "hypothesis", "text", "body"),
)
_NEGATIVE = re.compile(r"(?:(?:hard_)?neg(?:ative)?s?(?:_passages|_ctxs)?|rejected)_?(\d*)")
_GRADES = ("label", "is_duplicate", "score", "similarity")
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_PRINTED_LIST = re.compile(rf"\s*\[\s*(?:(?:{_QUOTED})\s*,?\s*)*+\]\s*")
_NO_LIMIT = 10**9  # Tokenizers say that they have none with a huge number.
_WIDTH_STEP = 16


class Retrieval(Encoded):
    """A batch has queries [rows, Q] and documents [rows, 1 + negatives, D], each side as narrow as its texts allow.

    An example is a query with one of its positives. See `documents_of` for how it holds its documents.
    """

    dropped_because = "one of their texts gives no token"

    def configure(self, settings: Settings) -> None:
        given = settings.trainer  # A plug-in's method may have this kind, and none of its keys.
        self.trainer = trainer = given if isinstance(given, EmbeddingSettings) else EmbeddingSettings.model_construct()
        recipe, saved = Recipe.of(settings), self._tokenizer_config
        longest = self.own_length(recipe) or self.max_length
        self.max_length = min(self.max_length, longest)
        if self.max_length <= sum(map(len, self.tokenizer.affixes)):
            raise ValueError(f"trainer.max_length: {self.max_length} tokens leave no room beside the tokenizer's own.")
        filler = str(self.tokenizer.backend.id_to_token(self.tokenizer.pad_id))
        padding = {} if saved.get("pad_token") else {"pad_token": filler}
        padding |= {"padding_side": "right"} if saved.get("padding_side") == "left" else {}
        self.recipe = replace(recipe, max_seq_length=longest, padding=padding)
        self.negatives, self._widest = trainer.max_negatives or 0, dict.fromkeys(("query", "document"), self.max_length)
        fields = trainer.query_field, trainer.positive_field, trainer.negative_field
        self._fields = [name and column_name(name) for name in fields]
        self.recorded = {"recipe": asdict(self.recipe)}
        self.cache_key = [self.recorded, self._fields, trainer.max_negatives, trainer.loss_type == "triplet"]
        for role in ("query", "document"):
            if len(self.tokenizer.encode(self.recipe.prompt(role))) >= self.max_length:
                raise ValueError(f"The {role} prompt alone fills the {self.max_length} tokens of trainer.max_length.")

    @property
    def _tokenizer_config(self) -> Json:
        return json.loads(self.tokenizer.contents().get("tokenizer_config.json", "{}"))

    def own_length(self, recipe: Recipe) -> int | None:
        """The tokens of a text that sentence-transformers would read, as far as the model has positions."""
        stated = recipe.max_seq_length or self._tokenizer_config.get("model_max_length")
        return min((int(one) for one in (stated, self._positions) if one and one < _NO_LIMIT), default=None)

    def passage(self, text: str, role: Role) -> Passage:
        return text_passage(self.tokenizer, self._cased(self.recipe.prompt(role) + text))

    def _cased(self, text: str) -> str:
        return text.lower() if self.recipe.lower_case else text

    def draft(self, columns: Columns, row: Row) -> Draft:
        for key, name in zip(("query", "positive", "negative"), self._fields, strict=True):
            if name and name not in columns:
                raise unknown_columns(columns, f"{name!r}, which trainer.{key}_field names", "format_fields")
        free = {name: value for name, value in columns.items() if name not in self._fields}
        query, positive = self._fields[0] or find(free, QUERY), self._fields[1] or find(free, POSITIVE)
        if not query or not positive:
            needs = "query and positive (or anchor, question; pos, answer, document), and perhaps negative"
            raise unknown_columns(columns, needs, "format_fields")
        used = [query, *_check_matching(columns, query)]
        numbered = [name for name in columns if positive == "positive_1" and re.fullmatch(r"positive_\d+", name)]
        goods = _texts(columns, numbered or [positive])
        if not goods:
            raise ValueError(f"{positive!r} is empty")
        others = self._negative_columns(free)
        bads = [text for text in _texts(columns, others) if text not in goods]
        if (most := self.trainer.max_negatives) is not None and len(bads) > most:
            warn_once(f"Some rows have more hard negatives than trainer.max_negatives: only the first {most} are used.")
            bads = bads[:most]
        if not bads and self.trainer.loss_type == "triplet":
            raise ValueError("it has no negative, which the triplet loss needs")
        passages = [self.passage(as_text(filled(columns, query), query), "query")]
        passages += [self.passage(text, "document") for text in (*goods, *bads)]
        return Draft(passages, notes={"negatives": len(bads)}, used=[*used, positive, *numbered, *others])

    def _negative_columns(self, free: Columns) -> list[str]:
        if name := self._fields[2]:
            return [name]
        # Whatever the order of the columns, with the ones that are called hard first.
        found = (match for name in free if (match := _NEGATIVE.fullmatch(name)))
        return [match[0] for match in sorted(found, key=lambda match: (int(match[1] or 0), match[0]))]

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        cut = [self._with_text(Example(), one) for one in tokens]
        query, *documents = (one.first for one in cut)
        if not all(map(len, tokens)):
            return []
        goods = len(documents) - draft.notes["negatives"]
        widths = {"query": len(query), "document": max(map(len, documents))}
        draft.notes = {**draft.notes, **{side: round_up(width, _WIDTH_STEP) for side, width in widths.items()}}
        truncated = any(one.truncated for one in cut)
        return [_example(query, [good, *documents[goods:]], truncated) for good in documents[:goods]]

    def cause(self, draft: Draft, tokens: list[np.ndarray]) -> str:
        if not all(map(len, tokens)):
            return self.dropped_because
        if self.max_length < min(self.limits.max_length, self._positions or _NO_LIMIT):
            return f"they don't fit in the model's max_seq_length, {self.max_length} tokens; set trainer.max_length"
        return super().cause(draft, tokens)

    def survey(self, notes: Mapping[str, set[Any]]) -> None:
        if "negatives" in notes:
            self.negatives, self._widest = max(notes["negatives"]), {side: max(notes[side]) for side in self._widest}
        recipe, negatives = self.recipe, f"up to {self.negatives}" if self.negatives else "none"
        self.findings = [
            f"embeddings: {' and '.join(recipe.pooling)} pooling of up to {self.max_length} tokens, compared by "
            f"{'cosine' if recipe.cosine else 'dot product'}; hard negatives in a row: {negatives}"
        ]

    def measure(self, lengths: np.ndarray) -> np.ndarray:
        return lengths.max(axis=1)

    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        slots = 1 + self.negatives
        queries = [row[0].first if row else NO_TOKENS for row in rows]
        documents = [
            one for row in rows for one in [*(documents_of(row[0]) if row else ()), *[NO_TOKENS] * slots][:slots]
        ]
        asked = self.side(queries, min(width, self._widest["query"]), "query")
        offered = self.side(documents, min(width, self._widest["document"]), "document")
        return {
            **{f"query_{name}": array for name, array in asked.items()},
            **{name: array.reshape(len(rows), slots, -1) for name, array in offered.items()},
            "valid": validity(rows),
        }

    def side(self, texts: Sequence[np.ndarray], width: int, role: Role) -> Batch:
        """`pooled` marks the tokens that make up a text's vector, and `keys` tell equal texts in any process."""
        mask = pad([np.ones_like(tokens) for tokens in texts], width, 0)
        return {
            "input_ids": pad([ids_of(tokens) for tokens in texts], width, self.tokenizer.pad_id),
            "attention_mask": mask,
            "pooled": mask * (np.arange(width) >= self._unpooled(role)),
            "keys": np.array([np.frombuffer(hashlib.sha256(one.tobytes()).digest()[:8], np.int32) for one in texts]),
        }

    def _unpooled(self, role: Role) -> int:
        if self.recipe.include_prompt or not (prompt := self.recipe.prompt(role)):
            return 0
        return len(self.tokenizer.encode(self._cased(prompt))) - bool(self.tokenizer.affixes[1])


def _example(query: np.ndarray, documents: list[np.ndarray], truncated: bool) -> Example:
    longest = max(documents, key=len)
    return Example(
        query, longest, media=[b"" if one is longest else one.tobytes() for one in documents], truncated=truncated
    )


def documents_of(example: Example) -> list[np.ndarray]:
    """The positive, then the negatives. The longest is `second`, which sizes a batch, and `media` has a gap for it."""
    return [np.frombuffer(data, np.uint32) if data else example.second for data in example.media]


def _check_matching(columns: Columns, query: str) -> list[str]:
    """Graded pairs, as of NLI or STS, hold mismatches, which would be learnt as matches. Gives the grade's column."""
    name = find(columns, _GRADES if query in _FIRSTS else _GRADES[:1])
    if not name or is_blank(grade := columns[name]):
        return []
    if str(grade).strip().lower() in ("1", "1.0", "true"):
        return [name]
    if query in _FIRSTS or re.fullmatch(r"false|-?[\d.]+", str(grade).strip().lower()):
        raise ValueError(
            f"its {name} is {str(grade)[:40]}, but every row must be a match, and graded pairs aren't supported; keep "
            f"only the matches, and leave the column out with format_fields: {{{name}: unused}}"
        )
    return []


def _texts(columns: Columns, names: Sequence[str]) -> list[str]:
    """Those of some cells, each once. A cell holds a text, a passage with a title, or a list of either."""
    texts = []
    for name in names:
        value = _listed(columns[name], name)
        for one in value if isinstance(value, list | tuple) else [value]:
            if isinstance(one, int | float) and one is not value:
                raise ValueError(f"{name!r} must hold texts, not numbers or ids such as {describe(one)}")
            if not is_blank(one):
                title = one.get("title") if isinstance(one, dict) else None
                texts.append(("" if is_blank(title) else f"{title} ") + as_text(one, name))
    return [text for text in dict.fromkeys(texts) if not is_blank(text)]


def _listed(value: Any, name: str) -> Any:
    """A table's cell holds a list as JSON, or as Python or NumPy prints one. Any other text is itself."""
    if not isinstance(value, str):
        return structured(value, name)
    if re.match(r"""\s*\[\s*["'{\]]""", value):
        with suppress(ValueError):
            return structured(value, name)
        if _PRINTED_LIST.fullmatch(value):
            with suppress(ValueError, SyntaxError):
                return list(map(ast.literal_eval, re.findall(_QUOTED, value)))
    return value
