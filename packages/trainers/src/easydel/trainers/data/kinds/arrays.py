"""Lays examples out in a batch's arrays."""

from collections.abc import Sequence

import numpy as np

from easydel.trainers.data.kinds.base import IGNORED, NO_TOKENS, Batch, Example, ids_of, is_target


def round_up(length: int, multiple: int) -> int:
    return -(-int(length) // multiple) * multiple


def pad(sequences: Sequence[np.ndarray], width: int, filler: int, left: bool = False) -> np.ndarray:
    padded = np.full((len(sequences), width), filler, np.int32)
    for row, sequence in zip(padded, sequences, strict=True):
        row[slice(width - len(sequence), None) if left else slice(len(sequence))] = sequence
    return padded


def padded_text(rows: list[list[Example]], width: int, pad_id: int, left: bool = False) -> Batch:
    sequences = [row[0].first if row else NO_TOKENS for row in rows]
    return {
        "input_ids": pad([ids_of(tokens) for tokens in sequences], width, pad_id, left),
        "attention_mask": pad([np.ones_like(tokens) for tokens in sequences], width, 0, left),
    }


def token_rows(rows: Sequence[Sequence[np.ndarray]], width: int, pad_id: int) -> Batch:
    """Lay each row's documents end to end. A document's last position has no target, so none crosses a boundary."""
    input_ids = np.full((len(rows), width), pad_id, np.int32)
    segment_ids, targets = np.zeros_like(input_ids), np.full_like(input_ids, IGNORED)
    for row, documents in enumerate(rows):
        start = 0
        for segment, tokens in enumerate(documents, 1):
            ids, end = ids_of(tokens), start + len(tokens)
            input_ids[row, start:end], segment_ids[row, start:end] = ids, segment
            targets[row, start : end - 1] = np.where(is_target(tokens[1:]), ids[1:], IGNORED)
            start = end
    return {"input_ids": input_ids, "segment_ids": segment_ids, "targets": targets}


def validity(rows: list[list[Example]]) -> np.ndarray:
    return np.array([bool(row) for row in rows], np.float32)
