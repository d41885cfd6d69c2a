"""A decoder that reads the features of images in place of its image tokens.

Images come in groups. Either each row of the batch has a group, padded with zeros so that shapes are fixed and
rows can be sharded, or, as transformers' processors return them, one group holds the images of all rows in order.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Shaped

from easydel.infra.base_config import EasyDeLBaseConfig
from easydel.infra.base_module import Features, Runtime, WeightTable, compiled
from easydel.infra.base_module.hf.source import Source
from easydel.infra.base_module.shapes import Hidden, Ids, Mask, Positions, Real
from easydel.infra.base_module.tracing import as_array
from easydel.infra.factory import registry

from .decoder import Cache, DecoderConfig, DecoderSpec, Extras
from .decoder.tasks import CausalLM, Logits
from .encoder import CompositeConfig
from .inputs import check_ids, real_tokens, segment_starts

ImageFeatures = Float[Array, "groups features embed"]
Counts = Int[Array, "groups"] | Int[np.ndarray, "groups"]

_REPEAT_THE_IDS = ("mm_token_type_ids", "token_type_ids")  # outputs of processors


class VisionLanguageConfig(CompositeConfig):
    """To the decoder's classes it looks like the config of a decoder."""

    text_class: ClassVar[type[DecoderConfig] | None] = None  # None is the family that text_config names
    text_config: DecoderConfig
    image_token_id: int
    tie_word_embeddings: bool = False

    def read_text_config(self, values: dict[str, Any]) -> DecoderConfig:
        if self.text_class:
            return self.text_class(**values | {"model_type": self.text_class.model_type})
        model_type = values.get("model_type", "llama")
        config = registry.get_config(model_type) if model_type in registry.model_types() else type(None)
        if not issubclass(config, DecoderConfig) or (text := config(**values)).weight_table.prefix != "model":
            raise ValueError(f"text_config in config.json is a {model_type} model, which {self.model_type} can't hold")
        return text

    def fit_checkpoint(self, source: Source | None) -> None:
        self.text_config.fit_checkpoint(source)

    def decoder_spec(self) -> DecoderSpec:
        # In transformers the head is the outer model's, and knows nothing of the decoder's scale or cap.
        return replace(self.text_config.decoder_spec(), logit_scale=1.0, logit_softcap=None)

    @property
    def hidden_size(self) -> int:
        return self.text_config.hidden_size

    @property
    def vocab_size(self) -> int:
        return self.text_config.vocab_size

    @property
    def router_aux_loss_coef(self) -> float:
        return getattr(self.text_config, "router_aux_loss_coef", 0.0)


@dataclass(frozen=True, kw_only=True)
class _JointTable(WeightTable):
    """Keeps the renamings of the decoder and of the vision tower apart, as their weights have like names."""

    language: WeightTable

    def name(self, path: str) -> str:
        return self.language.name(path) if path.startswith(("model.", "lm_head.")) else super().name(path)


def spread(values: Shaped[Array, "groups features embed"], is_image: Real) -> Shaped[Array, "batch length embed"]:
    """Gives the image tokens their items of `values`, in order."""
    ranks = is_image.reshape(len(values), -1).cumsum(1) - 1
    taken = jnp.take_along_axis(values, ranks[..., None], axis=1, mode="fill").reshape(*is_image.shape, -1)
    return jnp.where(is_image[..., None], taken, 0)


def seen_ahead(is_image: Bool[Array, "batch length"]) -> Ids:
    """For each token, how many of its image's follow it."""
    backwards = is_image[:, ::-1]
    return jnp.where(backwards, jnp.arange(is_image.shape[1]) - segment_starts(backwards), 0)[:, ::-1]


def in_tower(path: tuple[Any, ...], variable: Any) -> bool:
    """Selects the weights of a `VisionLanguageModel` that only images reach."""
    return path[0] not in ("model", "lm_head")


