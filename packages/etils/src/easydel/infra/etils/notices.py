"""Messages that would otherwise come once for each row of data, or each time a source is opened."""

import logging
from functools import cache


@cache
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


@cache
def note_once(message: str) -> None:
    logging.getLogger(__name__).info(message)
