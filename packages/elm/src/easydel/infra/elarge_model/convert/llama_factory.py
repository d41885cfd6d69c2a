"""LLaMA-Factory's keys, and the entries of its `dataset_info.json`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..files.document import read_mapping
from ..problems import did_you_mean, shown
from ..values import plain
from . import arguments, data
from .arguments import adapts
from .rules import (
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
    lacking,
    mapping,
    method,
    names,
    number,
    remark,
    switch,
    text,
)

_INDEX = "dataset_info.json"
_STAGES = {"pt": "sft", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "kto_tag": "label"}
_SAME_COLUMNS = ("messages", "history", "system", "tools", "images", "chosen", "rejected")
_PARTS = {
    "freeze_vision_tower": arguments.TOWER,
    "freeze_multi_modal_projector": arguments.PROJECTOR,
    "freeze_language_model": "language_model|text_model|lm_head",
}
_MOST_LAYERS = 1024
_TAGS = {"observation": "tool"}


def _begin(draft: Draft) -> None:
    given = draft.given
    given.setdefault("packing", given["stage"] == "pt" or draft.on("neat_packing"))
    given.setdefault("gradient_checkpointing", not draft.on("disable_gradient_checkpointing"))
    if given["stage"] == "rm":
        given.setdefault("disable_dropout", False)
    with suppress(Unsupported):  # The rank's own rule says what is wrong with it.
        given.setdefault("lora_alpha", 2 * count(given["lora_rank"]))
    with draft.reading("ray_num_workers"):
        draft.devices = draft.devices or (count(given["ray_num_workers"]) if "ray_num_workers" in given else None)


def _stage(draft: Draft, value: Any) -> None:
    draft.method = choice(_STAGES)(value)


def _loss(draft: Draft, value: Any) -> None:
    draft.method = choice(dict.fromkeys(("sigmoid", "ipo", "hinge"), "dpo") | {"orpo": "orpo", "simpo": "cpo"})(value)
    if draft.method != "orpo":
        draft.put("trainer.loss_type", value.lower())
    if draft.method == "cpo":  # Its SimPO has no cross-entropy.
        draft.put("trainer.cpo_alpha", 0)


def _thawed(draft: Draft) -> list[str]:
    """Patterns for the last layers, or with a negative count the first, and for any extra modules."""
    given, size = draft.given, number(draft.given.get("freeze_trainable_layers", 2))
    wanted, first = count(abs(size)), 0
    if wanted > _MOST_LAYERS:
        raise Unsupported(f"freeze_trainable_layers is above the limit of {_MOST_LAYERS}")
    if size > 0:
        if not os.path.isfile(path := os.path.join(text(given.get("model_name_or_path")), "config.json")):
            raise Unsupported("the last layers are known only for a local model; set trainer.frozen_parameters")
        config = plain(read_mapping(path).data)
        first = max(0, count(mapping(config.get("text_config") or config).get("num_hidden_layers")) - wanted)
    layers = "|".join(map(str, range(first, first + wanted)))
    parts = ["" if name == "all" else f".*{name}" for name in names(given.get("freeze_trainable_modules", "all"))]
    return [*(rf"\.(?:{layers})\.{part}" for part in parts), *names(given.get("freeze_extra_modules", []))]


def _sees(draft: Draft) -> bool:
    return "images" in draft.seen


def _freezing(draft: Draft, value: Any) -> None:
    parts = [pattern for key, pattern in _PARTS.items() if draft.on(key)]
    if not flag(value):
        raise NoEffect
    if (pattern := "|".join(parts)) not in (frozen := draft.values.get("trainer.frozen_parameters", [])):
        draft.put("trainer.frozen_parameters", [*frozen, pattern])


def _tuning(draft: Draft, value: Any) -> None:
    if value == "freeze":
        draft.put("trainer.frozen_parameters", [f"^(?!.*(?:{'|'.join(_thawed(draft))}))"])
    if choice({"lora": True, "full": False, "freeze": False})(value) and not draft.has("model.adapter"):
        draft.put("trainer.lora", {})
    if value == "lora" and draft.values.get("loader.dtype") == "bf16":  # Only what is trained is held in float32.
        draft.put("loader.param_dtype", "bf16")


def _adapter(draft: Draft, value: Any) -> None:
    if len(names(value)) != 1 or draft.on("create_new_adapter"):
        raise Unsupported("one adapter can be trained further; merge any other into the model first")
    draft.put("model.adapter", names(value)[0])


def _targets(draft: Draft, value: Any) -> None:
    if names(value) != ["all"]:
        draft.put("trainer.lora.target_modules", names(value))


def _pure(draft: Draft, value: Any) -> None:
    if not flag(value):
        raise NoEffect
    draft.put("loader.dtype", "bf16")
    draft.put("loader.param_dtype", "bf16")


def _folder(draft: Draft) -> str:
    """LLaMA-Factory looks from the working folder. We also look from the config's, and from those above it."""
    named, config = text(draft.given["dataset_dir"]), Path(draft.location)
    if named.startswith("REMOTE:"):
        raise Unsupported(f"download the {_INDEX} of dataset_dir, and name its folder")
    for folder in (named, *(os.path.join(parent, named) for parent in config.parents), str(config.parent)):
        if os.path.isfile(os.path.join(folder, _INDEX)):
            return os.path.normpath(folder)
    raise Unsupported(f"{os.path.join(named, _INDEX)} isn't here; set dataset_dir to the folder that has it")


