"""A resume that is refused, with the way to go on from the run's weights."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence

from easydel.infra.elarge_model.files.writing import has_secret

_AFRESH = "To go on from those weights, with a new optimizer and schedule,"


class CannotResume(ValueError):
    """`overrides`, each a `section.key=value`, make the config that was refused start from the run's weights."""

    def __init__(self, reason: str, overrides: Sequence[str]) -> None:
        super().__init__(reason, overrides)
        self.reason, self.overrides = reason, list(overrides)

    def __str__(self) -> str:
        return f"{self.reason} {_AFRESH} set {' and '.join(self.overrides)}"


@contextlib.contextmanager
def suggesting_a_command(name: str, argv: Sequence[str], overrides: Sequence[str]) -> Iterator[None]:
    """Ends such a refusal with the command that is running, changed so that it goes on. `overrides` are in `argv`."""
    try:
        yield
    except CannotResume as error:
        replaced = tuple(one[: one.index("=") + 1] for one in error.overrides)
        secret = [one for one in overrides if has_secret(one)]
        kept = (word for word in argv if not word.startswith(replaced) and word not in secret)
        keys = " and ".join(one.partition("=")[0] for one in secret)
        lead = f"run this with your {keys} added (a token is not shown)" if secret else "run"
        command = shlex.join(["easydel", name, *kept, *error.overrides])
        raise ValueError(f"{error.reason} {_AFRESH} {lead}:\n{command}") from error
