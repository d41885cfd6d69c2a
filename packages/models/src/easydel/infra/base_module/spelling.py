"""Finds the keys of a config that are slips for others.

Real configs hold many keys that nothing reads, so only a key that is very near a known one counts.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

# Models name many tokens, and the names differ by a letter.
_OF_A_TOKEN = re.compile(r"(?!eso|bso|pda).*_token_(ids?|index)")


def slips(values: Mapping[str, Any], known: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each unknown key that is probably meant as a known one, with that one."""
    for key in map(str, values):
        if key in known or key.startswith("_") or _OF_A_TOKEN.fullmatch(key):
            continue
        plain = key.lower().replace("-", "_")
        distance, near = min((_distance(plain, other), other) for other in known)
        if distance <= (4 if len(near) > 15 and near not in values else 2):
            yield key, near
        elif longer := [other for other in sorted(known) if other not in values and _shortens(plain, other)]:
            yield key, longer[0]


def _distance(one: str, other: str) -> int:
    """The letters that only one of the two has; a wrong letter is two."""
    if abs(len(one) - len(other)) > 4:
        return len(one) + len(other)
    shared = sum(block.size for block in SequenceMatcher(None, one, other).get_matching_blocks())
    return len(one) + len(other) - 2 * shared


def _shortens(key: str, other: str) -> bool:
    """As num_layers does num_hidden_layers."""
    words, others = key.split("_"), other.split("_")
    return len(others) > len(words) > 1 and (words[0], words[-1]) == (others[0], others[-1]) and {*words} < {*others}
