"""What the registry is keyed by."""

from typing import Self

from easydel.infra.etils.choices import Choice, fold


class ConfigType(Choice):
    """Kinds of registered config."""

    MODULE_CONFIG = "module-config"


class TaskType(Choice):
    """What a model is for. `AUTO_BIND` leaves that to its `config.json`."""

    AUDIO_CLASSIFICATION = "audio-classification"
    AUTO_BIND = "auto-bind"
    BASE_MODULE = "base-module"
    BASE_VISION = "vision-module"
    CAUSAL_LM = "causal-language-model"
    IMAGE_CLASSIFICATION = "image-classification"
    IMAGE_TEXT_TO_TEXT = "image-text-to-text"
    SEQUENCE_CLASSIFICATION = "sequence-classification"
    SEQUENCE_TO_SEQUENCE = "sequence-to-sequence"
    SPEECH_SEQUENCE_TO_SEQUENCE = "speech-sequence-to-sequence"
    VISION_LM = "vision-language-model"
    ZERO_SHOT_IMAGE_CLASSIFICATION = "zero-shot-image-classification"

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return super()._missing_(_SHORT_NAMES.get(fold(value), value) if isinstance(value, str) else value)


_SHORT_NAMES = {
    "auto": "auto_bind",
    "base": "base_module",
    "lm": "causal_lm",
    "seq_cls": "sequence_classification",
    "seq2seq": "sequence_to_sequence",
    "speech_seq2seq": "speech_sequence_to_sequence",
}
