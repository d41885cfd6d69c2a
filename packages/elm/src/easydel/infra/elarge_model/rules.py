"""Rules that span keys. Each takes a checked config with every key present, and may complete it in place."""

import re
from typing import Any

from easydel.infra.etils.choices import fold
from easydel.infra.factory import TaskType

from . import upstream
from .kinds import OneOf
from .problems import Findings, split
from .types import ACTIONS, DOCUMENT_METHODS, METHODS, SCHEMA

Config = dict[str, Any]

MODEL_SECTIONS = ("model", "reference_model", "teacher_model", "reward_model")
_DEFAULT_BLOCK_SIZE = 64
_DECODERS = (TaskType.CAUSAL_LM, TaskType.VISION_LM, TaskType.IMAGE_TEXT_TO_TEXT)
_WITH_A_HEAD = tuple(set(TaskType) - {TaskType.BASE_MODULE, TaskType.BASE_VISION})
_TASKS = {"sft": _WITH_A_HEAD, "base": _WITH_A_HEAD, "reward": (TaskType.SEQUENCE_CLASSIFICATION,)}
_LACKING = {
    "lion": ("adam_epsilon",),
    "rmsprop": ("adam_beta1",),
    "adafactor": ("adam_beta1", "adam_beta2"),
    **dict.fromkeys(("quad", "skew"), ("adam_beta2", "adam_epsilon")),
}
_KEYS = {path: field.key for path, field in SCHEMA.walk()}


def apply_rules(cfg: Config, given: Config, found: Findings) -> None:
    """`given` is the config before defaults, which shows what the user set."""
    _move_synonyms(cfg, given, found)
    for rule in (_actions, _models, _mesh, _quantization, _method, _schedule, _data, _run, _rewards, _no_effect):
        rule(cfg, found)


def trains(cfg: Config) -> bool:
    """Whether a config describes training, rather than only a model to load."""
    return "train" in cfg["actions"] and bool(
        cfg["mixture"]["informs"] or cfg["trainer"] != SCHEMA.defaults()["trainer"]
    )


def task_mismatch(cfg: Config, section: str, task: str) -> str | None:
    """Why a model with this task can't play its part in the config's method."""
    method = cfg["trainer"]["trainer_type"]
    if section == "reward_model":
        allowed, user = _TASKS["reward"], "a reward model"
    elif method in METHODS and trains(cfg):
        allowed, user = _TASKS.get(method, _DECODERS), f"trainer_type {method}"
    else:
        return None
    wanted = "a task with a head" if allowed is _WITH_A_HEAD else f"the task {allowed[0].value}"
    return None if task in allowed else f"{user} needs {wanted}, not {task}"


def lookup(cfg: Any, path: str) -> Any:
    for name in split(path):
        cfg = cfg.get(name) if isinstance(cfg, dict) else None
    return cfg


def _put(cfg: Config, path: str, value: Any) -> None:
    parent, _, name = path.rpartition(".")
    (lookup(cfg, parent) if parent else cfg)[name] = value


def _move_synonyms(cfg: Config, given: Config, found: Findings) -> None:
    filled = set()
    for path, key in _KEYS.items():
        if key.read_as is None or (value := lookup(cfg, path)) is None:
            continue
        if lookup(given, key.read_as) is None and key.read_as not in filled:
            _put(cfg, key.read_as, value)
            filled.add(key.read_as)
        elif lookup(cfg, key.read_as) != value:
            found.no_effect.append(split(path))
        _put(cfg, path, None)


def _actions(cfg: Config, found: Findings) -> None:
    actions = []
    for index, action in enumerate(cfg["actions"]):
        path, options = ("actions", index), None
        if isinstance(action, dict) and len(action) != 1:
            found.error(path, "expected one action; indent its options under it")
        elif action is not None:
            ((action, options),) = action.items() if isinstance(action, dict) else [(action, None)]
            # EasyDeL's `eval` with options runs lm-evaluation-harness, which never touches the trained model.
            if fold(action) in upstream.NO_EFFECT_ACTIONS or (options and fold(action) == "eval"):
                found.no_effect.append((*path, action))
            elif (name := OneOf({one: one for one in ACTIONS}).check(fold(action), path, found)) and options:
                found.error(path, f"{name} takes no options")
            elif name:
                actions.append(name)
    cfg["actions"] = actions


