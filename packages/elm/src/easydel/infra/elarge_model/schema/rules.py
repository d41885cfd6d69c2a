"""The rules that span keys and hold for every method."""

from datetime import date

from easydel.infra.factory import TaskType

from ..compat import upstream
from ..durations import seconds_of
from ..exports import ExportForm
from ..functions import IMPORT_PATH, PLACEHOLDER
from ..problems import Findings, regex_fault, shown, split
from ..values import lookup
from .obstacles import check_obstacles
from .settings import MODEL_SECTIONS, Settings
from .sources import check_source

_TOKEN_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_LACKING = {
    "lion": ("adam_epsilon",),
    "rmsprop": ("adam_beta1",),
    "adafactor": ("adam_beta1", "adam_beta2"),
    **dict.fromkeys(("quad", "skew"), ("adam_beta2", "adam_epsilon")),
}


def apply_rules(settings: Settings, found: Findings) -> None:
    for rule in (
        _models,
        _mesh,
        _quantization,
        settings.trainer.check_rules,
        _data,
        _run,
        _export,
        _server,
        check_obstacles,
    ):
        rule(settings, found)


def task_mismatch(settings: Settings, section: str, task: str) -> str | None:
    """Why a model with this task can't play its part in the config's method."""
    allowed, user = settings.trainer.method_traits.tasks, f"trainer_type {settings.trainer.trainer_type}"
    if section == "reward_model":
        allowed, user = (TaskType.SEQUENCE_CLASSIFICATION,), "a reward model"
    elif not allowed or not settings.trains:
        return None
    wanted = "a task with a head" if TaskType.AUTO_BIND in allowed else f"the task {allowed[0].value}"
    return None if task in allowed else f"{user} needs {wanted}, not {task}"


def _models(settings: Settings, found: Findings) -> None:
    for section in MODEL_SECTIONS:
        if (model := getattr(settings, section)) is None:
            continue
        if model.name_or_path is not None and not model.name_or_path.strip():
            found.error(f"{section}.name_or_path", "is empty")
        if "token" in model.extra_kwargs:
            found.error(f"{section}.extra_kwargs.token", "belongs at loader.token")
        if model.task and (why := task_mismatch(settings, section, model.task)):
            found.error(f"{section}.task", why)
        if (day := model.chat_template_date) is not None and not _is_date(day):
            found.error(f"{section}.chat_template_date", f"{shown(day)} is not a date, written as YYYY-MM-DD")
        if section == "reward_model" and model.special_tokens:
            found.error(f"{section}.special_tokens", "a reward model isn't trained, so it can't learn new tokens")
    _special_tokens(settings.model.special_tokens or {}, found)


def _special_tokens(given: list[str] | dict[str, str | list[str]], found: Findings) -> None:
    path = "model.special_tokens"
    for role, tokens in given.items() if isinstance(given, dict) else [(_TOKEN_LISTS[0], given)]:
        if role not in (*_TOKEN_ROLES, *_TOKEN_LISTS):
            found.error(path, f"{shown(role)} is no role; use {', '.join(_TOKEN_ROLES)} or {_TOKEN_LISTS[0]}")
        elif role in _TOKEN_ROLES and not isinstance(tokens, str):
            found.error(path, f"{role} is one token, not a list")
        elif "" in ([tokens] if isinstance(tokens, str) else tokens):
            found.error(path, "has an empty token")


def _is_date(text: str) -> bool:
    try:
        return date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False


def _mesh(settings: Settings, found: Findings) -> None:
    names, named = settings.sharding.axis_names, found.sound("sharding.axis_names")
    if not names:
        found.error("sharding.axis_names", "needs at least one axis")
    for name in dict.fromkeys(name for name in names if names.count(name) > 1):
        found.error("sharding.axis_names", f"has a duplicate: {name} is named more than once")
    for path in ("sharding.axis_dims", "sharding.dcn_axis_dims"):
        if (dims := lookup(settings, path)) is None or not found.sound(path):
            continue
        if named and len(dims) != len(names):
            found.error(path, f"must match sharding.axis_names in length: {len(names)}, not {len(dims)}")
        if 0 in dims:
            found.error(path, "a size must be positive, or -1 for the remaining devices; got 0")
        if dims.count(-1) > 1:
            found.error(path, f"at most one size may be -1; got {dims.count(-1)}")
    for path in ("sharding.partition_axis", "base_config.values.partition_axis"):
        for logical, axes in (lookup(settings, path) or {}).items():
            for axis in axes if isinstance(axes, list) else [axes]:
                if axis and axis not in names:
                    found.error((*split(path), logical), f"{axis} is not among sharding.axis_names")


def _quantization(settings: Settings, found: Findings) -> None:
    format_, block_size = settings.quantization.model, settings.quantization.block_size
    if not found.sound("quantization"):
        return
    if block_size and not format_:
        found.error("quantization.block_size", "needs quantization.model: nf4 or int8")
    if block_size and format_ == "nf4" and block_size % 2:
        found.error("quantization.block_size", "must be even: nf4 packs two weights in a byte")
    adapted = settings.trainer.lora or settings.model.adapter or not found.sound("trainer.lora")
    if format_ and settings.trains and not adapted:
        cure = "add trainer.lora, or set actions to [eval] if this config doesn't train"
        found.error("quantization.model", f"quantized weights are frozen, which leaves nothing to train; {cure}")


