"""Compiles the real training step on shapes alone, and reads its memory from the compiler."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from easydel.core.hypergraph import DatasetNode, Task
from easydel.infra.elarge_model import build_model, deep_merge
from easydel.modules import lora
from easydel.trainers.assembly import add_objective, new_graph
from easydel.trainers.job import check_model, find_models
from easydel.trainers.methods import Method, find_method
from easydel.trainers.models import load_trained_model
from easydel.trainers.plan.flops import count, row_flops

_MEDIA_KEYS = ("vision_config", "image_size", "patch_size", "num_mel_bins")
_NATIVE_ATTENTION = ("cudnn", "splash", "blocksparse")


@dataclasses.dataclass(frozen=True)
class Estimate:
    mesh: dict[str, int]
    parameters: int
    trained_parameters: int
    tokens_per_step: int
    flops_per_step: int
    bytes_by_kind: dict[str, int]
    """On one device, at the step's peak."""

    @property
    def bytes_per_device(self) -> int:
        return sum(self.bytes_by_kind.values())


class Step(NamedTuple):
    program: jax.stages.Compiled
    method: Method
    batch: dict[str, jax.ShapeDtypeStruct]
    model: Any
    guide: Any | None


def compile_step(config: Mapping[str, Any]) -> Step:
    """The program that `easydel train` runs on a batch of the longest rows. No weights or data are read."""
    scaled, config = config["loader"]["dtype"] == "float16", _compilable(config)
    task, hf_config = find_models(config)
    method = find_method(config, task)
    if any(key in hf_config for key in _MEDIA_KEYS):
        raise ValueError(
            f"{config['model']['name_or_path']} reads images or sound, whose sizes config.json doesn't give: "
            "`easydel plan` is for text models. Train for a step instead, with trainer.max_training_steps=1."
        )
    model = load_trained_model(config, abstract=True)
    check_model(config, model)
    batch = _longest_batch(method.kind, config["trainer"], hf_config)
    graph = new_graph(config, model)
    graph.init_grad_scaler(scaled)
    graph.add("data", DatasetNode([batch]))
    add_objective(graph, config, method, model, "data", config["trainer"]["max_training_steps"] or 1000, abstract=True)
    program = graph.lower(Task(train=True, steps=1), {"data": batch}).compile()
    return Step(program, method, batch, model, graph["*/guide"].module if "*/guide" in graph.nodes else None)


def estimate(config: Mapping[str, Any]) -> Estimate:
    program, method, batch, model, guide = compile_step(config)
    config = _compilable(config)
    judge = config["reward_model"] and build_model(config, "reward_model", abstract=True)
    trained = nnx.state(model, lora.trainable_filter(model))
    memory: Any = program.memory_analysis()

    # The step donates the trained weights and the optimizer's state, and nothing else.
    weights = _shard_bytes(trained)
    working = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    gradients = min(_shard_bytes(trained, itemsize=4), working)
    kinds = {
        "trained weights": weights,
        "frozen weights": sum(_shard_bytes(_weights(m)) for m in (model, guide, judge) if m is not None) - weights,
        "optimizer state": memory.alias_size_in_bytes - weights,
        "gradients": gradients,
        "activations and buffers": working - gradients,
    }

    *rows, length = batch["input_ids"].shape
    sequences = math.prod(rows) * config["trainer"]["gradient_accumulation_steps"]
    unquantized = load_trained_model({**config, "quantization": {"model": None}}, abstract=True)
    forward, backward = row_flops(unquantized, length)
    flops = forward + backward // (2 if method.kind == "unpaired" else 1)  # KTO's baseline has no backward pass.
    if method.needs_guide:
        flops += forward if guide is None else row_flops(guide, length)[0]
    return Estimate(
        mesh=dict(model.mesh.shape) if model.mesh else {},
        parameters=count(unquantized, nnx.Param),
        trained_parameters=count(model, lora.trainable_filter(model)),
        tokens_per_step=sequences * length,
        flops_per_step=sequences * flops,
        bytes_by_kind=kinds,
    )


def names_accelerator(config: Mapping[str, Any]) -> bool:
    chosen = {*config["platform"].values(), config["base_config"]["values"]["attn_mechanism"]}
    return bool(chosen & {"gpu", "tpu", "pallas", "triton", *_NATIVE_ATTENTION})


def _compilable(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A config for accelerators as CPUs can stand in for it: with the portable kernels, and float16 for bfloat16.

    The CPU compiler keeps float32 copies of bfloat16 arrays. It leaves float16 as narrow as an accelerator would.
    """
    if jax.default_backend() != "cpu" or not names_accelerator(config):
        return config
    loader, values = (
        {key: "float16" for key, value in section.items() if value == "bfloat16"}
        for section in (config["loader"], config["base_config"]["values"])
    )
    if config["base_config"]["values"]["attn_mechanism"] in _NATIVE_ATTENTION:
        values["attn_mechanism"] = "auto"
    return {**deep_merge(config, {"loader": loader, "base_config": {"values": values}}), "platform": {}}


def _weights(model: Any) -> nnx.State:
    return nnx.state(model, nnx.Not(nnx.RngState))


def _shard_bytes(tree: Any, itemsize: int | None = None) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape)
        * (itemsize or leaf.dtype.itemsize)
        for leaf in jax.tree.leaves(tree)
    )


def _longest_batch(kind: str, settings: Mapping[str, Any], hf_config: Mapping[str, Any]) -> dict[str, Any]:
    rows, length = settings["total_batch_size"], settings["max_length"]
    if kind == "prompts":  # The step reads the sampled completions.
        rows *= settings["num_return_sequences"]
        if settings["max_prompt_length"] and settings["max_completion_length"]:
            length = settings["max_prompt_length"] + settings["max_completion_length"]
    elif kind == "labelled":
        length = min(length, hf_config.get("max_position_embeddings") or length)
    ids, pairs, whole = (
        jax.ShapeDtypeStruct(shape, np.int32) for shape in ((rows, length), (rows, 2, length), (rows,))
    )
    real = jax.ShapeDtypeStruct((rows,), np.float32)
    packed = "input_ids", "segment_ids", "targets"
    return {
        "tokens": dict.fromkeys(packed, ids),
        "pairs": dict.fromkeys(packed, pairs) | {"valid": real},
        "unpaired": dict.fromkeys(packed, pairs) | {"valid": real, "label": real},
        "prompts": dict.fromkeys(packed, ids) | {"valid": real, "advantages": real, "rewards": real},
        "labelled": {"input_ids": ids, "attention_mask": ids, "labels": whole, "valid": real},
        "seq2seq": {"input_ids": ids, "attention_mask": ids, "labels": ids},
    }[kind]