def _models(cfg: Config, found: Findings) -> None:
    method = cfg["trainer"]["trainer_type"]
    for section in MODEL_SECTIONS:
        if (model := cfg[section]) is None:
            continue
        if model["name_or_path"] is not None and not model["name_or_path"].strip():
            found.error(f"{section}.name_or_path", "is empty")
        if model["extra_kwargs"].pop("trust_remote_code", None) is not None:
            found.no_effect.append((section, "extra_kwargs", "trust_remote_code"))
        if "token" in model["extra_kwargs"]:
            found.error(f"{section}.extra_kwargs.token", "belongs at loader.token")
        if model["task"] == TaskType.AUTO_BIND:
            model["task"] = None
        if section == "reward_model" or (section, method) == ("model", "reward"):
            model["task"] = model["task"] or TaskType.SEQUENCE_CLASSIFICATION.value
            if model["extra_kwargs"].setdefault("num_labels", 1) != 1:
                found.error(f"{section}.extra_kwargs.num_labels", "a reward model gives one score, so this must be 1")
        if (
            model["task"]
            and found.sound("trainer.trainer_type")
            and (why := task_mismatch(cfg, section, model["task"]))
        ):
            found.error(f"{section}.task", why)


def _mesh(cfg: Config, found: Findings) -> None:
    sharding = cfg["sharding"]
    names = sharding["axis_names"]
    if not names:
        found.error("sharding.axis_names", "needs at least one axis")
    for name in dict.fromkeys(name for name in names if name and names.count(name) > 1):
        found.error("sharding.axis_names", f"has a duplicate: {name} is named more than once")
    for key in ("axis_dims", "dcn_axis_dims"):
        if (dims := sharding[key]) is None:
            continue
        if len(dims) != len(names):
            found.error(f"sharding.{key}", f"must match sharding.axis_names in length: {len(names)}, not {len(dims)}")
        if 0 in dims:
            found.error(f"sharding.{key}", "a size must be positive, or -1 for the remaining devices; got 0")
        if dims.count(-1) > 1:
            found.error(f"sharding.{key}", f"at most one size may be -1; got {dims.count(-1)}")
    for path in ("sharding.partition_axis", "base_config.values.partition_axis"):
        for logical, axes in (lookup(cfg, path) or {}).items():
            for axis in axes if isinstance(axes, list) else [axes]:
                if axis and axis not in names:
                    found.error((*split(path), logical), f"{axis} is not among sharding.axis_names")


def _quantization(cfg: Config, found: Findings) -> None:
    settings = cfg["quantization"]
    if not found.sound("quantization"):
        return
    if isinstance(settings["model"], dict):
        settings["model"] = settings["model"]["dtype"]
    applied, settings["apply_quantization"] = settings["apply_quantization"], None
    if applied not in (None, bool(settings["model"])):
        cure = "set quantization.model to nf4 or int8" if applied else "remove it or quantization.model"
        found.error("quantization.apply_quantization", f"contradicts quantization.model; {cure}")
    if not settings["model"]:
        if settings["block_size"]:
            found.error("quantization.block_size", "needs quantization.model: nf4 or int8")
        return
    settings["block_size"] = settings["block_size"] or _DEFAULT_BLOCK_SIZE
    if settings["model"] == "nf4" and settings["block_size"] % 2:
        found.error("quantization.block_size", "must be even: nf4 packs two weights in a byte")
    if trains(cfg) and cfg["trainer"]["lora"] is None and not cfg["model"]["adapter"] and found.sound("trainer.lora"):
        cure = "add trainer.lora, or set actions to [eval] if this config doesn't train"
        found.error("quantization.model", f"quantized weights are frozen, which leaves nothing to train; {cure}")


def _method(cfg: Config, found: Findings) -> None:
    trainer = cfg["trainer"]
    method = trainer["trainer_type"]
    if method not in METHODS or not found.sound("trainer.trainer_type"):
        return
    for path, key in _KEYS.items():
        if not key.methods or method in key.methods or lookup(cfg, path) == key.default:
            continue
        if path in ("trainer.loss_type", "trainer.label_smoothing"):
            found.error(path, f"would change the loss, and only trainer_type {key.methods[0]} has it")
            continue
        found.no_effect.append(split(path))
        if path not in MODEL_SECTIONS:  # build_model can still be asked for those
            trainer[path.removeprefix("trainer.")] = SCHEMA.defaults()["trainer"][path.removeprefix("trainer.")]
    if method == "distillation" and cfg["teacher_model"] is None and found.sound("teacher_model"):
        found.error("trainer.trainer_type", "distillation needs a teacher: set teacher_model.name_or_path")
    rewarded = trainer["reward_funcs"] or cfg["reward_model"] or not found.sound("reward_model")
    if method == "grpo" and not rewarded:
        found.error("trainer.trainer_type", "grpo needs a reward: set trainer.reward_funcs or reward_model")
    if cfg["mixture"]["pack_tokens"] and method not in DOCUMENT_METHODS:
        found.error("mixture.pack_tokens", f"the rows of {method} can't be packed; leave it unset")
    if trainer["label_smoothing"] and trainer["loss_type"] in ("ipo", "hinge"):
        found.error("trainer.label_smoothing", f"applies to the sigmoid loss, not to {trainer['loss_type']}")
    if method in ("dpo", "kto") and trainer["beta"] == 0:
        found.error("trainer.beta", f"must be above 0 for {method}")


