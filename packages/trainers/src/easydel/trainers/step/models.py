"""The models of a run: the one that is trained, with its adapter, and the frozen ones beside it."""

import copy
import logging
import math
from typing import cast

import jax
from flax import nnx

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.base_module.frozen import freeze, unfrozen_size
from easydel.infra.base_module.lora.tokens import can_train_tokens, token_tables
from easydel.infra.base_module.lora.vocabulary import configure, grow_vocabulary
from easydel.infra.base_module.params import is_frozen
from easydel.infra.elarge_model import Settings, build_model, find_model
from easydel.infra.elarge_model.fit import check_batch, check_models
from easydel.infra.elarge_model.schema import MODEL_SECTIONS
from easydel.infra.etils.notices import warn_once
from easydel.infra.factory import TaskType
from easydel.infra.factory.hub import Json
from easydel.modules import lora
from easydel.modules.decoder.tasks import DecoderModule, SequenceClassifier
from easydel.modules.vision_language import VisionLanguageModel, in_tower
from easydel.trainers.data import Tokenizer, load_tokenizer
from easydel.trainers.methods import Method

logger = logging.getLogger(__name__)


def find_models(settings: Settings) -> tuple[TaskType, Json]:
    """Looks up every model that the run loads, and gives the task and config.json of the trained one."""
    found = {section: find_model(settings, section) for section in MODEL_SECTIONS if getattr(settings, section)}
    models = {section: (task, _adapted(settings, section, config)) for section, (task, _, config) in found.items()}
    if tokenizer := _with_special_tokens(settings):
        models = {section: (task, _grown(config, tokenizer.rows_needed)) for section, (task, config) in models.items()}
    check_models(settings, models)
    return models["model"]


def with_trained_vocabulary(settings: Settings, hf_config: Json, rows: int) -> Json:
    """config.json, once the model has its adapter and at least so many rows for tokens."""
    return _grown(_adapted(settings, "model", hf_config), rows)


def _adapted(settings: Settings, section: str, hf_config: Json) -> Json:
    """With the `vocab_size` that the section's adapter was trained at."""
    if not (adapter := getattr(settings, section).adapter):
        return hf_config
    base = cast(EasyDeLBaseModule, build_model(settings, section, abstract=True, adapter=None, sharding=None))
    size = lora.adapter_vocabulary(base, adapter, token=settings.loader.token, cache_dir=settings.loader.cache_dir)
    if size is None:
        return hf_config
    new = size - getattr(base.config, "text_config", base.config).vocab_size
    if section == "model" and new > 0 and not (settings.model.tokenizer or settings.model.special_tokens):
        warn_once(
            f"{adapter} has {new} more tokens than its base model, whose tokenizer may lack them. "
            "Name the one that it was trained with, which is often in its folder, in model.tokenizer."
        )
    return _sized(hf_config, size)


def _grown(hf_config: Json, rows: int) -> Json:
    size = (hf_config.get("text_config") or hf_config).get("vocab_size")
    return _sized(hf_config, rows) if size and size < rows else hf_config


def _sized(hf_config: Json, size: int) -> Json:
    if inner := hf_config.get("text_config"):
        return hf_config | {"text_config": inner | {"vocab_size": size}}
    return hf_config | {"vocab_size": size}


def check_model(settings: Settings, model: EasyDeLBaseModule) -> None:
    """It needs only the model's shapes and shardings."""
    if settings.trainer.sample_prompts and not hasattr(model, "generate"):
        raise ValueError(f"trainer.sample_prompts: {type(model).__name__} doesn't generate text.")
    if settings.trainer.built_in("neftune_noise_alpha") and not isinstance(model, DecoderModule):
        raise ValueError(f"trainer.neftune_noise_alpha is for decoder-only models, and {type(model).__name__} is none.")
    sizes = dict(model.mesh.shape) if model.mesh else {}
    check_batch(settings, sizes)
    if (ways := math.prod(sizes.get(axis, 1) for axis in model.runtime.mesh_axes("embed"))) > 1:
        weights = [leaf for leaf in jax.tree.leaves(model) if leaf.ndim > 1]
        held = sum(math.prod(w.sharding.shard_shape(w.shape)) for w in weights) / sum(w.size for w in weights)
        if held > 1.5 / ways:
            logger.warning(
                f"The model's matrices don't divide {ways} ways, so each device holds {held:.0%} of them. "
                "Give fsdp a size that divides the model's width, and the remaining devices to dp."
            )


def load_trained_model(settings: Settings, **options: object) -> EasyDeLBaseModule:
    """The model as training starts. An adapter given in `model.adapter` is trained further."""
    if not (settings.trainer.lora or settings.model.adapter):  # A checkpoint's packed weights can't be trained.
        options["widen"] = True
    return _ready_to_train(cast(EasyDeLBaseModule, build_model(settings, "model", **options)), settings)


def trained_filter(model: EasyDeLBaseModule, text_only: bool) -> nnx.filterlib.Filter:
    """Selects what a run trains. It leaves out a tower that never runs, which weight decay would shrink."""
    trainable = lora.trainable_filter(model)
    return nnx.All(trainable, nnx.Not(in_tower)) if text_only and isinstance(model, VisionLanguageModel) else trainable


