"""Takes a source's rows through a kind and the tokenizer."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from easydel.infra.base_module.text import Tokenizer
from easydel.trainers.data.batching.remarks import Remark
from easydel.trainers.data.batching.review import review
from easydel.trainers.data.chat.llama_factory import with_sides, with_usual_parts
from easydel.trainers.data.chat.messages import holds_messages
from easydel.trainers.data.chat.passages import Passage
from easydel.trainers.data.kinds.base import TARGET, Draft, Example, Kind, ids_of
from easydel.trainers.data.kinds.usage import check_media
from easydel.trainers.data.sources.columns import columns_of, is_blank, unknown_columns
from easydel.trainers.data.sources.limits import MAX_ROW_CHARACTERS, TOO_LONG
from easydel.trainers.data.sources.readers import Row
from easydel.trainers.data.sources.source import Source

# What is tokenized at once: enough to keep the tokenizer's threads busy, little enough to bound memory.
_CHUNK_ROWS, _CHUNK_CHARACTERS = 256, 2**19


class Outcome(NamedTuple):
    """What became of a row. `problem` says why a broken one was skipped."""

    where: str
    draft: Draft
    examples: list[Example]
    problem: str | None = None
    tokens: Sequence[np.ndarray] = ()  # of each passage, before any cut
    key: int = 0  # from what the row says
    remarks: Sequence[Remark] = ()


def convert(kind: Kind, source: Source, rows: Iterable[Row], skip_broken: bool) -> Iterator[Outcome]:
    """One outcome for each row, in order. A chunk is tokenized, outside the GIL, while the next is rendered."""
    with ThreadPoolExecutor(1) as pool:
        earlier: Iterable[Outcome] = ()
        for chunk in _chunks(_draft(kind, source, row, skip_broken) for row in rows):
            passages = [passage for outcome in chunk for passage in outcome.draft.passages]
            pending = pool.submit(_encode, kind.tokenizer, passages)
            yield from earlier
            earlier = _finish(kind, chunk, pending)
        yield from earlier


def _draft(kind: Kind, source: Source, row: Row, skip_broken: bool) -> Outcome:
    """An outcome that still lacks its examples."""
    try:
        usual = row._replace(values=with_usual_parts(row.values)) if kind.limits.rules > 2 else row
        columns = columns_of(usual.values, source.renames)
        whole = columns = with_sides(columns) if kind.limits.rules > 2 else columns
        if name := source.content_field:
            if name not in columns:
                raise unknown_columns(columns, f"{name!r}, which content_field names")
            columns = kind.select(columns | {name: ""} if is_blank(columns[name]) else columns, name)
        # A column of plain text that the user chose has no place for media.
        if kind.limits.rules > 1 and (not name or holds_messages(whole[name])):
            check_media(whole, kind.media_columns)
        draft = kind.draft(columns, row)
        for passage in draft.passages:
            if len(passage.text) > MAX_ROW_CHARACTERS:
                raise ValueError(TOO_LONG)
            passage.text.encode()
        key, remarks = review(kind, source, usual, columns, draft)
        return Outcome(row.where, draft, [], key=key, remarks=remarks)
    except UnicodeEncodeError as error:
        return broken(row, f"the text holds half of a surrogate pair, {error.object[error.start]!r}", skip_broken)
    except (ValueError, RecursionError) as error:
        return broken(row, str(error), skip_broken)


def broken(row: Row, problem: str, skip_broken: bool) -> Outcome:
    if not skip_broken:
        raise ValueError(f"{row.where}: {problem} (mixture.skip_broken_rows: true skips such rows)") from None
    return Outcome(row.where, Draft(), [], f"{row.where}: {problem}")


def _chunks(outcomes: Iterable[Outcome]) -> Iterator[list[Outcome]]:
    chunk, size = [], 0
    for outcome in outcomes:
        chunk.append(outcome)
        draft = outcome.draft
        size += sum(len(passage.text) for passage in draft.passages) + sum(map(len, draft.example.media))
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _encode(tokenizer: Tokenizer, passages: list[Passage]) -> list[Any]:
    if not passages:
        return []
    return tokenizer.backend.encode_batch([passage.text for passage in passages], add_special_tokens=False)


def _finish(kind: Kind, chunk: list[Outcome], pending: Future[list[Any]]) -> Iterator[Outcome]:
    encodings = iter(pending.result())
    for outcome in chunk:
        if outcome.problem:
            yield outcome
            continue
        draft, remarks = outcome.draft, list(outcome.remarks)
        tokens = [_tokens(passage, next(encodings)) for passage in draft.passages]
        # JAX would read some other row of the embedding, without a word.
        if tokens and (highest := max(ids_of(one).max(initial=0) for one in tokens)) >= kind.vocabulary:
            raise ValueError(f"the tokenizer gives the id {highest}, but the model's vocab_size is {kind.vocabulary}")
        examples = kind.fit(draft, tokens)
        if not examples or any(example.truncated for example in examples):
            longest = max(map(len, tokens), default=len(draft.example.first))
            remarks.append(Remark("truncated" if examples else "dropped", kind.cause(draft, tokens), longest))
        yield outcome._replace(examples=examples, tokens=tokens, remarks=remarks)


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
