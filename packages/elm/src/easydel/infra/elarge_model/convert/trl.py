"""The keys of TRL's command line. A file doesn't say which command it is for, so that is worked out."""

import os
import re
from typing import Any

from ..methods.preferences import CPO_LOSSES, DPO_LOSSES
from . import arguments, data, trl_rewards, trl_teachers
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

RATES = {"sft": 2e-5, "dpo": 1e-6, "orpo": 1e-6, "cpo": 1e-6, "kto": 1e-6, "reward": 1e-4, "grpo": 1e-6, "rloo": 1e-6}
_MARKS = {
    "rloo": ("normalize_advantages", "reward_clip_range"),
    "grpo": ("reward_funcs", "num_generations", "reward_model_name_or_path", "use_vllm"),
    "cpo": ("cpo_alpha", "simpo_gamma"),
    "kto": ("desirable_weight", "undesirable_weight"),
    "reward": ("center_rewards_coefficient",),
    "sft": ("packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss", "max_seq_length"),
}


def guess_method(draft: Draft) -> str:
    """From keys that only one command has, then the file's name, then the columns of local data."""
    given = draft.given
    if taught := trl_teachers.guess_method(draft):
        return taught
    words = re.split(r"[^a-z]+", " ".join(draft.location.lower().split(os.sep)[-2:]))
    for name, marks in _MARKS.items():
        if given.keys() & marks:
            return "rloo" if name == "grpo" and "rloo" in words else name
    if given.get("lora_task_type") == "SEQ_CLS":
        return "reward"
    losses = set(re.findall(r"\w+", str(given.get("loss_type"))))
    if losses & {"simpo", "alphapo"}:
        return "cpo"
    row = _first_row(draft)
    by_rows = "dpo" if "chosen" in row else "kto" if {"completion", "label"} <= row.keys() else None
    by_keys = "dpo" if "beta" in given or losses & DPO_LOSSES.keys() else "sft"
    guess = next((word for word in reversed(words) if word in RATES), by_rows or by_keys)
    draft.note(f"taken for a config of `trl {guess}`; if it is another's, pass --method")
    return guess


def _first_row(draft: Draft) -> dict[str, Any]:
    scratch = Draft(draft.given, draft.location, draft.devices)
    with scratch.reading():
        if "datasets" in draft.given:
            _datasets(scratch, draft.given["datasets"])
        else:
            _dataset(scratch, draft.given.get("dataset_name"))
    return (data.first_row(scratch.informs[0]) if scratch.informs else None) or {}


def _begin(draft: Draft) -> None:
    trl_teachers.begin(draft)
    given = draft.given
    given.setdefault("learning_rate", RATES.get(draft.method))
    given.setdefault("bf16", not draft.on("fp16"))
    given.setdefault("gradient_checkpointing", given.get("activation_checkpointing", True))
    if draft.method in trl_rewards.METHODS:
        draft.given = {"num_generations": 8 if draft.method == "grpo" else 2, "max_completion_length": 512} | given
    if draft.method == "kto":
        given.setdefault("train_sampling_strategy", "sequential")
    if draft.on("use_peft") and "lora_target_modules" not in given:
        given["lora_target_modules"] = ["q_proj", "v_proj"]
        with draft.reading("lora_target_modules"):
            draft.note("is unset, so q_proj and v_proj are adapted, which is PEFT's choice for most families")
    with draft.reading("num_processes"):
        draft.devices = draft.devices or (count(given["num_processes"]) if "num_processes" in given else None)


def _weights(draft: Draft, value: Any) -> None:
    ours = choice(arguments.DTYPES | {"auto": "bf16"})(value)
    if value == "auto":
        draft.note("is taken for bfloat16, in which most checkpoints are stored")
    draft.put("loader.param_dtype", ours)
    if draft.values.get("loader.dtype") == "fp32":  # With no mixed precision, the weights' format is computed in.
        draft.put("loader.dtype", ours)


def _loading(draft: Draft, value: Any) -> None:
    for key, item in mapping(value).items():
        with draft.reading(key):
            if key in ("dtype", "torch_dtype"):
                _weights(draft, item)
            elif key == "revision":
                draft.put("model.revision", text(item))
            elif key in arguments.IDLE_LOADING:
                raise NoEffect
            else:
                raise Unsupported("overrides of config.json go in model.extra_kwargs")


def _dataset(draft: Draft, value: Any) -> None:
    given = draft.given
    inform = data.source(value, name=given.get("dataset_config"), split=given.get("dataset_train_split"))
    if arguments.evaluates(draft):
        inform["eval_split"] = text(given.get("dataset_test_split", "test"))
    data.add(draft, inform)


