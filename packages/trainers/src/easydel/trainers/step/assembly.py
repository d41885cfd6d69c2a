"""The one graph that every method trains on.

data ─ (host nodes of the method) ─┬─ guide ─┐
                                   └─────────┴─ model ─ a node per loss and per metric
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from easydel.core.hypergraph import DatasetNode, HyperGraph, LossNode, MetricNode, ModuleNode, Node, Task
from easydel.inference.host.process import DETERMINISTIC_FLAGS
from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.base_module.frozen import stop_frozen_gradients
from easydel.infra.elarge_model.schema import MethodSettings, TrainerSettings
from easydel.kernels import current_device
from easydel.modules import lora
from easydel.modules.decoder.tasks import DecoderModule
from easydel.trainers.data import Split
from easydel.trainers.job import Job
from easydel.trainers.methods.base import Batch, Method, Term, Terms
from easydel.trainers.methods.pairs import packing_of
from easydel.trainers.step.ahead import can_compile_ahead, compile_ahead
from easydel.trainers.step.models import borrow_model, load_guide, load_trained_model, trained_filter
from easydel.trainers.step.optimizers import build_optimizer
from easydel.trainers.step.schedules import build_schedule


def assemble(job: Job[Method], resumes: bool = False, ahead: bool = True) -> HyperGraph:
    """Loads the job's models and joins them to its data, under the tags `train` and `eval`.

    With `ahead`, the first training step is compiled meanwhile.
    """
    job.method.before_loading(job)
    compiler = compile_ahead(lambda: _first_step(job)) if ahead and can_compile_ahead(job) else None
    if job.loaded is None:
        model = load_trained_model(job.resolved, **({"warn_of_new_weights": False} if resumes else {}))
    else:
        model = borrow_model(job.loaded, job.resolved)
    graph = _join(job, model)
    graph.compiler = compiler or graph.compiler
    return graph


def _first_step(job: Job[Method]) -> jax.stages.Lowered:
    """Traced on the shapes of the weights and of the first batch."""
    trainer, model = job.resolved.trainer, load_trained_model(job.resolved, abstract=True)
    packing, split = packing_of(job.resolved, job.method, model), job.data.train
    batches = (split.packed(packing) if packing else split).batches(
        0, trainer.total_batch_size, trainer.gradient_accumulation_steps
    )
    batch = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, jnp.result_type(array)), batches[0])
    return _join(job, model, abstract=True).lower(Task(train=True, steps=1, tags="train"), {"data": batch})


def _join(job: Job[Method], model: EasyDeLBaseModule, **options: object) -> HyperGraph:
    """`options` are those with which a guide is loaded."""
    settings, trainer, method = job.resolved, job.resolved.trainer, job.method
    graph = new_graph(trainer, model, scaled=settings.loader.dtype == "float16")
    packing = packing_of(settings, method, model)
    for tag, split in (("train", job.data.train), ("eval", job.data.eval)):
        if split:
            add_data(graph, split.packed(packing) if packing else split, tag, trainer)
    source = method.add_host_nodes(graph, job)
    guide = load_guide(settings, method, model, job.loaded, **options)
    add_objective(graph, trainer, method, model, guide, source, job.total_steps, job.data.text_only)
    return graph


def new_graph(trainer: MethodSettings, model: EasyDeLBaseModule, scaled: bool) -> HyperGraph:
    mesh = model.mesh
    rows = jax.P(tuple(axis for axis in model.runtime.mesh_axes("batch") if axis in mesh.shape)) if mesh else None
    repeatable = trainer.built_in("deterministic") and not model.runtime.on_cpu
    options = dict.fromkeys(DETERMINISTIC_FLAGS, True) if repeatable and current_device().backend == "gpu" else {}
    graph = HyperGraph(grad_scaler=scaled, mesh=mesh, batch_spec=rows, compiler_options=options)
    graph.set_gradient_accumulate(trainer.gradient_accumulation_steps)
    return graph


def add_data(graph: HyperGraph, split: Split, tag: str, trainer: TrainerSettings) -> None:
    def batches(epoch: int) -> Iterable[Batch]:
        if tag == "eval":
            return split.batches(0, trainer.eval_batch_size or trainer.total_batch_size, shard=graph.data_shard)
        return split.batches(epoch, trainer.total_batch_size, trainer.gradient_accumulation_steps, graph.data_shard)

    graph.add("data", DatasetNode(batches, size=("tokens", _count_tokens)), tags=tag)


def add_objective(
    graph: HyperGraph,
    trainer: MethodSettings,
    method: Method,
    model: EasyDeLBaseModule,
    guide: EasyDeLBaseModule | None,
    source: str,
    steps: int,
    text_only: bool = False,
) -> None:
    """Adds all that is traced. `source` names the node that gives the batch."""
    if guide is not None:
        graph.add("guide", ModuleNode(guide, lambda n, x: method.consult(n.module, x[source]), save_frozen=False))

    def forward(node: ModuleNode, x: Any) -> dict[str, Term]:
        traced, batch, guidance = cast(EasyDeLBaseModule, node.module), x[source], None
        if method.needs_guide:
            guidance = x["guide"] if guide is not None else method.consult(lora.without_adapter(traced), batch)
        lora.set_adapter_dropout(traced, node.training)
        stop_frozen_gradients(traced)
        if node.training and (alpha := trainer.built_in("neftune_noise_alpha")):
            cast(DecoderModule, traced).model.add_noise(alpha)
        values, balance = _checked(method, method.terms(traced, batch, jax.lax.stop_gradient(guidance)))
        if balance is not None:
            # Micro-batches count alike, but for those that only pad the last step of an epoch.
            used = (values[next(iter(method.weights))][1] > 0).astype(jnp.float32)
            values["balance"] = balance * used, used
        for name in method.metrics:
            total, count = values[name]
            values[name] = total / jnp.maximum(count, 1), count
        return values

    trainable, schedule = trained_filter(model, text_only), build_schedule(trainer, steps)
    node = ModuleNode(
        model,
        forward,
        build_optimizer(trainer, schedule, nnx.state(model, trainable), model.runtime.precision),
        trainable=trainable,
        learning_rate=schedule,
        clip_grad=trainer.clip_grad,
        dropout=method.dropout,
        stochastic_rounding=trainer.optimizer == "adamw_8bit",
        save_frozen=not lora.has_adapter(model),  # A full run's checkpoint stays whole.
    )
    graph.add("model", node)

    for name, weight in method.weights.items():
        graph.add(name, LossNode(_reader(name), weight=weight))
    balance_weight = trainer.router_aux_loss_coef
    if balance_weight := model.aux_loss_coef if balance_weight is None else balance_weight:
        graph.add("balance", LossNode(lambda n, x: x["model"].get("balance", jnp.zeros(())), weight=balance_weight))
    for name in method.metrics:
        graph.add(name, MetricNode(_reader(name), transform=_perplexity if name == "perplexity" else None))


def _checked(method: Method, terms: Terms) -> Terms:
    name, wanted = type(method).__name__, [*method.weights, *method.metrics]
    if not (isinstance(terms, tuple) and len(terms) == 2 and isinstance(terms[0], dict)):
        example = f'Terms({{"{wanted[0]}": (total, count)}})'
        raise ValueError(f"{name}.terms must return Terms, as in {example}, and not a {type(terms).__name__}.")
    if missing := [key for key in wanted if key not in terms[0]]:
        given = ", ".join(terms[0]) or "nothing"
        raise ValueError(f"{name}.terms gives {given}, but its weights and metrics also name {', '.join(missing)}.")
    if bare := [key for key in method.metrics if not isinstance(terms[0][key], tuple | list)]:
        raise ValueError(f"{name}.terms must give {bare[0]} as a pair: a sum, and the count that divides it.")
    return terms


def _reader(name: str) -> Callable[[Node, Any], Term]:
    return lambda node, x: x["model"][name]


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def _count_tokens(batch: Batch) -> int:
    """Without padding. An image or a sound with no text counts as one."""
    for key in ("segment_ids", "attention_mask", "valid"):
        if key in batch:
            rows = batch["valid"] > 0 if "valid" in batch else slice(None)
            return int(sum(np.count_nonzero(batch[name][rows]) for name in (key, f"query_{key}") if name in batch))
    return 0
