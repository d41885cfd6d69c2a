"""The entries of `actions`: a name, or a mapping of one name to what it takes."""

from collections.abc import Iterator
from typing import Any

from easydel.infra.etils.choices import fold

from ..compat import upstream
from ..problems import Findings, KeyPath, Problem
from .checking import check
from .choices import Choices
from .keys import Kind
from .sections import EvalAction
from .settings import Settings
from .tidying import tidy

_NAMES = ("validate", "train", "eval", "export", "serve", "print", "to_json", "to_yaml")
_ACTIONS = Choices({name: name for name in _NAMES} | upstream.ACTIONS)


def tidy_actions(settings: Settings, found: Findings) -> Iterator[tuple[str, object]]:
    """Leaves each under our name for it: bare, `{"to_json": PATH}`, `{"to_yaml": PATH}` or `{"eval": OPTIONS}`."""
    actions: list[str | dict[str, Any]] = []
    for index, action in enumerate(settings.actions):
        path = ("actions", index)
        if isinstance(action, dict) and len(action) != 1:
            found.error(path, "expected one action; indent its options under it")
            continue
        ((written, options),) = action.items() if isinstance(action, dict) else [(action, None)]
        if not (name := _ACTIONS.meanings.get(fold(written))):
            found.error(path, _ACTIONS.complaint(fold(written), path))
        elif "serve" in actions and name in ("validate", "train", "export", "serve"):
            found.error(path, "would never run: serve goes on until it is stopped, so it must come last")
        elif "serve" in actions:
            found.no_effect.append((*path, written))
        elif name == "eval" and options:
            actions.append({name: _lm_eval(options, (*path, written), found)})
        elif name in ("to_json", "to_yaml"):
            file = options.get("path") if isinstance(options, dict) else options
            if isinstance(file, str) and file:
                actions.append({name: file})
            else:
                found.caution(path, f"is left out, since it names no file; write {name}: FILE")
        elif options and name != "print":
            found.error(path, f"{name} takes {'a mapping of' if name == 'serve' else 'no'} options")
        else:
            actions.append(name)
    yield "actions", actions


def _lm_eval(options: Any, path: KeyPath, found: Findings) -> Any:
    """Wrong options stay as they are written, so that they are found again."""
    own = Findings()
    given = tidy(options if isinstance(options, dict) else {"tasks": options}, Kind(EvalAction))
    action = check(EvalAction, given, own)
    if own.sound("tasks") and not action.tasks:
        own.error("tasks", "is empty")
    found.no_effect += [(*path, *problem.path) for problem in own.unknown]
    found.deferred += [Problem((*path, *problem.path), problem.message) for problem in own.errors]
    return options if own.errors else action.to_dict()