def _datasets(draft: Draft, value: Any) -> None:
    for index, entry in enumerate(items(value)):
        with draft.reading(index):
            entry = mapping(entry)
            path, subset = entry.pop("path", None) or entry.pop("id", None), entry.pop("config", None)
            where = {"name": entry.pop("name", subset), "split": entry.pop("split", None)}
            inform = data.source(path, entry.pop("data_files", None), **where)
            data.add(draft, inform)
            for key, item in entry.items():
                with draft.reading(key):
                    if key == "columns" and len(names(item)) == 1 and draft.method == "sft":
                        inform["content_field"] = names(item)[0]
                    elif key == "columns":
                        if (row := data.first_row(inform)) is None:
                            draft.note("no column is left out; `easydel data` shows which are read")
                        data.leave_out(inform, [column for column in row or () if column not in names(item)])
                    elif key == "fraction":
                        inform["weight"] = number(item)
                        draft.note("the shares are kept, but an epoch has as many rows as all sources together")
                    elif key == "weight" and 0 < number(item) < 1:
                        inform["split"] = f"{inform.get('split', 'train')}[:{max(1, round(number(item) * 100))}%]"
                        draft.note("the first rows are taken, to a whole percent, and not a random sample")
                    elif (key, item) != ("weight", 1):
                        raise Unsupported("a source has no such option")


def _mixture(draft: Draft, value: Any) -> None:
    """The Alignment Handbook's form of `datasets`."""
    for key, item in mapping(value).items():
        with draft.reading(key):
            if key == "seed":
                raise NoEffect
            choice({"datasets": _datasets, "test_split_size": arguments.held_out_share})(key)(draft, item)


def _text_field(draft: Draft, value: Any) -> None:
    """TRL reads it unless a row is a chat or has a completion. We would prefer Alpaca's columns too."""
    name = text(value)
    for inform in draft.informs:
        row = data.first_row(inform)
        spoken = row and row.keys() & {"messages", "conversations", "completion", "input_ids"}
        if not spoken and (name != "text" or (row and "text" in row and len(row) > 1)):
            inform["content_field"] = name


def _targets(draft: Draft, value: Any) -> None:
    """TRL masks a prompt that has a column of its own, but the other turns of a chat only if it is asked to."""
    row, masked = _first_row(draft), draft.given.get("completion_only_loss")
    if flag(value) or (masked is not None and not row):
        draft.put("trainer.assistant_only_loss", flag(value) or flag(masked))
        return
    split = {"prompt", "completion"} <= row.keys()
    draft.put("trainer.assistant_only_loss", split and (masked is None or flag(masked)))
    if not row:
        draft.note("every token is a target; if the rows are prompts and completions, set trainer.assistant_only_loss")


def _wrapping(draft: Draft, value: Any) -> None:
    """TRL applies a template to messages alone, and we to any prompt with its reply."""
    row = _first_row(draft)
    if draft.has("model.chat_template"):
        return
    if isinstance(row.get("prompt"), str) and not isinstance(row.get("chosen"), list) and "messages" not in row:
        draft.put("model.chat_template", "none")
    elif not row:
        draft.note("if its prompts are plain text, TRL applies no chat template; then set model.chat_template: none")


def _named_dataset(draft: Draft, value: Any) -> None:
    {"dataset_name": _dataset, "datasets": _datasets, "dataset_mixture": _mixture}[str(draft.key[0])](draft, value)
    _wrapping(draft, value)


def _loss(draft: Draft, value: Any) -> None:
    own = {"sft": ("nll", "chunked_nll"), "kto": ("kto",)}
    if draft.method == "dpo":
        draft.put("trainer.loss_type", arguments.dpo_loss(value))
    elif draft.method == "cpo":
        draft.put("trainer.loss_type", choice({name: name for name in CPO_LOSSES})(value))
    elif draft.method == "grpo":
        draft.put("trainer.loss_type", trl_rewards.LOSSES(value))
    elif draft.method in own:
        choice(dict.fromkeys(own[draft.method]))(",".join(names(value)))
    else:
        raise Unsupported(f"{draft.method} has only one loss; if this is another method's config, pass --method")


def _template(draft: Draft, value: Any) -> None:
    draft.put("model.chat_template", text(value))
    if not text(value).endswith((".jinja", ".j2")):
        draft.note("only the template is borrowed; name that model's added tokens and EOS in model.special_tokens")


def _token(draft: Draft, value: Any) -> None:
    draft.put("model.special_tokens", draft.values.get("model.special_tokens", {}) | {draft.key[0]: text(value)})


def _lora(draft: Draft, value: Any) -> None:
    if not flag(value):
        raise NoEffect
    draft.put("trainer.lora", {})


def _modules(value: Any) -> str | list[str]:
    one, *more = map(text, items(value) or [""])
    return [one, *more] if more or re.fullmatch(r"\w+", one) else one


def _order(draft: Draft, value: Any) -> None:
    if value != "sequential":
        raise NoEffect
    draft.put("trainer.shuffle_train_dataset", False)


