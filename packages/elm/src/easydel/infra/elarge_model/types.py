"""Every key of a config. Validation, the JSON Schema and docs/config.md all come from here.

The keys that EasyDeL has and this stack lacks are listed in `upstream`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Required, TypedDict

from easydel.infra.etils import (
    AVAILABLE_ATTENTION_MECHANISMS,
    AVAILABLE_GRADIENT_CHECKPOINT_TARGETS,
    DEFAULT_ATTENTION_MECHANISM,
    EasyDeLBackends,
    EasyDeLGradientCheckPointers,
    EasyDeLOptimizers,
    EasyDeLPlatforms,
    EasyDeLSchedulers,
)
from easydel.infra.factory import TaskType

from .kinds import Key
from .schema import section_of, sections_in
from .values import DTYPES, PRECISIONS

__all__ = ["ELMConfig", "Key", "schema_keys"]

Axis = Literal["dp", "fsdp", "ep", "tp", "sp"]
PartitionAxis = dict[str, Axis | list[Axis] | None]
Rows = Iterable[Mapping[str, Any]]
DataFiles = Rows | dict[str, Rows | str | list[str]] | str | list[str]

METHODS = ("sft", "base", "dpo", "orpo", "kto", "reward", "grpo", "distillation")
DOCUMENT_METHODS = ("sft", "base", "distillation")
ACTIONS = ("validate", "train", "eval", "export")
_SCHEDULES = {one.value: one.value for one in EasyDeLSchedulers} | dict.fromkeys(("none", "constant"), "None")
_OPTIMIZERS = {name: name for name in sorted([*(one.value for one in EasyDeLOptimizers), "adamw_8bit"])}
_FORMATS = {"nf4": "nf4", "int8": "int8", "8bit": "int8"}
_PROMPTED = ("dpo", "orpo", "kto", "grpo")


class ModelCfg(TypedDict, total=False):
    name_or_path: Required[Annotated[str, Key("A Hugging Face folder, or an id on the Hub.")]]
    task: Annotated[str | None, Key("What the model is for. Unset: from its config.json.", choices=TaskType)]
    tokenizer: Annotated[str | None, Key("A folder or an id. Unset: the model's own.")]
    chat_template: Annotated[str | None, Key("A Jinja template, a file that holds one, or a model to borrow it from.")]
    processor_kwargs: Annotated[
        dict[str, Any] | None, Key("Changes to the image processor, such as `do_image_splitting: false`. Exported too.")
    ]
    revision: Annotated[str | None, Key("A branch, tag or commit on the Hub.")]
    from_scratch: Annotated[bool, Key("Start from random weights, reading config.json alone.", False)]
    adapter: Annotated[str | None, Key("A PEFT LoRA folder to load on top.")]
    extra_kwargs: Annotated[dict[str, Any], Key("Overrides of config.json, such as `num_labels`.", {})]


class LoaderCfg(TypedDict, total=False):
    dtype: Annotated[str, Key("The dtype of computation. Any float8 is for projections alone.", "bf16", choices=DTYPES)]
    param_dtype: Annotated[str, Key("The dtype in which weights are held.", "fp32", choices=DTYPES)]
    precision: Annotated[str | None, Key("Of matrix products. Unset: no TF32 on a GPU.", choices=PRECISIONS)]
    token: Annotated[str | None, Key("A Hub token, never saved or shown. Unset: `HF_TOKEN` or your login.")]
    cache_dir: Annotated[str | None, Key("Where Hub downloads go. Unset: the Hub's cache.")]


class ShardingCfg(TypedDict, total=False):
    axis_dims: Annotated[tuple[int, ...], Key("Devices per axis; one -1 takes the rest.", (1, -1, 1, 1, 1), ge=-1)]
    axis_names: Annotated[tuple[Axis, ...], Key("Any subset, in any order.", ("dp", "fsdp", "ep", "tp", "sp"))]
    dcn_axis_dims: Annotated[tuple[int, ...] | None, Key("Slices or hosts per axis, over the slower network.", ge=-1)]
    partition_axis: Annotated[PartitionAxis | None, Key("Maps a model's logical axis, such as `embed`, to mesh axes.")]


class PlatformCfg(TypedDict, total=False):
    platform: Annotated[str | None, Key("The kernels to use. Unset: chosen for the device.", choices=EasyDeLPlatforms)]
    backend: Annotated[str | None, Key("The kind of device. Unset: JAX's default.", choices=EasyDeLBackends)]


class QuantizedFormatCfg(TypedDict, total=False):
    dtype: Required[Annotated[str, Key("The format.", choices=_FORMATS, aliases=("quantization_method",))]]
    group_size: Annotated[int | None, Key("", ge=2, aliases=("block_size",), read_as="quantization.block_size")]


class QuantizationCfg(TypedDict, total=False):
    model: Annotated[str | QuantizedFormatCfg | None, Key("Holds frozen weights in this format.", choices=_FORMATS)]
    block_size: Annotated[int | None, Key("Weights that share a scale. Unset: 64.", ge=2, aliases=("group_size",))]
    apply_quantization: Annotated[bool | None, Key("If given, must agree with `model`.")]


class BaseValuesCfg(TypedDict, total=False):
    attn_mechanism: Annotated[AVAILABLE_ATTENTION_MECHANISMS, Key("The attention kernel.", DEFAULT_ATTENTION_MECHANISM)]
    attn_dtype: Annotated[str | None, Key("The dtype of attention. Unset: `loader.dtype`.", choices=DTYPES)]
    kvdtype: Annotated[str | None, Key("The dtype of the generation cache. Unset: `loader.dtype`.", choices=DTYPES)]
    gradient_checkpointing: Annotated[
        str, Key("Which activations the backward pass keeps.", "", choices=EasyDeLGradientCheckPointers)
    ]
    gradient_checkpointing_targets: Annotated[
        list[AVAILABLE_GRADIENT_CHECKPOINT_TARGETS] | None, Key("The activations meant by a `save_*` policy.")
    ]
    offload_activations: Annotated[bool, Key("Keep what the backward pass needs in host memory.", False)]
    scan_layers: Annotated[bool | None, Key("Compile one layer and loop over it. Unset: chosen for the device.")]
    partition_axis: Annotated[PartitionAxis | None, Key("Wins over `sharding.partition_axis`.")]
    platform: Annotated[str | None, Key("Wins over `platform.platform`.", choices=EasyDeLPlatforms)]
    backend: Annotated[str | None, Key("Wins over `platform.backend`.", choices=EasyDeLBackends)]
    freq_max_position_embeddings: Annotated[int | None, Key("No table has a fixed length.", ge=1, no_effect=True)]
    mask_max_position_embeddings: Annotated[int | None, Key("No mask has a fixed length.", ge=1, no_effect=True)]


class BaseCfg(TypedDict, total=False):
    values: Annotated[BaseValuesCfg, Key("Settings that every architecture shares.")]


class ESurgeCfg(TypedDict, total=False):
    max_model_len: Annotated[int | None, Key("Mirrors the `*_max_position_embeddings` keys.", ge=1, no_effect=True)]


class InformCfg(TypedDict, total=False):
    data_files: Annotated[DataFiles | None, Key("Files, folders, globs or rows; or those by split name.")]
    type: Annotated[str | None, Key("A file format, or a data set's id on the Hub. Unset: from the files.")]
    name: Annotated[str | None, Key("The subset of a Hub data set.", aliases=("dataset_split_name",))]
    split: Annotated[str | None, Key("A split, or a slice such as `train[:10%]`. Unset: `train`.")]
    encoding: Annotated[str | None, Key("Of its text files, such as `cp1251`. Unset: detected.")]
    content_field: Annotated[str | None, Key("The column to train on. Unset: recognised from the columns.")]
    format_fields: Annotated[dict[str, str] | None, Key("Renames columns, as `old: new`.")]
    weight: Annotated[float | None, Key("Its share. Unset: 1 if another source has a weight, else by size.", gt=0)]
    num_rows: Annotated[int | None, Key("Read only this many rows.", ge=1)]
    eval_files: Annotated[DataFiles | None, Key("Held-out data, given like `data_files`.")]
    eval_split: Annotated[str | None, Key("The held-out split.")]


class TokenizationCfg(TypedDict, total=False):
    max_length: Annotated[int | None, Key(ge=2, read_as="trainer.max_length")]


class MixtureCfg(TypedDict, total=False):
    informs: Annotated[list[InformCfg], Key("The sources of data.", [])]
    eval_fraction: Annotated[int | float, Key("Rows to hold out: a fraction below 1, or a whole count.", 0, ge=0)]
    pack_tokens: Annotated[bool | None, Key("Fill rows with several documents. Unset: where the method allows.")]
    streaming: Annotated[bool, Key("Read rows as needed, with no cache. Needs `max_training_steps`.", False)]
    skip_broken_rows: Annotated[bool, Key("Skip and count rows that can't be read, rather than stop.", False)]
    cache_dir: Annotated[str | None, Key("Where tokenized data is kept. Unset: your cache folder.")]
    batch_size: Annotated[int | None, Key(ge=1, read_as="trainer.total_batch_size")]
    seed: Annotated[int | None, Key(ge=0, lt=2**32, read_as="trainer.seed")]
    tokenization: Annotated[TokenizationCfg, Key("EasyDeL's place for the row length.")]
    pack_seq_length: Annotated[int | None, Key(ge=2, read_as="trainer.max_length")]


class LoraCfg(TypedDict, total=False):
    rank: Annotated[int, Key("The inner size of the two factors.", 8, ge=1, aliases=("r",))]
    alpha: Annotated[float, Key("The update is scaled by `alpha / rank`.", 16.0, gt=0, aliases=("lora_alpha",))]
    dropout: Annotated[float, Key("On the adapter's input.", 0.0, ge=0, lt=1, aliases=("lora_dropout",))]
    target_modules: Annotated[str | list[str] | None, Key("Layers, as PEFT names them. Unset: all but the head.")]


class RewardCfg(TypedDict, total=False):
    type: Required[
        Annotated[Literal["exact_match", "regex"], Key("Compare with the row's answer, or match a pattern.")]
    ]
    pattern: Annotated[str | None, Key("A regular expression. `regex` needs one.")]
    weight: Annotated[float, Key("Multiplies this reward in the sum.", 1.0)]


class TrainerCfg(TypedDict, total=False):
    trainer_type: Annotated[str, Key("The training method.", "sft", choices={name: name for name in METHODS})]
    optimizer: Annotated[str, Key("The update rule.", "adamw", choices=_OPTIMIZERS)]
    scheduler: Annotated[
        str, Key("The rate after warm-up.", "None", choices=_SCHEDULES, aliases=("lr_scheduler_type",))
    ]
    learning_rate: Annotated[float, Key("The peak rate.", 5e-5, ge=0)]
    learning_rate_end: Annotated[float, Key("The rate at which decay ends.", 0.0, ge=0)]
    warmup_steps: Annotated[int, Key("Steps over which the rate rises from 0.", 0, ge=0)]
    warmup_ratio: Annotated[float | None, Key("The same, as a share of all steps.", ge=0, le=1)]
    weight_decay: Annotated[float, Key("Decoupled; skips norms and biases.", 0.0, ge=0)]
    clip_grad: Annotated[float | None, Key("The largest gradient norm; null or 0 is off.", 1.0, ge=0)]
    adam_beta1: Annotated[float | None, Key("Unset: the optimizer's own (AdamW: 0.9).", ge=0, lt=1)]
    adam_beta2: Annotated[float | None, Key("Unset: the optimizer's own (AdamW: 0.999).", ge=0, lt=1)]
    adam_epsilon: Annotated[float | None, Key("Unset: the optimizer's own (AdamW: 1e-8).", gt=0)]
    total_batch_size: Annotated[int, Key("Rows per micro-batch, over all devices.", 8, ge=1)]
    gradient_accumulation_steps: Annotated[int, Key("Micro-batches per update.", 1, ge=1)]
    max_length: Annotated[int, Key("Tokens per row.", 1024, ge=2, aliases=("max_sequence_length",))]
    max_training_steps: Annotated[int | None, Key("Stop after this many updates.", ge=1, aliases=("max_steps",))]
    num_train_epochs: Annotated[int | None, Key("Stop after this many passes. With neither limit: one.", ge=1)]
    shuffle_train_dataset: Annotated[bool, Key("Shuffle each epoch.", True)]
    seed: Annotated[int, Key("Fixes every random choice.", 0, ge=0, lt=2**32)]
    deterministic: Annotated[bool, Key("On a GPU, ask XLA for repeatable sums, at some cost in speed.", False)]
    assistant_only_loss: Annotated[bool, Key("In chats, train on the replies alone.", True, methods=DOCUMENT_METHODS)]
    router_aux_loss_coef: Annotated[float | None, Key("The weight of expert balancing. Unset: the model's.", ge=0)]
    lora: Annotated[LoraCfg | None, Key("Train a LoRA adapter. Unset: train every weight.")]

    save_directory: Annotated[str, Key("The run folder. A run resumes from it.", "runs/default")]
    save_steps: Annotated[int | None, Key("Steps between checkpoints. Unset: only at the end.", ge=1)]
    save_total_limit: Annotated[int | None, Key("Checkpoints to keep. Unset: all.", ge=1)]
    log_steps: Annotated[int, Key("Steps between lines of metrics.", 1, ge=1)]
    use_wandb: Annotated[bool, Key("Also log to Weights & Biases.", False)]
    wandb_project: Annotated[str | None, Key("The project to log to.")]
    evaluation_steps: Annotated[int | None, Key("Steps between evaluations.", ge=1)]
    eval_batch_size: Annotated[int | None, Key("Unset: `total_batch_size`.", ge=1)]
    early_stopping_patience: Annotated[int | None, Key("Stop after this many evaluations with no gain.", ge=1)]
    keep_best: Annotated[bool, Key("Keep the checkpoint with the best evaluation.", False)]
    metric_for_best_model: Annotated[str, Key("What `keep_best` and early stopping watch.", "eval_loss")]
    greater_is_better: Annotated[bool | None, Key("Unset: judged from the metric's name.")]
    sample_prompts: Annotated[list[str], Key("Replies to these are printed before and after training.", [])]
    sample_max_new_tokens: Annotated[int, Key("The length of those replies.", 48, ge=1)]

    beta: Annotated[
        float | None,
        Key("The method's beta. Unset: its usual one.", ge=0, methods=_PROMPTED, aliases=("kl_coef", "lambda_orpo")),
    ]
    loss_type: Annotated[Literal["sigmoid", "ipo", "hinge"], Key("The loss on a pair.", "sigmoid", methods=("dpo",))]
    label_smoothing: Annotated[float, Key("The share of pairs taken as flipped.", 0.0, ge=0, lt=0.5, methods=("dpo",))]
    desirable_weight: Annotated[float, Key("The weight of good completions.", 1.0, ge=0, methods=("kto",))]
    undesirable_weight: Annotated[float, Key("The weight of bad completions.", 1.0, ge=0, methods=("kto",))]
    center_rewards_coefficient: Annotated[float | None, Key("Pulls rewards to mean 0.", ge=0, methods=("reward",))]
    alpha: Annotated[float, Key("The teacher's share of the loss.", 0.5, ge=0, le=1, methods=("distillation",))]
    temperature: Annotated[
        float | None, Key("Divides the logits. Unset: the method's usual one.", gt=0, methods=("distillation", "grpo"))
    ]
    max_prompt_length: Annotated[int | None, Key("Tokens per prompt.", ge=1, methods=_PROMPTED)]
    max_completion_length: Annotated[int | None, Key("Tokens per completion.", ge=1, methods=_PROMPTED)]
    num_return_sequences: Annotated[
        int, Key("Samples per prompt.", 4, ge=2, methods=("grpo",), aliases=("group_size",))
    ]
    top_k: Annotated[int | None, Key("Sample among this many tokens; 0 is all.", ge=0, methods=("grpo",))]
    top_p: Annotated[float | None, Key("Sample within this probability mass.", gt=0, le=1, methods=("grpo",))]
    reward_funcs: Annotated[
        list[Callable[..., Any] | Literal["exact_match"] | RewardCfg], Key("Rewards, summed.", [], methods=("grpo",))
    ]

    packing: Annotated[bool | None, Key(read_as="mixture.pack_tokens")]
    shuffle_seed_train: Annotated[int | None, Key(ge=0, lt=2**32, read_as="trainer.seed")]
    backend: Annotated[str | None, Key(choices=EasyDeLBackends, read_as="platform.backend")]


class ELMConfig(TypedDict, total=False):
    """A whole config. After `resolve_config` every key is present."""

    model: Required[Annotated[ModelCfg, Key("The model to load or train.")]]
    reference_model: Annotated[
        ModelCfg | None,
        Key("The baseline. Unset: `model` as it starts.", methods=("dpo", "kto", "grpo"), aliases=("reference",)),
    ]
    teacher_model: Annotated[ModelCfg | None, Key("The teacher.", methods=("distillation",), aliases=("teacher",))]
    reward_model: Annotated[ModelCfg | None, Key("A classifier that scores samples.", methods=("grpo",))]
    loader: Annotated[LoaderCfg, Key("Number formats and downloads.")]
    sharding: Annotated[ShardingCfg, Key("The device mesh.")]
    platform: Annotated[PlatformCfg, Key("Kernels and devices. An explicit choice never falls back.")]
    quantization: Annotated[QuantizationCfg, Key("Smaller frozen weights, for QLoRA and inference.")]
    base_config: Annotated[BaseCfg, Key("How the model is run.")]
    mixture: Annotated[MixtureCfg, Key("The data.")]
    trainer: Annotated[TrainerCfg, Key("The method, the optimizer and the run folder.")]
    esurge: Annotated[ESurgeCfg, Key("EasyDeL's serving engine, which this stack lacks.", no_effect=True)]
    actions: Annotated[
        list[str | dict[str, Any]],
        Key("What `easydel run` does, in order: `validate`, `train`, `eval`, `export`.", ["train"]),
    ]
    format_version: Annotated[int | None, Key("Written into a run folder's config.json.", no_effect=True)]
    versions: Annotated[dict[str, str] | None, Key("Written into a run folder's config.json.", no_effect=True)]


SCHEMA = section_of(ELMConfig)


def schema_keys() -> dict[str, Key]:
    """Every key that holds a value of its own, by dotted path: `mixture.informs.split`, `trainer.lora.rank`.

    A key is read by the code that it names, unless it is marked `no_effect`, or is `read_as` another.
    """
    return {path: field.key for path, field in SCHEMA.walk() if not sections_in(field.kind) or field.key.choices}
