"""The one way to the terminal, so that text from a user's file can't act as a command to it."""

import argparse
import logging
import re
import sys
import traceback
from types import TracebackType
from typing import NoReturn, TextIO

# Control characters but for the tab and the line feed; those that reorder a line; and halves of surrogate pairs.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with each character that a terminal would act on spelt as in Python, such as `\\x1b`."""
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def say(text: object = "", *, end: str = "\n", file: TextIO | None = None) -> None:
    print(printable(str(text)), end=end, file=file or sys.stdout, flush=True)


def say_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """For `sys.excepthook`."""
    say("".join(traceback.format_exception(kind, error, trace)), end="", file=sys.stderr)


class Parser(argparse.ArgumentParser):
    """argparse quotes the arguments that it doesn't recognise as they are."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


class _Escaper(logging.Handler):
    """Changes each record on its way up to a program's own handlers. A filter would miss those of child loggers."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if (message := printable(written := record.getMessage())) != written:
                record.msg, record.args = message, ()
        except Exception:  # As in logging's own handlers, a bad format doesn't stop the program.
            self.handleError(record)
        # Python's last resort serves only where it finds no handler, and it has found this one.
        if logging.lastResort and record.levelno >= logging.lastResort.level and self._is_alone(record):
            logging.lastResort.handle(record)

    def _is_alone(self, record: logging.LogRecord) -> bool:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger and set(logger.handlers) <= {self}:
            logger = logger.parent if logger.propagate else None
        return logger is None


logging.getLogger("easydel").addHandler(_Escaper())
