"""Axolotl's keys."""

import math
import os
import re
from typing import Any

from ..problems import shown
from . import arguments, data
from .arguments import adapts, holds_out
from .rules import (
    Condition,
    Dialect,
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
    items,
    lacking,
    mapping,
    method,
    names,
    number,
    numbers,
    remark,
    switch,
    text,
)
from .trl import GRPO_RULES

_METHODS = {"ipo": "dpo", "simpo": "cpo", **{name: name for name in ("dpo", "orpo", "kto", "grpo")}}
_RL = method(*_METHODS.values())
_ALPACA = ("alpaca", "alpaca_chat", "alpaca_instruct", "alpaca_w_system", "gpteacher")
# The last part of a type such as `chatml.intel`, with the data's name for each of our columns.
_PREFERENCES: dict[str, dict[str, str]] = {
    **{name: {} for name in ("default", "prompt_pairs", "ultra", "argilla", "argilla_chat")},
    "intel": {"prompt": "question"},
    "icr": {"prompt": "input"},
}
_COLUMNS = {
    **{f"field_{name}": name for name in ("messages", "system", "tools", "instruction", "input", "output")},
    **{f"field_{name}": name for name in ("prompt", "chosen", "rejected", "completion", "label")},
}
_PLAIN_FORMAT = re.compile(r"(\s*\{\w+\})+\s*")
_SPEED_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin", "KernelsPlugin", "SwanLabPlugin")


def _begin(draft: Draft) -> None:
    given = draft.given
    if draft.on("fp16") or draft.on("float16") or draft.on("float32"):
        given["bf16"] = given["bf16"] if given["bf16"] != "auto" else False
    if not {"save_steps", "save_strategy", "saves_per_epoch"} & {*given}:
        given["saves_per_epoch"] = 1
    if "eval_steps" in given:
        given.setdefault("eval_strategy", "steps")
    if not {"warmup_steps", "warmup_ratio"} & {*given}:
        given["warmup_ratio"] = 0.03
        with draft.reading("warmup_steps"):
            draft.note("is unset, so warm-up is 3% of the steps; Axolotl would cap that at 100")
    if given.get("warmup_steps") == 1:
        given["warmup_steps"] = 2  # as Axolotl has it
    if "pretraining_dataset" in given:
        given["sample_packing"] = True
    if draft.on("reward_model"):
        draft.method = "reward"


def _method(draft: Draft, value: Any) -> None:
    if is_off(value):
        raise NoEffect
    draft.method = choice(_METHODS)(value)
    if value in ("ipo", "simpo"):
        draft.put("trainer.loss_type", value)


def _precision(draft: Draft, value: Any) -> None:
    half = "bf16" if draft.on("bf16") or draft.on("bfloat16") else "fp16"
    if half == "fp16" and not (draft.on("fp16") or draft.on("float16")):
        half = "fp32"
    draft.put("loader.dtype", "fp8" if draft.on("fp8") else half)
    if half == "bf16":  # Axolotl loads the weights in it too.
        draft.put("loader.param_dtype", half)


def _adapter(draft: Draft, value: Any) -> None:
    if is_off(value):
        raise NoEffect
    choice({"lora": None, "qlora": None})(value)
    if draft.on("lora_model_dir"):
        draft.put("model.adapter", text(draft.given["lora_model_dir"]))
    else:
        draft.put("trainer.lora", {})


def _targets(draft: Draft, value: Any) -> None:
    if not draft.on("lora_target_linear"):
        draft.put("trainer.lora.target_modules", value if isinstance(value, str) else names(value))
    elif beside := [name for name in names(value) if "lm_head" in name or "embed" in name]:
        raise Unsupported(f"{beside[0]} can't be added to all linear layers; list them all, without lora_target_linear")


def _processor_kwargs(value: Any) -> dict[str, Any]:
    """Axolotl passes them to `from_pretrained`, so they may hold a token."""
    return {key: item for key, item in mapping(value).items() if key != "token"}


