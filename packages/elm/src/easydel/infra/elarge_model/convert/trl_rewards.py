"""The keys of TRL's GRPO and RLOO, which Axolotl's `trl` section has too."""

from typing import Any, get_args

from ..methods.grpo import Loss
from ..problems import shown
from .rules import (
    Draft,
    Rule,
    Unsupported,
    carry,
    choice,
    count,
    flag,
    idle,
    lacking,
    method,
    names,
    numbers,
    text,
)

METHODS = ("grpo", "rloo")
LOSSES = choice({name: name for name in get_args(Loss)})
_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")


def _rewards(draft: Draft, value: Any) -> None:
    if strange := [name for name in names(value) if name not in _REWARDS and "." not in name]:
        raise Unsupported(f"{shown(strange[0])} can't be found; name it as package.module.function")
    paths = [f"trl.rewards.{name}" if name in _REWARDS else name for name in names(value)]
    draft.put("trainer.reward_funcs", [":".join(path.rsplit(".", 1)) for path in paths])
    draft.put("trainer.reward_format", "messages")
    if {*names(value)} & {*_REWARDS}:
        draft.note("TRL's own rewards are imported from it, so it must be installed")


def _weights(draft: Draft, value: Any) -> None:
    """TRL's commands put a reward model first, and we last."""
    weights, first = numbers(value), draft.has("reward_model")
    draft.put("trainer.reward_weights", weights[first:] + weights[:first])


def _generation(draft: Draft, value: Any) -> None:
    """In the peer's micro-batches, until the conversion regroups them."""
    rows = draft.values.get("trainer.total_batch_size", 1)
    if count(value) % rows:
        raise Unsupported(f"isn't a multiple of a micro-batch's {rows} completions; check --devices")
    draft.put("trainer.steps_per_generation", count(value) // rows)


_BOTH, _GRPO, _RLOO = method(*METHODS), method("grpo"), method("rloo")
_SCALES = {"group": "group", "batch": "batch", "none": "none", "true": "group", "false": "none"}
GENERATION = Rule("generation_batch_size", "`trainer.steps_per_generation`", _generation, _BOTH)
RULES = (
    carry("num_generations", "trainer.num_return_sequences", count, _BOTH),
    *(
        carry(name, f"trainer.{name}", when=_BOTH)
        for name in ("temperature", "top_p", "top_k", "epsilon", "epsilon_high")
    ),
    *(carry(name, f"trainer.{name}", count, _BOTH) for name in ("num_iterations", "steps_per_generation")),
    carry("mask_truncated_completions", "trainer.mask_truncated_completions", flag, _BOTH),
    Rule("reward_funcs", "`trainer.reward_funcs`, with `reward_format: messages`", _rewards, _BOTH),
    carry("reward_model_name_or_path", "reward_model.name_or_path", text, _BOTH),
    Rule("reward_weights", "`trainer.reward_weights`", _weights, _BOTH),
    carry("importance_sampling_level", "trainer.importance_sampling_level", text, _GRPO),
    carry("scale_rewards", "trainer.scale_rewards", choice(_SCALES), _GRPO),
    *(carry(name, f"trainer.{name}", when=_GRPO) for name in ("delta", "sapo_temperature_pos", "sapo_temperature_neg")),
    carry("normalize_advantages", "trainer.normalize_advantages", flag, _RLOO),
    carry("reward_clip_range", "trainer.reward_clip_range", numbers, _RLOO),
    lacking("repetition_penalty top_entropy_quantile", "GRPO has no such setting here", 1),
    lacking("multi_objective_aggregation", "rewards are summed, then normalised", "sum_then_normalize"),
    lacking("use_bias_correction_kl", "the KL is always weighted by the ratio", True),
    lacking(
        "entropy_coef generation_kwargs min_p off_policy_mask_threshold sync_ref_model use_adaptive_entropy",
        "there is nothing like it here",
    ),
    idle(
        "cache_implementation ds3_gather_for_generation log_completions* log_multimodal log_unique_prompts "
        "max_tool_calling_iterations num_completions_to_print ref_model_* use_transformers_* use_vllm vllm_* "
        "cast_lm_head_to_fp32 entropy_coef_* entropy_target num_generations_eval vespo_*"
    ),
)
