"""Runs templates in a child process, whose time and memory the operating system limits.

Jinja's own sandbox keeps a template from Python's insides, but not from `"x" * 10**10` or a hundred things like it.
"""

import atexit
import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# For one chat. The text may be twice as long as the longest row of data.
MAX_SECONDS, MAX_MEMORY, MAX_CHARACTERS = 4, 512 * 2**20, 16 * 2**20
_MESSAGES_A_SECOND = 20  # Long chats get more time: Gemma 4's template looks back over all messages for each one.


class TemplateLimitError(OSError):
    """Not a ValueError, which would make it a broken row: skipping those would meet the limit once for every row."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Arrays and other libraries' objects become plain data, so the child needs none of those libraries."""
        if isinstance(value, type) or type(value).__module__ in ("builtins", "datetime", "decimal"):
            return NotImplemented
        plain = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(plain, Mapping):
            return dict, (dict(plain),)
        kind = next((kind for kind in (bool, int, float, list, tuple) if isinstance(plain, kind)), str)
        return kind, (str.__str__(plain) if isinstance(plain, str) else kind(plain),)


class _Child:
    """One for all templates and threads, started when first needed."""

    def __init__(self) -> None:
        self.forget()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self.forget)
        atexit.register(self.stop)

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def ask(self, request: bytes, count: int) -> list[bytes]:
        """`count` answers, or none if the time ran out."""
        with self._lock:
            if not self._process or self._process.poll() is not None:
                self.stop()
                program = [sys.executable, "-P", str(Path(__file__).with_name("dialect.py"))]
                self._process = subprocess.Popen(
                    [*program, str(MAX_MEMORY), str(MAX_CHARACTERS)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,
                )
            try:
                return self._exchange(self._process, request, count)
            except BaseException:  # After an interrupt, this answer would be taken for the next request's.
                self.stop()
                raise

    @staticmethod
    def _exchange(process: Any, request: bytes, count: int) -> list[bytes]:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(len(request).to_bytes(8) + request)
            process.stdin.flush()
        answers = []
        while (size := int.from_bytes(process.stdout.read(8))) and len(answer := process.stdout.read(size)) == size:
            answers.append(answer)
            if len(answers) == count:
                return answers
        if (status := process.wait()) == (1 if sys.platform == "win32" else -signal.SIGPROF):
            return []
        raise ChildProcessError(
            f"the process that runs the chat template ended with status {status}; if that happens again, set "
            "model.chat_template to another template"
        )


_child = _Child()


def run(source: str, renderings: Sequence[Mapping[str, Any] | None], date: str | None = None) -> list[str]:
    """The template's text for each set of variables; for None, it is only compiled.

    Several go in one request since a turn of the child costs more than a short chat does. If the template refuses the
    first, that is an error; any other is then empty.
    """
    seconds = max(MAX_SECONDS, len(renderings[0]["messages"]) // _MESSAGES_A_SECOND if renderings[0] else 0)
    _Pickler(request := io.BytesIO()).dump((source, renderings, date, seconds))
    if request.tell() > MAX_MEMORY // 8:
        raise ValueError("the chat is too long to render; split it into several")
    texts: list[str] = []
    for answer in _child.ask(request.getvalue(), len(renderings)) or [b"L%d seconds of processor time" % seconds]:
        kind, text = answer[:1], answer[1:].decode(errors="surrogatepass")
        if kind == b"S":
            raise ValueError(f"the chat template has a syntax error {text}")
        if kind == b"R" and not texts:
            raise ValueError(f"the chat template refuses this chat: {text}")
        if kind == b"L" and request.tell() - len(source.encode(errors="replace")) > MAX_CHARACTERS // 2:
            raise ValueError(f"the chat is too long to render within the limit of {text}; split it into several")
        if kind == b"L":
            raise TemplateLimitError(
                f"the chat template goes past the limit of {text} for one chat; set model.chat_template to another one"
            )
        texts.append(text if kind == b"T" else "")
    return texts
