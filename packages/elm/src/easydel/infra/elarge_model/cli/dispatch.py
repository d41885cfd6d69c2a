"""Finds a command, among ours and through entry points, and runs it."""

import atexit
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Sequence
from importlib import metadata

from easydel.infra.etils.terminal import say, say_traceback

from ..problems import did_you_mean
from .commands import BUILT_IN, USER_ERRORS, Command, complain

# These names are ours for good. Any that we add gives way to a plug-in's.
_RELEASED = ("validate", "show", "schema", "doctor", "data", "plan", "train", "eval", "run", "generate", "export")
_OUR_MODULES = ("easydel.infra.", "easydel.trainers.", "easydel.inference.")
# The commands of our other packages.
_ELSEWHERE = {
    "data": ("easydel-trainers", "show rendered examples and their targets"),
    "plan": ("easydel-trainers", "estimate parameters, memory and FLOPs"),
    "train": ("easydel-trainers", "train, or resume"),
    "eval": ("easydel-trainers", "score a model on held-out rows, a file or lm-eval's tasks"),
    "predict": ("easydel-trainers", "write a model's prediction for each row of a file"),
    "compare": ("easydel-trainers", "set runs side by side"),
    "run": ("easydel-trainers", "carry out a config's actions"),
    "generate": ("easydel-trainers", "stream a model's reply"),
    "export": ("easydel-trainers", "write a checkpoint as a Hugging Face folder, an adapter or GGUF"),
    "push": ("easydel-trainers", "upload a model to the Hugging Face Hub"),
    "chat": ("easydel-inference", "talk with a model"),
    "serve": ("easydel-inference", "serve a model through OpenAI's API"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. A user's mistake prints no traceback unless `EASYDEL_DEBUG=1`."""
    name, *arguments = list(sys.argv[1:] if argv is None else argv) or [""]
    logger, handler = logging.getLogger("easydel"), _Notices()
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # libraries give the root logger a handler, which would print each notice again
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = say_traceback
    interrupted = threading.Event()
    if argv is None:  # It is registered before those of a command's libraries, so that it runs after them.
        atexit.register(_leave_at_once, interrupted)
    try:
        return _find_command(name)(arguments) or 0
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except USER_ERRORS as error:
        if os.environ.get("EASYDEL_DEBUG", "0") not in ("", "0"):
            raise
        complain(error)
        return 1
    except KeyboardInterrupt:
        interrupted.set()
        return 130
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


def _leave_at_once(interrupted: threading.Event) -> None:
    """XLA goes on with a compilation that was interrupted, and crashes if the process is taken apart around it."""
    if interrupted.is_set():
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(130)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        with contextlib.suppress(OSError):  # A run outlives its terminal.
            say(label + self.format(record), file=sys.stderr)


def _find_command(name: str) -> Command:
    if name in BUILT_IN and name in _RELEASED:
        return BUILT_IN[name]
    installed = metadata.entry_points(group="easydel.commands")
    if points := installed.select(name=name):
        return max(points, key=lambda point: point.module.startswith(_OUR_MODULES) == (name in _RELEASED)).load()
    if name in BUILT_IN:
        return BUILT_IN[name]
    if name in _ELSEWHERE:
        raise ImportError(f"`easydel {name}` comes with the {_ELSEWHERE[name][0]} package, which is not installed")
    if name == "--version":
        return lambda _: say(f"easydel-elm {metadata.version('easydel-elm')}")
    summaries = {name: command.__doc__ for name, command in BUILT_IN.items()}
    for other, (package, summary) in _ELSEWHERE.items():
        summaries[other] = summary if other in installed.names else f"{summary} (needs {package})"
    for point in installed:
        if point.name not in summaries or not (point.name in _RELEASED or point.module.startswith(_OUR_MODULES)):
            summaries[point.name] = f"from {point.module}"
    if name not in ("", "-h", "--help", "help"):
        raise ValueError(f"unknown command {name!r}{did_you_mean(name, summaries) or '; see `easydel --help`'}")
    lines = "".join(f"\n  {other:<10} {summary}" for other, summary in summaries.items())
    return lambda _: say(f"usage: easydel COMMAND [--help] ...\n\ncommands:{lines}")
