"""The contract between the pipeline and a kind of batch: rows become examples, and examples become arrays."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from easydel.trainers.data.readers import Row
from easydel.trainers.data.shapes import Columns, columns_of, is_blank, unknown_columns
from easydel.trainers.data.sources import Source
from easydel.trainers.data.template import Span
from easydel.trainers.data.text_files import MAX_ROW_CHARACTERS, TOO_LONG
from easydel.trainers.data.tokenizer import Tokenizer

# Tokens are uint32, with the top bit set on those that are targets.
TARGET = np.uint32(1 << 31)
IGNORED = -100
NO_TOKENS = np.zeros(0, np.uint32)

Batch = dict[str, Any]

# What is tokenized at once: enough to keep the tokenizer's threads busy, little enough to bound memory.
_CHUNK_ROWS, _CHUNK_CHARACTERS = 256, 2**19


def ids_of(tokens: np.ndarray) -> np.ndarray:
    return (tokens & ~TARGET).view(np.int32)


def is_target(tokens: np.ndarray) -> np.ndarray:
    return tokens >= TARGET


class Passage(NamedTuple):
    """Text to tokenize, with ids to put around it. The tokens that touch `spans` are targets; with None, all are."""

    text: str
    spans: Sequence[Span] | None = ()
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()  # targets, if anything is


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


@dataclass(frozen=True)
class Limits:
    max_length: int
    max_prompt_length: int | None = None
    max_completion_length: int | None = None
    assistant_only_loss: bool = True


class Kind(ABC):
    packs: ClassVar[bool] = False
    bucketed: ClassVar[bool] = True  # if not, every batch has one width
    streams: ClassVar[bool] = True
    reads_files = False  # whether rows may name images or audio by relative paths

    def __init__(self, tokenizer: Tokenizer, limits: Limits, hf_config: Mapping[str, Any]):
        self.tokenizer, self.limits, self.hf_config = tokenizer, limits, hf_config
        self.max_length = limits.max_length
        self.label_names: list[str] | None = None

    @cached_property
    def vocabulary(self) -> int:
        text_config = self.hf_config.get("text_config") or self.hf_config
        return text_config.get("vocab_size") or max(self.tokenizer.backend.get_vocab().values()) + 1

    @abstractmethod
    def draft(self, columns: Columns, row: Row) -> Draft:
        """Understand a row, or raise a ValueError that says what is wrong with it."""

    @abstractmethod
    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        """The examples that a draft's tokenized passages give within the length limits: none if it is dropped."""

    @abstractmethod
    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        """Arrays with a row for each list of examples; an empty list is padding."""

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


class Outcome(NamedTuple):
    """What became of a row. `problem` says why a broken one was skipped."""

    draft: Draft
    examples: list[Example]
    problem: str | None = None


def convert(kind: Kind, source: Source, rows: Iterable[Row], skip_broken: bool) -> Iterator[Outcome]:
    """One outcome for each row, in order. A chunk is tokenized, outside the GIL, while the next is rendered."""
    with ThreadPoolExecutor(1) as pool:
        earlier: Iterable[Outcome] = ()
        for drafts in _chunks(_draft(kind, source, row, skip_broken) for row in rows):
            passages = [passage for draft in drafts if isinstance(draft, Draft) for passage in draft.passages]
            pending = pool.submit(_encode, kind.tokenizer, passages)
            yield from earlier
            earlier = _finish(kind, drafts, pending)
        yield from earlier


def _draft(kind: Kind, source: Source, row: Row, skip_broken: bool) -> Draft | str:
    try:
        columns = columns_of(row.values, source.renames)
        if name := source.content_field:
            if name not in columns:
                raise unknown_columns(columns, f"{name!r}, which content_field names")
            columns = kind.select(columns | {name: ""} if is_blank(columns[name]) else columns, name)
        draft = kind.draft(columns, row)
        for passage in draft.passages:
            if len(passage.text) > MAX_ROW_CHARACTERS:
                raise ValueError(TOO_LONG)
            passage.text.encode()
        return draft
    except UnicodeEncodeError as error:
        problem = f"{row.where}: the text holds half of a surrogate pair, {error.object[error.start]!r}"
    except (ValueError, RecursionError) as error:
        problem = f"{row.where}: {error}"
    if skip_broken:
        return problem
    raise ValueError(f"{problem} (mixture.skip_broken_rows: true skips such rows)")


def _chunks(drafts: Iterable[Draft | str]) -> Iterator[list[Draft | str]]:
    chunk, size = [], 0
    for draft in drafts:
        chunk.append(draft)
        if isinstance(draft, Draft):
            size += sum(len(passage.text) for passage in draft.passages) + sum(map(len, draft.example.media))
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _encode(tokenizer: Tokenizer, passages: list[Passage]) -> list[Any]:
    if not passages:
        return []
    return tokenizer.backend.encode_batch([passage.text for passage in passages], add_special_tokens=False)


def _finish(kind: Kind, drafts: list[Draft | str], pending: Any) -> Iterator[Outcome]:
    encodings = iter(pending.result())
    for draft in drafts:
        if isinstance(draft, str):
            yield Outcome(Draft(), [], draft)
            continue
        tokens = [_tokens(passage, next(encodings)) for passage in draft.passages]
        # JAX would read some other row of the embedding, without a word.
        if tokens and (highest := max(ids_of(one).max(initial=0) for one in tokens)) >= kind.vocabulary:
            raise ValueError(f"the tokenizer gives the id {highest}, but the model's vocab_size is {kind.vocabulary}")
        yield Outcome(draft, kind.fit(draft, tokens))


def _tokens(passage: Passage, encoding: Any) -> np.ndarray:
    ids = encoding.ids
    # Text may already spell out its BOS or EOS.
    before = () if tuple(ids[: len(passage.before)]) == passage.before else passage.before
    after = () if tuple(ids[len(ids) - len(passage.after) :]) == passage.after else passage.after
    tokens = np.array([*before, *ids, *after] if before or after else ids, np.uint32)
    if passage.spans is None:
        tokens |= TARGET
    elif passage.spans:
        body, indices, characters = tokens[len(before) :], range(len(ids)), encoding.token_to_chars
        for start, end in passage.spans:
            first = bisect_right(indices, start, key=lambda index: characters(index)[1])
            last = bisect_left(indices, end, key=lambda index: characters(index)[0])
            body[first:last] |= TARGET
        if after:
            body[len(ids) :] |= TARGET
    return tokens


def pad(sequences: Sequence[np.ndarray], width: int, filler: int, left: bool = False) -> np.ndarray:
    padded = np.full((len(sequences), width), filler, np.int32)
    for row, sequence in zip(padded, sequences, strict=True):
        row[slice(width - len(sequence), None) if left else slice(len(sequence))] = sequence
    return padded


def round_up(length: int, multiple: int) -> int:
    return -(-int(length) // multiple) * multiple
