"""The one graph that every method trains on.

data ─ (host nodes of the method) ─┬─ guide ─┐
                                   └─────────┴─ model ─ a node per loss and per metric
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from easydel.core.hypergraph import DatasetNode, HyperGraph, LossNode, MetricNode, ModuleNode
from easydel.kernels import current_device
from easydel.modules import lora
from easydel.trainers.data import Split
from easydel.trainers.job import Job
from easydel.trainers.methods import Method
from easydel.trainers.process import DETERMINISTIC_FLAGS
from easydel.trainers.step.models import load_guide, load_trained_model
from easydel.trainers.step.optimizers import build_optimizer
from easydel.trainers.step.schedules import build_schedule


def assemble(job: Job) -> HyperGraph:
    """Loads the job's models and joins them to its data, under the tags `train` and `eval`."""
    config, settings, method = job.config, job.settings, job.method
    model = load_trained_model(config)
    graph = new_graph(config, model)
    add_data(graph, job.data.train, "train", settings["total_batch_size"], settings["gradient_accumulation_steps"])
    if job.data.eval:
        add_data(graph, job.data.eval, "eval", settings["eval_batch_size"] or settings["total_batch_size"])
    source = method.add_host_nodes(graph, job)
    add_objective(graph, config, method, model, source, job.total_steps)
    return graph


def new_graph(config: Mapping[str, Any], model: Any) -> HyperGraph:
    mesh = model.mesh
    rows = mesh and jax.P(tuple(axis for axis in model.runtime.mesh_axes("batch") if axis in mesh.shape))
    repeatable = config["trainer"]["deterministic"] and not model.runtime.on_cpu
    options = dict.fromkeys(DETERMINISTIC_FLAGS, True) if repeatable and current_device().backend == "gpu" else {}
    scaled = config["loader"]["dtype"] == "float16"
    graph = HyperGraph(grad_scaler=scaled, mesh=mesh, batch_spec=rows, compiler_options=options)
    graph.set_gradient_accumulate(config["trainer"]["gradient_accumulation_steps"])
    return graph


def add_data(graph: HyperGraph, split: Split, tag: str, batch_size: int, accumulation: int = 1) -> None:
    def batches(epoch: int) -> Any:
        return split.batches(epoch if tag == "train" else 0, batch_size, accumulation, shard=graph.data_shard)

    graph.add("data", DatasetNode(batches, size=("tokens", _count_tokens)), tags=tag)


def add_objective(
    graph: HyperGraph, config: Mapping[str, Any], method: Method, model: Any, source: str, steps: int, **options: Any
) -> None:
    """Adds all that is traced. `source` names the node that gives the batch; `options` go to the guide's loader."""
    settings = config["trainer"]
    guide = load_guide(config, method.guide, model, **options) if method.guide and method.needs_guide else None
    if guide is not None:
        graph.add("guide", ModuleNode(guide, lambda n, x: method.consult(n.module, x[source]), save_frozen=False))

    def forward(node: ModuleNode, x: Any) -> dict[str, Any]:
        batch, guidance = x[source], None
        if method.needs_guide:
            guidance = x["guide"] if guide is not None else method.consult(lora.without_adapter(node.module), batch)
        lora.set_adapter_dropout(node.module, node.training)
        values, balance = method.terms(node.module, batch, jax.lax.stop_gradient(guidance))
        if balance is not None:
            # Micro-batches count alike, but for those that only pad the last step of an epoch.
            used = (values[next(iter(method.weights))][1] > 0).astype(jnp.float32)
            values["balance"] = balance * used, used
        for name in method.metrics:
            total, count = values[name]
            values[name] = total / jnp.maximum(count, 1), count
        return values

    trainable, schedule = lora.trainable_filter(model), build_schedule(settings, steps)
    node = ModuleNode(
        model,
        forward,
        build_optimizer(settings, schedule, nnx.state(model, trainable), model.runtime.precision),
        trainable=trainable,
        learning_rate=schedule,
        clip_grad=settings["clip_grad"],
        dropout=method.dropout,
        stochastic_rounding=settings["optimizer"] == "adamw_8bit",
        save_frozen=False,
    )
    graph.add("model", node)

    for name, weight in method.weights.items():
        graph.add(name, LossNode(_reader(name), weight=weight))
    balance_weight = settings["router_aux_loss_coef"]
    if balance_weight := model.aux_loss_coef if balance_weight is None else balance_weight:
        graph.add("balance", LossNode(lambda n, x: x["model"].get("balance", jnp.zeros(())), weight=balance_weight))
    for name in method.metrics:
        graph.add(name, MetricNode(_reader(name), transform=_perplexity if name == "perplexity" else None))


def _reader(name: str) -> Callable[[Any, Any], Any]:
    return lambda node, x: x["model"][name]


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def _count_tokens(batch: Mapping[str, Any]) -> int:
    """Without padding. An image or a sound with no text counts as one."""
    for key in ("segment_ids", "attention_mask", "valid"):
        if key in batch:
            rows = batch["valid"] > 0 if "valid" in batch else slice(None)
            return int(np.count_nonzero(batch[key][rows]))
    return 0
