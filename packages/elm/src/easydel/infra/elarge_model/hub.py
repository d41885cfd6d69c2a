"""What a model's config.json says, from a folder or the Hub, with no weights fetched."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from easydel.infra.factory import TaskType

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


def read_hf_config(
    name_or_path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    token: str | None = None,
    cache_dir: str | None = None,
) -> dict[str, Any]:
    """Reads a folder's config.json, or the Hub's, which comes from the cache when offline. Raises `OSError`."""
    name = os.fspath(name_or_path)
    path = Path(name).expanduser()
    if path.is_dir():
        if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
            raise FileNotFoundError(f"{name} holds an adapter: give it as model.adapter, beside its base model")
        path /= "config.json"
        if not path.exists():
            raise FileNotFoundError(f"{name} has no config.json, so it is not a Hugging Face model folder")
    elif not path.is_file():
        if path.is_absolute() or name.startswith(".") or name.count("/") > 1:
            raise FileNotFoundError(f"There is no model folder at {name}")
        path = _download(name, revision, token, cache_dir)
    elif path.suffix != ".json":
        raise NotADirectoryError(f"{name} is a file; give the folder that holds config.json")
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise OSError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise OSError(f"{path} holds no JSON object")
    return config


def _download(name: str, revision: str | None, token: str | None, cache_dir: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision, token=token, cache_dir=cache_dir))
    except errors.GatedRepoError as error:
        advice = "accept its terms on the Hub, then set HF_TOKEN or run `hf auth login`"
        raise PermissionError(f"{name} is gated: {advice}") from error
    except errors.LocalEntryNotFoundError as error:
        raise FileNotFoundError(f"{name} is not a folder or in the Hub's cache, and the Hub is out of reach") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise FileNotFoundError(
            f"{name} is not a folder or a model on the Hub (a private one needs HF_TOKEN)"
        ) from error
    except Exception as error:  # the HTTP client's own errors share no base with OSError
        raise OSError(f"Can't fetch config.json of {name}: {' '.join(str(error).split())}") from error


def task_of(config: Mapping[str, Any]) -> TaskType | None:
    """The task of the first architecture in a config.json that has one."""
    names = config.get("architectures")
    tasks = (_task_of_class(str(name), config) for name in (names if isinstance(names, list) else [names]))
    return next(filter(None, tasks), None)


def _task_of_class(name: str, config: Mapping[str, Any]) -> TaskType | None:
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
    if name.endswith(("Model", "ModelWithProjection")):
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
        architectures = config.get("architectures") or "none"
        logger.warning("Can't infer the task of %s from its architectures: %s", model_name_or_path, architectures)
    return task
