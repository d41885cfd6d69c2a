"""The decoder as a base model, a language model and a classifier."""

import types
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from easydel.infra.base_module import EasyDeLBaseModule, Features, GenerativeModule, Runtime, WeightTable, compiled
from easydel.infra.base_module.shapes import Ids, Mask, PerSequence
from easydel.infra.factory import TaskType, register_config, register_module

from ..inputs import real_tokens
from ..layers import Linear, Where
from ..layers.sharing import reads_distinct
from .config import DecoderConfig
from .network import Cache, DecoderOutput

_NOT_WEIGHTS = ("rotary_emb.inv_freq",)
_HEADS = ("^lm_head", "^embed_out", "^score")


class Logits(NamedTuple):
    logits: Float[Array, "batch *length classes"]
    aux_loss: Float[Array, ""] | None = None


class DecoderModule(EasyDeLBaseModule):
    config: DecoderConfig

    def __init__(self, config: DecoderConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.model = config.decoder_spec().build(runtime)

    def shares_prefixes(self, length: int) -> bool:
        """Whether it takes `distinct` and `source` for rows of `length`, and then computes only those tokens.

        A plug-in's own `__call__`, `features` or network may know nothing of them.
        """
        calls = filter(None, (getattr(type(self), name, None) for name in ("__call__", "features")))
        ours = all(call.__module__.startswith("easydel.modules.") for call in calls)
        return ours and reads_distinct(self.model) and self.model.shares_prefixes(length)

    def _table(self, droppable: tuple[str, ...], **changes: Any) -> WeightTable:
        table = self.config.weight_table
        return replace(table, droppable=table.droppable + _NOT_WEIGHTS + droppable, **changes)

    @property
    def _tied_head(self) -> dict[str, str]:
        table = self.config.weight_table
        return {table.name("lm_head.weight"): table.name("model.embed_tokens.weight")}


class BaseDecoder(DecoderModule):
    @property
    def weight_table(self) -> WeightTable:
        table = self.config.weight_table
        return self._table(_HEADS, tied=self._tied_head, rename={**table.rename, f"^{table.prefix}": ""})

    @compiled
    def __call__(
        self, input_ids: Ids | None = None, attention_mask: Mask | None = None, **inputs: Any
    ) -> DecoderOutput:
        """`inputs` are `segment_ids` (0 is padding), `position_ids` and `inputs_embeds`."""
        return self.model(input_ids, attention_mask, **inputs)


class CausalLM(DecoderModule, GenerativeModule):
    def __init__(self, config: DecoderConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.lm_head = None if config.tie_word_embeddings else self._new_head()

    def _new_head(self) -> Linear:
        sizes = self.config.hidden_size, self.config.vocab_size
        return Linear(*sizes, self.runtime, axes=("embed", "vocab"), kind="embedding")

    def untie(self) -> None:
        """Declares a head of its own, for an adapter that trained it apart from the embedding and will fill it."""
        head = self._new_head()
        head.hf_name = self.weight_table.name("lm_head.weight").removesuffix(".weight")
        head.kernel.set_metadata(head=False)
        self.lm_head = nnx.data(head)

    @property
    def weight_table(self) -> WeightTable:
        return self._table(("^score",), tied=self._tied_head)

    def extra_weights(self, which: nnx.filterlib.Filter) -> int:
        """Gemma 4 has a larger table of tokens than its head."""
        return min(super().extra_weights(which), self.config.vocab_size * self.config.hidden_size)

    @property
    def max_positions(self) -> int | None:
        return self.model.spec.learned_positions

    @property
    def cache_expires_at(self) -> int | None:
        return next((r.limit for r in self.model.spec.rotaries if r and r.long_frequencies), None)

    @compiled
    def __call__(self, input_ids: Ids | None = None, attention_mask: Mask | None = None, **inputs: Any) -> Logits:
        """`inputs` are `segment_ids` (0 is padding), `position_ids` and `inputs_embeds`."""
        features = self.head(*self.model(input_ids, attention_mask, **inputs))
        return Logits(features.logits(self.runtime.precision), features.aux_loss)

    @compiled
    def features(self, input_ids: Ids | None = None, attention_mask: Mask | None = None, **inputs: Any) -> Features:
        return self.head(*self.model(input_ids, attention_mask, **inputs))

    def new_state(self, batch: int, capacity: int) -> tuple[Any, ...]:
        return self.model.new_state(batch, capacity)

    @compiled
    def extend(self, tokens: Ids, state: tuple[Any, ...] | None, where: Where) -> tuple[Features, tuple[Any, ...]]:
        """Reads more of each sequence, be it a prompt or one token. Returns their features, and the next state."""
        hidden, state = self.model.extend(tokens, state, where)
        return self.head(hidden), state

    def prompt(self, input_ids: Any, attention_mask: Any, inputs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
        if inputs:
            raise ValueError(f"generate has no option {', '.join(inputs)}")
        return input_ids, attention_mask, inputs

    def prefill(self, input_ids: Ids, attention_mask: Mask, length: int, **inputs: Any) -> tuple[Features, Cache]:
        hidden, cache = self.model.prefill(input_ids, attention_mask, length)
        return self.head(hidden), cache

    def step(self, token: PerSequence, cache: Cache) -> tuple[Features, Cache]:
        hidden, cache = self.model.step(token, cache)
        return self.head(hidden), cache

    def head(self, hidden: Float[Array, "... embed"], aux_loss: Float[Array, ""] | None = None) -> Features:
        hidden, weight = (self.lm_head or self.model.embed_tokens).as_head(hidden)
        return Features(hidden * self.model.spec.logit_scale, weight, self.model.spec.logit_softcap, aux_loss)


class SequenceClassifier(DecoderModule):
    def __init__(self, config: DecoderConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.score = Linear(config.hidden_size, config.num_labels, runtime)

    @property
    def weight_table(self) -> WeightTable:
        return self._table(_HEADS, tied=self._tied_head, heads=("^score",))

    @compiled
    def __call__(self, input_ids: Ids | None = None, attention_mask: Mask | None = None, **inputs: Any) -> Logits:
        """Scores each row's last token that is neither masked nor, as in transformers, `pad_token_id`."""
        hidden, aux_loss = self.model(input_ids, attention_mask, **inputs)
        real = real_tokens(hidden.shape[:2], attention_mask, inputs.get("segment_ids"))
        if input_ids is not None and self.config.pad_token_id is not None:
            real &= input_ids != self.config.pad_token_id
        last = (real * jnp.arange(real.shape[1])).argmax(1)
        pooled = jnp.take_along_axis(hidden, last[:, None, None], axis=1)[:, 0]
        return Logits(self.score(pooled).astype(jnp.float32), aux_loss)


def register_decoder(
    config: type[DecoderConfig], causal_lm: str | None = None
) -> tuple[type[BaseDecoder], type[CausalLM], type[SequenceClassifier]]:
    """Registers a family. Returns its base model, language model and classifier, named as in transformers.

    The names follow the config's: `XModel`, `XForCausalLM`, `XForSequenceClassification`. `causal_lm` replaces one.
    """
    register_config(config.model_type)(config)

    def register(task: TaskType, base: type, name: str) -> type:
        members = {"config_class": config, "__module__": config.__module__}
        cls = types.new_class(name, (base,), exec_body=lambda namespace: namespace.update(members))
        return register_module(task, config, config.model_type)(cls)

    family = config.__name__.removesuffix("Config")
    return (
        register(TaskType.BASE_MODULE, BaseDecoder, f"{family}Model"),
        register(TaskType.CAUSAL_LM, CausalLM, causal_lm or f"{family}ForCausalLM"),
        register(TaskType.SEQUENCE_CLASSIFICATION, SequenceClassifier, f"{family}ForSequenceClassification"),
    )
