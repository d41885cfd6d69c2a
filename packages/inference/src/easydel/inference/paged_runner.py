"""Turns the scheduler's chunks into the arrays of a step, for a decoder whose keys are in pages."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from easydel.infra.base_module import GenerativeModule
from easydel.modules.decoder.tasks import CausalLM
from easydel.modules.layers import FixedState, Mixer, PagedState
from easydel.modules.vision_language import VisionLanguageModel

from . import steps
from .layout import Layout, fitting
from .memory import bytes_of, room_for_cache
from .params import Prompt, SamplingParams
from .programs import Programs, shapes_of, zeros
from .requests import Context, Sample
from .sampler import Rows
from .scheduler import Chunk
from .scorer import Scorer
from .weights import Weights


class _Images(NamedTuple):
    features: np.ndarray  # a row for each image token
    ranks: np.ndarray  # for each token of the prompt, its row of `features`, or -1
    positions: np.ndarray | None  # [3, max_model_len]


def can_page(model: GenerativeModule) -> bool:
    """Whether it is one of our decoders, and none of its layers or steps goes a way of its own."""
    return (
        isinstance(model, CausalLM)
        and type(model).step is CausalLM.step
        and type(model).prefill in (CausalLM.prefill, VisionLanguageModel.prefill)
        and all(
            isinstance(mixer, Mixer) and mixer.paged_state is not None for mixer in filter(None, model.model.mixers)
        )
    )


def _has_block(chunk: Chunk) -> bool:
    return any(block.start < chunk.stop and chunk.start < block.stop for block in chunk.sample.request.context.blocks)


class PagedRunner:
    def __init__(self, weights: Weights, layout: Layout, programs: Programs, share: float, pages: int | None) -> None:
        model: Any = weights.model
        self.weights, self._programs, self._runtime = weights, programs, model.runtime
        spec, states = model.model.spec, tuple(mixer and mixer.paged_state for mixer in model.model.mixers)
        self._width, self._has_images = spec.width, isinstance(model, VisionLanguageModel)
        self._feature_width = spec.width * (1 + model.added_layers) if self._has_images else 0
        self._both_ways = self._has_images and model.reads_images_both_ways
        self._has_axes = any(rotary and rotary.sections for rotary in spec.rotaries)
        recurrent = any(isinstance(part, FixedState) for part in jax.tree.leaves(states))
        self.layout = layout = replace(
            layout,
            recurrent=recurrent,
            prefix_caching=layout.prefix_caching and not recurrent,  # A fixed state has no earlier version.
            scaled_from=min((rotary.limit for rotary in spec.rotaries if rotary and rotary.limit), default=math.inf),
            expires_at=model.cache_expires_at or math.inf,
        )
        windows = [window if window and window < layout.max_model_len else None for window in spec.windows]
        page_bytes: Counter[int | None] = Counter()
        fixed_bytes = 0
        for window, state in zip(windows, states, strict=True):
            for part in jax.tree.leaves(state):
                if isinstance(part, PagedState):
                    page_bytes[window] += bytes_of(self._shapes(part, 1))
                else:
                    fixed_bytes += bytes_of(self._shapes(part, 0))
        one = sum((layout.pages_for_one(window) + 1) * size for window, size in page_bytes.items())
        room = 0 if pages else room_for_cache(self._runtime, share, one + fixed_bytes) - fixed_bytes
        self.layout = layout = layout.with_pages(page_bytes, room, pages)
        pools, counts = [*page_bytes], dict(layout.pools)
        self._plan = steps.Plan(
            weights.structure, states, tuple(pools.index(window) if window in pools else None for window in windows)
        )
        self._cache: Any = tuple(
            jax.tree.map(lambda part, window=window: self._shapes(part, counts.get(window, 0) + 1), state)
            for window, state in zip(windows, states, strict=True)
        )
        self._declare()

    def allocate(self) -> None:
        self._cache = zeros(self._cache)

    def free(self) -> None:
        self._cache = shapes_of(self._cache)

    def context(self, prompt: Prompt, params: SamplingParams) -> Context:
        """Runs the vision tower, which compiles for each new size of image."""
        model: Any = self.weights.model
        ids = np.array([prompt.ids], np.int32)
        if not (images := model.prompt(ids, None, dict(prompt.inputs))[2]):
            return Context()
        digest = hashlib.sha256()
        for name, array in sorted(images.items()):
            digest.update(f"{name} {array.shape} {array.dtype}".encode() + np.asarray(array).tobytes())
        is_image = ids[0] == model.config.image_token_id
        blocks = self._blocks(is_image) if self._both_ways else ()
        padded = np.pad(ids, ((0, 0), (0, self.layout.max_model_len - ids.size)), constant_values=-1)
        features, positions = jax.device_get(model.read_images(padded, images))
        ranks = np.where(is_image, is_image.cumsum() - 1, -1)
        read = _Images(features[0], ranks, None if positions is None else positions[:, 0])
        return Context(read, digest.digest(), blocks)

    def _blocks(self, is_image: np.ndarray) -> tuple[range, ...]:
        """The tokens of each image."""
        edges = np.flatnonzero(np.diff(is_image, prepend=False, append=False)).tolist()
        blocks, room = tuple(map(range, edges[::2], edges[1::2])), self.layout.max_tiles * self.layout.tile
        if (longest := max(map(len, blocks), default=0)) > room:
            raise ValueError(
                f"an image has {longest} tokens, which this model must read in one step of at most {room}; "
                "raise esurge.max_num_batched_tokens"
            )
        if is_image[-1]:
            raise ValueError("this model's prompt can't end with an image token; add the token that closes an image")
        return blocks

    def begin(self, sample: Sample) -> None:
        """There is nothing to do: its prompt comes in chunks."""

    def copy_page(self, pool: int, source: int, target: int) -> None:
        self._cache = self._programs["copy", pool](self._cache, np.array([source, target], np.int32))

    def copy_slot(self, source: int, target: int) -> None:
        self._cache = self._programs["copy", "slot"](self._cache, np.array([source, target], np.int32))

    def prefill(self, chunks: Sequence[Chunk]) -> None:
        """A chunk with an image that is read both ways is a step of its own."""
        layout = self.layout
        for chunk in filter(_has_block, chunks):
            self._read([chunk], "images", 1, layout.max_tiles * layout.tile)
        if chunks := [chunk for chunk in chunks if not _has_block(chunk)]:
            count = fitting(layout.tile_counts, sum(layout.tiles(stop - start) for _, start, stop in chunks))
            self._read(chunks, count, *self._prompt_shape(count))

    def _read(self, chunks: Sequence[Chunk], name: int | str, size: int, length: int) -> None:
        rows = [
            Chunk(sample, first, min(first + length, stop))
            for sample, start, stop in chunks
            for first in range(start, stop, length)
        ]
        batch = self._batch(rows, size, length, both_ways=name == "images")
        hidden, self._cache = self._programs["prefill", name](self.weights.arrays, self._cache, batch)
        self._score(self.weights, rows, length, hidden)

    def decode(self, chunks: Sequence[Chunk], drawn: jax.Array) -> tuple[jax.Array, Rows]:
        size = fitting(self.layout.batch_sizes, len(chunks))
        batch = self._batch(chunks, size, 1)
        logits, self._cache = self._programs["decode", size](self.weights.arrays, self._cache, batch, drawn)
        return logits, [*(chunk.sample for chunk in chunks), *[None] * (size - len(chunks))]

    def _prompt_shape(self, tiles: int) -> tuple[int, int]:
        return (1, tiles * self.layout.tile) if self.layout.recurrent else (tiles, self.layout.tile)

    def _shapes(self, part: PagedState | FixedState, pages: int) -> Any:
        layout, runtime = self.layout, self._runtime
        if isinstance(part, FixedState):
            made = jax.ShapeDtypeStruct((layout.max_num_seqs, *part.shape), part.dtype or runtime.dtype)
        else:
            made = jax.eval_shape(lambda: part.pages(pages, layout.page_size, runtime))
        return jax.tree.map(lambda x: self._programs.shape(x.shape, x.dtype, *steps.axes(part)), made)

    def _declare(self) -> None:
        layout, programs, plan, state = self.layout, self._programs, self._plan, (self.weights.arrays, self._cache)
        width, drawn = layout.max_tiles * layout.tile, np.zeros(layout.max_num_seqs, np.int32)
        for size in layout.batch_sizes:
            programs.declare(("decode", size), steps.decode, *state, self._batch([], size, 1), drawn, plan=plan)
        for count in layout.tile_counts:
            batch = self._batch([], *self._prompt_shape(count))
            programs.declare(("prefill", count), steps.prefill, *state, batch, plan=plan, width=width)
        if self._both_ways:
            batch = self._batch([], 1, width, both_ways=True)
            programs.declare(("prefill", "images"), steps.prefill, *state, batch, plan=plan, width=width)
        pair, fixed = np.zeros(2, np.int32), {"plan": plan, "runtime": self._runtime}
        for pool in range(len(layout.pools)):
            programs.declare(("copy", pool), steps.copy_page, self._cache, pair, pool=pool, **fixed)
        if layout.recurrent:
            programs.declare(("copy", "slot"), steps.copy_slot, self._cache, pair, **fixed)
        self._score = Scorer(self.weights, (width, self._width), plan, programs)

    def _batch(self, rows: Sequence[Chunk], size: int, length: int, both_ways: bool = False) -> Any:
        layout = self.layout
        tokens, places = np.zeros((size, length), np.int32), np.zeros((4, size), np.int32)
        places[3] = layout.max_num_seqs  # no slot
        tables = np.zeros((len(layout.pools), size, layout.table_width), np.int32)
        positions = np.zeros((3, size, length), np.int32) if self._has_axes else None
        is_image = np.zeros((size, length), bool) if self._has_images else None
        features = np.zeros((size, length, self._feature_width), self._runtime.dtype) if self._has_images else None
        ahead = np.zeros((size, length), np.int32) if both_ways else None
        for row, (sample, start, stop) in enumerate(rows):
            tokens[row, : stop - start] = sample.tokens[start:stop] or -1 - sample.row
            places[:, row] = start, stop - start, sample.span, sample.slot
            for pool, table in enumerate(sample.tables):
                tables[pool, row, : len(table)] = table
            images = sample.request.context.data
            if positions is not None:
                positions[:, row, : stop - start] = images.positions[:, start:stop] if images else range(start, stop)
            if images and is_image is not None and features is not None and len(ranks := images.ranks[start:stop]):
                is_image[row, : len(ranks)], features[row, : len(ranks)] = ranks >= 0, images.features[ranks]
            if ahead is not None:
                for block in sample.request.context.blocks:
                    inside = np.arange(max(start, block.start), min(stop, block.stop))
                    ahead[row, inside - start] = block.stop - 1 - inside
        return steps.Batch(tokens, places, tables, positions, is_image, features, ahead)  # type: ignore[arg-type]
