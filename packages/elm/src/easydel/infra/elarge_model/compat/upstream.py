"""What EasyDeL's configs can say and this stack doesn't do, by section.

A key that can't change the trained model is accepted and named in a warning. A key that could is refused, unless its
value asks for what happens anyway.
"""

from typing import Any, NamedTuple

from ..values import lookup

WRAPPERS = ("config", "elarge_model", "elm")
SERVE = ("serve", "server")

# Names, or patterns with `*`.
NO_EFFECT: dict[str, list[str]] = {
    section: names.split()
    for section, names in {
        "loader": "device from_torch trust_remote_code verbose",
        "sharding": "auto_shard_model fsdp_is_ep_bound partition_rules shard_fns sp_is_ep_bound use_ring_of_experts",
        "quantization": "platform qmm_* use_qmm_best_config",
        "quantization.model": "jax_native",
        "base_config": "operation_configs",
        "base_config.values": """
            attn_softmax_dtype blocksize_* decode_attn_mechanism easy_method flash_attention_backward_pass_impl
            fsdp_is_ep_bound hardware_abstraction kv_cache_sharding_sequence_axis_name lmhead_chunksize
            mla_attn_mechanism mla_attn_softmax_dtype moe_force_xla_gmm moe_method moe_tiling_size_* operation_configs
            pallas_* precompute_masks qmm_* scan_attention_layers scan_mlp_chunk_size scan_ring_attention
            sequence_axis_name sp_is_ep_bound use_expert_tensor_mode use_qmm_best_config use_ring_of_experts
            use_scan_mlp use_sharded_kv_caching use_sharding_constraint""",
        "esurge": "*",
        "eval": "*",
        "serve": "log_level oai_like_processor",
        "mixture": """
            block_mixture cache_expiry_seconds cache_remote_files cloud_* dask_storage_options enable_caching
            mixture_block_size num_workers pack_eos_token_id pack_on_the_fly pack_shuffle pack_shuffle_buffer_factor
            prefetch_* save shuffle_buffer_size use_fast_loader use_sharded_source""",
        "mixture.informs": "additional_fields",
        "mixture.tokenization": """
            batch_size batched keep_in_memory num_proc output_field padding remove_columns return_attention_mask""",
        "trainer": """
            auto_shard_states benchmark_interval benchmarks completion_chunk_size dataloader_num_workers
            dataloader_pin_memory dataset_batch_size dataset_num_proc do_eval do_last_save esurge_* eval_packing
            force_use_ref_model generate_during_eval generation_* ids_to_pop_from_dataset init_tx is_encoder_decoder
            is_fine_tuning label_pad_token_id lmhead_chunksize log_all_workers log_grad_norms
            log_training_generations_to_wandb logits_chunk_size logprob_vocab_chunk_size low_mem_usage
            merge_lora_before_* metrics_to_show_in_rich_pbar model_name num_of_sequences offload_* padding_value
            performance_mode precompute_ref_log_probs process_zero_is_admin progress_bar_type ref_logps_chunk_size
            ref_model_mixup_alpha ref_model_sync_steps remove_ckpt_after_load remove_unused_columns report_metrics
            report_steps save_optimizer_state save_tpu_preemption_checkpoints sparse_module_type
            step_partition_spec track_memory trainer_prefix use_data_collator use_esurge_generation use_grain verbose
            wandb_entity wandb_name watchers weight_distribution_*""",
    }.items()
}


class Refusal(NamedTuple):
    """Why a key is refused. It may still be null, or one of `harmless`."""

    advice: str
    harmless: tuple[Any, ...] = ()


def _each(names: str, advice: str, *harmless: Any) -> dict[str, Refusal]:
    return dict.fromkeys(names.split(), Refusal(advice, harmless))


_REMOVE = "remove it"
_PREPARE = "prepare the rows beforehand, or rename columns with mixture.informs.format_fields"

