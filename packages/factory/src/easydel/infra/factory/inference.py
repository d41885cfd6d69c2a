"""A model's task, from its config.json."""

import logging
import os
import re

from .catalog import Registry
from .hub import Json, read_hf_config
from .tasks import TaskType

logger = logging.getLogger(__name__)

_HEADS = {
    "ForAudioClassification": TaskType.AUDIO_CLASSIFICATION,
    "ForCausalLM": TaskType.CAUSAL_LM,
    "ForImageClassification": TaskType.IMAGE_CLASSIFICATION,
    "ForImageTextToText": TaskType.IMAGE_TEXT_TO_TEXT,
    "ForSeq2SeqLM": TaskType.SEQUENCE_TO_SEQUENCE,
    "ForSpeechSeq2Seq": TaskType.SPEECH_SEQUENCE_TO_SEQUENCE,
    "ForSpeechToText": TaskType.SPEECH_SEQUENCE_TO_SEQUENCE,
    "ForVision2Seq": TaskType.VISION_LM,
    "ForVisionText2Text": TaskType.IMAGE_TEXT_TO_TEXT,
    "ForZeroShotImageClassification": TaskType.ZERO_SHOT_IMAGE_CLASSIFICATION,
    "SpeechEncoderDecoderModel": TaskType.SPEECH_SEQUENCE_TO_SEQUENCE,
    "VisionEncoderDecoderModel": TaskType.VISION_LM,
    "EncoderDecoderModel": TaskType.SEQUENCE_TO_SEQUENCE,  # after the two names that contain it
}
# A config's own keys show what a model takes in. Its name is the fallback, for a config cut down to a few keys.
_SIGNS_OF_AUDIO = (
    ("num_mel_bins", "conv_dim", "audio_config"),
    ("Whisper", "Speech", "Wav2Vec", "Hubert", "Moonshine", "ASR", "Asr"),
)
_SIGNS_OF_IMAGES = (
    ("vision_config", "image_size", "num_channels"),
    ("VL", "Vision", "ViT", "Llava", "PaliGemma", "Gemma3For", "Idefics"),
)
_SIGNS_OF_CONTRAST = ("logit_scale_init_value",), ("CLIPModel", "SiglipModel", "Siglip2Model", "AlignModel")
_BARE = (TaskType.BASE_MODULE, TaskType.BASE_VISION)
_GENERATIVE = (
    *(TaskType.CAUSAL_LM, TaskType.IMAGE_TEXT_TO_TEXT, TaskType.VISION_LM),
    *(TaskType.SEQUENCE_TO_SEQUENCE, TaskType.SPEECH_SEQUENCE_TO_SEQUENCE),
)


def infer_task(config: Json, registry: Registry, *, as_saved: bool = False) -> TaskType:
    """The task to train a model for when none is given.

    It imports the family if config.json names no head; with an empty registry it goes by names alone.
    With `as_saved`, the task of the family's class that is nearest to the checkpoint, with no new head if possible.
    """
    shown = task_of(config)
    if shown and shown not in _BARE and not as_saved:
        return shown
    family = registry.classes(str(config.get("model_type")))
    named = [task for task, cls in family.items() if cls.__name__ in _architectures(config)]
    heads = [task for task in family if task not in _BARE]
    last = [*_BARE, *heads] if as_saved else heads if len(heads) == 1 else []
    found = (task for task in (shown, *_GENERATIVE, *last) if task in (named or family))
    is_encoder = any(name.endswith("ForMaskedLM") for name in _architectures(config))
    guess = shown or (TaskType.SEQUENCE_CLASSIFICATION if is_encoder else TaskType.CAUSAL_LM)
    return next(found, None) or next(iter(named), guess)


def task_of(config: Json) -> TaskType | None:
    """The task of the first architecture in a config.json that has one."""
    return next(filter(None, (_task_of_class(name, config) for name in _architectures(config))), None)


def _architectures(config: Json) -> list[str]:
    names = config.get("architectures") or []
    return list(map(str, names if isinstance(names, list) else [names]))


def _task_of_class(name: str, config: Json) -> TaskType | None:
    def shows(keys: tuple[str, ...], words: tuple[str, ...]) -> bool:
        return any(key in config for key in keys) or any(word in name for word in words)

    if task := next((task for head, task in _HEADS.items() if head in name), None):
        return task
    if name.endswith("ForSequenceClassification"):
        return TaskType.AUDIO_CLASSIFICATION if shows(*_SIGNS_OF_AUDIO) else TaskType.SEQUENCE_CLASSIFICATION
    if name.endswith("LMHeadModel"):
        return TaskType.SEQUENCE_TO_SEQUENCE if config.get("is_encoder_decoder") else TaskType.CAUSAL_LM
    if name.endswith(("ForConditionalGeneration", "MTModel")):
        if shows(*_SIGNS_OF_IMAGES):
            return TaskType.IMAGE_TEXT_TO_TEXT
        return TaskType.SPEECH_SEQUENCE_TO_SEQUENCE if shows(*_SIGNS_OF_AUDIO) else TaskType.SEQUENCE_TO_SEQUENCE
    if name.endswith(("Model", "ModelWithProjection")) and not re.search("For[A-Z]|Heads", name):
        if shows(*_SIGNS_OF_CONTRAST):
            return TaskType.ZERO_SHOT_IMAGE_CLASSIFICATION
        return (
            TaskType.BASE_VISION if shows(*_SIGNS_OF_IMAGES) and "text_config" not in config else TaskType.BASE_MODULE
        )
    return None


def infer_task_from_hf_config(
    model_name_or_path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    token: str | None = None,
    cache_dir: str | None = None,
) -> TaskType | None:
    """The task that a model's config.json shows, or `None` with a warning that says why.

    A gated model needs `token`, `HF_TOKEN` or a saved login.
    """
    try:
        config = read_hf_config(model_name_or_path, revision=revision, token=token, cache_dir=cache_dir)
    except OSError as error:
        logger.warning("Can't infer the task: %s", error)
        return None
    task = task_of(config)
    if task is None:
        names = _architectures(config) or "none"
        logger.warning("Can't infer the task of %s from its architectures: %s", model_name_or_path, names)
    return task
