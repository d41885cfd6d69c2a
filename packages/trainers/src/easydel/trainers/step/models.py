"""The models of a run: the one that is trained, with its adapter, and the frozen ones beside it."""

import logging
import math
from typing import cast

import jax

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.elarge_model import Settings, build_model, find_model
from easydel.infra.elarge_model.fit import check_batch, check_models
from easydel.infra.elarge_model.schema import MODEL_SECTIONS
from easydel.infra.factory import TaskType
from easydel.infra.factory.hub import Json
from easydel.modules import lora
from easydel.trainers.methods import Method

logger = logging.getLogger(__name__)


def find_models(settings: Settings) -> tuple[TaskType, Json]:
    """Looks up every model that the run loads, and gives the task and config.json of the trained one."""
    found = {section: find_model(settings, section) for section in MODEL_SECTIONS if getattr(settings, section)}
    models = {section: (task, hf_config) for section, (task, _, hf_config) in found.items()}
    check_models(settings, models)
    return models["model"]


def check_model(settings: Settings, model: EasyDeLBaseModule) -> None:
    """It needs only the model's shapes and shardings."""
    if settings.trainer.sample_prompts and not hasattr(model, "generate"):
        raise ValueError(f"trainer.sample_prompts: {type(model).__name__} doesn't generate text.")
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
    model = cast(EasyDeLBaseModule, build_model(settings, "model", **options))
    if new := settings.trainer.lora:
        seed, targets = settings.trainer.seed, new.target_modules
        lora.add_lora(model, rank=new.rank, alpha=new.alpha, dropout=new.dropout, target_modules=targets, seed=seed)
    return model


def load_guide(
    settings: Settings, method: Method, model: EasyDeLBaseModule, **options: object
) -> EasyDeLBaseModule | None:
    """The frozen model that the method consults. None if there is none, or if `model` serves with its adapter off."""
    if not (section := method.guide) or not method.needs_guide:
        return None
    source = section if getattr(settings, section) else "model"
    is_base = getattr(settings, source).to_dict() == settings.model.to_dict() | {"adapter": None}
    if section == "reference_model" and is_base and lora.has_adapter(model):
        return None
    return cast(EasyDeLBaseModule, build_model(settings, source, **options))