def _data(settings: Settings, found: Findings) -> None:
    mixture, trainer = settings.mixture, settings.trainer
    unreadable = {problem.path[:3] for problem in found.errors + found.unknown}
    for index, source in enumerate(mixture.informs):
        if (place := ("mixture", "informs", index)) not in unreadable:
            check_source(source, place, found)
        if source.content_field and trainer.method_traits.kind in ("pairs", "unpaired") and settings.trains:
            why = f"names one column, but {trainer.trainer_type} reads several; use format_fields"
            found.obstacle((*place, "content_field"), why)
    if mixture.pack_tokens and trainer.method_traits.kind not in (None, "tokens") and not trainer.method_traits.packs:
        found.error("mixture.pack_tokens", f"the rows of {trainer.trainer_type} can't be packed; leave it unset")
    elif mixture.pack_tokens and trainer.method_traits.packs and trainer.built_in("neftune_noise_alpha"):
        found.error("mixture.pack_tokens", "pairs can't be packed with trainer.neftune_noise_alpha; leave it unset")
    if isinstance(mixture.eval_fraction, float) and mixture.eval_fraction >= 1:
        found.error("mixture.eval_fraction", "expected a fraction below 1, or a count with no decimal point")
    if mixture.streaming and mixture.eval_fraction:
        found.error("mixture.eval_fraction", "needs the whole data; a stream takes eval_files or eval_split")
    endless = mixture.streaming and not trainer.max_training_steps
    if endless and settings.trains and found.sound("trainer.max_training_steps"):
        found.error("mixture.streaming", "a stream has no length; set trainer.max_training_steps")


def _run(settings: Settings, found: Findings) -> None:
    trainer = settings.trainer
    if trainer.warmup_steps and trainer.warmup_ratio:
        found.error("trainer.warmup_ratio", "conflicts with trainer.warmup_steps; keep one of them")
    if None not in (trainer.built_in("decay_steps"), trainer.built_in("decay_ratio")):
        found.error("trainer.decay_ratio", "conflicts with trainer.decay_steps; keep one of them")
    if (limit := trainer.built_in("training_time_limit")) is not None and not seconds_of(limit):
        found.error("trainer.training_time_limit", f"{shown(limit)} is not a time above 0, such as 2h30m or 90s")
    if (trainer.learning_rate or 0) >= 1:
        found.caution("trainer.learning_rate", f"{trainer.learning_rate:g} ruins a model; is a minus sign missing?")
    if trainer.save_directory == "":
        found.error("trainer.save_directory", "is empty")
    if "\0" in (trainer.save_directory or ""):
        found.error("trainer.save_directory", "has a null character, which no path can")
    if "://" in (trainer.save_directory or ""):
        found.error("trainer.save_directory", "is a URL; a run folder must be on a local or mounted file system")
    for name in _LACKING.get(trainer.optimizer, ()):
        if getattr(trainer, name) is not None:
            found.error(f"trainer.{name}", f"means nothing to the {trainer.optimizer} optimizer; leave it out")
    for index, pattern in enumerate(trainer.built_in("frozen_parameters") or ()):
        if fault := regex_fault(pattern) or regex_fault(f"(?:{pattern})"):
            why = f"{shown(pattern)} is not a regular expression ({fault}); any text is written .*"
            found.error(("trainer", "frozen_parameters", index), why)
    if trainer.lora and settings.model.adapter:
        found.error("trainer.lora", "model.adapter is trained further with its own settings; leave this out")
    if (mechanism := settings.base_config.values.attn_mechanism) in upstream.MISSING_MECHANISMS:
        found.error("base_config.values.attn_mechanism", f"EasyDeL's {mechanism!r} has no kernel here; use auto")
    evaluates = trainer.evaluation_steps or trainer.built_in("evals_per_epoch")
    if trainer.early_stopping_patience and not evaluates and found.sound("trainer"):
        cure = "set trainer.evaluation_steps or trainer.evals_per_epoch"
        found.error("trainer.early_stopping_patience", f"counts evaluations; {cure}")
    for index, one in enumerate(trainer.built_in("callbacks")):
        if isinstance(one, str) and not (IMPORT_PATH.fullmatch(one) or PLACEHOLDER.fullmatch(one)):
            found.error(
                ("trainer", "callbacks", index), f"{shown(one)} doesn't name a class, as in package.module:Class"
            )


def _export(settings: Settings, found: Findings) -> None:
    if not found.sound("trainer"):
        return
    try:
        format = ExportForm.configured(settings.trainer).format
    except ValueError as error:
        found.error("trainer.export_dtype", str(error))
        return
    if settings.trainer.lora or settings.model.adapter:
        return
    if format == "adapter":
        found.error("trainer.export_format", "there is no adapter to export; add trainer.lora")
    if format == "gguf" and "train" in settings.actions and (settings.runs_tasks or "serve" in settings.actions):
        found.error("trainer.export_format", "the actions after train read the export, and can't read GGUF")


def _server(settings: Settings, found: Findings) -> None:
    if not settings.serve.host.strip():  # A socket would take that for every address.
        found.error("serve.host", "is empty; 0.0.0.0 listens on every address")