_GRPO, _SFT, _COMPARES = (
    method(*trl_rewards.METHODS),
    method("sft"),
    method("dpo", "orpo", "cpo", "kto", *trl_rewards.METHODS),
)
_DPO = method("dpo")
GRPO_RULES = (
    carry("beta", "trainer.beta", when=_COMPARES),
    Rule(
        "loss_type",
        "`trainer.loss_type` for DPO, CPO and GRPO; else only TRL's default",
        _loss,
    ),
    carry("max_prompt_length", "trainer.max_prompt_length", count, _COMPARES),
    carry("max_completion_length", "trainer.max_completion_length", count, _COMPARES),
    carry("chat_template_kwargs", "model.chat_template_kwargs", mapping),
    *trl_rewards.RULES,
)
RULES = (
    carry("model_name_or_path", "model.name_or_path", text),
    carry("model_revision", "model.revision", text),
    Rule("bf16 fp16", "`loader.dtype`", arguments.precision),
    Rule("dtype torch_dtype", "`loader.param_dtype`", _weights),
    Rule("model_init_kwargs", "Its `dtype` and `revision`", _loading),
    switch("load_in_8bit", "quantization.model", "int8"),
    switch("load_in_4bit", "quantization.model", "nf4"),
    lacking("bnb_4bit_quant_type", "4-bit weights are nf4", "nf4", lambda draft: draft.on("load_in_4bit")),
    carry("chat_template", "model.chat_template", text),
    Rule("chat_template_path", "`model.chat_template`", _template),
    Rule("eos_token pad_token", "`model.special_tokens`", _token),
    Rule("datasets dataset_mixture", "`mixture.informs`", _named_dataset),
    Rule("dataset_name", "`mixture.informs`", _named_dataset, lambda draft: not draft.informs),
    consulted("dataset_config dataset_train_split", "The source's `name` and `split`", lambda d: d.on("dataset_name")),
    consulted("dataset_test_split", "The source's `eval_split`", arguments.evaluates),
    Rule("test_split_size", "`mixture.eval_fraction`", arguments.held_out_share, lambda draft: draft.on("datasets")),
    switch("dataset_streaming streaming", "mixture.streaming", True),
    Rule("dataset_text_field", "Each source's `content_field`", _text_field, _SFT),
    carry("packing", "mixture.pack_tokens", flag, _SFT),
    carry("max_length max_seq_length", "trainer.max_length", count, lambda draft: not _GRPO(draft)),
    Rule("assistant_only_loss", "`trainer.assistant_only_loss`", _targets, _SFT),
    consulted("completion_only_loss", "The same, for rows of a prompt and a completion", _SFT),
    Rule("train_sampling_strategy", "`trainer.shuffle_train_dataset: false` for `sequential`", _order),
    carry("shuffle_dataset", "trainer.shuffle_train_dataset", flag, _GRPO),
    Rule("use_peft", "`trainer.lora`", _lora),
    carry("lora_target_modules", "trainer.lora.target_modules", _modules, adapts),
    carry("router_aux_loss_coef", "trainer.router_aux_loss_coef"),
    carry("label_smoothing", "trainer.label_smoothing", when=method("dpo", "cpo")),
    carry("loss_weights", "trainer.loss_weights", numbers, _DPO),
    carry("use_weighting", "trainer.use_weighting", flag, _DPO),
    carry("f_divergence_type", "trainer.f_divergence_type", text, _DPO),
    *(carry(name, f"trainer.{name}", when=_DPO) for name in ("ld_alpha", "discopop_tau", "f_alpha_divergence_coef")),
    *(carry(name, f"trainer.{name}", when=method("cpo")) for name in (*_MARKS["cpo"], "alpha")),
    *(carry(name, f"trainer.{name}", when=method("kto")) for name in _MARKS["kto"]),
    carry("center_rewards_coefficient", "trainer.center_rewards_coefficient", when=method("reward")),
    *GRPO_RULES,
    *trl_teachers.RULES,
    consulted("num_processes", "`--devices`"),
    *arguments.RULES,
    trl_rewards.GENERATION,
    lacking("truncation_mode", "a long row keeps its start", "keep_start"),
    lacking("packing_strategy", "whole examples are packed by best fit", "bfd", lambda draft: draft.on("packing")),
    lacking("rpo_alpha", "use loss_type: [sigmoid, sft] with loss_weights"),
    lacking("dataset_kwargs", "there is nothing like it here"),
    remark("env", "set these variables yourself"),
    idle(
        "accelerate_config bnb_4bit_quant_storage eval_packing "
        "ignore_bias_buffers lora_task_type num_machines pad_to_multiple_of padding_free precompute_ref_* "
        "preprocessing_num_workers use_bnb_nested_quant use_flash_attention_2"
    ),
)

TRL = Dialect(
    "TRL",
    arguments.DEFAULTS
    | {"max_length": 1024, "packing": False, "dataset_text_field": "text", "assistant_only_loss": False}
    | {"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05},
    RULES,
    _begin,
)