def trained_count(model: EasyDeLBaseModule, text_only: bool) -> int:
    """How many values a run trains."""
    return sum(unfrozen_size(leaf) for _, leaf in nnx.to_flat_state(nnx.state(model, trained_filter(model, text_only))))


def borrow_model(loaded: EasyDeLBaseModule, settings: Settings) -> EasyDeLBaseModule:
    """The same, on the arrays of a loaded one, which stays as it is: a step copies what it trains before it writes."""
    model, head = _view(loaded), settings.model.extra_kwargs
    if (wanted := len(head.get("id2label", ()))) not in (0, found := loaded.config.num_labels):
        raise ValueError(f"The data has {wanted} classes, and the model {found}: load it with num_labels={wanted}.")
    model.config = copy.copy(loaded.config)
    vars(model.config).update({key: value for key, value in head.items() if key != "num_labels"})
    return _ready_to_train(model, settings)


def _view(model: EasyDeLBaseModule) -> EasyDeLBaseModule:
    return jax.tree.map(lambda array: array, model)


def _with_special_tokens(settings: Settings) -> Tokenizer | None:
    """The run's tokenizer, if the config adds tokens to it."""
    model = settings.model
    return load_tokenizer(model, settings.loader, settings.mixture.rules) if model.special_tokens else None


def _grow(model: EasyDeLBaseModule, tokenizer: Tokenizer | None) -> list[int]:
    """Makes room for the special tokens, and gives the ids that are new to the model or to the tokenizer."""
    if not tokenizer:
        return []
    try:
        rows = grow_vocabulary(model, tokenizer.rows_needed)
    except ValueError as error:
        raise ValueError(f"model.special_tokens: {error}.") from None
    if "pad_token" in tokenizer.special_tokens.named and isinstance(model, SequenceClassifier):
        configure(model, pad_token_id=tokenizer.pad_id)  # transformers finds a row's last token by it
    return [*rows, *tokenizer.new_ids]


def _ready_to_train(model: EasyDeLBaseModule, settings: Settings) -> EasyDeLBaseModule:
    """Gives it the config's new tokens, new adapter and frozen weights."""
    added = _grow(model, tokenizer := _with_special_tokens(settings))
    if new := settings.trainer.lora:
        tokens = [*(new.trainable_tokens or ()), *added]
        if added and not can_train_tokens(model):
            raise ValueError(f"model.special_tokens: LoRA can't train new tokens of {type(model).__name__}.")
        if any(isinstance(token, str) for token in tokens):
            tokenizer = tokenizer or load_tokenizer(settings.model, settings.loader, settings.mixture.rules)
            tokens = [_token_id(tokenizer, token) if isinstance(token, str) else token for token in tokens]
        lora.add_lora(
            model,
            rank=new.rank,
            alpha=new.alpha,
            dropout=new.dropout,
            target_modules=new.target_modules,
            seed=settings.trainer.seed,
            trainable_tokens=cast(list[int], tokens),
            modules_to_save=new.modules_to_save,
            use_rslora=new.use_rslora,
        )
    freeze(model, patterns := settings.trainer.built_in("frozen_parameters") or ())
    if patterns and not trained_count(model, text_only=False):
        raise ValueError("trainer.frozen_parameters leaves nothing to train.")
    for entry in token_tables(model).held if added else ():
        if is_frozen((), entry.variable):
            warn_once(f"trainer.frozen_parameters covers {entry.template}, so the new tokens' rows in it can't learn.")
    return model


def _token_id(tokenizer: Tokenizer, text: str) -> int:
    for token, added in tokenizer.backend.get_added_tokens_decoder().items():
        if added.content == text:
            return token
    ids = tokenizer.backend.encode(text, add_special_tokens=False).ids
    if len(ids) != 1 or tokenizer.backend.id_to_token(ids[0]) == getattr(tokenizer.backend.model, "unk_token", None):
        raise ValueError(
            f"trainer.lora.trainable_tokens: {text!r} is not one token of the tokenizer, which makes {ids} of it. "
            "Check its spelling, or give its id."
        )
    return ids[0]


def load_guide(
    settings: Settings,
    method: Method,
    model: EasyDeLBaseModule,
    loaded: EasyDeLBaseModule | None = None,
    /,
    **options: object,
) -> EasyDeLBaseModule | None:
    """The frozen model that the method consults. None if there is none, or if `model` serves with its adapter off."""
    if not (section := method.guide) or not method.needs_guide:
        return None
    source = section if getattr(settings, section) else "model"
    shared = {"special_tokens": None}
    is_base = getattr(settings, source).to_dict() | shared == settings.model.to_dict() | shared | {"adapter": None}
    if section == "reference_model" and is_base and lora.has_adapter(model):
        return None
    if loaded is not None and source == "model":
        guide = _view(loaded)
    else:
        options |= {} if loaded is None else {"sharding": loaded.mesh}
        guide = cast(EasyDeLBaseModule, build_model(settings, source, **options))
    _grow(guide, _with_special_tokens(settings))
    if section == "teacher_model":  # It must read and judge every id that the student can write.
        size, own = (getattr(one.config, "text_config", one.config).vocab_size for one in (model, guide))
        if size > own:
            grow_vocabulary(guide, size)
    return guide
