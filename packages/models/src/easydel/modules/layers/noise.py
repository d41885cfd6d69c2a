"""NEFTune (Jain et al., 2023): uniform noise on the tokens' embeddings, in training."""

import jax
import jax.numpy as jnp

from easydel.infra.base_module.dropout import Dropout, next_key
from easydel.infra.base_module.shapes import Hidden, Ids

from ..inputs import segment_starts


class EmbeddingNoise(Dropout):
    """Within `alpha / sqrt(length * width)`, where the length is that of the token's own document."""

    def __init__(self, alpha: float) -> None:
        super().__init__(0.0)
        self.alpha = alpha

    @property
    def active(self) -> bool:
        return not self.deterministic

    def added_to(self, x: Hidden, segments: Ids | None, ids: Ids | None) -> Hidden:
        """Padding gets none, nor does an image, whose `ids` are negative."""
        if not self.active or (key := next_key()) is None:
            return x
        segments = jnp.ones(x.shape[:2], jnp.int32) if segments is None else segments
        lengths = jax.vmap(lambda starts: jnp.bincount(starts, length=len(starts))[starts])(segment_starts(segments))
        bound = self.alpha / jnp.sqrt(lengths.astype(jnp.float32) * x.shape[2])
        bound = jnp.where((segments != 0) & (True if ids is None else ids >= 0), bound, 0)
        return (x + bound[..., None] * jax.random.uniform(key, x.shape, minval=-1, maxval=1)).astype(x.dtype)