def _inform(draft: Draft, name: str) -> data.Inform:
    if draft.given["dataset_dir"] == "ONLINE":
        return {"type": name}
    index = plain(read_mapping(os.path.join(folder := _folder(draft), _INDEX)).data)
    if name not in index:
        raise Unsupported(f"{os.path.join(folder, _INDEX)} has no {shown(name)}{did_you_mean(name, index)}")
    entry = mapping(index[name])
    hub, file, split = entry.pop("hf_hub_url", None), entry.pop("file_name", None), entry.pop("split", None)
    if hub is None and (file is None or "script_url" in entry):
        raise Unsupported("needs a file_name or an hf_hub_url")
    subset = entry.pop("subset", None)
    if hub is None:
        inform = data.source("json", os.path.join(folder, text(file)), split=split)
    else:
        inform = data.source(hub, name=subset, split=split)
    for key, value in entry.items():
        with draft.reading(key):
            _option(draft, inform, key, value)
    columns = mapping(entry.get("columns", {}))
    if draft.given["stage"] == "pt":
        return {key: inform[key] for key in inform if key != "format_fields"} | {
            "content_field": text(columns.get("prompt", "instruction"))
        }
    optional = ("system", "history", "tools", *(("input",) if columns and "query" not in columns else ()))
    data.leave_out(inform, [column for column in optional if column not in columns.values()])
    return inform


def _option(draft: Draft, inform: data.Inform, key: str, value: Any) -> None:
    if key == "columns":
        for column, theirs in mapping(value).items():
            if column not in (*_COLUMNS, *_SAME_COLUMNS):
                raise Unsupported(f"no model here is trained on {column}")
            data.rename(inform, {_COLUMNS.get(column, column): theirs})
            draft.seen.add(column)
    elif key == "tags":
        for tag, spelling in mapping(value).items():
            data.check_spelling(_TAGS.get(part := tag.removesuffix("_tag"), part), spelling)
    elif key == "num_samples":
        inform["num_rows"] = count(value)
        draft.note("the first rows are taken, each once, and not a random sample")
    elif key == "formatting":
        choice(dict.fromkeys(("alpaca", "sharegpt", "openai")))(value)
    elif key not in ("ranking", "ms_hub_url", "om_hub_url", "file_sha1"):
        raise Unsupported("a source has no such option")


def _datasets(draft: Draft, value: Any) -> None:
    for name in names(value):
        with draft.reading(name):
            (data.add if draft.key[0] == "dataset" else data.hold_out)(draft, _inform(draft, name))


def _samples(draft: Draft, value: Any) -> None:
    for inform in draft.informs:
        inform["num_rows"] = min(count(value), inform.get("num_rows", count(value)))


def _mixing(draft: Draft, value: Any) -> None:
    if not choice({"concat": False, "interleave_under": True, "interleave_over": True})(value):
        return
    shares = names(draft.given.get("interleave_probs", [1] * len(draft.informs)))
    if len(shares) != len(draft.informs):
        raise Unsupported("interleave_probs needs a share for each data set")
    for inform, share in zip(draft.informs, shares, strict=True):
        inform["weight"] = number(share)
    draft.note("the shares are kept, but an epoch has as many rows as all sources together")


