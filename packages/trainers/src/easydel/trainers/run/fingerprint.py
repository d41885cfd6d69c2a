"""What must stay the same for a run to resume, or for its checkpoint to go into a model."""

import json
import logging
from collections.abc import Collection, Iterator
from pathlib import Path

from easydel.core.hypergraph import differences, read_fingerprint
from easydel.infra.elarge_model import Settings, load_settings, to_jsonable
from easydel.infra.elarge_model.builders import hf_config_of
from easydel.infra.elarge_model.functions import PLACEHOLDER
from easydel.infra.elarge_model.methods.grpo import PolicySettings
from easydel.infra.elarge_model.schema import MODEL_SECTIONS, MethodSettings, ModelSettings
from easydel.infra.elarge_model.schema.keys import declared
from easydel.infra.factory.hub import Json, ModelFiles
from easydel.trainers.data import Tokenizer
from easydel.trainers.job import Job
from easydel.trainers.methods.passed import definition
from easydel.trainers.run.pins import reference
from easydel.trainers.run.weights import files_digest, local_folder, sampled_identity, weights_digest
from easydel.trainers.wording import shortened

logger = logging.getLogger(__name__)

FREE_TO_CHANGE = (
    *("max_training_steps", "num_train_epochs"),
    *("save_directory", "save_steps", "save_total_limit"),
    *("log_steps", "use_wandb", "wandb_project"),
    *("evaluation_steps", "eval_batch_size", "early_stopping_patience", "keep_best"),
    *("metric_for_best_model", "greater_is_better", "sample_prompts", "sample_max_new_tokens"),
)
# These came after the first release, so a plug-in may have a key of the same name, which is like its others.
OURS_FREE_TO_CHANGE = (
    *("deterministic", "save_interval_minutes", "sample_system_prompt", "callbacks"),
    *("saves_per_epoch", "evals_per_epoch", "training_time_limit"),
    *("export_dtype", "export_format"),
)
# What these mean when they are unset. Other keys say so themselves, as their `usual` value.
_UNSET = {"warmup_ratio": 0, "decay_type": "cosine", "frozen_parameters": [], "neftune_noise_alpha": 0}
_UNSET_IN_OUR_METHODS = {
    "top_k": 0,
    "top_p": 1,
    "center_rewards_coefficient": 0,
    "ld_alpha": 1,
    "use_weighting": False,
    "f_divergence_type": "reverse_kl",
}
_BARE = {"model": {"name_or_path": "any"}}
_MOST_LISTED = 8


def fingerprint_of(job: Job) -> Json:
    """All that decides a run's result. `record`, which format 1 lacks, has the pins and what messages need."""
    settings, model = job.resolved, job.resolved.model
    fingerprint = {
        "data": job.data.fingerprint,
        "mixture": {"rules": settings.mixture.rules},
        "chat_template_date": model.chat_template_date if job.tokenizer.uses_date else None,
        "chat_template_kwargs": model.chat_template_kwargs or None,
        "trainer": trainer_keys(settings),
        "loader": {"dtype": settings.loader.dtype, "param_dtype": settings.loader.param_dtype},
        **_models(settings, MODEL_SECTIONS),
        "config.json": {key: value for key, value in job.hf_config.items() if key != "transformers_version"},
        "record": job.pins | {"sources": job.data.sources, "tokenizer": job.tokenizer.digest},
    }
    if PLACEHOLDER.fullmatch(settings.trainer.trainer_type):
        fingerprint["method"] = definition(type(job.method))
    return json.loads(json.dumps(fingerprint))


def trainer_keys(settings: Settings) -> Json:
    """Defaults are left out, so that a key added later changes no fingerprint."""
    trainer, defaults = to_jsonable(settings, import_paths=False)["trainer"], trainer_defaults()
    for name in OURS_FREE_TO_CHANGE:
        if declared(type(settings.trainer))[name].key is declared(MethodSettings)[name].key:
            del trainer[name]
        del defaults[name]
    trainer["lora"] = _lora_keys(trainer["lora"])
    trainer["reward_funcs"] = [_by_name(reward) for reward in trainer["reward_funcs"]]
    if isinstance(settings.trainer, PolicySettings):
        trainer |= {"tools": [_by_name(tool) for tool in trainer["tools"]], "log_completions": None}
    return {key: value for key, value in trainer.items() if key not in FREE_TO_CHANGE and value != defaults.get(key)}


