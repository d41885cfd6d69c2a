"""The one way to the terminal, so that text from a user's file can't act as a command to it."""

import re
import sys
from typing import TextIO

# Control characters but for the tab and the line feed; those that reorder a line; and halves of surrogate pairs.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with each character that a terminal would act on spelt as in Python, such as `\\x1b`."""
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def say(text: object = "", *, end: str = "\n", file: TextIO | None = None) -> None:
    print(printable(str(text)), end=end, file=file or sys.stdout, flush=True)
