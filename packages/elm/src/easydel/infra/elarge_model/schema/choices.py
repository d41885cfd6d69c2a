"""Text from a closed set, in any letter case."""

from collections.abc import Mapping
from enum import Enum
from importlib.metadata import entry_points

from easydel.infra.etils.choices import fold
from easydel.infra.factory import TaskType

from ..compat import upstream
from ..problems import KeyPath, did_you_mean, schema_path, shown
from ..values import normalize_task

# Pipelines of the Hub whose nearest spelling among our tasks would be the wrong advice.
_HEADLESS = (
    *("token_classification", "ner", "fill_mask", "question_answering", "multiple_choice", "video_classification"),
    *("image_segmentation", "object_detection", "zero_shot_object_detection", "zero_shot_audio_classification"),
)


class Choices:
    """From an enum, names, or spellings with their meanings. The names in the entry-point group `plugins` count too."""

    def __init__(self, choices: type[Enum] | Mapping[str, str] | tuple[str, ...], plugins: str | None = None) -> None:
        self.enum, self.plugins = choices if isinstance(choices, type) else None, plugins
        if isinstance(choices, type):
            choices = {one.value: one.value for one in choices} | {one.name.lower(): one.value for one in choices}
        self.meanings = dict(choices) if isinstance(choices, Mapping) else {name: name for name in choices}
        self.spellings = {fold(spelling): spelling for spelling in reversed(self.meanings)}
        self.noun = "one of " + ", ".join(value or '""' for value in dict.fromkeys(self.meanings.values()))

    def meaning(self, value: str) -> str:
        if value in self.meanings:
            return self.meanings[value]
        if self.enum is TaskType and (task := normalize_task(value)):
            return task.value
        if self.enum:
            return self.enum(value).value
        if self.plugins and value in entry_points(group=self.plugins).names:
            return value
        raise ValueError(f"expected {self.noun}")

    def complaint(self, value: str, path: KeyPath) -> str:
        if fold(value) in upstream.LACKING.get(schema_path(path), ()):
            return f"EasyDeL's {value!r} is not implemented here; use {upstream.NEAREST.get(fold(value), self.noun)}"
        if self.enum is TaskType and fold(value) in _HEADLESS:
            return f"no model here has a head for {value}; use {self.noun}"
        return f"{shown(value)} is not {self.noun}{did_you_mean(value, self.meanings)}"
