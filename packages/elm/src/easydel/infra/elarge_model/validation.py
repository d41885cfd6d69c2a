"""One pass that finds every problem in a config, and gives the config that the rest of the stack reads."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from . import upstream
from .defaults import DEFAULTS
from .document import Document, read
from .methods import schema_for
from .problems import ConfigError, Findings, KeyPath, Problem, dotted, nearest, schema_path
from .rules import Config, apply_rules, lookup
from .schema import Section
from .types import ELMConfig
from .values import layered

logger = logging.getLogger(__name__)

_MAX_SUGGESTIONS = 50


@dataclass
class Inspection:
    """A resolved config, with defaults in place of whatever `found` objects to."""

    config: Config
    given: Config
    found: Findings
    document: Document

    def warnings(self, lenient: bool = False) -> list[str]:
        """With `lenient`, unknown keys are among these and not among the errors."""
        names = ", ".join(dict.fromkeys(map(dotted, self.found.no_effect)))
        idle = [str(self.document.locate(Problem((), f"these keys have no effect: {names}")))] if names else []
        return [*map(str, self._located(self.found.unknown if lenient else [])), *idle]

    def errors(self, lenient: bool = False) -> list[Problem]:
        return self._located(self.found.errors + ([] if lenient else self.found.unknown), self.document.repeats)

    def accept(self, lenient: bool = False) -> ELMConfig:
        """The config, after its warnings are logged. Raises `ConfigError` if it has errors."""
        if errors := self.errors(lenient):
            raise ConfigError(errors)
        for warning in self.warnings(lenient):
            logger.warning("%s", warning)
        return cast(ELMConfig, self.config)

    def _located(self, problems: list[Problem], placed: Sequence[Problem] = ()) -> list[Problem]:
        def position(problem: Problem) -> tuple[str, int]:
            file, _, line = problem.origin.rpartition(":")
            return (file, int(line)) if line.isdecimal() else (problem.origin, 0)

        return sorted([*placed, *map(self.document.locate, problems)], key=position)


def inspect_config(source: Any, overrides: Sequence[str] = ()) -> Inspection:
    """Raises only if the source can't be read at all."""
    document = read(source, overrides)
    schema = schema_for(document.data)
    given = schema.tidy(document.data)
    found = Findings()
    if (lookup(given, "trainer.trainer_type"), lookup(given, "trainer.loss_type")) == ("kto", "kto"):
        del given["trainer"]["loss_type"]  # EasyDeL's name for the one loss that KTO has here
    config = schema.check(layered(DEFAULTS, given), (), found)
    apply_rules(config, given, found)
    # A search costs a few milliseconds, and a file that isn't a config at all can have thousands of keys.
    found.unknown[:_MAX_SUGGESTIONS] = [
        Problem(problem.path, problem.message + _suggestion(problem.path, schema))
        for problem in found.unknown[:_MAX_SUGGESTIONS]
    ]
    return Inspection(config, given, found, document)


def resolve_config(source: Any, overrides: Sequence[str] = ()) -> ELMConfig:
    """Loads a path or a mapping, applies `section.key=value` overrides, and validates the result.

    Returns plain dicts with every key present under its own name, enums as their values and dtypes by their full
    names. Resolving that again changes nothing. Functions and in-memory rows pass through uncopied.

    Raises:
        ConfigError: with every problem found.
    """
    return inspect_config(source, overrides).accept()


def _suggestion(path: KeyPath, schema: Section) -> str:
    section, name = schema_path(path[:-1]), str(path[-1])
    here = []
    elsewhere = dict(upstream.HINTS)
    for known, field in schema.walk():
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
    for cutoff in (0.8, 0.6):
        if match := nearest(name, [*here, *foreign] if cutoff == 0.8 else here, cutoff):
            return f"; did you mean {match!r}?"
        if cutoff == 0.8 and (match := nearest(name, elsewhere, cutoff)):
            return f"; did you mean {elsewhere[match]}?"
    return "; overrides of config.json go in model.extra_kwargs" if section == "base_config.values" else ""
