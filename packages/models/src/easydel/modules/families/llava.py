"""LLaVA: inner layers of a CLIP or SigLIP image tower, projected into any of our decoders."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from easydel.infra.base_module import Runtime, WeightTable
from easydel.infra.base_module.hf.source import Source
from easydel.infra.base_module.shapes import Pixels
from easydel.infra.factory import TaskType

from ..dual_encoder import TOWER_NAMES
from ..encoder import EncoderConfig, ImageEncoder, Projector
from ..registration import register
from ..vision_language import Counts, ImageFeatures, VisionLanguageConfig, VisionLanguageModel
from .clip import CLIPVisionConfig
from .siglip import AttentionPool, SiglipVisionConfig

_TOWERS = {tower.model_type: tower for tower in (CLIPVisionConfig, SiglipVisionConfig)}
_DEFAULT_TOWER = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
}


class LlavaStyleConfig(VisionLanguageConfig):
    """Of the families whose checkpoints are laid out as LLaVA's."""

    image_token_index: int
    _tower_name = "vision_tower.vision_model"
    _unsaved = ("_tower_name", "image_token_id")

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        self.image_token_index = self.image_token_id = values.get("image_token_id", self.image_token_index)

    def fit_checkpoint(self, source: Source | None) -> None:
        super().fit_checkpoint(source)
        # transformers 5 leaves a level out of these names. An export is spelled as its source was.
        if source and not any("vision_model" in name for name in source.tensors()):
            self._tower_name = "vision_tower"


class LlavaStyleModel(VisionLanguageModel):
    language_names = {"^(model|lm_head)": r"language_model.\1"}  # noqa: RUF012

    @property
    def tower_names(self) -> dict[str, str]:
        return TOWER_NAMES | {"^vision_head": "vision_tower.head", "^vision_tower": self.config._tower_name}

    @property
    def vision_table(self) -> WeightTable:
        return WeightTable(
            rename=self.tower_names,
            modules={
                "vision_model": "",
                "^language_model.lm_head": "lm_head",
                "^language_model.model": "language_model",
                "^(language_model|vision_tower|multi_modal_projector)": r"model.\1",
            },
            aliases={
                "vision_model": "",
                "^model.language_model": "language_model.model",
                "^lm_head": "language_model.lm_head",
            },
        )


def count_images(pixel_values: Pixels) -> Counts:
    """Of [images, channels, height, width], or of [batch, images, ...] padded with images of zeros."""
    if pixel_values.ndim not in (4, 5):
        raise ValueError(f"pixel_values must be [images, channels, height, width], not {pixel_values.shape}")
    return np.array([len(pixel_values)]) if pixel_values.ndim == 4 else pixel_values.any((2, 3, 4)).sum(1)


class LlavaConfig(LlavaStyleConfig):
    model_type = "llava"
    image_token_index = 32000
    projector_hidden_act = "gelu"
    multimodal_projector_bias = True
    vision_feature_layer: int | list[int] = -2
    vision_feature_select_strategy = "default"

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        self.tie_word_embeddings = self.tie_word_embeddings or self.text_config.tie_word_embeddings

    def read_vision_config(self, values: dict[str, Any]) -> EncoderConfig:
        if (model_type := values.get("model_type", CLIPVisionConfig.model_type)) not in _TOWERS:
            raise ValueError(f"vision_config in config.json is a {model_type} model, not {' or '.join(_TOWERS)}")
        return _TOWERS[model_type](**values or _DEFAULT_TOWER)

    def feature_layers(self) -> list[int]:
        layers, count = np.ravel(self.vision_feature_layer).tolist(), self.vision_config.num_hidden_layers + 1
        if not all(-count <= layer < count for layer in layers):
            raise ValueError(f"vision_feature_layer in config.json must be from {-count} to {count - 1}")
        return layers

    def first_feature(self) -> int:
        """The default leaves out the tower's first token, which in CLIP is the class token."""
        if self.vision_feature_select_strategy not in ("default", "full"):
            raise ValueError("vision_feature_select_strategy in config.json must be 'default' or 'full'")
        return int(self.vision_feature_select_strategy == "default")


@register(TaskType.VISION_LM, TaskType.IMAGE_TEXT_TO_TEXT)
class LlavaForConditionalGeneration(LlavaStyleModel):
    config_class = LlavaConfig

    def __init__(self, config: LlavaConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        spec, width = config.vision_config.image_spec(), config.hidden_size
        self.vision_tower = ImageEncoder(spec, runtime)
        if getattr(config.vision_config, "vision_use_head", False):
            self.vision_head = AttentionPool(spec.encoder, runtime)  # unused, but transformers expects its weights
        sizes = spec.encoder.width * len(config.feature_layers()), width, width
        self.multi_modal_projector = Projector(
            sizes, config.projector_hidden_act, runtime, bias=config.multimodal_projector_bias
        )

    def count_features(self, pixel_values: Pixels) -> Counts:
        return count_images(pixel_values) * (self.vision_tower.image.tokens - self.config.first_feature())

    def image_features(self, pixel_values: Pixels) -> ImageFeatures:
        states = self.vision_tower(pixel_values.reshape(-1, *pixel_values.shape[-3:])).states
        chosen = jnp.concatenate([states[layer] for layer in self.config.feature_layers()], -1)
        features = self.multi_modal_projector(chosen[:, self.config.first_feature() :])
        return features.reshape(1 if pixel_values.ndim == 4 else len(pixel_values), -1, features.shape[-1])
