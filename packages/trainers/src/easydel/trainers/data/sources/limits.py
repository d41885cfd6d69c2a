"""How much a data file may hold, so that a small one can't take all memory or time."""

from pathlib import Path

MAX_ROW_CHARACTERS = 8 * 2**20
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters; split it into several"
MAX_ARROW_ROW_BYTES = 128 * 2**20
LOOK_AHEAD_BYTES = 64 * 2**20  # A columnar file of up to this size is measured whole before its first row is given.

# Text compresses about 5 to 1, and chats that repeat a long system prompt about 50 to 1.
_FREE_BYTES, _RATIO = 256 * 2**20, 200
# A spreadsheet may be saved with all of its 1,048,576 rows.
_FREE_BLANKS, _BLANKS_PER_ROW = 1_200_000, 10


class LimitError(ValueError):
    pass


def check_expansion(path: Path, stored: int, expanded: int) -> None:
    if expanded > _FREE_BYTES + _RATIO * stored:
        raise LimitError(
            f"{path} expands beyond the limit of {_FREE_BYTES >> 20} MiB plus {_RATIO} times its size; if it really "
            "holds that much, save it in smaller files, or with no compression and no dictionary encoding"
        )


def check_arrow_rows(path: Path, rows: int, size: int) -> None:
    if size > max(rows, 1) * MAX_ARROW_ROW_BYTES:
        raise LimitError(f"{path} has a row beyond the limit of {MAX_ARROW_ROW_BYTES >> 20} MiB; split it into several")


def check_blanks(where: object, blank: int, filled: int) -> None:
    if blank > _FREE_BLANKS + _BLANKS_PER_ROW * filled:
        limit = f"{_FREE_BLANKS:,} blank lines or rows, plus {_BLANKS_PER_ROW} for each that is filled"
        raise LimitError(f"{where}: this passes the limit of {limit}; remove them")