class VisionLanguageModel(CausalLM):
    """A subclass adds a vision tower, and implements `count_features` and `image_features`."""

    image_inputs: ClassVar[tuple[str, ...]] = ("pixel_values",)
    language_names: ClassVar[dict[str, str]] = {}  # applied after the decoder's own renamings

    def __init__(self, config: VisionLanguageConfig, runtime: Runtime) -> None:
        config.require_causal()
        super().__init__(cast(DecoderConfig, config), runtime)
        ids = {key: getattr(config.text_config, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        ids = {key: value for key, value in ids.items() if value is not None}
        self.generation_config = EasyDeLBaseConfig(**ids | self.generation_config.to_dict())

    @property
    def added_layers(self) -> int:
        """How many of the first layers add a feature of their own at an image token. These follow its embedding."""
        return 0

    @property
    def reads_images_both_ways(self) -> bool:
        """Whether an image's tokens also see those after them."""
        return False

    @property
    def vision_table(self) -> WeightTable:
        """The table for all but the decoder's weights. A subclass may set this as a class attribute."""
        raise NotImplementedError

    def count_features(self, *args: Any, **images: Any) -> Counts:
        """The number of real features in each group. It takes NumPy arrays too, and checks their shapes."""
        raise NotImplementedError

    def image_features(self, *args: Any, **images: Any) -> ImageFeatures:
        """Each group's real features come first."""
        raise NotImplementedError

    def image_positions(self, is_image: Real, real: Real, images: dict[str, Any]) -> Positions | None:
        """Positions for a model in which an image's tokens don't count as text does."""
        return None

    @property
    def weight_table(self) -> WeightTable:
        text, vision = self.config.text_config.weight_table, self.vision_table
        language = replace(text, rename={**text.rename, **self.language_names})
        return _JointTable(
            language=language,
            rename=vision.rename,
            aliases={**vision.aliases, **text.aliases},
            modules={**vision.modules, **text.modules},
            untransposed=(*text.untransposed, *vision.untransposed),
            tied={language.name("lm_head.weight"): language.name("model.embed_tokens.weight")},
            droppable=(*text.droppable, *vision.droppable, "position_ids", "rotary_emb.inv_freq"),
            carried=(*text.carried, *vision.carried),
            unadapted=vision.unadapted,
            joins_experts=text.joins_experts,
            swaps_factors=text.swaps_factors,
        )

    def row_flops(self, length: int) -> tuple[int, int]:
        """Of a row of text, which no tower reads."""
        text = jax.tree.map(lambda array: array, self)
        for name in nnx.state(self, nnx.All(nnx.Param, in_tower)):
            delattr(text, str(name))
        return CausalLM.row_flops(text, length)

    def __call__(self, input_ids: Ids | None = None, attention_mask: Mask | None = None, **inputs: Any) -> Logits:
        return self._logits(self.features(input_ids, attention_mask, **inputs))

    def features(self, input_ids: Ids | None = None, attention_mask: Mask | None = None, **inputs: Any) -> Features:
        """`inputs` are the processor's other outputs, `segment_ids` (0 is padding) and `position_ids`."""
        text = {name: inputs.pop(name, None) for name in ("segment_ids", "position_ids", "distinct", "source")}
        ids = as_array(input_ids)
        return self._features(ids, attention_mask, self._checked_images(ids, inputs), **text)

    def prompt(self, input_ids: Any, attention_mask: Any, inputs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
        return input_ids, attention_mask, self._checked_images(input_ids, inputs)

    def prefill(self, input_ids: Ids, attention_mask: Mask, length: int, **inputs: Any) -> tuple[Features, Cache]:
        x, extras, positions = self._embed(input_ids, attention_mask, inputs)
        given: dict[str, Any] = {"inputs_embeds": x, "position_ids": positions, "extras": extras}
        hidden, cache = self.model.prefill(None, attention_mask, length, **given)
        return self.head(hidden), cache

    def with_features(
        self, ids: Ids, is_image: Real, features: Float[Array, "batch length _"]
    ) -> tuple[Hidden, Extras]:
        """What the decoder reads. `features` has a row of `image_features` at each image token."""
        first, *later = jnp.split(jnp.where(is_image[..., None], features, 0), 1 + self.added_layers, -1)
        x = jnp.where(is_image[..., None], first, self.model.embed(jnp.where(is_image, 0, ids)))
        return x, Extras(jnp.where(is_image, -1, ids), jnp.stack(later) if later else None)

    @compiled
    def read_images(self, ids: Ids, images: dict[str, Any]) -> tuple[ImageFeatures, Positions | None]:
        """The features of `images`, as `prompt` gives them, and the positions of `ids` if images change those."""
        is_image = ids == self.config.image_token_id
        return self.image_features(**images), self.image_positions(is_image, jnp.ones_like(is_image), images)

    @compiled
    def _logits(self, features: Features) -> Logits:
        return Logits(features.logits(self.runtime.precision), features.aux_loss)

    @compiled
    def _features(
        self,
        ids: Ids,
        mask: Mask | None,
        images: dict[str, Any],
        segment_ids: Ids | None,
        position_ids: Positions | None,
        **sharing: Ids | None,
    ) -> Features:
        x, extras, positions = self._embed(ids, real_tokens(ids.shape, mask, segment_ids), images)
        if positions is not None and segment_ids is not None:
            positions -= jnp.take_along_axis(positions[0], segment_starts(segment_ids), 1)
        positions = positions if position_ids is None else position_ids
        given: dict[str, Any] = {"inputs_embeds": x, "position_ids": positions, "extras": extras}
        given |= {} if images or sharing.get("source") is None else sharing  # Equal ids may stand for different images.
        return self.head(*self.model(None, mask, segment_ids=segment_ids, **given))

    def _embed(self, ids: Ids, real: Real, images: dict[str, Any]) -> tuple[Hidden, Extras, Positions | None]:
        if not images:
            return self.model.embed(ids), Extras(ids), None
        is_image = (ids == self.config.image_token_id) & real
        features = self.image_features(**images)
        # Traced inputs can't raise an error, so an image token that has no feature reads NaN.
        exists = jnp.arange(features.shape[1]) < self.count_features(**images)[:, None]
        features = jnp.where(exists[..., None], features, jnp.nan)
        x, extras = self.with_features(ids, is_image, spread(features, is_image))
        ahead = seen_ahead(is_image) if self.reads_images_both_ways else None
        return x, extras._replace(ahead=ahead), self.image_positions(is_image, real, images)

    def _checked_images(self, input_ids: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        check_ids(input_ids)
        images = {k: as_array(v) for k, v in inputs.items() if v is not None and k not in _REPEAT_THE_IDS}
        if unknown := images.keys() - set(self.image_inputs):
            raise ValueError(f"{type(self).__name__} has no input or option {', '.join(sorted(unknown))}")
        if "pixel_values" not in images:
            return {}
        is_empty = not images["pixel_values"].size
        counts = np.zeros(1, int) if is_empty else self.count_features(**images)
        if len(counts) not in (1, len(input_ids)):
            raise ValueError(f"pixel_values has images for {len(counts)} rows, but input_ids has {len(input_ids)}")
        if not any(isinstance(array, jax.core.Tracer) for array in (counts, input_ids)):
            tokens = (input_ids == self.config.image_token_id).reshape(len(counts), -1).sum(1)
            if (tokens != counts).any():
                raise ValueError(
                    f"The text has {np.asarray(tokens).tolist()} image tokens, but the images give "
                    f"{np.asarray(counts).tolist()} features; make both with the model's processor, and don't truncate"
                )
        return {} if is_empty else images
