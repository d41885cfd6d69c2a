"""The keys of each section. Validation, the JSON Schema and docs/config.md all come from these and the methods'.

The keys that EasyDeL has and this stack lacks are listed in `compat`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from easydel.infra import etils
from easydel.infra.etils.axes import MESH_AXES, MeshAxis
from easydel.infra.factory import TaskType

from ..exports import EXPORT_DTYPES, EXPORT_FORMATS
from ..values import DTYPES, PRECISIONS
from .keys import Section, declared, key

PartitionAxis = dict[str, MeshAxis | list[MeshAxis] | None]
Rows = Iterable[Mapping[str, Any]]
DataFiles = Rows | dict[str, Rows | str | list[str]] | str | list[str]

_SCHEDULES = {
    **{one.value: one.value for one in etils.EasyDeLSchedulers},
    **dict.fromkeys(("none", "constant", "constant_with_warmup"), "None"),
    **dict.fromkeys(("warmup_stable_decay", "wsd"), "warmup_stable_decay"),
}
_OPTIMIZERS = tuple(sorted([*(one.value for one in etils.EasyDeLOptimizers), "adamw_8bit"]))
_FORMATS = {"choices": {"nf4": "nf4", "int8": "int8", "8bit": "int8"}, "plugins": "easydel.weight_formats"}


class ModelSettings(Section):
    name_or_path: str = key("A Hugging Face folder, or an id on the Hub.", ...)
    task: str | None = key(
        "What the model is for; the Hub's pipeline names work too. Unset: from its config.json.", choices=TaskType
    )
    tokenizer: str | None = key("A folder or an id. Unset: the model's own.")
    chat_template: str | None = key("A Jinja template, a file that holds one, a model to borrow it from, or `none`.")
    chat_template_kwargs: dict[str, Any] | None = key("Variables for the template, such as `enable_thinking`.")
    chat_template_date: str | None = key("The template's today, as YYYY-MM-DD. Unset: the day on which the run began.")
    special_tokens: list[str] | dict[str, str | list[str]] | None = key(
        "Tokens to add, as a list or by role, such as `eos_token`. Training grows the embedding for them."
    )
    processor_kwargs: dict[str, Any] | None = key(
        "Changes to the image processor, such as `do_image_splitting: false`. Exported too."
    )
    revision: str | None = key("A branch, tag or commit on the Hub.")
    from_scratch: bool = key("Start from random weights, reading config.json alone.", False)
    adapter: str | None = key("A PEFT LoRA folder to load on top.")
    extra_kwargs: dict[str, Any] = key("Overrides of config.json, such as `num_labels`.", {})


class LoaderSettings(Section):
    dtype: str = key("The dtype of computation. Any float8 is for projections alone.", "bf16", choices=DTYPES)
    param_dtype: str = key("The dtype in which weights are held.", "fp32", choices=DTYPES)
    precision: str | None = key("Of matrix products. Unset: no TF32 on a GPU.", choices=PRECISIONS)
    token: Annotated[str | None, Field(repr=False)] = key(
        "A Hub token, never saved or shown. Unset: `HF_TOKEN` or your login."
    )
    cache_dir: str | None = key("Where Hub downloads go. Unset: the Hub's cache.")


class ShardingSettings(Section):
    axis_dims: tuple[int, ...] = key("Devices per axis; one -1 takes the rest.", (1, -1, 1, 1, 1), ge=-1)
    axis_names: tuple[MeshAxis, ...] = key("Any subset, in any order.", MESH_AXES)
    dcn_axis_dims: tuple[int, ...] | None = key("Slices or hosts per axis, over the slower network.", ge=-1)
    partition_axis: PartitionAxis | None = key("Maps a model's logical axis, such as `embed`, to mesh axes.")


class PlatformSettings(Section):
    platform: str | None = key("The kernels to use. Unset: chosen for the device.", choices=etils.EasyDeLPlatforms)
    backend: str | None = key("The kind of device. Unset: JAX's default.", choices=etils.EasyDeLBackends)


class QuantizedFormatSettings(Section):
    dtype: str = key("The format.", ..., aliases=("quantization_method",), **_FORMATS)
    group_size: int | None = key(ge=2, aliases=("block_size",), read_as="quantization.block_size")


class QuantizationSettings(Section):
    model: str | QuantizedFormatSettings | None = key("Holds frozen weights in this format.", **_FORMATS)
    block_size: int | None = key("Weights that share a scale. Unset: 64.", ge=2, aliases=("group_size",))
    apply_quantization: bool | None = key("If given, must agree with `model`.")


class BaseValuesSettings(Section):
    attn_mechanism: etils.AVAILABLE_ATTENTION_MECHANISMS = key(
        "The attention kernel.", etils.DEFAULT_ATTENTION_MECHANISM
    )
    attn_dtype: str | None = key("The dtype of attention. Unset: `loader.dtype`.", choices=DTYPES)
    kvdtype: str | None = key("The dtype of the generation cache. Unset: `loader.dtype`.", choices=DTYPES)
    gradient_checkpointing: str = key(
        "Which activations the backward pass keeps.", "", choices=etils.EasyDeLGradientCheckPointers
    )
    gradient_checkpointing_targets: list[etils.AVAILABLE_GRADIENT_CHECKPOINT_TARGETS] | None = key(
        "The activations meant by a `save_*` policy."
    )
    offload_activations: bool = key("Keep what the backward pass needs in host memory.", False)
    scan_layers: bool | None = key("Compile one layer and loop over it. Unset: true.")
    partition_axis: PartitionAxis | None = key("Wins over `sharding.partition_axis`.")
    platform: str | None = key("Wins over `platform.platform`.", choices=etils.EasyDeLPlatforms)
    backend: str | None = key("Wins over `platform.backend`.", choices=etils.EasyDeLBackends)
    mask_max_position_embeddings: int | None = key(ge=1, read_as="esurge.max_model_len")
    freq_max_position_embeddings: int | None = key(ge=1, read_as="esurge.max_model_len")


class BaseConfigSettings(Section):
    values: BaseValuesSettings = key("Settings that every architecture shares.")


class ESurgeSettings(Section):
    max_model_len: int | None = key(
        "Tokens of a prompt with its reply. Unset: the model's, up to 8192. Training's samples don't go by it.", ge=1
    )
    max_num_seqs: int = key("Sequences that run at once.", 32, ge=1, le=2**16)
    max_num_batched_tokens: int | None = key("Tokens read in one step. Unset: chosen for the device.", ge=1, le=2**20)
    page_size: int = key("Tokens in a page of the cache: a power of two.", 128, ge=1, le=2**16)
    hbm_utilization: float = key("The share of a device's memory that weights and cache may fill.", 0.8, gt=0, le=1)
    enable_prefix_caching: bool = key("Reuse the pages of a prompt's start that was read before.", True)


class ServeSettings(Section):
    host: str = key("The address to listen on.", "127.0.0.1")
    port: int = key("The port to listen on; 0 takes a free one.", 11556, ge=0, le=65535)
    served_model_name: str | None = key("What clients call the model. Unset: its name or path.")
    max_queue: int = key("Samples that may wait, beyond those that run.", 256, ge=0)
    require_api_key: bool = key("Refuse to start without a key, such as `EASYDEL_API_KEY`.", False)


class EvalSettings(Section):
    metrics: list[str] = key("Reported beside the held-out loss: names, or `package.module:function`.", [])
    pattern: str | None = key("A regular expression. `exact_match` compares what it last captures in each text.")
    labels: list[str] = key("The classes that a model such as CLIP chooses among. Unset: those in the data.", [])
    limit: int | float | None = key("Score only this many rows, of each task; below 1, that share of them.", gt=0)
    max_new_tokens: int | None = key("Tokens of a reply. Unset: the task's own limit, or 256.", ge=1, le=2**24)
    temperature: float | None = key("0 is greedy. Unset: the task's own, or greedy.", ge=0, le=10**6)
    top_p: float | None = key("Sample within this probability mass.", gt=0, le=1)
    batch_size: int | Literal["auto"] | None = key(
        "Rows that run at once. Unset: `esurge.max_num_seqs`.", ge=1, le=2**16
    )
    system_instruction: str | None = key("The system message of each prompt that has none.")
    enable_thinking: bool | None = key("Passed to the chat template. Unset: the template's own.")
    num_fewshot: int | None = key("lm-eval: examples before each question. Unset: the task's own.", ge=0)
    apply_chat_template: bool = key("lm-eval: put each prompt in the model's chat template.", False)
    fewshot_as_multiturn: bool | None = key("lm-eval: each example is a turn. Unset: as `apply_chat_template`.")
    gen_kwargs: dict[str, Any] | str | None = key("lm-eval: overrides of a task's `generation_kwargs`.")
    include_path: str | list[str] | None = key("lm-eval: folders of your own task files.")
    log_samples: bool = key("lm-eval: keep each question and reply in the output file.", False)


class EvalAction(Section):
    """What the `eval` action takes, to run lm-eval's tasks."""

    tasks: list[str] = key("The names of lm-eval's tasks.", ...)
    num_fewshot: int | None = key("Wins over `eval.num_fewshot`.", ge=0)
    output_path: str | None = key("A JSON file for the results.")


