"""The models of a run: the one that is trained, with its adapter, and the frozen ones beside it."""

from collections.abc import Mapping
from typing import Any

from easydel.infra.elarge_model import build_model
from easydel.modules import lora


def model_sections(config: Mapping[str, Any]) -> list[str]:
    return [name for name in ("model", "reference_model", "teacher_model", "reward_model") if config[name]]


def declare_model(config: Mapping[str, Any]) -> Any:
    """The model's shapes and shardings, from config.json alone."""
    return load_trained_model(config, abstract=True, adapter=None)


def load_trained_model(config: Mapping[str, Any], **options: Any) -> Any:
    """The model as training starts. An adapter given in `model.adapter` is trained further."""
    model = build_model(config, **options)
    if settings := config["trainer"]["lora"]:
        lora.add_lora(
            model,
            rank=settings["rank"],
            alpha=settings["alpha"],
            dropout=settings["dropout"],
            target_modules=settings["target_modules"],
            seed=config["trainer"]["seed"],
        )
    return model


def load_guide(config: Mapping[str, Any], section: str, model: Any, **options: Any) -> Any | None:
    """The frozen model of `section`, or None where the trained model serves with its adapter off."""
    source = section if config[section] else "model"
    if (
        section == "reference_model"
        and config[source] == config["model"] | {"adapter": None}
        and lora.has_adapter(model)
    ):
        return None
    return build_model(config, source, **options)
