"""Olmo 3: OLMo 2 with a window in three layers of four, whose rotary positions are never scaled."""

from ..decoder import register_decoder
from ..decoder.config import TwoRopesConfig
from .olmo2 import Olmo2Config


class Olmo3Config(Olmo2Config, TwoRopesConfig):
    model_type = "olmo3"
    rope_theta = 5e5
    sliding_window = 4096

    def slides(self, index: int) -> bool:
        return self.listed_as_sliding(index, (index + 1) % 4 != 0)


Olmo3Model, Olmo3ForCausalLM, Olmo3ForSequenceClassification = register_decoder(Olmo3Config)
