"""One pass that finds every problem in a config, and gives the config that the rest of the stack reads."""

import logging
import os
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

from easydel.infra.factory import TaskType

from .compat import upstream
from .compat.peers import peer_of
from .files.document import ConfigSource, Document, read, with_server_section
from .functions import PLACEHOLDER
from .methods.grpo import PolicySettings
from .problems import MAX_SUGGESTIONS, ConfigError, Findings, KeyPath, Problem, dotted, nearest, schema_path
from .schema import MethodSettings, Settings
from .schema.checking import check
from .schema.completion import complete
from .schema.keys import Kind, walk
from .schema.limits import check_limits
from .schema.obstacles import NO_DATA, check_task
from .schema.omissions import check_omissions
from .schema.registry import model_for
from .schema.rules import apply_rules
from .schema.runtime import check_runtime
from .schema.tidying import tidy
from .types import ELMConfig

logger = logging.getLogger(__name__)


@dataclass
class Inspection:
    """A resolved config, with defaults in place of whatever `found` objects to."""

    settings: Settings
    given: dict[str, Any]
    found: Findings
    document: Document

    def warnings(self, lenient: bool = False) -> list[str]:
        """With `lenient`, unknown keys are among these and not among the errors."""
        names = ", ".join(dict.fromkeys(map(dotted, self.found.no_effect)))
        idle = [str(self.document.locate(Problem((), f"these keys have no effect: {names}")))] if names else []
        doubts = self.found.obstacles + self.found.cautions + self.found.deferred
        doubts += self.found.unknown if lenient else []
        return [*map(str, self._located(doubts)), *idle]

    def errors(self, lenient: bool = False) -> list[Problem]:
        return self._located(self.found.errors + ([] if lenient else self.found.unknown), self.document.repeats)

    def judge(self, model_types: Collection[str]) -> "Inspection":
        """Makes errors of all that building the model or training would refuse, as `validate` does."""
        check_runtime(self.settings, model_types, self.found)
        self.found.errors += self.found.obstacles
        self.found.obstacles = []
        return self.for_scoring() if self.settings.runs_tasks else self

    def for_scoring(self) -> "Inspection":
        """Makes errors of what is wrong in `eval`, `esurge` and the `eval` action, for a command that reads them."""
        self.found.errors += self.found.deferred
        self.found.deferred = []
        return self

    def accept(self, lenient: bool = False) -> Settings:
        """The settings, after their warnings are logged. Raises `ConfigError` if they have errors."""
        if errors := self.errors(lenient):
            raise ConfigError(errors)
        for warning in self.warnings(lenient):
            logger.warning("%s", warning)
        return self.settings

    def _located(self, problems: list[Problem], placed: Sequence[Problem] = ()) -> list[Problem]:
        def position(problem: Problem) -> tuple[str, int]:
            file, _, line = problem.origin.rpartition(":")
            return (file, int(line)) if line.isdecimal() else (problem.origin, 0)

        return sorted([*placed, *map(self.document.locate, problems)], key=position)


def inspect_config(
    source: ConfigSource, overrides: Sequence[str] = (), method: type[MethodSettings] = MethodSettings
) -> Inspection:
    """Raises only if the source can't be read at all. `method` has the keys of a method that is passed from Python."""
    document = with_server_section(read(source, overrides))
    if (peer := peer_of(document.data)) and isinstance(source, str | os.PathLike):
        why = f"this config is {peer}'s; `easydel convert {shlex.quote(str(source))}` makes it ours"
        raise ConfigError([Problem((), why, str(source))])
    model = model_for(document.data, method)
    given = tidy(document.data, Kind(model))
    upstream.drop_implied(given)
    found = Findings()
    settings = complete(check(model, given, found), given, found)
    apply_rules(settings, found)
    check_limits(settings, found, stored=given.get("format_version") is not None)
    check_omissions(settings, given, found)
    if isinstance(source, Settings):
        found.cautions.clear()  # They were told when it was made.
        found.deferred.clear()
    found.unknown[:MAX_SUGGESTIONS] = [
        Problem(problem.path, problem.message + _suggestion(problem.path, model))
        for problem in found.unknown[:MAX_SUGGESTIONS]
    ]
    return Inspection(settings, given, found, document)


def load_settings(source: ConfigSource, overrides: Sequence[str] = ()) -> Settings:
    """What `resolve_config` gives, as frozen objects. Settings with no overrides are returned as they are."""
    if isinstance(source, Settings) and not overrides:
        return source
    inspection = inspect_config(source, overrides)
    if isinstance(source, Settings):
        inspection.found.obstacles.clear()  # `check_training` finds them again.
    return inspection.accept()


def check_training(settings: Settings, task: TaskType | None = None) -> None:
    """What `train` asks before it reads anything: the rules of `validate`, whatever `actions` says.

    `task` is the trained model's, once config.json has shown it.

    Raises:
        ConfigError: with every problem found.
    """
    found, training = Findings(), settings.with_value("actions", ["train", *settings.actions])
    apply_rules(training, found)
    check_limits(training, found, stored=False)
    if task and not settings.model.task:
        check_task(training, task, found)
    if not settings.mixture.informs:
        found.error("mixture.informs", NO_DATA)
    for name in ("reward_funcs", "tools") if isinstance(settings.trainer, PolicySettings) else ():
        for index, function in enumerate(getattr(settings.trainer, name)):
            if isinstance(function, str) and PLACEHOLDER.fullmatch(function):
                cure = "pass it in again, or name it as package.module:function"
                found.error(("trainer", name, index), f"{function} was passed from Python; {cure}")
    if problems := found.errors + found.obstacles:
        raise ConfigError(problems)


def resolve_config(source: ConfigSource, overrides: Sequence[str] = ()) -> ELMConfig:
    """Loads a path or a mapping, applies `section.key=value` overrides, and validates the result.

    Returns plain dicts with every key present under its own name, enums as their values and dtypes by their full
    names. Resolving that again changes nothing. Functions and in-memory rows pass through uncopied.

    Raises:
        ConfigError: with every problem found.
    """
    return cast(ELMConfig, inspect_config(source, overrides).accept().to_dict())


def _suggestion(path: KeyPath, model: type[Settings]) -> str:
    section, name = schema_path(path[:-1]), str(path[-1])
    here = []
    elsewhere = dict(upstream.HINTS)
    for known, field in walk(model):
        parent, _, leaf = known.rpartition(".")
        if parent == section:
            here += [leaf, *field.key.aliases]
        elif leaf not in elsewhere or parent == "trainer":
            elsewhere[leaf] = field.key.read_as or known
    foreign = [known for known in upstream.NO_EFFECT.get(section, ()) if "*" not in known]
    if name in ("name", "path") and "name_or_path" in here:
        return "; did you mean 'name_or_path'?"
    if name in elsewhere and not nearest(name, here, 0.9):
        return f"; did you mean {elsewhere[name]}?"
    if match := nearest(name, [*here, *foreign], 0.8):
        return f"; did you mean {match!r}?"
    if match := nearest(name, elsewhere, 0.8):
        return f"; did you mean {elsewhere[match]}?"
    if match := nearest(name, here):
        return f"; did you mean {match!r}?"
    return "; overrides of config.json go in model.extra_kwargs" if section == "base_config.values" else ""