def _schedule(cfg: Config, found: Findings) -> None:
    trainer = cfg["trainer"]
    if trainer["warmup_steps"] and trainer["warmup_ratio"]:
        found.error("trainer.warmup_ratio", "conflicts with trainer.warmup_steps; keep one of them")
    if trainer["learning_rate_end"] and trainer["scheduler"] == "None" and found.sound("trainer.scheduler"):
        found.no_effect.append(("trainer", "learning_rate_end"))
        trainer["learning_rate_end"] = 0.0


def _data(cfg: Config, found: Findings) -> None:
    mixture = cfg["mixture"]
    for index, source in enumerate(mixture["informs"]):
        unreadable = any(problem.path[:3] == ("mixture", "informs", index) for problem in found.errors + found.unknown)
        if not unreadable and not (source["type"] or _names_data(source["data_files"])):
            found.error(("mixture", "informs", index), "needs data_files, or a data set's id as its type")
    if isinstance(mixture["eval_fraction"], float) and mixture["eval_fraction"] >= 1:
        found.error("mixture.eval_fraction", "expected a fraction below 1, or a count with no decimal point")
    if mixture["streaming"] and mixture["eval_fraction"]:
        found.error("mixture.eval_fraction", "needs the whole data; a stream takes eval_files or eval_split")
    endless = mixture["streaming"] and not cfg["trainer"]["max_training_steps"]
    if endless and trains(cfg) and found.sound("trainer.max_training_steps"):
        found.error("mixture.streaming", "a stream has no length; set trainer.max_training_steps")


def _run(cfg: Config, found: Findings) -> None:
    trainer = cfg["trainer"]
    if trainer["save_directory"] == "":
        found.error("trainer.save_directory", "is empty")
    if "://" in (trainer["save_directory"] or ""):
        found.error("trainer.save_directory", "is a URL; a run folder must be on a local or mounted file system")
    for key in _LACKING.get(trainer["optimizer"], ()):
        if trainer[key] is not None:
            found.error(f"trainer.{key}", f"means nothing to the {trainer['optimizer']} optimizer; leave it out")
    if trainer["lora"] and lookup(cfg, "model.adapter"):
        found.error("trainer.lora", "model.adapter is trained further with its own settings; leave this out")
    if (mechanism := cfg["base_config"]["values"]["attn_mechanism"]) in upstream.MISSING_MECHANISMS:
        found.error("base_config.values.attn_mechanism", f"EasyDeL's {mechanism!r} has no kernel here; use auto")
    if trainer["early_stopping_patience"] and not trainer["evaluation_steps"] and found.sound("trainer"):
        found.error("trainer.early_stopping_patience", "counts evaluations; set trainer.evaluation_steps")


def _names_data(data_files: Any) -> bool:
    return bool(data_files) if isinstance(data_files, str | list | None) else True  # a DataFrame has no truth value


def _rewards(cfg: Config, found: Findings) -> None:
    for index, reward in enumerate(cfg["trainer"]["reward_funcs"]):
        if not isinstance(reward, dict):
            continue
        path = ("trainer", "reward_funcs", index, "pattern")
        if reward["type"] == "regex" and not reward["pattern"]:
            found.error(path, "is required for a regex reward")
        try:
            re.compile(reward["pattern"] or "")
        except (re.error, OverflowError) as error:
            found.error(path, f"is not a regular expression: {error}")


def _no_effect(cfg: Config, found: Findings) -> None:
    """Clears such keys once they are named, so that resolving the result again is silent."""
    values = cfg["base_config"]["values"]
    idle = [path for path, key in _KEYS.items() if key.no_effect and "." in path]
    if not values["gradient_checkpointing"].startswith("save_"):
        idle.append("base_config.values.gradient_checkpointing_targets")
    for path in idle:
        if lookup(cfg, path) is not None:
            found.no_effect.append(split(path))
            _put(cfg, path, None)
    cfg["format_version"] = cfg["versions"] = None  # a run folder writes these, so they deserve no warning
