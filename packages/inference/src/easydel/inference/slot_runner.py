"""Runs a model that has no pages, such as an encoder-decoder: each sample gets a whole cache, in its slot."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from easydel.infra.base_module.generation.loop import bucket
from easydel.infra.base_module.tracing import on_mesh
from easydel.modules.encoder_decoder import EncoderDecoder

from .layout import Layout, fitting
from .memory import bytes_of, room_for_cache
from .params import Prompt, SamplingParams
from .programs import Programs, shapes_of, zeros
from .requests import Context, Sample
from .sampler import Rows
from .scheduler import Chunk
from .weights import Weights, assembled


class SlotRunner:
    """A slot has the logits that follow the prompt, and the cache of the model's own `prefill` and `step`."""

    def __init__(self, weights: Weights, layout: Layout, programs: Programs, share: float) -> None:
        model = weights.model
        self.weights, self._programs = weights, programs
        if (expiry := model.cache_expires_at) and expiry < layout.max_model_len:
            raise ValueError(f"{type(model).__name__} has no pages, so max_model_len can be at most {expiry}.")
        continues = not isinstance(model, EncoderDecoder)
        self.layout = layout = replace(layout, prefix_caching=False, continues_prompt=continues)
        self._example = self._arguments(Prompt([0], model.blank_inputs()))
        fixed = {"structure": weights.structure, "length": self._example[0].size + layout.max_model_len}
        one = jax.eval_shape(functools.partial(_read, **fixed), weights.arrays, self._example)
        self._slots: Any = jax.tree.map(lambda x: programs.shape((layout.max_num_seqs, *x.shape), x.dtype), one)
        if (needed := bytes_of(self._slots)) > (room := room_for_cache(model.runtime, share, needed)):
            raise ValueError(
                f"{type(model).__name__} has no pages, so its cache needs {needed / 1e9:.2f} GB, and "
                f"{max(room, 0) / 1e9:.2f} are free. Lower esurge.max_num_seqs or esurge.max_model_len."
            )
        programs.declare("begin", _begin, weights.arrays, self._slots, self._example, np.int32(0), **fixed)
        for size in layout.batch_sizes:
            tokens, drawn = np.zeros((2, size), np.int32), np.zeros(layout.max_num_seqs, np.int32)
            arguments = weights.arrays, self._slots, tokens, drawn
            programs.declare(("decode", size), _decode, *arguments, structure=weights.structure)

    def allocate(self) -> None:
        self._slots = zeros(self._slots)

    def free(self) -> None:
        self._slots = shapes_of(self._slots)

    def context(self, prompt: Prompt, params: SamplingParams) -> Context:
        name = type(self.weights.model).__name__
        if params.prompt_logprobs is not None:
            raise ValueError(f"{name} gives no log-probabilities for a prompt")
        arguments = self._arguments(prompt)
        given, compiled = (jax.tree.map(np.shape, tree) for tree in (arguments, self._example))
        if given != compiled:
            raise ValueError(f"{name} takes inputs of the shapes {compiled}, not {given}")
        return Context(jax.tree.map(lambda x, like: np.asarray(x, like.dtype), arguments, self._example))

    def begin(self, sample: Sample) -> None:
        arguments = sample.request.context.data, np.int32(sample.slot)
        self._slots = self._programs["begin"](self.weights.arrays, self._slots, *arguments)
        sample.read = sample.length - 1

    def decode(self, chunks: Sequence[Chunk], drawn: jax.Array) -> tuple[jax.Array, Rows]:
        """A row is a slot."""
        size = fitting(self.layout.batch_sizes, 1 + max(chunk.sample.slot for chunk in chunks))
        rows: list[Sample | None] = [None] * size
        tokens = np.zeros((2, size), np.int32)
        for sample, start, stop in chunks:
            rows[sample.slot] = sample
            tokens[:, sample.slot] = -1 - sample.row if sample.pending else sample.tokens[start], stop > sample.span
        logits, self._slots = self._programs["decode", size](self.weights.arrays, self._slots, tokens, drawn)
        return logits, rows

    def _arguments(self, prompt: Prompt) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        """Those of the model's `prefill`, in the same shapes for every prompt."""
        model, inputs, ids = self.weights.model, dict(prompt.inputs), np.array([prompt.ids], np.int32)
        if model.main_input == "input_ids":
            room = ((0, 0), (0, self.layout.max_model_len - ids.size))
            ids, mask, inputs = model.prompt(np.pad(ids, room), np.pad(np.ones(ids.shape, bool), room), inputs)
        elif model.main_input in inputs:
            source = np.asarray(inputs.pop(model.main_input))
            ids, mask, inputs = model.prompt(source, None, inputs | {"decoder_input_ids": ids})
        else:
            raise ValueError(f"{type(model).__name__} needs a Prompt whose inputs have {model.main_input}")
        real = np.arange(width := bucket(ids.shape[1])) >= width - mask.sum()
        padded = np.zeros(width, np.int32)
        padded[real] = ids[mask]
        return padded[None], real[None], inputs


def _read(weights: Any, arguments: Any, structure: Any, length: int) -> Any:
    model, (ids, mask, inputs) = assembled(structure, weights), arguments
    with on_mesh(model.mesh):
        features, cache = model.prefill(ids, mask, length, **inputs)
        return features.logits(model.runtime.precision)[0], cache


@functools.partial(jax.jit, static_argnames=("structure", "length"), donate_argnames="slots")
def _begin(weights: Any, slots: Any, arguments: Any, slot: jax.Array, structure: Any, length: int) -> Any:
    constrain = jax.tree.unflatten(structure, weights).runtime.constrain
    return jax.tree.map(
        lambda x, new: constrain(x.at[slot].set(new)), slots, _read(weights, arguments, structure, length)
    )


@functools.partial(jax.jit, static_argnames="structure", donate_argnames="slots")
def _decode(weights: Any, slots: Any, given: jax.Array, drawn: jax.Array, structure: Any) -> tuple[jax.Array, Any]:
    """`given` has each row's token, as `steps.Batch` does, and whether that is new. The prompt's last is not."""
    model, (tokens, is_new), (first, caches) = assembled(structure, weights), given, slots
    constrain, size = model.runtime.constrain, len(tokens)

    def step(token: jax.Array, is_new: jax.Array, first: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        features, after = model.step(token[None], cache)
        stepped = features.logits(model.runtime.precision)[0], after
        return jax.tree.map(
            lambda new, old: new if new is old else jnp.where(is_new, new, old), stepped, (first, cache)
        )

    with on_mesh(model.mesh):
        tokens = jnp.where(tokens < 0, drawn[-1 - tokens], tokens)
        logits, after = jax.vmap(step)(tokens, is_new, *jax.tree.map(lambda x: x[:size], slots))
        caches = jax.tree.map(lambda x, new: constrain(x.at[:size].set(new)), caches, after)
        return constrain(logits), (first, caches)