def _lora_keys(lora: Json | None) -> Json | None:
    """The keys that came after the first release count only when they are switched on."""
    return lora and {key: value for key, value in lora.items() if value or key not in ("modules_to_save", "use_rslora")}


def trainer_defaults() -> Json:
    return to_jsonable(load_settings(_BARE), import_paths=False)["trainer"]


def decisive(fingerprint: Json) -> Json:
    return {key: value for key, value in fingerprint.items() if key != "record"}


def check_same_run(checkpoint: Path, saved: Json | None, now: Json, settings: Settings, free: Collection[str]) -> None:
    """Refuses to resume from a checkpoint of another run. `free` are keys of `trainer` that may have changed."""
    saved = _upgraded(saved or {}, now, settings, now["record"]["commits"])
    saved, now = (one | {"trainer": _as_meant(one.get("trainer", {}), settings.trainer)} for one in (saved, now))
    # A plug-in's value was stored, and is now left out if a newer key of ours has that name and that default.
    defaults = {key: value for key, value in trainer_defaults().items() if key not in now["trainer"]}
    stored = {key: value for key, value in saved["trainer"].items() if value != defaults.get(key)}
    saved["trainer"] = stored | {key: now["trainer"].get(key) for key in free}
    if changes := [*_changes(saved, now, settings)]:
        raise ValueError(
            f"can't resume from {checkpoint}, because the run has changed: {shortened(changes, _MOST_LISTED, '; ')}. "
            "Undo the change, or start afresh in another folder."
        )


def _as_meant(keys: Json, trainer: MethodSettings) -> Json:
    """Without those that only spell out what they mean when unset, which a user may add or drop between two starts."""
    own, traits = declared(type(trainer)), trainer.method_traits
    unset: Json = {name: value for name, value in _UNSET.items() if own[name].key is declared(MethodSettings)[name].key}
    if traits.method.startswith("easydel.trainers."):
        unset |= _UNSET_IN_OUR_METHODS
    if not traits.takes_dict:  # In a dict, a method can tell a key that is unset.
        unset |= {name: one.key.usual for name, one in own.items() if one.key.usual is not None}
    if trainer.max_completion_length:  # It stands in for this one.
        unset.pop("max_new_tokens", None)
    if keys.get("clip_grad", 1) is None:  # That is off, and would be taken for the default.
        keys = keys | {"clip_grad": 0}
    return {name: value for name, value in keys.items() if name not in unset or value != unset[name]}


def check_same_model(checkpoint: Path, settings: Settings, commits: dict[str, str], cure: str) -> None:
    """Refuses to put a checkpoint, or a run folder's newest, into another model than the one it was trained from."""
    if (saved := read_fingerprint(checkpoint)) is None:
        return  # It is missing or damaged, which loading reports.
    now = _models(settings, ["model"]) | {"lora": _lora_keys(settings.trainer.to_dict()["lora"])}
    then = _upgraded(saved, now, settings, commits) | {"lora": saved["trainer"].get("lora")}
    if changed := [key for key in now if any(differences(then[key], now[key]))]:
        raise ValueError(f"{checkpoint} was trained from another model: its {' and '.join(changed)} differed. {cure}")


def warn_of_other_files(checkpoint: Path, settings: Settings, tokenizer: Tokenizer) -> None:
    """An export takes config.json and the tokenizer from the base as it is now, which its user may have edited."""
    saved, config = read_fingerprint(checkpoint) or {}, hf_config_of(settings, "model")
    changes = list(differences(_stable(saved.get("config.json", config)), _stable(config), "config.json"))
    if not changes and saved.get("record", {}).get("tokenizer", tokenizer.digest) != tokenizer.digest:
        changes = ["its tokenizer, chat template or generation config differs"]
    if changes:
        logger.warning("%s is not as the run read it: %s.", settings.model.name_or_path, "; ".join(changes))


