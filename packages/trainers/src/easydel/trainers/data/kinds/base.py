"""The contract between the pipeline and a kind of batch: rows become examples, and examples become arrays."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from easydel.infra.base_module.text import RULES, Tokenizer
from easydel.infra.elarge_model import Settings
from easydel.infra.factory.hub import Json
from easydel.trainers.data.chat.passages import Passage
from easydel.trainers.data.kinds.markup import Markup
from easydel.trainers.data.sources.columns import IMAGE, Columns
from easydel.trainers.data.sources.readers import Row

# Tokens are uint32, with the top bit set on those that are targets.
TARGET = np.uint32(1 << 31)
IGNORED = -100
NO_TOKENS = np.zeros(0, np.uint32)

Batch = dict[str, Any]


def ids_of(tokens: np.ndarray) -> np.ndarray:
    return (tokens.astype(np.uint32, copy=False) & ~TARGET).view(np.int32)  # A view would split a wider id in two.


def is_target(tokens: np.ndarray) -> np.ndarray:
    return tokens >= TARGET


class Example(NamedTuple):
    first: np.ndarray = NO_TOKENS
    second: np.ndarray = NO_TOKENS  # the rejected side of a pair, a completion, or a decoder's labels
    extra: Mapping[str, Any] = {}  # JSON
    media: Sequence[bytes] = ()  # encoded images or audio
    truncated: bool = False


@dataclass
class Draft:
    """A row that is understood, but not yet tokenized."""

    passages: Sequence[Passage] = ()
    example: Example = field(default_factory=Example)  # what is known without the tokenizer
    notes: Mapping[str, Any] = field(default_factory=dict)  # see `Kind.survey`
    files: Sequence[Path] = ()  # read for this row, so the cache must watch them
    used: Collection[str] | None = None  # the columns that were read, media aside; None: those of its chat or text
    searched: Sequence[str] | None = None  # for control tokens; None: all that those columns say


@dataclass(frozen=True)
class Limits:
    max_length: int
    max_prompt_length: int | None = None
    max_completion_length: int | None = None
    assistant_only_loss: bool = True
    rules: int = RULES
    whole_replies: bool = False  # a score is read at a reply's last token, so none may be cut


@dataclass(eq=False)
class Kind(ABC):
    tokenizer: Tokenizer
    limits: Limits
    hf_config: Json

    packs: ClassVar[bool] = False
    bucketed: ClassVar[bool] = True  # if not, every batch has one width
    keeps_columns: ClassVar[bool] = False  # whether examples carry every column
    dropped_because = "none has a target within {} tokens; raise trainer.max_length, and check that they have replies"
    reads_files = False  # whether rows may name images or audio by relative paths

    def __post_init__(self) -> None:
        self.max_length = self.limits.max_length
        self.packed = False  # whether a row may hold several examples
        self.label_names: list[str] | None = None
        self.problem_type: str | None = None  # of a classifier, as transformers names it
        self.findings: list[str] = []  # of `survey`, as lines of the data's summary
        self.cache_key: Any = None  # JSON: what else decides the examples
        self.recorded: Json = {}  # joins the data's fingerprint

    def configure(self, settings: Settings) -> None:  # noqa: B027
        """Reads whatever the kind needs of the config beyond its limits."""

    @cached_property
    def vocabulary(self) -> int:
        text_config = self.hf_config.get("text_config") or self.hf_config
        return text_config.get("vocab_size") or max(self.tokenizer.backend.get_vocab().values()) + 1

    @cached_property
    def markup(self) -> Markup:
        return Markup(self.tokenizer, allowed=["<image>"] if self.reads_files else [])

    @property
    def media_columns(self) -> Sequence[str]:
        """Where a row's images or audio may be. The first that it fills is read."""
        return IMAGE if self.reads_files else ()

    @abstractmethod
    def draft(self, columns: Columns, row: Row) -> Draft:
        """Understand a row, or raise a ValueError that says what is wrong with it."""

    @abstractmethod
    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        """The examples that a draft's tokenized passages give within the length limits: none if it is dropped."""

    @abstractmethod
    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        """Arrays with a row for each list of examples; an empty list is padding."""

    def cause(self, draft: Draft, tokens: list[np.ndarray]) -> str:
        """Why `fit` cut or dropped a row, with the cure, as it follows "since"."""
        return f"they don't fit in trainer.max_length, {self.max_length} tokens; raise it"

    def all_dropped(self) -> str:
        return self.dropped_because.format(self.max_length)

    def select(self, columns: Columns, content_field: str) -> Columns:
        """The row as if `content_field` had the name that this kind reads text from."""
        return columns | {"text": columns[content_field]}

    def survey(self, notes: Mapping[str, set[Any]]) -> None:  # noqa: B027
        """Learn from the whole data: every value that the kept drafts' notes took (a stream has none)."""

    def measure(self, lengths: np.ndarray) -> np.ndarray:
        """The width that each example needs, from the lengths [examples, 2] of its two sequences."""
        return lengths.max(axis=1)

    def couple(self, rows: list[list[int]]) -> list[list[int]]:
        """Relate the rows (of example numbers) of a global micro-batch, before each process takes its share."""
        return rows
