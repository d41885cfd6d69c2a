"""Models that produce tokens, and the loop that draws them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from easydel.infra.base_config import EasyDeLBaseConfig

from .. import flops
from ..config import ModelConfig
from ..generation_settings import DEFAULTS, TOKEN_IDS, UNSUPPORTED, check, from_model_config
from ..hf.source import Source
from ..linear import einsum_float32
from ..module import EasyDeLBaseModule
from ..runtime import Runtime
from ..shapes import Ids, Mask, PerSequence, Real
from ..tracing import as_array, freeze, on_mesh, thaw
from .sampling import Sampler, id_list
from .views import for_inference, unstacked

_STRIDE = 64  # tokens between returns to Python, where Ctrl-C is noticed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Features:
    """What the logits are made of, so that a loss can apply the head in chunks."""

    hidden: Float[Array, "... embed"]
    weight: Float[Array, "vocab embed"]
    softcap: float | None = dataclasses.field(default=None, metadata={"static": True})
    aux_loss: Float[Array, ""] | None = None

    def logits(self, precision: jax.lax.PrecisionLike = None) -> Float[Array, "... vocab"]:
        return self.capped(einsum_float32("...w,vw->...v", self.hidden, self.weight, precision))

    def capped(self, logits: Float[Array, "... vocab"]) -> Float[Array, "... vocab"]:
        return jnp.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


class GenerativeModule(EasyDeLBaseModule, flops.Counted):
    """A model with `generate`. A subclass implements `features`, `prefill` and `step`."""

    main_input: ClassVar[str] = "input_ids"  # what the first argument of `generate` is

    def __init__(self, config: ModelConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        ids = {key: getattr(config, key, None) for key in TOKEN_IDS}
        self.generation_config = EasyDeLBaseConfig(**{key: value for key, value in ids.items() if value is not None})

    def features(self, *args: Any, **inputs: Any) -> Features:
        """Takes the arguments of `__call__`, and stops short of the head."""
        raise NotImplementedError

    def prefill(self, input_ids: Ids, attention_mask: Mask, length: int, **inputs: Any) -> tuple[Features, Any]:
        """Reads left-padded prompts. Returns their last position's features, and a cache for `length` positions."""
        raise NotImplementedError

    def step(self, token: PerSequence, cache: Any) -> tuple[Features, Any]:
        """Reads one more token of each row. Returns their features, and the cache in the same shapes."""
        raise NotImplementedError

    def prompt(self, input_ids: Any, attention_mask: Any, inputs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
        """Turns the arguments of `generate` into the ids to continue, their mask and `prefill`'s other inputs.

        It runs on the host. An encoder-decoder returns its start tokens here, and passes the source on as an input.
        """
        return input_ids, attention_mask, inputs

    def blank_inputs(self) -> dict[str, Any]:
        """For one row, the inputs that the model can't do without, other than ids. An engine compiles for these."""
        return {}

    @property
    def max_positions(self) -> int | None:
        """The longest sequence, for a model with learned positions."""
        return None

    @property
    def cache_expires_at(self) -> int | None:
        """The length beyond which earlier positions are encoded differently, so that the prompt is read again."""
        return None

    def extra_weights(self, which: nnx.filterlib.Filter) -> int:
        """The head, which is as large as the table of tokens whether it is tied or not."""
        tables = flops.weights(self, which, "embedding")
        return max((table.size for table in tables if self.config.vocab_size in table.shape), default=0)

    def generate(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        *,
        seed: int = 0,
        on_token: Callable[[np.ndarray], Any] | None = None,
        use_model_defaults: bool = True,
        **options: Any,
    ) -> np.ndarray:
        """Returns each prompt followed by its new tokens; a row that stops early is filled with `pad_token_id`.

        `options` are transformers' generation settings (docs/models.md lists them) and the model's other inputs.
        A setting that is left out or None comes from the model's generation config; without `use_model_defaults`,
        only the special tokens' ids do. `on_token` gets each step's tokens [batch] as they are drawn. With several
        processes, each passes the same arguments.
        """
        given = {key: value for key, value in options.items() if value is not None}
        inputs = {k: as_array(v) for k, v in given.items() if k not in DEFAULTS | UNSUPPORTED}
        saved = {key: value for key, value in self.generation_config.to_dict().items() if value is not None}
        if not use_model_defaults:
            saved = {key: saved[key] for key in TOKEN_IDS if key in saved}
        if "max_length" in given:
            saved.pop("max_new_tokens", None)
        settings = DEFAULTS | saved | given
        check(settings)
        input_ids, attention_mask, inputs = self.prompt(as_array(input_ids), as_array(attention_mask), inputs)
        prompts, mask = checked_prompts(input_ids, attention_mask, getattr(self.config, "vocab_size", None))
        count = self.budget(settings, prompts.shape[1], int(mask.sum(1).max()))
        tokens = _draw(self, prompts, mask, inputs, Sampler.from_settings(settings, seed), count, on_token)
        return np.concatenate([prompts, tokens], axis=1)

    def budget(self, settings: dict[str, Any], width: int, longest: int) -> int:
        room = np.inf if self.max_positions is None else self.max_positions - longest
        count = settings["max_new_tokens"]
        if count is None:
            count = min(room, settings["max_length"] - width if settings["max_length"] else 20)
        if count > room or room < 1:
            raise ValueError(
                f"A prompt of {longest} tokens and {max(count, 1)} new ones don't fit the model's {self.max_positions} "
                "positions; shorten the prompt or lower max_new_tokens"
            )
        if count < 1:
            raise ValueError(f"The prompt already fills max_length={settings['max_length']}; set max_new_tokens")
        return int(count)

    def _read_extras(self, source: Source) -> None:
        if (values := source.json("generation_config.json")) is None:
            values = from_model_config(self.config.to_dict())
        saved = {key: value for key, value in values.items() if value is not None}
        self.generation_config = EasyDeLBaseConfig(**self.generation_config.to_dict() | saved)

    def _extras(self, stop_ids: list[int]) -> dict[str, Any]:
        values = self.generation_config.to_dict()
        values.pop("_from_model_config", None)  # it would let config.json override this file
        own = id_list(values.get("eos_token_id")) + id_list(vars(self.config).get("eos_token_id"))
        if ids := list(dict.fromkeys(own + stop_ids)):
            values["eos_token_id"] = ids if len(ids) > 1 else ids[0]
        return {"generation_config.json": values}


def checked_prompts(input_ids: Any, attention_mask: Any, vocabulary: int | None) -> tuple[np.ndarray, np.ndarray]:
    ids = np.asarray(input_ids)
    if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
        raise ValueError(f"input_ids must be integers of shape [batch, length], not {ids.dtype} of shape {ids.shape}")
    mask = np.ones(ids.shape, bool) if attention_mask is None else np.asarray(attention_mask) != 0
    if mask.shape != ids.shape:
        raise ValueError(f"attention_mask has shape {mask.shape}, but input_ids has shape {ids.shape}")
    if vocabulary and (outside := ids[mask & ((ids < 0) | (ids >= vocabulary))]).size:
        raise ValueError(f"Token {outside[0]} is outside the vocabulary of {vocabulary}; is the tokenizer the model's?")
    return ids.astype(np.int32), mask


def bucket(length: int) -> int:
    """A length rounded up to one of a few sizes, so that few programs are compiled."""
    return max(16, 1 << (length - 1).bit_length()) if length <= 512 else -(-length // 512) * 512


class _State(NamedTuple):
    drawn: Any  # the number of new tokens so far
    tokens: Any  # [batch, capacity]
    done: Any  # [batch]
    seen: Any = None  # [batch, vocabulary], for the repetition penalty
    cache: Any = None


def _draw(
    model: GenerativeModule,
    prompts: np.ndarray,
    mask: np.ndarray,
    inputs: dict[str, Any],
    sampler: Sampler,
    count: int,
    on_token: Callable[[np.ndarray], Any] | None,
) -> np.ndarray:
    leases: list[np.ndarray] = []
    reader, writer = for_inference(model, leases)
    tokens = np.zeros((len(prompts), bucket(count)), np.int32)
    done = ~mask.any(1)
    # After these numbers of new tokens some row's cache is out of date, and everything is read again.
    expiry = model.cache_expires_at
    restarts = {0} if expiry is None else {0, *(expiry + 1 - mask.sum(1)).tolist()}
    drawn = 0
    while drawn < count and not (drawn and done.all()):
        if drawn in restarts:
            ids = np.concatenate([prompts, tokens[:, :drawn]], axis=1)
            ids, real = _left_padded(ids, np.pad(mask, ((0, 0), (0, drawn)), constant_values=True))
            state = _start(reader, ids, real, freeze(inputs), sampler, _State(np.int32(drawn), tokens, done))
        else:
            until = min(count, drawn + (1 if on_token else _STRIDE), *(step for step in restarts if step > drawn))
            state = _advance(writer, sampler, np.int32(until), state)
        # Copies, since the next call reuses the state's memory.
        drawn, tokens, done = int(np.array(state.drawn)), np.array(state.tokens), np.array(state.done)
        if on_token:
            on_token(tokens[:, drawn - 1])
    return tokens[:, :drawn]


def _left_padded(ids: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lengths = mask.sum(1)
    width = bucket(int(lengths.max()))
    real = np.arange(width) >= width - lengths[:, None]
    padded = np.zeros(real.shape, np.int32)
    padded[real] = ids[mask]
    return padded, real


@jax.jit
def _start(model: GenerativeModule, ids: Ids, mask: Real, inputs: Any, sampler: Sampler, state: _State) -> _State:
    with on_mesh(model.mesh):
        features, cache = model.prefill(ids, mask, ids.shape[1] + state.tokens.shape[1], **thaw(inputs))
        seen = None
        if sampler.penalty is not None:
            seen = jnp.zeros((len(ids), len(features.weight)), bool).at[jnp.arange(len(ids))[:, None], ids].max(mask)
        state = _choose(model.runtime, sampler, features, state._replace(seen=seen, cache=cache))
        return _readable(model.runtime, state)


@functools.partial(jax.jit, donate_argnames="state")
def _advance(model: GenerativeModule, sampler: Sampler, until: jax.Array, state: _State) -> _State:
    def step(state: _State) -> _State:
        features, cache = unstacked(model).step(state.tokens[:, state.drawn - 1], state.cache)
        return _choose(model.runtime, sampler, features, state._replace(cache=cache))

    with on_mesh(model.mesh):
        state = jax.lax.while_loop(lambda state: (state.drawn < until) & ~state.done.all(), step, state)
        return _readable(model.runtime, state)


def _readable(runtime: Runtime, state: _State) -> _State:
    """Replicates what the host reads, so that every process has all of it."""
    return state._replace(**{name: runtime.constrain(getattr(state, name)) for name in ("drawn", "tokens", "done")})


def _choose(runtime: Runtime, sampler: Sampler, features: Features, state: _State) -> _State:
    token = sampler(runtime.constrain(features.logits(runtime.precision), "batch"), state.seen, state.drawn)
    token = jnp.where(state.done, sampler.pad_id, token).astype(jnp.int32)
    return _State(
        drawn=state.drawn + 1,
        tokens=state.tokens.at[:, state.drawn].set(token),
        done=state.done | jnp.isin(token, sampler.stop_ids),
        seen=None if state.seen is None else state.seen.at[jnp.arange(len(token)), token].set(True, mode="drop"),
        cache=state.cache,
    )