REFUSED: dict[str, dict[str, Refusal]] = {
    "quantization": _each("kv_cache", "the generation cache isn't quantized; set base_config.values.kvdtype"),
    "quantization.model": {
        **_each("bits runtime_dtype", "the format alone decides that"),
        **_each("simulate", "there is no quantization-aware training", False),
        **_each("pattern", "the choice of quantized layers is fixed", ".*"),
    },
    "base_config.values": {
        **_each("sharding_axis_dims sharding_axis_names sharding_dcn_axis_dims", "use the sharding section"),
        **_each("bits kv_cache_quantization_config quantization_config", "use the quantization section"),
        **_each("fcm_max_ratio fcm_min_ratio", "there is no forgetful causal masking", 0),
        **_each("mla_attn_dtype", "use attn_dtype"),
    },
    "serve": {
        **_each("admin_key", "set EASYDEL_API_KEY, which keeps the key out of the run folder"),
        **_each("enable_cors cors_origins ssl_certfile ssl_keyfile", "put a proxy in front of the server", False),
        **_each("enable_function_calling", "a request without tools gets no calls", True),
        **_each("tool_parser_name", "the chat template decides that", "auto"),
        **_each("reload", _REMOVE, False),
        **_each("workers", "one process holds the model", 1),
    },
    "mixture": {
        **_each("mixture_weights", "give each of mixture.informs a weight", {}),
        **_each("stop_strategy", "sources are mixed by their weights alone", "restart"),
        **_each("text_target_field", "use mixture.informs.content_field", "text"),
        **_each("image_target_field", _PREPARE, "image"),
        **_each("tokens_field_name", _PREPARE, "tokens", "input_ids"),
        **_each("tokenize_callback", _PREPARE),
    },
    "mixture.informs": {
        **_each("format_callback preprocessing_fn", _PREPARE),
        **_each("pixel_field", _PREPARE, "image", "images"),
        **_each("image_size", "the model's processor sets the size"),
    },
    "mixture.tokenization": {
        **_each("tokenizer", "use model.tokenizer"),
        **_each("text_field", "use mixture.informs.content_field", "text"),
        **_each("truncation", "rows are always cut or split at trainer.max_length", True),
        **_each("add_special_tokens", "the tokenizer and its template decide that", True),
    },
    "trainer": {
        **_each("aux_loss_enabled", "use router_aux_loss_coef", True),
        **_each("custom_scheduler", "use scheduler"),
        **_each("dataset_text_field", "use mixture.informs.content_field", "text"),
        **_each("disable_dropout", "set the dropout rates in model.extra_kwargs", True),
        **_each("do_train", "choose what runs with actions", True),
        **_each("extra_optimizer_kwargs", "use adam_beta1, adam_beta2 and adam_epsilon", {}),
        **_each("grain_shard_count grain_shard_index jax_distributed_config", "use the options of `easydel train`"),
        **_each("max_evaluation_steps per_epoch_evaluation_steps", "evaluation covers every held-out row"),
        **_each("per_epoch_training_steps", "use max_training_steps"),
        **_each("resume_if_possible", "a run always resumes; choose a new save_directory to start again", True),
        **_each("step_start_point force_step_start_point", "a run resumes from its newest checkpoint", 0),
        **_each("train_on_inputs", "use assistant_only_loss", False),
        **_each("truncation_mode", "a long row keeps its start", "keep_start"),
        **_each("rpo_alpha", "use loss_type: [sigmoid, sft] with loss_weights: [1, ALPHA]", False, {}),
        **_each("repetition_penalty", _REMOVE, 1),
        **_each(
            """add_special_tokens dataset_kwargs frequency_penalty loss_config max_loss_completion_tokens
            model_parameters presence_penalty pruning_module quantization_bits quantization_group_size
            quantization_mode reference_free skip_apply_chat_template sparsify_module
            state_apply_fn_kwarguments_to_model straight_through_emulator sync_ref_model tensor_straight_through
            tx_mu_dtype""",
            _REMOVE,
            False,
            {},
        ),
    },
}

# Values that EasyDeL takes for these keys.
LACKING: dict[str, list[str]] = {
    key: values.split()
    for key, values in {
        "trainer.trainer_type": """
            agentic_moshpit bco gfpo nash_md ppo rlvr sdpo
            sparse_distillation xpo""",
    }.items()
}

# What comes nearest to a method that is lacking.
NEAREST = {
    "ppo": "grpo or rloo, which learn from rewards with no value model",
    "bco": "kto, which learns from the same good and bad replies, or on pairs dpo with loss_type bco_pair",
    **dict.fromkeys(("xpo", "nash_md"), "grpo with a reward_model, or dpo on pairs that a judge has ranked"),
    "gfpo": "grpo, with a reward for what the samples would be filtered by, such as length",
}

MISSING_MECHANISMS = (
    *("autoregressive_decodeattn", "page_attention", "paged_flash_attention"),
    *("ragged_page_attention_v2", "ragged_page_attention_v3", "unified_attention"),
)

# EasyDeL's other names for actions.
ACTIONS = {
    **dict.fromkeys(("show", "config", "dump_config", "print_config"), "print"),
    **{f"{verb}_{syntax}": f"to_{syntax}" for verb in ("save", "write") for syntax in ("json", "yaml")},
    "server": "serve",
}

# Keys of other trainers that look nothing like ours.
HINTS = {
    **dict.fromkeys(("base_model", "base_model_name_or_path", "model_id", "model_name"), "model.name_or_path"),
    **dict.fromkeys(("model_name_or_path", "model_path", "pretrained_model_name_or_path"), "model.name_or_path"),
    **dict.fromkeys(("data", "dataset", "dataset_name", "datasets", "train_file"), "mixture.informs"),
    **dict.fromkeys(("cutoff_len", "max_seq_length", "sequence_len"), "trainer.max_length"),
    **dict.fromkeys(("val_set_size", "val_size"), "mixture.eval_fraction"),
    **dict.fromkeys(("lora_r", "lora_rank"), "trainer.lora.rank"),
    **{f"lora_{name}": f"trainer.lora.{name}" for name in ("alpha", "dropout", "target_modules")},
    **dict.fromkeys(("load_in_4bit", "load_in_8bit"), "quantization.model"),
    **dict.fromkeys(("bf16", "fp16", "torch_dtype"), "loader.dtype"),
    "micro_batch_size": "trainer.total_batch_size",
    "ref_model": "reference_model",
    "teacher_model_name_or_path": "teacher_model.name_or_path",
    "sample_packing": "mixture.pack_tokens",
    "epochs": "trainer.num_train_epochs",
    "gradient_clipping": "trainer.clip_grad",
    "lr": "trainer.learning_rate",
    "max_grad_norm": "trainer.clip_grad",
    "optim": "trainer.optimizer",
    "output_dir": "trainer.save_directory",
    "per_device_train_batch_size": "trainer.total_batch_size",
}


def drop_implied(config: dict[str, Any]) -> None:
    """Removes what EasyDeL writes to ask for what happens here anyway."""
    match config:
        case {"trainer": {"trainer_type": "kto", "loss_type": "kto"} as trainer}:
            del trainer["loss_type"]
    match config:
        case {"trainer": {"training_time_limit": limit} as trainer} if limit in (False, {}):
            del trainer["training_time_limit"]
    # It writes null for these when they are unset; here they always have a value.
    for path in ("base_config.values.gradient_checkpointing", "trainer.learning_rate_end", "trainer.max_length"):
        parent, _, name = path.rpartition(".")
        if isinstance(section := lookup(config, parent), dict) and section.get(name) is None:
            section.pop(name, None)
