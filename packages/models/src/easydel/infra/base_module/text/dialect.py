"""Jinja as transformers speaks it. This file is the program that `sandbox` starts, so it imports nothing of ours."""

import faulthandler
import json
import pickle
import re
import signal
import sys
from datetime import date
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import MAX_RANGE, ImmutableSandboxedEnvironment

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_DICT_ATTRIBUTES = frozenset(dir(dict))


class _LimitError(Exception):
    pass


class _Namespace(jinja2.utils.Namespace):
    """Jinja's namespace answers for any attribute, so a template must not plant Python's special names in one."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a template may not set {name!r}")
        super().__setitem__(name, value)


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja reaches `message.role` only by way of an AttributeError, which is slow."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _range(*args: int) -> range:
    if (numbers := range(*args))[MAX_RANGE:]:
        raise _LimitError(f"{MAX_RANGE:,} numbers in a range")
    return numbers


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@jinja2.pass_context
def _generation(context: jinja2.runtime.Context, text: str) -> str:
    return text.join(context["_around_generation"])


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters.update(tojson=_tojson, generation=_generation)
    environment.globals.update(
        raise_exception=_refuse, namespace=_Namespace, range=_range, dict=lambda *args, **kwargs: dict(*args, **kwargs)
    )
    source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endfilter" if tag[2] else "filter generation") + tag[3], source)
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # Every rendering copies them, which is slow for Jinja's ChainMap.
    return template


def _render(source: str, variables: dict[str, Any] | None, day: str | None) -> str:
    template = _compile(source)
    if variables is None:
        return ""
    return template.render(
        {"strftime_now": lambda format: (date.fromisoformat(day) if day else date.today()).strftime(format)} | variables
    )


def _answer(source: str, variables: Any, day: str | None, memory: int, characters: int) -> bytes:
    """A letter, then the text: T for what was rendered, L for a limit, S for bad syntax, R for a refusal."""
    try:
        if len(text := _render(source, variables, day)) > characters:
            raise _LimitError(f"{characters:,} characters of text")
        return b"T" + text.encode(errors="surrogatepass")
    except (MemoryError, OverflowError):  # The second is a size that not even an index can hold.
        problem = f"L{memory // 2**20} MB of memory"
    except RecursionError:
        problem = f"L{sys.getrecursionlimit():,} nested calls"
    except _LimitError as error:
        problem = f"L{error}"
    except jinja2.TemplateSyntaxError as error:
        problem = f"Son line {error.lineno}: {error.message}"
    except Exception as error:  # A template is a program, and may fail in any way.
        problem = f"R{error}"
    return problem[:1000].encode(errors="replace")


def _set_up(memory: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    # A scheduler signals every process of a job, and the run may render until it has saved. We end with our input.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU):
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    if sys.platform == "linux":
        limits = [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit != resource.RLIM_INFINITY]
        resource.setrlimit(resource.RLIMIT_AS, (min([memory, *limits]),) * 2)


def _end_after(seconds: int) -> None:
    """Even in the middle of one long operation. 0 is never."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def _serve(memory: int, characters: int) -> None:
    _set_up(memory)
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    while (size := int.from_bytes(requests.read(8))) and len(request := requests.read(size)) == size:
        source, renderings, day, seconds = pickle.loads(request)
        _end_after(seconds)
        for variables in renderings:
            answer = _answer(source, variables, day, memory, characters)
            answers.write(len(answer).to_bytes(8) + answer)
        answers.flush()
        _end_after(0)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
