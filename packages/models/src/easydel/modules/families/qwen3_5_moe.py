"""Qwen3.5 with experts."""

from easydel.infra.factory import TaskType

from ..registration import register
from .qwen3_5 import Qwen3_5Config, Qwen3_5VisionConfig
from .qwen3_5_moe_text import Qwen3_5MoeTextConfig
from .qwen3_vl import Qwen3VLForConditionalGeneration


class Qwen3_5MoeVisionConfig(Qwen3_5VisionConfig):
    model_type = "qwen3_5_moe_vision"


class Qwen3_5MoeConfig(Qwen3_5Config):
    model_type = "qwen3_5_moe"
    text_class, vision_class = Qwen3_5MoeTextConfig, Qwen3_5MoeVisionConfig


@register(TaskType.VISION_LM, TaskType.IMAGE_TEXT_TO_TEXT)
class Qwen3_5MoeForConditionalGeneration(Qwen3VLForConditionalGeneration):
    config_class = Qwen3_5MoeConfig
