"""From settings to a job: every check that needs no weights, and the data."""

import importlib.util
from dataclasses import replace
from pathlib import Path

import jax
from flax import nnx

from easydel.core.hypergraph import ElasticLauncher
from easydel.inference.host.process import tune_process
from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.elarge_model import Settings, check_training
from easydel.infra.elarge_model.schema import TrainerSettings
from easydel.infra.factory import TaskType
from easydel.infra.factory.hub import Json
from easydel.trainers.data import check_sources, load_tokenizer, prepare_data
from easydel.trainers.data.kinds.labels import SINGLE
from easydel.trainers.data.length import run_length
from easydel.trainers.job import Job
from easydel.trainers.methods import Method, find_method
from easydel.trainers.run.pins import pin
from easydel.trainers.starting import copy_runs
from easydel.trainers.step.models import check_model, find_models, load_trained_model


def prepare(
    settings: Settings,
    trains: bool = True,
    *,
    method: type[Method] | None = None,
    loaded: EasyDeLBaseModule | None = None,
) -> Job[Method]:
    """Raises for every mistake that can be found before weights load, the quickest to find first."""
    trainer = settings.trainer
    _check_packages(trainer)
    tune_process(trainer.built_in("deterministic"))
    ElasticLauncher().join()
    check_sources(settings)
    settings, pins = pin(copy_runs(settings, trains), Path(trainer.save_directory))
    task, hf_config = find_models(settings)
    if trains:
        check_training(settings, task)
    layout = {} if loaded is None else {"sharding": loaded.mesh}
    check_model(settings, declared := load_trained_model(settings, abstract=True, adapter=None, **layout))
    size = sum(weight.size * weight.dtype.itemsize for weight in jax.tree.leaves(nnx.state(declared, nnx.Param)))
    made = find_method(settings, task, method)
    tokenizer = load_tokenizer(settings.model, settings.loader, settings.mixture.rules)
    if trains and trainer.sample_prompts:  # A template may refuse a system prompt.
        tokenizer.encode_prompt(trainer.sample_prompts[0], trainer.built_in("sample_system_prompt"))
    data = prepare_data(settings, tokenizer, made.kind, hf_config)
    data = replace(data, train=made.arranged(data.train))
    length = run_length(settings, data)

    head: Json = {}
    if data.label_names:
        head["id2label"] = {str(index): name for index, name in enumerate(data.label_names)}
        head["label2id"] = {name: index for index, name in enumerate(data.label_names)}
    if data.problem_type not in (None, SINGLE):  # transformers assumes that one, and earlier runs didn't record it.
        head["problem_type"] = data.problem_type
    if task is TaskType.SEQUENCE_CLASSIFICATION and hf_config.get("pad_token_id") is None:
        head["pad_token_id"] = tokenizer.pad_id  # transformers finds a row's last token by it
    labelled = settings.with_value("model.extra_kwargs", settings.model.extra_kwargs | head)
    return Job(
        labelled, hf_config | head, made, tokenizer, data, length.steps, pins._asdict(), length.summary, loaded, size
    )


def _check_packages(trainer: TrainerSettings) -> None:
    needs = {
        "trainer.use_wandb": trainer.use_wandb and "wandb",
        "trainer.optimizer": trainer.optimizer in ("mars", "quad", "skew") and "eformer",
    }
    for key, package in needs.items():
        if package and importlib.util.find_spec(package) is None:
            raise ImportError(f"{key} needs the {package} package: pip install {package}")