def _template(draft: Draft, value: Any) -> None:
    if value == "empty":
        draft.put("model.chat_template", "none")
    else:
        data.named_template(draft, value)


def _thinking(draft: Draft, value: Any) -> None:
    draft.put("model.chat_template_kwargs", {"enable_thinking": flag(value)})


def _packing(draft: Draft, value: Any) -> None:
    draft.put("mixture.pack_tokens", draft.on("packing") or draft.on("neat_packing"))
    if draft.key == ("packing",) and not is_off(value) and not draft.on("neat_packing"):
        draft.note("packed examples don't attend to each other, as with neat_packing")


def _schedule(draft: Draft, value: Any) -> None:
    """Unless told otherwise, LLaMA-Factory decays over two thirds of the steps after the warm-up."""
    arguments.schedule(draft, value)
    given = draft.given
    if draft.values["trainer.scheduler"] != "warmup_stable_decay":
        return
    if "num_decay_steps" not in mapping(given.get("lr_scheduler_kwargs", {})):
        if (warmup := number(given.get("warmup_steps") or given.get("warmup_ratio", 0))) >= 1:
            draft.note("decays over two thirds of all steps; LLaMA-Factory wouldn't count the warm-up's")
        draft.put("trainer.decay_ratio", round(2 / 3 * (1 - warmup if warmup < 1 else 1), 6))


def _tokens(draft: Draft, value: Any) -> None:
    draft.put("model.special_tokens", [*draft.values.get("model.special_tokens", []), *names(value)])


