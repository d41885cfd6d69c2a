"""A config with everything checked and prepared that needs no weights."""

import importlib.util
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import jax

from easydel.core.hypergraph import ElasticLauncher
from easydel.infra.elarge_model import find_model, load_settings, resolve_config
from easydel.infra.elarge_model.schema.rules import task_mismatch
from easydel.infra.factory import TaskType
from easydel.trainers.data import Data, Tokenizer, check_sources, load_tokenizer, prepare_data
from easydel.trainers.methods import Method, find_method
from easydel.trainers.process import tune_process
from easydel.trainers.step.models import declare_model, model_sections
from easydel.trainers.step.schedules import count_steps

logger = logging.getLogger(__name__)


@dataclass
class Job:
    config: dict[str, Any]
    hf_config: dict[str, Any]
    method: Method
    tokenizer: Tokenizer
    data: Data

    @classmethod
    def prepare(cls, source: Any) -> Self:
        """Raises for every mistake that can be found before weights load, the quickest to find first."""
        config: Any = resolve_config(source)
        tune_process(config["trainer"]["deterministic"])
        ElasticLauncher().join()
        _check_packages(config)
        check_sources(config)
        task, hf_config = find_models(config)
        method = find_method(config, task)
        check_model(config, declare_model(config))
        tokenizer = load_tokenizer(config["model"], config["loader"])
        data = prepare_data(config, tokenizer, method.kind, hf_config)

        head: dict[str, Any] = {}
        if data.label_names:
            head["id2label"] = {str(index): name for index, name in enumerate(data.label_names)}
            head["label2id"] = {name: index for index, name in enumerate(data.label_names)}
        if task is TaskType.SEQUENCE_CLASSIFICATION and hf_config.get("pad_token_id") is None:
            head["pad_token_id"] = tokenizer.pad_id  # transformers finds a row's last token by it
        config["model"]["extra_kwargs"] |= head
        return cls(config, hf_config | head, method, tokenizer, data)

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.config["trainer"]

    @cached_property
    def total_steps(self) -> int:
        sizes = self.settings["total_batch_size"], self.settings["gradient_accumulation_steps"]
        return count_steps(self.settings, lambda epoch: self.data.train.steps(epoch, *sizes))


def tell(message: str) -> None:
    """A result for the user, from the first process alone."""
    if jax.process_index() == 0:
        print(message, flush=True)


def _check_packages(config: Mapping[str, Any]) -> None:
    settings = config["trainer"]
    needs = {
        "trainer.use_wandb": settings["use_wandb"] and "wandb",
        "trainer.optimizer": settings["optimizer"] in ("mars", "quad", "skew") and "eformer",
        "quantization.model": config["quantization"]["model"] and "eformer",
    }
    for key, package in needs.items():
        if package and importlib.util.find_spec(package) is None:
            raise ImportError(f"{key} needs the {package} package: pip install {package}")


def find_models(config: Any) -> tuple[TaskType, dict[str, Any]]:
    """Looks up every model that the run loads, and gives the task and config.json of the trained one."""
    found = {section: find_model(config, section) for section in model_sections(config)}
    for section, (task, _, _) in found.items():
        if reason := task_mismatch(load_settings(config), section, task.value):
            raise ValueError(f"{section}: {reason}. Set {section}.task, or choose another model.")
    for section in {"reference_model", "teacher_model"} & set(found):
        ours, theirs = (found[name][2].get("vocab_size") for name in ("model", section))
        if ours != theirs:
            raise ValueError(f"model has a vocabulary of {ours} and {section} one of {theirs}: they must share one.")
    return found["model"][0], found["model"][2]


def check_model(config: Mapping[str, Any], model: Any) -> None:
    settings = config["trainer"]
    if settings["sample_prompts"] and not hasattr(model, "generate"):
        raise ValueError(f"trainer.sample_prompts: {type(model).__name__} doesn't generate text.")
    ways = 1
    for axis in model.runtime.mesh_axes("batch") if model.mesh else ():
        ways *= model.mesh.shape.get(axis, 1)
    for key in ("total_batch_size", "eval_batch_size"):
        if (size := settings[key]) and size % ways:
            nearest = " or ".join(str(n * ways) for n in (size // ways, size // ways + 1) if n)
            raise ValueError(f"trainer.{key} is {size}, but the mesh splits a batch {ways} ways: use {nearest}.")
    ways = math.prod(model.mesh.shape.get(axis, 1) for axis in model.runtime.mesh_axes("embed")) if model.mesh else 1
    if ways > 1:
        weights = [leaf for leaf in jax.tree.leaves(model) if leaf.ndim > 1]
        held = sum(math.prod(w.sharding.shard_shape(w.shape)) for w in weights) / sum(w.size for w in weights)
        if held > 1.5 / ways:
            logger.warning(
                f"The model's matrices don't divide {ways} ways, so each device holds {held:.0%} of them. "
                "Give fsdp a size that divides the model's width, and the remaining devices to dp."
            )
