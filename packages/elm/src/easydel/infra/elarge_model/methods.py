"""The schema for a config's training method, which a third-party package may supply."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from easydel.infra.etils.choices import fold

from .kinds import OneOf
from .schema import Section, section_of
from .types import METHODS, SCHEMA, TrainerCfg


def schema_for(data: Mapping[str, Any]) -> Section:
    """Installed packages are searched only for a method that isn't built in."""
    trainer = data.get("trainer")
    method = trainer.get("trainer_type") if isinstance(trainer, Mapping) else None
    if not isinstance(method, str) or fold(method) in METHODS:
        return SCHEMA
    from importlib.metadata import entry_points

    settings = entry_points(group="easydel.method_settings")
    names = [*METHODS, *sorted(settings.names | entry_points(group="easydel.methods").names)]
    chooser = replace(section_of(TrainerCfg).fields["trainer_type"], kind=OneOf({name: name for name in names}))
    fields = {"trainer_type": chooser}
    for point in settings:
        if fold(point.name) == fold(method):
            fields = section_of(point.load()).fields | fields
    return SCHEMA.extended("trainer", fields)
