"""Warnings about data, which would otherwise come once for each row."""

import logging
from functools import cache


@cache
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
