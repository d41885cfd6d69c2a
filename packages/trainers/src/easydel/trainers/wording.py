"""Parts of messages."""

from collections.abc import Sequence


def shortened(items: Sequence[str], most: int = 4, separator: str = ", ") -> str:
    """The first few, and how many are left out."""
    more = f"{separator.strip(', ')} and {len(items) - most} more"
    return separator.join(items[:most]) + more * (len(items) > most)
