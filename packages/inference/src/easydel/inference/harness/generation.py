"""A task's `generation_kwargs`, as the engine's settings."""

from collections.abc import Mapping
from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs

from ..params import SamplingParams

_SAMPLING = ("top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "seed")
_SEED = 1234  # lm-eval's


def sampling_params(kwargs: Mapping[str, Any], defaults: Mapping[str, Any]) -> SamplingParams:
    """As in transformers, the model's `defaults` fill in what the task leaves out, but never turn sampling on."""
    given = dict(normalize_gen_kwargs(dict(kwargs)))
    own = {name: value for name in _SAMPLING if (value := given.pop(name, None)) is not None}
    temperature = given.pop("temperature", 0.0)
    own |= {"temperature": temperature, "max_tokens": given.pop("max_gen_toks")}
    own["stop"] = [text for text in given.pop("until") if text]
    del given["do_sample"]  # The temperature says so too.
    if given.get("num_beams") == 1:
        del given["num_beams"]
    if given:
        raise ValueError(
            f"the engine has no {', '.join(given)}. It takes until, max_gen_toks, do_sample, temperature, "
            f"{', '.join(_SAMPLING)}"
        )
    # A stop string may be a special token.
    return SamplingParams(**{**defaults, "seed": _SEED, **own}, skip_special_tokens=False)


def room_for_prompt(params: SamplingParams, context: int) -> int:
    if (room := context - (params.max_tokens or 0)) < 1:
        raise ValueError(
            f"replies of {params.max_tokens} tokens leave no room for a prompt in the context of {context}; "
            "lower eval.max_new_tokens or raise esurge.max_model_len"
        )
    return room
