"""Two texts in one row of a classifier, joined and cut as transformers' tokenizers do it."""

from typing import NamedTuple, Self

import numpy as np

from easydel.infra.base_module.text import Tokenizer
from easydel.trainers.data.sources.columns import Columns, is_blank

PAIRS = (
    *((f"{noun}{gap}1", f"{noun}{gap}2") for noun in ("sentence", "text", "question") for gap in ("", "_")),
    *((f"{noun}_a", f"{noun}_b") for noun in ("sentence", "text")),
    ("premise", "hypothesis"),
    *((asked, read) for asked in ("question", "query") for read in ("sentence", "passage", "document")),
)


def pair_columns(columns: Columns) -> tuple[str, str] | None:
    if "text" in columns:  # It may be the user's choice, which no other column may outrank.
        return None if is_blank(columns.get("text_pair")) else ("text", "text_pair")
    return next((names for names in PAIRS if names[0] in columns and names[1] in columns), None)


class PairFrame(NamedTuple):
    """The ids that a tokenizer puts around two texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    shared: int | None  # how many of `between` have the first text's token type; None if all tokens have it

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        sample = tokenizer.backend.encode("a", "b")
        first, second = (len(tokenizer.backend.encode(text, add_special_tokens=False)) for text in "ab")
        start = sample.special_tokens_mask.index(0)
        resume = sample.special_tokens_mask.index(0, start + first)
        shared = sample.type_ids.index(1) - start - first if 1 in sample.type_ids else None
        return cls(sample.ids[:start], sample.ids[start + first : resume], sample.ids[resume + second :], shared)

    def join(self, first: np.ndarray, second: np.ndarray, limit: int) -> tuple[np.ndarray, int | None, bool]:
        """The ids, where the second token type starts, and whether a text was cut. The longer one is cut first."""
        room = max(limit - len(self.before) - len(self.between) - len(self.after), 0)
        if truncated := len(first) + len(second) > room:
            shorter = min(len(first), len(second), room // 2)
            kept = shorter if len(first) <= len(second) else room - shorter
            first, second = first[:kept], second[: room - kept]
        ids = np.array([*self.before, *first, *self.between, *second, *self.after], np.uint32)
        return ids[:limit], None if self.shared is None else len(self.before) + len(first) + self.shared, truncated