class InformSettings(Section):
    data_files: DataFiles | None = key("Files, folders, globs or rows; or those by split name.")
    type: str | None = key("A file format, or a data set's id on the Hub. Unset: from the files.")
    name: str | None = key("The subset of a Hub data set.", aliases=("dataset_split_name",))
    revision: str | None = key("A Hub data set's branch, tag or commit.")
    split: str | None = key("A split, or a slice such as `train[:10%]`. Unset: `train`.")
    encoding: str | None = key("Of its text files, such as `cp1251`. Unset: detected.")
    content_field: str | None = key("The column to train on. Unset: recognised from the columns.")
    format_fields: dict[str, str] | None = key("Renames columns, as `old: new`.")
    weight: float | None = key("Its share. Unset: 1 if another source has a weight, else by size.", gt=0)
    num_rows: int | None = key("Read only this many rows.", ge=1)
    eval_files: DataFiles | None = key("Held-out data, given like `data_files`.")
    eval_split: str | None = key("The held-out split.")


class TokenizationSettings(Section):
    max_length: int | None = key(ge=2, read_as="trainer.max_length")


class MixtureSettings(Section):
    informs: list[InformSettings] = key("The sources of data.", [])
    eval_fraction: int | float = key("Rows to hold out: a fraction below 1, or a whole count.", 0, ge=0)
    pack_tokens: bool | None = key("Fill rows with several documents. Unset: where the method allows.")
    streaming: bool = key("Read rows as needed, with no cache. Needs `max_training_steps`.", False)
    skip_broken_rows: bool = key("Skip and count rows that can't be read, rather than stop.", False)
    cache_dir: str | None = key("Where tokenized data is kept. Unset: your cache folder.")
    rules: int | None = key("The edition of the data rules. Unset: 3, or that of the run being resumed.", ge=1, le=3)
    batch_size: int | None = key(ge=1, read_as="trainer.total_batch_size")
    seed: int | None = key(ge=0, lt=2**32, read_as="trainer.seed")
    tokenization: TokenizationSettings = key("EasyDeL's place for the row length.")
    pack_seq_length: int | None = key(ge=2, read_as="trainer.max_length")