def _stable(config: Json) -> Json:
    """An adapter or new tokens may have resized the vocabulary."""
    inner = {"text_config": _stable(config["text_config"])} if config.get("text_config") else {}
    return config | inner | {"transformers_version": None, "vocab_size": None}


def _by_name(reward: object) -> object:
    """A function is the same whether Python passes it or a config names it."""
    return f"<{reward.partition(':')[2]}>" if isinstance(reward, str) and ":" in reward else reward


def _models(settings: Settings, sections: Collection[str]) -> Json:
    def identity(model: ModelSettings) -> Json:
        name, adapter = model.name_or_path, model.adapter
        if folder := local_folder(name):  # It may move.
            name = f"a folder with weights {weights_digest(folder)}"
        if adapter:
            files = ModelFiles(adapter, token=settings.loader.token, cache_dir=settings.loader.cache_dir)
            found = files.find_all(["adapter_config.json", "adapter_model.safetensors"])
            adapter = f"an adapter with weights {files_digest(found.values())}"
        return {
            "revision": model.revision,
            "from_scratch": model.from_scratch,
            "name_or_path": name,
            "adapter": adapter,
        }

    models = {name: identity(model) for name in sections if (model := getattr(settings, name))}
    return models | {"quantization": settings.quantization.model_dump(include={"model", "block_size"})}


def _upgraded(saved: Json, now: Json, settings: Settings, commits: dict[str, str]) -> Json:
    """A copy. What format 1 knew by a name or by samples is taken to be what is there now, if those still match."""
    saved = dict(saved)
    if "record" in saved:
        return saved
    for section in MODEL_SECTIONS:
        if (old := saved.get(section)) and section in now:
            model, keys = getattr(settings, section), ("name_or_path", "adapter")
            same = {key: now[section][key] for key in keys if old[key] == sampled_identity(getattr(model, key))}
            commit = commits.get(reference(old["name_or_path"], old["revision"]), old["revision"])
            saved[section] = old | same | {"revision": commit}
    return saved | {"mixture": {"rules": 1}, "chat_template_date": now.get("chat_template_date")}


def _changes(saved: Json, now: Json, settings: Settings) -> Iterator[str]:
    """In words, with files named in place of their digests."""
    then, sources = decisive(saved), now["record"]["sources"]
    contents = then.get("data", {}).get("content", [])
    if len(contents) == len(sources):
        then["data"] = then["data"] | {"content": now["data"]["content"]}
        before = saved.get("record", {}).get("sources") or [{}] * len(sources)
        for old, new, was, source in zip(contents, now["data"]["content"], before, sources, strict=True):
            if old != new:
                yield _changed_source(was, source)
    elif contents:
        then["data"] = then["data"] | {key: now["data"][key] for key in ("content", "weights")}
        yield f"the data came from {len(contents)} sources, and now from {', '.join(one['name'] for one in sources)}"
    for section in filter(lambda section: section in then and section in now, MODEL_SECTIONS):
        for key in "name_or_path", "adapter":
            old, new = then[section][key], now[section][key]
            if old != new and all(" with weights " in str(one) for one in (old, new)):
                then[section] = then[section] | {key: new}
                yield f"{section}.{key}, {getattr(getattr(settings, section), key)}, holds other weights than it did"
    yield from differences(then, decisive(now))


def _changed_source(was: Json, source: Json) -> str:
    def counts(one: Json) -> str:
        return f"{one['rows']} rows with {one['kept']} kept"

    changed = f"the data of {source['name']}"
    if "rows" in was and "rows" in source and counts(was) != counts(source):
        return f"{changed} was {counts(was)} and is now {counts(source)}"
    changed += f" ({counts(source)})" if "rows" in source else ""
    return f"{changed} gives other tokens, so it, the tokenizer, the template or a length differs"
