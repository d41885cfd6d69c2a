"""Saving an adapter as a PEFT folder."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from easydel.infra.factory.hub import Json

from ..hf.export import json_bytes, reader, stored_tensors, write_folder
from ..hf.precision import rounded
from ..hf.table import NamedWeights, entries, matches
from ..staging import local_folder
from .factors import has_adapter, in_adapter
from .peft_config import CONFIG, PREFIX, WEIGHTS
from .projections import Projection, linears, projections, suffixes
from .tokens import rows_of, token_tables
from .vocabulary import ROWS, base_weight

_TASKS = {"ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM", "ForSequenceClassification": "SEQ_CLS"}
Factors = dict[Projection, tuple[np.ndarray, np.ndarray]]


def save_adapter(
    model: NamedWeights,
    folder: str | os.PathLike[str],
    *,
    base_model: str | None = None,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
) -> None:
    """Writes a folder that PEFT loads. Call it in every process.

    `base_model` and `revision` are recorded for tools that fetch the base model themselves. `dtype` rounds it.
    """
    folder = local_folder(folder)
    if not has_adapter(model):
        raise ValueError("The model has no adapter to save; use save_pretrained for its weights")
    factors, scale = _factors(model)
    whole = list(_whole(model))
    rank, table, architecture = len(next(iter(factors.values()))[0]), model.weight_table, type(model).__name__
    factors = _with_experts_joined(factors) if table.joins_experts else factors
    # A short name is the same in every version of transformers, but it must select no other module.
    names = (table.module(name) for entry in entries(model) for _, name in entry.tensors())
    others = {owner for name in names for owner in _owners(name)} - {projection.name for projection in factors}
    taken = {suffix for name in others for suffix in suffixes(name)}

    def shortest_names(packed: bool) -> list[str]:
        names = {projection.name for projection in factors if projection.packed == packed}
        return sorted({next((suffix for suffix in suffixes(name) if suffix not in taken), name) for name in names})

    saved = {module for module, _, _ in whole}
    experts, task = any(p.linear.groups for p in factors), next(filter(architecture.endswith, _TASKS), None)
    config = {
        "peft_type": "LORA",
        "task_type": task and _TASKS[task],
        "auto_mapping": None if task else {"base_model_class": architecture, "parent_library": "transformers"},
        "base_model_name_or_path": base_model,
        "revision": revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": _plain(scale * rank),
        # PEFT won't load dropout on experts.
        "lora_dropout": 0.0 if experts else next(iter(factors)).linear.adapter.dropout.rate,
        "fan_in_fan_out": not experts and any(matches(table.untransposed, f"{p.stored_name}.weight") for p in factors),
        "bias": "none",
        "target_modules": shortest_names(packed=False),
        "modules_to_save": sorted(module for module in saved if saved.isdisjoint(_owners(module))) or None,
    }
    if parameters := shortest_names(packed=True):
        config["target_parameters"] = parameters
    if any(len(a) > rank for a, _ in factors.values()):
        config["rank_pattern"] = {"experts.gate_up_proj": 2 * rank}
        config["alpha_pattern"] = {"experts.gate_up_proj": _plain(scale * 2 * rank)}
    if table.unadapted:
        config["exclude_modules"] = rf"(.*\.)?({'|'.join(table.unadapted)})\..*"
    tensors = {name: values for _, name, values in whole}
    _add_vocabulary(model, config, tensors)
    for module, a, b in _modules(factors, table.swaps_factors):
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    if dtype is not None:
        tensors = {name: rounded(name, np.asarray(values), dtype) for name, values in tensors.items()}
    shard = {PREFIX + name: np.asarray(values, order="C") for name, values in tensors.items()}
    write_folder(folder, [shard], {CONFIG: json_bytes(config)}, WEIGHTS)


def _factors(model: NamedWeights) -> tuple[Factors, float]:
    """Each adapted projection's lora_A and lora_B, and one scale for all. Any other scale goes into lora_B."""
    adapters = {linear: linear.adapter for _, linear in linears(model) if linear.adapter is not None}
    arrays = {
        linear: [reader(part.get_value())(()) for part in (lora.a, lora.b, lora.scale)]
        for linear, lora in adapters.items()
    }
    common = max(scale.max() for _, _, scale in arrays.values())
    factors = {}
    for projection in projections(model):
        if projection.linear in arrays:
            a, b, scale = (array[projection.position] for array in arrays[projection.linear])
            if scale.any() or projection.linear.groups:  # PEFT takes all of a layer's experts, or none
                factors[projection] = a, (b * (scale / common)).T
    return factors, float(common)


