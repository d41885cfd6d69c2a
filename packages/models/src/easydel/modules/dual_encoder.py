"""A text tower and an image tower whose outputs are compared."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from easydel.infra.base_module import EasyDeLBaseModule, compiled
from easydel.infra.base_module.shapes import Ids, Mask, Pixels

from .encoder import Pooled

Scores = Float[Array, "images texts"]

# CLIP's names for a tower's weights, which SigLIP and the vision-language models took over.
TOWER_NAMES = {
    "tokens": "embeddings.token_embedding",
    "positions(.weight)?": "embeddings.position_embedding.weight",
    "patches": "embeddings.patch_embedding",
    "class_token": "embeddings.class_embedding",
    "input_norm": "pre_layrnorm",
    "layers": "encoder.layers",
    "attention_norm": "layer_norm1",
    r"(\{\}).attention": r"\1.self_attn",
    "o_proj": "out_proj",
    "mlp_norm": "layer_norm2",
    "up_proj": "fc1",
    "down_proj": "fc2",
    "text_model.output_norm": "text_model.final_layer_norm",
    "output_norm": "post_layernorm",
}


@dataclass(frozen=True)
class Constant:
    """A weight's first value."""

    value: float

    def __call__(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.full(shape, self.value, np.float32)


class Similarities(NamedTuple):
    logits_per_image: Scores
    logits_per_text: Float[Array, "texts images"]
    text_embeds: Float[Array, "texts embed"]  # of length 1
    image_embeds: Float[Array, "images embed"]


class DualEncoder(EasyDeLBaseModule):
    """A subclass declares `logit_scale`, and implements the two `get_` methods."""

    contrastive_loss: ClassVar[Literal["softmax", "sigmoid"]]
    logit_scale: Any

    @property
    def max_positions(self) -> int:
        return self.config.text_config.max_position_embeddings

    def get_text_features(
        self, input_ids: Ids, attention_mask: Mask | None = None, position_ids: Ids | None = None
    ) -> Pooled:
        """`pooler_output` is the text's embedding, before it is scaled to length 1."""
        raise NotImplementedError

    def get_image_features(self, pixel_values: Pixels) -> Pooled:
        """`pooler_output` is the image's embedding, before it is scaled to length 1."""
        raise NotImplementedError

    def score(self, cosines: Scores) -> Scores:
        return cosines * jnp.exp(self.logit_scale[...].astype(jnp.float32))

    @compiled
    def __call__(
        self, input_ids: Ids, pixel_values: Pixels, attention_mask: Mask | None = None, position_ids: Ids | None = None
    ) -> Similarities:
        texts = _unit(self.get_text_features(input_ids, attention_mask, position_ids).pooler_output)
        images = _unit(self.get_image_features(pixel_values).pooler_output)
        # The scale reaches 100, so a cosine needs more digits than a 16-bit product keeps.
        logits = self.score(jnp.matmul(images, texts.T, precision="highest"))
        return Similarities(logits, logits.T, texts, images)


def _unit(x: Any) -> Float[Array, "rows embed"]:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), 1e-20))
