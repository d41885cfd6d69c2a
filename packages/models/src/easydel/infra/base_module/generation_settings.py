"""The settings of transformers' GenerationConfig. Each is honoured, refused, or can't change the tokens."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

# The settings that are honoured, with transformers' defaults.
DEFAULTS: dict[str, Any] = {
    "max_new_tokens": None,
    "max_length": None,
    "min_new_tokens": 0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "top_h": 0.0,
    "remove_invalid_values": False,
    "repetition_penalty": 1.0,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
# The settings that would change the tokens and are not honoured, with the values that turn them off.
UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "penalty_alpha": 0.0,
    "guidance_scale": 1.0,
    "bad_words_ids": False,
    "sequence_bias": False,
    "stop_strings": False,
    "forced_bos_token_id": False,
    "forced_eos_token_id": False,
    "exponential_decay_length_penalty": False,
    "max_time": False,
    "token_healing": False,
    "watermarking_config": False,
    "dola_layers": False,
    "constraints": False,
    "force_words_ids": False,
    "is_assistant": False,
    "assistant_ensemble_weight": False,
}
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_new_tokens": (Integral, 1, np.inf),
    "max_length": (Integral, 0, np.inf),
    "min_new_tokens": (Integral, 0, np.inf),
    "top_k": (Integral, 0, np.inf),
    "temperature": (Real, 0, np.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "top_h": (Real, 0, 1),
    "repetition_penalty": (Real, 1e-6, np.inf),
}
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# These matter only to beams, to speed or to what else transformers returns. An export keeps them.
_INERT = """
early_stopping length_penalty num_beam_groups diversity_penalty low_memory renormalize_logits use_cache
cache_implementation cache_config max_cache_len prefill_chunk_size compile_config disable_compile
continuous_batching_config output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
use_mtp speculation_type num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
"""
KEYS = frozenset([*DEFAULTS, *UNSUPPORTED, *TOKEN_IDS, *_INERT.split()])


def from_model_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a config.json, where older models have them. Its own win over its decoder's."""
    levels = (config.get("text_config") or {}, config)
    found = {key: value for level in levels for key, value in level.items() if key in KEYS and value is not None}
    if config.get("force_bos_token_to_be_generated"):
        found["forced_bos_token_id"] = found.get("bos_token_id")
    return found


def check(settings: Mapping[str, Any]) -> None:
    for key, off in UNSUPPORTED.items():
        value = settings.get(key)
        if value is not None and (value is not False if off is False else value != off):
            cure = f"pass {key}={off} to go without it, or --no-model-defaults to `easydel generate`"
            raise ValueError(f"generate doesn't support {key}={value!r}; {cure}")
    for key, (kind, low, high) in _RANGES.items():
        value = settings[key]
        if value is not None and not (isinstance(value, kind) and low <= value <= high):  # type: ignore[operator]
            noun = "an integer" if kind is Integral else "a number"
            bounds = f"of at least {low}" if high == np.inf else f"from {low} to {high}"
            raise ValueError(f"{key} must be {noun} {bounds}, not {value!r}")