def _with_experts_joined(factors: Factors) -> Factors:
    """As for experts in two tensors. A gate and an up make one pair of twice the rank, each with its own half."""
    apart = {(p.block, p.position, p.role): pair for p, pair in factors.items() if p.linear.groups and not p.packed}
    joined = {p: pair for p, pair in factors.items() if not p.linear.groups or p.packed}
    for projection, (a, b) in factors.items():
        place, name = (projection.block, projection.position), projection.joined_name
        if projection in joined or (projection.role == "up_proj" and (*place, "gate_proj") in apart):
            continue
        if projection.role != projection.tensor:
            gate, up = (apart.get((*place, role), (0 * a, 0 * b)) for role in ("gate_proj", "up_proj"))
            a, b = np.concatenate([gate[0], up[0]]), np.block([[gate[1], 0 * b], [0 * b, up[1]]])
        joined[projection._replace(name=name, role=projection.tensor, packed=True)] = a, b
    return joined


def _modules(factors: Factors, swapped: bool) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """PEFT's modules and their factors. Experts that share a tensor share a module, wrapped once for each tensor."""
    blocks: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for projection, pair in factors.items():
        if projection.packed:
            blocks[projection.block][projection.role].append((pair[1].T, pair[0].T) if swapped else pair)
        else:
            yield projection.name, *pair
    for block, roles in blocks.items():
        for depth, role in enumerate(role for role in ("down_proj", "gate_up_proj", "up_proj") if role in roles):
            a, b = zip(*roles[role], strict=True)
            yield block + ".base_layer" * depth, np.concatenate(a), np.stack(b, -1).reshape(len(b[0]), -1)


def _whole(model: NamedWeights) -> Iterator[tuple[str, str, np.ndarray]]:
    """The module, name and values of each tensor that the adapter holds whole."""
    table = model.weight_table
    for entry in entries(model):
        if in_adapter((), entry.variable):
            for name, tensor in stored_tensors(entry, entry.variable.get_value()):
                owners = _owners(name) or [name]
                module = next((owner for owner in owners if matches(table.heads, owner)), owners[-1])
                yield table.module(module), table.module(name), tensor


def _add_vocabulary(model: NamedWeights, config: Json, tensors: dict[str, np.ndarray]) -> None:
    """Adds trained rows and resized tables, by the names that PEFT's wrappers give them."""
    tables, table, indices = token_tables(model), model.weight_table, {}
    for entry in tables.held:
        module, wrapper = table.module(entry.template).removesuffix(".weight"), ""
        if rows := rows_of(entry):
            wrapper = "token_adapter.base_layer."
            ids, tensors[f"{module}.{ROWS}"] = (reader(part.get_value())(()) for part in (rows.ids, rows.values))
            indices[module] = ids.tolist()
        elif entry.linear and entry.linear.adapter:
            wrapper = "base_layer."
        elif in_adapter((), entry.variable):
            wrapper = "original_module."
            if tables.tied:
                config["ensure_weight_tying"] = True
                tensors |= {table.module(head): tensors[f"{module}.weight"] for head in table.tied}
        if (base := base_weight(model, entry)).get_metadata().get("rebased"):
            ((_, tensors[f"{module}.{wrapper}weight"]),) = stored_tensors(entry, base.get_value())
    if indices:  # A plain list is for the embedding, and for a head that is tied to it.
        config["trainable_token_indices"] = indices if tables.head else next(iter(indices.values()))


def _owners(name: str) -> list[str]:
    """The modules that hold a tensor, outermost first."""
    return [name.rsplit(".", cut)[0] for cut in range(name.count("."), 0, -1)]


def _plain(alpha: float) -> float:
    """Undoes float32's rounding of alpha / rank. A whole number is written as one, which some servers insist on."""
    alpha = float(f"{alpha:.7g}")
    return round(alpha) if abs(alpha - round(alpha)) <= 1e-6 * alpha else alpha
