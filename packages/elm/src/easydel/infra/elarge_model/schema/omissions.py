"""The rules about what a config leaves out, which its defaults would hide."""

from collections.abc import Mapping
from typing import Any

from ..problems import Findings
from ..values import lookup
from .keys import declared
from .obstacles import NO_DATA
from .sections import MixtureSettings
from .settings import Settings


def check_omissions(settings: Settings, given: Mapping[str, Any], found: Findings) -> None:
    """`given` is the config before defaults."""
    trainer, mixture = settings.trainer, given.get("mixture")
    if "train" not in settings.actions or not found.sound("mixture"):
        return
    if not settings.mixture.informs:
        # With no such key, Python or an override may bring the data. A resolved config has every key.
        if mixture and "informs" in mixture and not mixture.keys() >= declared(MixtureSettings).keys():
            found.obstacle("mixture.informs", NO_DATA)
        elif settings.trains:
            found.notes.append("to train, this config needs data in mixture.informs")
    elif (rate := trainer.method_traits.usual_rate) and lookup(given, "trainer.learning_rate") is None:
        found.caution(
            "trainer.learning_rate",
            f"is unset, and the default of {trainer.learning_rate:g} can ruin a model under {trainer.trainer_type}; "
            f"set it to about {rate:g}, or {10 * rate:g} with LoRA",
        )
