"""What an encoder reads, whatever it is trained to give: text, an image or a recording."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from easydel.inference.images import decode_image, load_processor
from easydel.infra.base_module.text import Tokenizer
from easydel.infra.factory.hub import Json
from easydel.trainers.data.kinds.base import NO_TOKENS, Batch, Draft, Example
from easydel.trainers.data.kinds.media import decode_audio, read_media
from easydel.trainers.data.sources.columns import AUDIO, IMAGE, Columns, as_text, filled, find
from easydel.trainers.data.sources.readers import Row


def filled_text(columns: Columns, name: str) -> str:
    return as_text(filled(columns, name), name)


class MediaInput(ABC):
    columns: ClassVar[tuple[str, ...]]

    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer

    @cached_property
    def processor(self) -> Any:
        return load_processor(self._tokenizer, audio=isinstance(self, AudioInput))

    def draft(self, columns: Columns, row: Row) -> Draft | None:
        if not (name := find(columns, self.columns)):
            return None
        data, files = read_media(columns[name], row.folder)
        return Draft(example=Example(NO_TOKENS, media=[data], truncated=self._check(data)), files=files)

    @abstractmethod
    def _check(self, data: bytes) -> bool:
        """Raise if it can't be decoded; return whether the model will see only a part."""

    @abstractmethod
    def collate(self, rows: list[list[Example]]) -> Batch: ...


class ImageInput(MediaInput):
    columns = IMAGE

    def _check(self, data: bytes) -> bool:
        decode_image(data)
        return False

    def collate(self, rows: list[list[Example]]) -> Batch:
        images = [decode_image(row[0].media[0]) if row else Image.new("RGB", (64, 64)) for row in rows]
        return {"pixel_values": np.asarray(self.processor(images, return_tensors="np")["pixel_values"], np.float32)}


class AudioInput(MediaInput):
    columns = AUDIO

    def _check(self, data: bytes) -> bool:
        return decode_audio(data, self.processor.chunk_length)[1]

    def collate(self, rows: list[list[Example]]) -> Batch:
        seconds, rate = self.processor.chunk_length, self.processor.sampling_rate
        waves = [decode_audio(row[0].media[0], seconds, rate)[0] if row else np.zeros(1, np.float32) for row in rows]
        features = self.processor(waves, sampling_rate=rate, return_tensors="np")["input_features"]
        return {"input_features": np.asarray(features, np.float32)}


def media_input(tokenizer: Tokenizer, hf_config: Json) -> MediaInput | None:
    """None for a model that reads text."""
    if "num_mel_bins" in hf_config:
        return AudioInput(tokenizer)
    return ImageInput(tokenizer) if "patch_size" in hf_config or "image_size" in hf_config else None