def _special_tokens(draft: Draft, value: Any) -> None:
    roles = mapping(value) if draft.key == ("special_tokens",) else {"additional_special_tokens": value}
    merged = dict(draft.values.get("model.special_tokens", {}))
    for role, tokens in roles.items():
        many = role == "additional_special_tokens"
        merged[role] = [*merged.get(role, []), *map(text, items(tokens))] if many else text(tokens)
    if not merged:
        raise NoEffect
    draft.put("model.special_tokens", merged)


def _template(draft: Draft, value: Any) -> None:
    name = text(value)
    if name != "jinja" and not name.startswith("tokenizer_default"):
        data.named_template(draft, name)


def _shape(draft: Draft, inform: data.Inform, kind: Any) -> None:
    """What a data set's `type` says of its columns."""
    if isinstance(kind, dict):
        draft.note("prompts go into the chat template; to join them to their replies, set model.chat_template: none")
        for key, value in mapping(kind).items():
            with draft.reading(key):
                if key in _COLUMNS:
                    data.rename(inform, {_COLUMNS[key]: value})
                elif not is_off(value) and not _PLAIN_FORMAT.fullmatch(str(value)):
                    raise Unsupported("a prompt isn't reworded; put the words in the data or in model.chat_template")
        return
    family, _, variant = text(kind).lower().partition(".")
    family = family.partition(":")[0]
    if family in ("completion", "pretrain"):
        inform.setdefault("content_field", "text")
    elif family in _ALPACA and not variant:
        draft.note("instruction and input are one user turn of the chat template, without Alpaca's preamble")
    elif draft.method != "sft" and variant in _PREFERENCES and family in (*data.TEMPLATES, "chat_template"):
        data.rename(inform, _PREFERENCES[variant])
        if family in data.TEMPLATES:
            data.named_template(draft, family)
    elif text(kind).lower() not in ("chat_template", "sharegpt", "bradley_terry.chat_template"):
        raise Unsupported(f"{shown(kind)} is a strategy that we lack; `easydel data` shows how the rows are read")


def _option(draft: Draft, inform: data.Inform, key: str, value: Any) -> None:
    if key == "type":
        _shape(draft, inform, value)
    elif key in _COLUMNS:
        data.rename(inform, {_COLUMNS[key]: value})
    elif key in ("field", "text_column"):
        inform["content_field"] = text(value)
    elif key in ("message_field_role", "message_field_content"):
        data.check_spelling(key.removeprefix("message_field_"), value)
    elif key in ("message_property_mappings", "roles"):
        for part, spellings in mapping(value).items():
            data.check_spelling(part, spellings)
    elif key in ("field_thinking", "template_thinking_key"):
        data.check_spelling("reasoning", value)
    elif key == "chat_template":
        _template(draft, value)
    elif key == "chat_template_jinja":
        data.use_template(draft, text(value))
    elif key == "roles_to_train":
        if not (roles := {*names(value)}) or roles - {*data.SPEAKERS["assistant"]}:
            raise Unsupported("the replies are targets, or with train_on_inputs every turn")
    elif key in ("train_on_eos", "train_on_eot"):
        choice({"turn": None})(value)
    elif key in ("trust_remote_code", "ds_type", "preprocess_shards") or is_off(value):
        raise NoEffect
    else:
        raise Unsupported("a source has no such option")


def _datasets(draft: Draft, value: Any) -> None:
    section = draft.key[0]
    for index, entry in enumerate(items(value)):
        with draft.reading(index):
            entry = mapping({"path": entry} if isinstance(entry, str) else entry)
            if section == "pretraining_dataset":
                entry.setdefault("type", "pretrain")
                draft.put("mixture.streaming", True)
            entry.setdefault("split", entry.pop("train_on_split", None))
            where = {key: entry.pop(key, None) for key in ("name", "split", "revision")}
            inform = data.source(entry.pop("path", None), entry.pop("data_files", None), **where)
            if isinstance(files := inform.get("data_files"), str) and not os.path.isdir(files):
                inform.pop("name", None)
            for key, item in entry.items():
                with draft.reading(key):
                    _option(draft, inform, key, item)
            (data.hold_out if section == "test_datasets" else data.add)(draft, inform)


