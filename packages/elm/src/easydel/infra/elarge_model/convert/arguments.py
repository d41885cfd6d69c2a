"""The rules for transformers' `TrainingArguments`, on which all three peers are built."""

import math
from typing import Any

from ..methods.preferences import DPO_LOSSES
from ..problems import shown
from .rules import (
    Draft,
    NoEffect,
    Rule,
    Unsupported,
    carry,
    choice,
    consulted,
    count,
    flag,
    idle,
    is_off,
    lacking,
    mapping,
    method,
    names,
    number,
    remark,
    switch,
    text,
)

DEFAULTS = {
    "per_device_train_batch_size": 8,
    "lr_scheduler_type": "linear",
    "num_train_epochs": 3,
    "seed": 42,
    "save_steps": 500,
    "output_dir": "trainer_output",
}
DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
# Arguments of `from_pretrained` that change nothing of what is loaded.
IDLE_LOADING = ("attn_implementation", "trust_remote_code", "use_cache", "device_map", "token")
TOWER = r"vision_tower|vision_model|visual\.(?!merger)"
PROJECTOR = r"multi_modal_projector|connector|embed_vision|visual\.merger"

_ADAMW = ("adamw", "adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_torch_xla", "adamw_apex_fused")
_ADAMW_8BIT = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "ao_adamw_8bit")
_OPTIMIZERS = {
    **dict.fromkeys((*_ADAMW, "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(_ADAMW_8BIT, "adamw_8bit"),
    **dict.fromkeys(("lion_32bit", "paged_lion_32bit"), "lion"),
    **{name: name for name in ("adafactor", "rmsprop", "muon")},
}
_WIDER = {
    **dict.fromkeys(("adamw_torch_4bit", "ao_adamw_4bit", "ao_adamw_fp8"), "adamw_8bit"),
    **dict.fromkeys(("lion_8bit", "paged_lion_8bit"), "lion"),
}
_SCHEDULES = {
    "constant": "none",
    "cosine_with_min_lr": "cosine",
    **{name: name for name in ("linear", "cosine", "constant_with_warmup", "warmup_stable_decay")},
}


def dpo_loss(value: Any) -> str | list[str]:
    losses = [choice(DPO_LOSSES)(name) for name in names(value)]
    return losses[0] if len(losses) == 1 else losses


def adapts(draft: Draft) -> bool:
    return draft.has("trainer.lora")


def _drops(draft: Draft) -> bool:
    """The peers' preference trainers switch off the adapter's dropout with the model's. Ours would leave it on."""
    return adapts(draft) and is_off(draft.given.get("disable_dropout", draft.method not in ("sft", "grpo", "rloo")))


def holds_out(draft: Draft) -> bool:
    return draft.holds_out


def _strategy(draft: Draft, *keys: str) -> str | None:
    value = next((draft.given[key] for key in keys if key in draft.given), None)
    return None if value is None else "no" if is_off(value) else str(value).lower()


def evaluates(draft: Draft) -> bool:
    return _strategy(draft, "eval_strategy", "evaluation_strategy") not in (None, "no")


def batch(draft: Draft, value: Any) -> None:
    draft.put("trainer.total_batch_size", count(value) * (draft.devices or 1))
    if not draft.devices:
        draft.note("is for each device, and one is assumed; for the batch of a run on N, pass --devices N")


def optimizer(draft: Draft, value: Any) -> None:
    draft.put("trainer.optimizer", ours := choice(_OPTIMIZERS | _WIDER)(value))
    if value in _WIDER:
        draft.note(f"{ours} makes the same update, and keeps its state in more bits")
    if ours == "lion":  # transformers gives Lion the betas of Adam.
        draft.put("trainer.adam_beta2", 0.999)


def _adam(name: str, *others: str) -> Rule:
    takers = ("adamw", "adamw_8bit", "muon", *others)
    return carry(name, f"trainer.{name}", when=lambda draft: draft.values.get("trainer.optimizer", "adamw") in takers)


def schedule(draft: Draft, value: Any) -> None:
    draft.put("trainer.scheduler", choice(_SCHEDULES)(value))


def end_ratio(draft: Draft, value: Any) -> None:
    rate = number(value) * draft.values.get("trainer.learning_rate", 0)
    draft.put("trainer.learning_rate_end", float(f"{rate:.12g}"))


def _schedule_options(draft: Draft, value: Any) -> None:
    for key, item in mapping(value).items():
        with draft.reading(key):
            if key == "min_lr":
                draft.put("trainer.learning_rate_end", number(item))
            elif key in ("min_lr_rate", "min_lr_ratio"):
                end_ratio(draft, item)
            elif key == "num_decay_steps":
                draft.put("trainer.decay_steps", count(item))
            elif key == "decay_type":
                draft.put("trainer.decay_type", text(item))
            elif (key, item) not in (("num_cycles", 0.5), ("warmup_type", "linear")):
                raise Unsupported("no schedule here has this option")


def _warms_up(draft: Draft) -> bool:
    return draft.values.get("trainer.scheduler") != "none"  # transformers' `constant` starts at the full rate.


def _warmup(draft: Draft, value: Any) -> None:
    if not (steps := number(value)):
        raise NoEffect
    draft.put("trainer.warmup_ratio" if steps < 1 else "trainer.warmup_steps", steps if steps < 1 else int(steps))


def _steps(draft: Draft, value: Any) -> None:
    if number(value) <= 0:
        raise NoEffect
    draft.put("trainer.max_training_steps", count(value))


def by_epochs(draft: Draft) -> bool:
    return not draft.has("trainer.max_training_steps")


def interval(draft: Draft, value: Any, steps_key: str, epoch_key: str) -> None:
    """Below 1, it is a share of the run."""
    if (steps := number(value)) <= 0:
        raise NoEffect
    if steps >= 1:
        draft.put(steps_key, int(steps))
    elif total := draft.values.get("trainer.max_training_steps"):
        draft.put(steps_key, math.ceil(total * steps))
    else:
        times = 1 / (steps * (draft.values.get("trainer.num_train_epochs") or 1))
        draft.put(epoch_key, max(1, round(times)))
        if not math.isclose(times, draft.values[epoch_key]):
            draft.note(f"is rounded to {epoch_key}: {draft.values[epoch_key]}")


def _saves(draft: Draft, value: Any) -> None:
    if (strategy := _strategy(draft, "save_strategy")) == "epoch":
        draft.put("trainer.saves_per_epoch", 1)
    elif strategy == "best" and draft.holds_out:
        draft.put("trainer.keep_best", True)
    elif strategy not in ("steps", "no", "best"):
        raise Unsupported(f"expected no, steps, epoch or best, got {shown(value)}")


def _evaluations(draft: Draft, value: Any) -> None:
    if not evaluates(draft):
        raise NoEffect
    if choice({"steps": False, "epoch": True})(value):
        draft.put("trainer.evals_per_epoch", 1)
    elif "eval_steps" not in draft.given:
        _evaluation_steps(draft, draft.given.get("logging_steps", 500))


def _evaluation_steps(draft: Draft, value: Any) -> None:
    interval(draft, value, "trainer.evaluation_steps", "trainer.evals_per_epoch")


def _logging(draft: Draft, value: Any) -> None:
    if number(value) < 1:
        raise NoEffect
    draft.put("trainer.log_steps", int(number(value)))


def _reports(draft: Draft, value: Any) -> None:
    if "wandb" not in names(value):
        raise NoEffect
    draft.put("trainer.use_wandb", True)


def _best(draft: Draft, value: Any) -> None:
    if not flag(value):
        raise NoEffect
    draft.put("trainer.keep_best", True)
    draft.note("export/ has the last weights; `easydel export RUN OUT --checkpoint best` writes the best")


def _limit(draft: Draft, value: Any) -> None:
    if number(value) <= 0:
        raise NoEffect
    draft.put("trainer.save_total_limit", count(value))


def held_out_share(draft: Draft, value: Any) -> None:
    if not number(value):
        raise NoEffect
    draft.put("mixture.eval_fraction", number(value))


def recomputation(draft: Draft, value: Any) -> None:
    if is_off(value.get("enabled", True) if isinstance(value, dict) else value):
        raise NoEffect
    draft.put("base_config.values.gradient_checkpointing", "nothing_saveable")
    if "offload" in str(value) and not isinstance(value, dict):
        draft.put("base_config.values.offload_activations", True)


def precision(draft: Draft, value: Any) -> None:
    draft.put("loader.dtype", "bf16" if draft.on("bf16") else "fp16" if draft.on("fp16") else "fp32")


OPTIMIZER = "`trainer.optimizer`: AdamW in 32 or 8 bits, paged or not, Lion, Adafactor, RMSprop or Muon"
SCHEDULE = f"`trainer.scheduler`: {', '.join(_SCHEDULES)}"
RULES = (
    Rule("per_device_train_batch_size", "`trainer.total_batch_size`, times `--devices`", batch),
    carry("gradient_accumulation_steps", "trainer.gradient_accumulation_steps", count),
    carry("learning_rate", "trainer.learning_rate"),
    Rule("optim", OPTIMIZER, optimizer),
    _adam("adam_beta1", "lion"),
    _adam("adam_beta2", "lion"),
    _adam("adam_epsilon"),
    carry("weight_decay", "trainer.weight_decay"),
    carry("max_grad_norm", "trainer.clip_grad"),
    Rule("lr_scheduler_type", SCHEDULE, schedule),
    Rule("lr_scheduler_kwargs", "`trainer.learning_rate_end`, `decay_steps` and `decay_type`", _schedule_options),
    Rule("warmup_steps", "`trainer.warmup_steps`; below 1, `warmup_ratio`. None under `constant`", _warmup, _warms_up),
    carry(
        "warmup_ratio",
        "trainer.warmup_ratio",
        when=lambda draft: _warms_up(draft) and not draft.has("trainer.warmup_steps"),
    ),
    Rule("max_steps", "`trainer.max_training_steps`, in place of any number of epochs", _steps),
    carry("num_train_epochs", "trainer.num_train_epochs", when=by_epochs),
    carry("seed", "trainer.seed"),
    carry("neftune_noise_alpha", "trainer.neftune_noise_alpha", when=lambda draft: draft.on("neftune_noise_alpha")),
    switch("full_determinism", "trainer.deterministic", True),
    switch("use_cpu no_cuda", "platform.backend", "cpu"),
    Rule(
        "gradient_checkpointing activation_checkpointing",
        "`base_config.values.gradient_checkpointing: nothing_saveable`",
        recomputation,
    ),
    switch("activation_offloading", "base_config.values.offload_activations", True),
    carry("output_dir", "trainer.save_directory", text),
    Rule("save_strategy", "`trainer.saves_per_epoch: 1` for `epoch`, and `keep_best` for `best`", _saves),
    Rule(
        "save_steps",
        "`trainer.save_steps`; below 1, that share of the run",
        lambda draft, value: interval(draft, value, "trainer.save_steps", "trainer.saves_per_epoch"),
        lambda draft: _strategy(draft, "save_strategy") in (None, "steps"),
    ),
    Rule("save_total_limit", "`trainer.save_total_limit`", _limit),
    Rule("logging_steps", "`trainer.log_steps`", _logging),
    Rule("report_to", "`trainer.use_wandb`. TensorBoard's files are always written", _reports),
    Rule("eval_strategy evaluation_strategy", "`trainer.evals_per_epoch: 1` for `epoch`", _evaluations, holds_out),
    Rule(
        "eval_steps",
        "`trainer.evaluation_steps`; below 1, that share of the run",
        _evaluation_steps,
        lambda draft: draft.holds_out and _strategy(draft, "eval_strategy", "evaluation_strategy") == "steps",
    ),
    Rule(
        "per_device_eval_batch_size eval_batch_size",
        "`trainer.eval_batch_size`, times `--devices`",
        lambda draft, value: draft.put("trainer.eval_batch_size", count(value) * (draft.devices or 1)),
        lambda draft: draft.holds_out and draft.method not in ("grpo", "rloo"),
    ),
    Rule("load_best_model_at_end", "`trainer.keep_best`", _best, holds_out),
    carry(
        "metric_for_best_model",
        "trainer.metric_for_best_model",
        lambda name: "eval_" + text(name).removeprefix("eval_"),
        holds_out,
    ),
    carry("greater_is_better", "trainer.greater_is_better", flag, holds_out),
    carry("early_stopping_patience early_stopping_steps", "trainer.early_stopping_patience", count, holds_out),
    carry("use_rslora peft_use_rslora", "trainer.lora.use_rslora", flag, adapts),
    carry("lora_alpha", "trainer.lora.alpha", when=adapts),
    carry("lora_dropout", "trainer.lora.dropout", when=_drops),
    consulted("disable_dropout", "`trainer.lora.dropout` unset", adapts),
    carry("lora_r lora_rank", "trainer.lora.rank", count, adapts),
    carry("lora_modules_to_save additional_target", "trainer.lora.modules_to_save", names, adapts),
    lacking("use_dora peft_use_dora loraplus_lr_ratio", "there is only plain LoRA", when=adapts),
    lacking("lora_target_parameters", "name the experts' projections in trainer.lora.target_modules", when=adapts),
    lacking("label_smoothing_factor", "the cross-entropy has no label smoothing", when=method("sft")),
    lacking("optim_args optim_target_modules", "an optimizer takes only the adam_* keys"),
    lacking("auto_find_batch_size", "give the batch; `easydel plan` says what fits"),
    lacking("average_tokens_across_devices", "a loss is always averaged over all devices", unless=True),
    remark("dataloader_drop_last", "the last batch of an epoch is padded and trained on"),
    remark("push_to_hub hub_model_id", "upload the export with `easydel push`"),
    remark("resume_from_checkpoint", "a run resumes from its own folder, and from no other trainer's"),
    remark("deepspeed fsdp fsdp_config", "weights and optimizer state are sharded over all devices"),
    idle(
        "accelerator_config attn_implementation batch_eval_metrics bf16_full_eval data_seed dataloader_* "
        "dataset_num_proc ddp_* debug disable_tqdm do_eval do_predict do_train enable_jit_checkpoint "
        "eval_accumulation_steps eval_delay eval_do_concat_batches eval_on_start eval_use_gather_object fp16_full_eval "
        "fsdp_* *_checkpointing_kwargs group_by_length hub_* ignore_data_skip include_* label_names length_column_name "
        "liger_* local_rank log_level* log_on_each_node logging_* overwrite_output_dir prediction_loss_only project "
        "remove_unused_columns restore_callback_states_from_checkpoint run_name save_on_each_node save_only_model "
        "save_safetensors skip_memory_metrics tf32 torch_compile* torch_empty_cache_steps trackio_* trust_remote_code "
        "push_to_hub_* use_cache use_liger_kernel"
    ),
)
