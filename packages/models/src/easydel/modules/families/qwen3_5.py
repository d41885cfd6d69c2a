"""Qwen3.5: a hybrid decoder behind Qwen3-VL's tower, of which it reads only the last layer."""

from easydel.infra.factory import TaskType

from ..registration import register
from .qwen3_5_text import Qwen3_5TextConfig
from .qwen3_vl import Qwen3VLConfig, Qwen3VLForConditionalGeneration, Qwen3VLVisionConfig


class Qwen3_5VisionConfig(Qwen3VLVisionConfig):
    model_type = "qwen3_5_vision"

    def tapped_layers(self) -> tuple[int, ...]:
        return ()


class Qwen3_5Config(Qwen3VLConfig):
    model_type = "qwen3_5"
    text_class, vision_class = Qwen3_5TextConfig, Qwen3_5VisionConfig
    image_token_id = 248056


@register(TaskType.VISION_LM, TaskType.IMAGE_TEXT_TO_TEXT)
class Qwen3_5ForConditionalGeneration(Qwen3VLForConditionalGeneration):
    config_class = Qwen3_5Config
