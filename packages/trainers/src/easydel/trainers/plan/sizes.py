"""Amounts of memory, as people write them."""

import re

_UNITS = {"": 10**9, "mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([mgt]i?)b?)?", text.strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"--memory takes a size such as 80GB, 24GiB or 512MB, not {text!r}.")
    return round(float(match[1]) * _UNITS[f"{match[2]}b" if match[2] else ""])


def size_text(count: int) -> str:
    unit, scale = next((pair for pair in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if count >= pair[1]), ("kB", 1e3))
    return f"{count / scale:.1f} {unit}"
