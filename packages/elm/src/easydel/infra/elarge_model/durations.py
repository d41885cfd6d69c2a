"""A length of time, as a config writes it."""

import re

_UNITS = {
    "d": (86400, "d|days?"),
    "h": (3600, "h|hrs?|hours?"),
    "m": (60, "m|mins?|minutes?"),
    "s": (1, "s|secs?|seconds?"),
}
_NUMBER = r"\d+(?:\.\d+)?"
_WORDS = re.compile("".join(rf"(?:(?P<{unit}>{_NUMBER})(?:{names}))?" for unit, (_, names) in _UNITS.items()))
_CLOCK = re.compile(r"(?:(?P<d>\d+)-)?(?P<h>\d+):(?P<m>[0-5]\d):(?P<s>[0-5]\d)")  # as Slurm writes it
_SECONDS = re.compile(f"(?P<s>{_NUMBER})")


def seconds_of(duration: float | str) -> float:
    """From seconds, or text such as `2h30m`, `50min` or `02:30:00`. Other text gives 0."""
    if not isinstance(duration, str):
        return duration
    text = re.sub(r"(?<=[a-z])\s+|\s+(?=[a-z])", "", duration.strip().lower())
    found = _WORDS.fullmatch(text) or _CLOCK.fullmatch(text) or _SECONDS.fullmatch(text)
    return sum(float(count) * _UNITS[unit][0] for unit, count in found.groupdict("0").items()) if found else 0