RULES = (
    carry("model_name_or_path", "model.name_or_path", text),
    carry("model_revision", "model.revision", text),
    carry("cache_dir", "loader.cache_dir", text),
    switch("train_from_scratch", "model.from_scratch", True),
    Rule("stage", "`trainer.trainer_type`: pt, sft, rm, dpo or kto", _stage),
    Rule("pref_loss", "`trainer.loss_type`: sigmoid, ipo, hinge, or simpo with `cpo`; or `orpo`", _loss, method("dpo")),
    Rule("bf16 fp16", "`loader.dtype`", arguments.precision),
    Rule("pure_bf16", "`loader.dtype` and `param_dtype`", _pure),
    carry("quantization_bit", "quantization.model", choice({"4": "nf4", "8": "int8"})),
    lacking("quantization_type", "4-bit weights are nf4", "nf4"),
    Rule(
        "quantization_method",
        "Unsupported unless bitsandbytes",
        lambda draft, value: choice(dict.fromkeys(("bnb", "bitsandbytes")))(value),
        lambda draft: draft.on("quantization_bit"),
    ),
    Rule("adapter_name_or_path", "`model.adapter`", _adapter),
    consulted("create_new_adapter", "Unsupported beside an adapter", lambda draft: draft.on("adapter_name_or_path")),
    Rule("finetuning_type", "`trainer.lora` for lora, `frozen_parameters` for freeze; or full", _tuning),
    Rule("lora_target", "`trainer.lora.target_modules`", _targets, adapts),
    Rule(
        "template",
        "`model.chat_template` for chatml, llama3 and empty; otherwise the model's own template",
        _template,
        lambda draft: draft.given["stage"] != "pt",
    ),
    Rule("enable_thinking", "`model.chat_template_kwargs`", _thinking),
    Rule("add_special_tokens new_special_tokens add_tokens", "`model.special_tokens`", _tokens),
    Rule("dataset", f"`mixture.informs`, from `{_INDEX}`", _datasets),
    Rule("eval_dataset", "`eval_files` or `eval_split` of a source", _datasets),
    consulted("dataset_dir", f"Where `{_INDEX}` is"),
    Rule("max_samples", "Each source's `num_rows`", _samples),
    Rule("mix_strategy", "Each source's `weight`", _mixing),
    consulted("interleave_probs", "The same", lambda draft: draft.given.get("mix_strategy", "concat") != "concat"),
    Rule("val_size", "`mixture.eval_fraction`", arguments.held_out_share),
    switch("streaming", "mixture.streaming", True),
    Rule("packing neat_packing", "`mixture.pack_tokens`", _packing, method("sft")),
    carry("cutoff_len", "trainer.max_length", count),
    carry("train_on_prompt", "trainer.assistant_only_loss", lambda value: not flag(value), method("sft")),
    carry("disable_shuffling", "trainer.shuffle_train_dataset", lambda value: not flag(value)),
    carry("moe_aux_loss_coef", "trainer.router_aux_loss_coef"),
    carry("pref_beta", "trainer.beta", when=method("dpo", "orpo", "cpo", "kto")),
    carry("simpo_gamma", "trainer.simpo_gamma", when=method("cpo")),
    carry("dpo_label_smoothing", "trainer.label_smoothing", when=method("dpo")),
    carry("kto_chosen_weight", "trainer.desirable_weight", when=method("kto")),
    carry("kto_rejected_weight", "trainer.undesirable_weight", when=method("kto")),
    carry("ref_model", "reference_model.name_or_path", text, method("dpo", "kto")),
    consulted("disable_gradient_checkpointing", "`base_config.values.gradient_checkpointing` unset"),
    consulted("ray_num_workers", "`--devices`"),
    lacking("do_train", "only a config that trains is converted", unless=True),
    Rule("lr_scheduler_type", "As above, with `trainer.decay_ratio` for warmup_stable_decay", _schedule),
    *arguments.RULES,
    switch("use_muon", "trainer.optimizer", "muon"),
    switch("fp8", "loader.dtype", "fp8"),
    lacking("mask_history", 'mark the earlier replies with "weight": 0'),
    lacking("default_system", "put it in a `system` column, or in model.chat_template"),
    lacking("tokenized_path", "name the data itself; its tokens are cached anyway"),
    lacking("export_dir", "a run merges its adapter into export/ by itself; see `easydel export`"),
    lacking("ld_alpha", "the nearest is trainer.ld_alpha, as TRL has it"),
    lacking("pref_bco_weight pref_ftx", "the nearest is a loss_type list with bco_pair or sft, and loss_weights"),
    lacking(
        "mixture_of_depths pissa_init ref_model_* rope_scaling shift_attn "
        "adapter_folder media_dir preserve_thinking split_special_tokens tool_format use_adam_mini use_apollo "
        "use_asft_loss use_badam use_dft_loss use_eaft_loss use_galore use_llama_pro",
        "there is nothing like it here",
    ),
    Rule(" ".join(_PARTS), "`trainer.frozen_parameters`, if the data has images", _freezing, _sees),
    consulted(
        "freeze_trainable_layers freeze_trainable_modules freeze_extra_modules",
        "`trainer.frozen_parameters`, for all other weights. The last layers need a local model",
        lambda draft: draft.given["finetuning_type"] == "freeze",
    ),
    remark("image_max_pixels image_min_pixels", "an image's size is set in model.processor_kwargs"),
    remark("compute_accuracy predict_with_generate", "name metrics in eval.metrics"),
    idle(
        "*_hub_token apollo_* badam_* buffer_size data_shared_file_system do_sample double_quantization "
        "enable_liger_kernel enable_torch_profiler eval_num_beams eval_on_each_dataset flash_attn fp8_* galore_* "
        "ignore_pad_token_for_loss infer_* length_penalty loraplus_lr_embedding low_cpu_mem_usage master_* max_length "
        "max_new_tokens num_beams offload_folder overwrite_cache pissa_convert pissa_iter placement_strategy plot_loss "
        "ppo_* preprocessing_* print_param_status profiler_* ray_* repetition_penalty resize_vocab "
        "resources_per_worker sglang_* skip_special_tokens swanlab_* temperature top_k top_p upcast_* "
        "use_fast_tokenizer use_kv_cache use_reentrant_gc use_swanlab use_unsloth* use_v1_kernels video_* vllm_*"
    ),
)

LLAMA_FACTORY = Dialect(
    "LLaMA-Factory",
    arguments.DEFAULTS
    | {"learning_rate": 5e-5, "stage": "sft", "finetuning_type": "lora", "lora_rank": 8}
    | {"cutoff_len": 2048, "bf16": False, "dataset_dir": "data"}
    | {"freeze_vision_tower": True, "freeze_multi_modal_projector": True},
    RULES,
    _begin,
)