def _accumulation(draft: Draft, value: Any) -> None:
    rows = draft.values.get("trainer.total_batch_size", 1) // (draft.devices or 1)
    draft.put("trainer.gradient_accumulation_steps", max(1, count(value) // rows))


def _per_epoch(key: str, steps_key: str, when: Condition | None = None) -> Rule:
    def action(draft: Draft, value: Any) -> None:
        if is_off(value):
            raise NoEffect
        if arguments.by_epochs(draft):
            draft.put(f"trainer.{key}", count(value))
        else:  # Axolotl spreads them over max_steps, as if that were num_epochs long.
            times = max(1, count(value) * number(draft.given["num_epochs"]))
            draft.put(f"trainer.{steps_key}", math.ceil(draft.values["trainer.max_training_steps"] / times))

    return Rule(key, f"`trainer.{key}`; with `max_steps`, `{steps_key}`", action, when)


def _plugins(draft: Draft, value: Any) -> None:
    if others := [name for name in names(value) if not name.endswith(_SPEED_PLUGINS)]:
        raise Unsupported(f"{', '.join(others)}: Axolotl's plug-ins don't run here")
    raise NoEffect


def _wandb(draft: Draft, value: Any) -> None:
    draft.put("trainer.use_wandb", True)
    draft.put("trainer.wandb_project", text(value))


def _trl(draft: Draft, value: Any) -> None:
    defaults = {"num_generations": 8, "max_completion_length": 256} if draft.method == "grpo" else {}
    for key, item in (defaults | mapping(value)).items():
        with draft.reading(key):
            if draft.method != "grpo" and key != "beta":
                raise NoEffect
            if (rule := next((rule for rule in GRPO_RULES if rule.covers(key)), None)) is None:
                raise Unsupported("GRPO has no such setting here")
            rule.action(draft, item)


def _unfrozen(draft: Draft, value: Any) -> None:
    patterns = [text(one) for one in items(value)]
    if not patterns:
        raise NoEffect
    if any(re.search(r"\[\d*(:\d*)?\]$", pattern) for pattern in patterns):
        raise Unsupported("a weight is frozen whole; with LoRA, trainable_tokens trains some rows of an embedding")
    either = re.sub(r"(?<!\\)\.(?!\+)", "[.]", "|".join(patterns))  # To Axolotl a dot is a dot, except in `.+`.
    draft.put("trainer.frozen_parameters", [f"^(?!{either})"])


def _long_rows(draft: Draft, value: Any) -> None:
    if value != "truncate":
        draft.note("a row longer than sequence_len is cut, not dropped; `easydel data --only truncated` shows them")


def _config_source(draft: Draft, value: Any) -> None:
    if value != draft.given.get("base_model"):
        raise Unsupported("config.json is the model's own; override its values in model.extra_kwargs")
    raise NoEffect


RULES = (
    carry("base_model", "model.name_or_path", text),
    carry("revision_of_model model_revision", "model.revision", text),
    carry("tokenizer_config", "model.tokenizer", text),
    carry("overrides_of_model_config model_config", "model.extra_kwargs", mapping),
    switch("reinit_weights", "model.from_scratch", True),
    Rule("rl", "`trainer.trainer_type`: dpo, ipo, orpo, simpo, kto or grpo", _method),
    consulted("reward_model num_labels", "`trainer.trainer_type: reward`", method("reward")),
    Rule(
        "chat_template",
        "`model.chat_template` for chatml and llama3; otherwise the model's own template",
        _template,
    ),
    carry("chat_template_jinja", "model.chat_template", text),
    carry("processor_kwargs", "model.processor_kwargs", _processor_kwargs),
    carry("chat_template_kwargs", "model.chat_template_kwargs", mapping),
    Rule("special_tokens tokens", "`model.special_tokens`", _special_tokens),
    Rule("bf16 fp16 bfloat16 float16 float32 fp8", "`loader.dtype`, and for bf16 `param_dtype`", _precision),
    switch("load_in_8bit", "quantization.model", "int8"),
    switch("load_in_4bit", "quantization.model", "nf4"),
    Rule("datasets pretraining_dataset", "`mixture.informs`", _datasets),
    Rule("test_datasets", "`eval_files` or `eval_split` of a source", _datasets),
    Rule("val_set_size", "`mixture.eval_fraction`", arguments.held_out_share),
    switch("streaming", "mixture.streaming", True),
    carry("sample_packing", "mixture.pack_tokens", flag, method("sft")),
    carry("sequence_len", "trainer.max_length", count),
    carry("train_on_inputs", "trainer.assistant_only_loss", lambda value: not flag(value), method("sft")),
    Rule("adapter", "`trainer.lora`, for lora and qlora", _adapter),
    consulted("lora_model_dir", "`model.adapter`", lambda draft: draft.has("model.adapter")),
    consulted("lora_target_linear", "`trainer.lora.target_modules` unset, which is every linear layer", adapts),
    Rule("lora_target_modules", "`trainer.lora.target_modules`", _targets, adapts),
    carry("peft_trainable_token_indices", "trainer.lora.trainable_tokens", items, adapts),
    Rule("micro_batch_size", "`trainer.total_batch_size`, times `--devices`", arguments.batch),
    Rule(
        "batch_size",
        "`trainer.gradient_accumulation_steps`, if that is unset",
        _accumulation,
        lambda draft: "gradient_accumulation_steps" not in draft.given,
    ),
    Rule("optimizer", arguments.OPTIMIZER, arguments.optimizer),
    Rule("lr_scheduler", arguments.SCHEDULE, arguments.schedule),
    carry("orpo_alpha", "trainer.beta", when=method("orpo")),
    carry("rl_beta dpo_beta", "trainer.beta", when=_RL),
    carry("dpo_label_smoothing", "trainer.label_smoothing", when=method("dpo")),
    carry("dpo_loss_type", "trainer.loss_type", arguments.dpo_loss, method("dpo")),
    carry("dpo_loss_weights", "trainer.loss_weights", numbers, method("dpo")),
    carry("dpo_use_weighting", "trainer.use_weighting", flag, method("dpo")),
    *(carry(name, f"trainer.{name}", when=method("cpo")) for name in ("cpo_alpha", "simpo_gamma")),
    carry("kto_desirable_weight", "trainer.desirable_weight", when=method("kto")),
    carry("kto_undesirable_weight", "trainer.undesirable_weight", when=method("kto")),
    carry("center_rewards_coefficient", "trainer.center_rewards_coefficient", when=method("reward")),
    carry("max_prompt_len", "trainer.max_prompt_length", count, _RL),
    Rule("trl", "`beta`, and GRPO's keys, as TRL has them", _trl, _RL),
    switch("use_wandb", "trainer.use_wandb", True),
    Rule("wandb_project", "`trainer.use_wandb` and `wandb_project`", _wandb, lambda draft: draft.on("wandb_project")),
    *arguments.RULES,
    carry("num_epochs", "trainer.num_train_epochs", when=arguments.by_epochs),
    Rule(
        "cosine_min_lr_ratio",
        "`trainer.learning_rate_end`",
        arguments.end_ratio,
        lambda draft: draft.values.get("trainer.scheduler") == "cosine",
    ),
    _per_epoch("saves_per_epoch", "save_steps"),
    _per_epoch("evals_per_epoch", "evaluation_steps", holds_out),
    Rule("plugins", "No effect for Liger's and other kernels; any other is unsupported", _plugins),
    Rule("unfrozen_parameters", "`trainer.frozen_parameters`, for all other weights", _unfrozen),
    Rule(
        "freeze_mm_modules",
        "`trainer.frozen_parameters`, for the image tower and its projector",
        lambda draft, value: draft.put("trainer.frozen_parameters", [f"{arguments.TOWER}|{arguments.PROJECTOR}"]),
        lambda draft: draft.on("freeze_mm_modules") and not draft.has("trainer.frozen_parameters"),
    ),
    Rule("excess_length_strategy", "Long rows are always cut", _long_rows),
    Rule("base_model_config", "Unsupported unless it is `base_model`", _config_source),
    lacking("dataset_exact_deduplication", "copies of a row are kept; remove them from the data"),
    lacking("default_system_message", "put it in a `system` column, or in model.chat_template"),
    lacking("tensor_parallel_size context_parallel_size sequence_parallel_degree", "set sharding.axis_dims", 1),
    lacking("dpo_norm_loss", "the nearest is loss_type: sigmoid_norm"),
    lacking("rpo_alpha", "use loss_type: [sigmoid, sft] with loss_weights"),
    lacking(
        "cosine_constant_lr_ratio curriculum_sampling embedding_lr* gptq "
        "fix_untrained_tokens lisa_* lr_groups lr_quadratic_warmup peft peft_layers_to_transform process_reward_model "
        "qat relora* resize_token_embeddings_to_32x use_dft use_eaft use_pose",
        "there is nothing like it here",
    ),
    remark("tokenizer_use_mistral_common", "the tokenizer is read from tokenizer.json"),
    remark("image_size image_resize_algorithm", "an image's size is set in model.processor_kwargs"),
    remark("eot_tokens", "the token that ends a reply is found from the chat template"),
    remark("loss_watchdog_*", "a run stops only if it diverges"),
    idle(
        "auto_resume_from_checkpoints autotune_* base_model_ignore_patterns batch_flattening chunked_cross_entropy* "
        "cls_model_config comet_* cut_cross_entropy dataset_keep_in_memory dataset_prepared_path dataset_processes ddp "
        "deepcompile device_map do_causal_lm_eval dp_*_size dpo_padding_free dpo_use_liger_kernel dsv4_* "
        "eager_attention embeddings_skip_upcast eval_causal_lm_metrics eval_max_new_tokens eval_sample_packing "
        "eval_table_* experimental_skip_move_to_device expert_parallel_* experts_implementation flash_attention "
        "flash_attn_* flash_optimum flex_att* fp8_* fused_attn_kernel gc_collect_steps gc_steps "
        "gemma4_hybrid_attn_impl gpu_memory_limit gradio_* heads_k_stride hf_mlflow_* hf_use_auth_token "
        "is_*_derived_model layer_offloading llama4_linearized_experts lora_*_kernel lora_fan_in_fan_out lora_on_cpu "
        "loraplus_lr_embedding low_cpu_mem_usage max_memory mlflow_* model_type moe_bnb_fast moe_dequant_chunk_size "
        "multipack_real_batches nf4_backend otel_* pad_to_multiple_of pad_to_sequence_len ple_cpu_offload "
        "precompute_ref_log_probs pretrain_multipack_* processor_type profiler_* qlora_sharded_model_loading "
        "quantize_moe_experts ray_* resources_per_worker ring_attn_func s2_attention sage_attention sample_packing_* "
        "save_first_step sdp_attention sdpa_varlen selective_checkpointing shuffle_before_merging_datasets "
        "shuffle_merged_datasets skip_prepare_dataset streaming_multipack_* strict swanlab_* tiled_mlp* "
        "tokenizer_legacy tokenizer_save_jinja_files tokenizer_type tokenizer_use_fast torchdistx_path use_*_kernels "
        "use_comet use_kernels use_mlflow use_otel_metrics use_ray use_scattermoe use_sonicmoe use_swanlab "
        "use_tensorboard use_trackio vllm wandb_* xformers_attention"
    ),
)

AXOLOTL = Dialect(
    "Axolotl",
    {
        "micro_batch_size": 1,
        "sequence_len": 512,
        "sample_packing": False,
        "lr_scheduler": "cosine",
        "num_epochs": 1,
        "bf16": "auto",
        "seed": 42,
        "save_total_limit": 4,
        "output_dir": "./model-out",
    },
    RULES,
    _begin,
)