class LoraSettings(Section):
    rank: int = key("The inner size of the two factors.", 8, ge=1, aliases=("r",))
    alpha: float = key("The update is scaled by `alpha / rank`.", 16.0, gt=0, aliases=("lora_alpha",))
    dropout: float = key("On the adapter's input.", 0.0, ge=0, lt=1, aliases=("lora_dropout",))
    target_modules: str | list[str] | None = key("Layers, as PEFT names them. Unset: all but the head.")
    trainable_tokens: list[int | str] | None = key("Tokens, as text or ids, whose embeddings are trained too.", ge=0)
    modules_to_save: list[str] | None = key("Modules that are trained whole, such as `embed_tokens`.")
    use_rslora: bool = key("Scale the update by `alpha / sqrt(rank)` instead.", usual=False)


class RewardSettings(Section):
    type: Literal["exact_match", "regex"] = key("Compare with the row's answer, or match a pattern.", ...)
    pattern: str | None = key("A regular expression. `regex` needs one.")
    weight: float = key("Multiplies this reward in the sum.", 1.0)


class TrainerSettings(Section):
    """The keys of the loop and the data, whatever the method."""

    trainer_type: str = key("The training method.", "sft")
    optimizer: str = key("The update rule.", "adamw", choices=_OPTIMIZERS)
    scheduler: str = key("The rate after warm-up.", "None", choices=_SCHEDULES, aliases=("lr_scheduler_type",))
    learning_rate: float = key("The peak rate.", 5e-5, ge=0)
    learning_rate_end: float = key("The rate at which decay ends.", 0.0, ge=0)
    warmup_steps: int = key("Steps over which the rate rises from 0.", 0, ge=0)
    warmup_ratio: float | None = key("The same, as a share of all steps.", ge=0, le=1)
    decay_steps: int | None = key("`warmup_stable_decay`: the last steps, over which the rate falls.", ge=0, le=10**15)
    decay_ratio: float | None = key("The same, as a share of all steps. With neither: 0.1.", ge=0, le=1)
    decay_type: str | None = key("The shape of that fall. Unset: cosine.", choices=("cosine", "linear", "1-sqrt"))
    weight_decay: float = key("Decoupled; skips norms and biases.", 0.0, ge=0)
    clip_grad: float | None = key("The largest gradient norm; null or 0 is off.", 1.0, ge=0)
    adam_beta1: float | None = key("Unset: the optimizer's own (AdamW: 0.9).", ge=0, lt=1)
    adam_beta2: float | None = key("Unset: the optimizer's own (AdamW: 0.999).", ge=0, lt=1)
    adam_epsilon: float | None = key("Unset: the optimizer's own (AdamW: 1e-8).", gt=0)
    total_batch_size: int = key("Rows per micro-batch, over all devices.", 8, ge=1)
    gradient_accumulation_steps: int = key("Micro-batches per update.", 1, ge=1)
    max_length: int = key("Tokens per row.", 1024, ge=2, aliases=("max_sequence_length",))
    max_training_steps: int | None = key("Stop after this many updates.", ge=1, aliases=("max_steps",))
    num_train_epochs: int | float | None = key("Stop after this many passes, as in 0.5. With neither limit: one.", gt=0)
    training_time_limit: float | str | None = key("Save, export and stop after this long: `2h30m`, or seconds.", gt=0)
    shuffle_train_dataset: bool = key("Shuffle each epoch.", True)
    seed: int = key("Fixes every random choice.", 0, ge=0, lt=2**32)
    deterministic: bool = key("On a GPU, ask XLA for repeatable sums, at some cost in speed.", False)
    assistant_only_loss: bool = key("In chats, train on the replies alone.", True)
    router_aux_loss_coef: float | None = key("The weight of expert balancing. Unset: the model's.", ge=0)
    lora: LoraSettings | None = key("Train a LoRA adapter. Unset: train every weight.")
    frozen_parameters: list[str] | None = key("Regular expressions for the names of weights that stay as they are.")
    neftune_noise_alpha: float | None = key("NEFTune's noise on the embeddings in training; 5 is usual.", ge=0)

    save_directory: str = key("The run folder. A run resumes from it.", "runs/default")
    save_steps: int | None = key("Steps between checkpoints, beside the timed ones and the last.", ge=1)
    saves_per_epoch: int | None = key("Checkpoints in each epoch, the last at its end.", ge=1)
    save_interval_minutes: float | None = key("Between timed checkpoints; null or 0 is off.", 10.0, ge=0)
    save_total_limit: int | None = key("Checkpoints to keep. Unset: all.", ge=1)
    export_format: str = key("Of the final export.", "hf", choices=tuple(EXPORT_FORMATS))
    export_dtype: str | None = key("Of its weights. Unset: `loader.param_dtype`.", choices=EXPORT_DTYPES)
    log_steps: int = key("Steps between lines of metrics.", 1, ge=1)
    use_wandb: bool = key("Also log to Weights & Biases.", False)
    wandb_project: str | None = key("The project to log to.")
    callbacks: list[Callable[..., Any] | str] = key(
        "`Callback` classes, as `package.module:Class`. Only `train` imports them.", []
    )
    evaluation_steps: int | None = key("Steps between evaluations.", ge=1)
    evals_per_epoch: int | None = key("Evaluations in each epoch, the last at its end.", ge=1)
    eval_batch_size: int | None = key("Unset: `total_batch_size`.", ge=1)
    early_stopping_patience: int | None = key("Stop after this many evaluations with no gain.", ge=1)
    keep_best: bool = key("Keep the checkpoint with the best evaluation.", False)
    metric_for_best_model: str = key("What `keep_best` and early stopping watch: a loss or a metric.", "eval_loss")
    greater_is_better: bool | None = key("Unset: judged from the metric's name.")
    sample_prompts: list[str] = key("Replies to these are printed before and after training.", [])
    sample_system_prompt: str | None = key("The system message before each of them. Unset: the template's own.")
    sample_max_new_tokens: int = key("The length of those replies.", 48, ge=1)
    max_prompt_length: int | None = key("Tokens per prompt.", ge=1)
    max_completion_length: int | None = key("Tokens per completion.", ge=1)

    packing: bool | None = key(read_as="mixture.pack_tokens")
    shuffle_seed_train: int | None = key(ge=0, lt=2**32, read_as="trainer.seed")
    backend: str | None = key(choices=etils.EasyDeLBackends, read_as="platform.backend")

    def built_in(self, name: str) -> Any:
        """A shared key's value, or its default where a plug-in has given that name a meaning of its own."""
        shared = declared(TrainerSettings)[name].key
        return getattr(self, name) if declared(type(self))[name].key is shared else shared.default
