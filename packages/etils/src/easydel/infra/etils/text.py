"""The one place where bytes become text."""

import logging
import re
from collections.abc import Callable

logger = logging.getLogger(__name__)

# chardet examines all but the last of these, by which it knows that a character may be cut short.
SAMPLE_BYTES = 2**20 + 1
# Among all the code pages that chardet knows, a short sample often looks most like the wrong one.
_CANDIDATES = (
    *("ascii", "utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)
_DATA_CURE = "set `encoding` for this source in mixture.informs, or save it as UTF-8"


def detect_encoding(
    sample: bytes, name: object, cure: str = _DATA_CURE, warn: Callable[[str], object] = logger.warning, line: int = 1
) -> str:
    """The codec for the file `name`, from `SAMPLE_BYTES` that start in `line`. Any but UTF-8 is warned of.

    Raises:
        ValueError: the bytes are not text.
    """
    import chardet

    encoding = chardet.detect(
        sample, max_bytes=SAMPLE_BYTES - 1, include_encodings=_CANDIDATES, compat_names=False, no_match_encoding=None
    )["encoding"]
    if encoding is None:
        raise ValueError(f"{name} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252; if it is text, {cure}")
    # chardet calls ASCII with a form feed or an ESC in it Windows-1252.
    if encoding in ("ascii", "utf-8", "utf-8-sig") or (encoding == "cp1252" and sample.isascii()):
        return "utf-8-sig"
    lines = re.split(r"\r\n?|\n", sample.decode(encoding, "replace"))
    index = next((index for index, text in enumerate(lines) if not text.isascii()), 0)
    start = max(next((at for at, letter in enumerate(lines[index]) if not letter.isascii()), 0) - 40, 0)
    excerpt = lines[index][start : start + 80]
    warn(f"{name} is read as {encoding}, in which line {line + index} has {excerpt!r}. If that is wrong, {cure}.")
    return encoding
