"""An engine's fixed sizes: the few shapes that it compiles, and its pools of pages."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

_BLOCK = 16  # tokens; the prefix cache matches whole blocks
_IDLE_TILES = 2  # Padding a step by more than this costs more than another step.


@dataclass(frozen=True)
class Layout:
    max_model_len: int
    max_num_seqs: int
    page_size: int
    tile: int  # tokens of a prompt in one row of a step
    max_tiles: int
    prefix_caching: bool
    pools: tuple[tuple[int | None, int], ...] = ()  # each one's window, and its number of pages
    recurrent: bool = False  # A layer has a fixed state, so a prompt's tiles can't be rows of their own.
    continues_prompt: bool = True  # An encoder-decoder's reply is a sequence of its own.
    scaled_from: float = math.inf  # In a longer prompt, rotary positions depend on its length.
    expires_at: float = math.inf  # When a sequence outgrows this, all its positions change.

    @property
    def block(self) -> int:
        return min(_BLOCK, self.page_size)

    @property
    def table_width(self) -> int:
        return -(-self.max_model_len // self.page_size)

    @property
    def batch_sizes(self) -> list[int]:
        """Of the steps that draw a token. Up to 8 rows, the time goes to reading the weights."""
        return [1] * (self.max_num_seqs > 1) + _sizes(8, 2, self.max_num_seqs)

    @property
    def tile_counts(self) -> list[int]:
        """Of the steps that read prompts."""
        return _sizes(2, 4, self.max_tiles)

    def tiles(self, tokens: int) -> int:
        return -(-tokens // self.tile)

    def tiles_to_fill(self, wanted: int) -> int:
        """How many tiles the next step should read, when there are `wanted` in all."""
        counts = self.tile_counts
        index = min(bisect.bisect_left(counts, wanted), len(counts) - 1)
        return counts[index - 1] if index and counts[index] - wanted > _IDLE_TILES else counts[index]

    def salt(self, span: int) -> bytes:
        """Tells apart equal tokens whose positions are encoded differently."""
        return b"" if span <= self.scaled_from else b"long" if span > self.expires_at else str(span).encode()

    def pages_for_one(self, window: int | None) -> int:
        """The most pages of a pool that one sample ever holds."""
        reach = self.max_model_len if window is None else window + self.tile * self.max_tiles + self.page_size
        return min(self.table_width, -(-reach // self.page_size))

    def with_pages(self, page_bytes: Mapping[int | None, int], room: int, count: int | None) -> Self:
        """With `count` pages for each window, or else as many as fit in `room` bytes and can be of use."""

        def pools(count: int) -> tuple[tuple[int | None, int], ...]:
            return tuple((window, min(count, self._most_pages(window))) for window in page_bytes)

        def size(count: int) -> int:
            return sum((pages + 1) * page_bytes[window] for window, pages in pools(count))

        least = max(map(self.pages_for_one, page_bytes), default=0)
        if count is not None:
            if count < least:
                raise ValueError(f"num_pages is {count}, and one sequence of max_model_len tokens needs {least}")
            return replace(self, pools=tuple((window, count) for window in page_bytes))
        if size(least) > room:
            raise ValueError(
                f"The cache of one sequence of {self.max_model_len} tokens needs {size(least) / 1e9:.2f} GB, and "
                f"{max(room, 0) / 1e9:.2f} are free. Lower esurge.max_model_len, or raise esurge.hbm_utilization."
            )
        counts = range(self.max_num_seqs * self.table_width + 1)
        return replace(self, pools=pools(bisect.bisect_right(counts, room, key=size) - 1))

    def _most_pages(self, window: int | None) -> int:
        decoding = self.table_width if window is None else min(self.table_width, window // self.page_size + 2)
        return (self.max_num_seqs - 1) * decoding + self.pages_for_one(window)


def _sizes(first: int, factor: int, last: int) -> list[int]:
    return [first, *_sizes(first * factor, factor, last)] if first < last else [last]


def fitting(sizes: list[int], wanted: int) -> int:
    return sizes[bisect.bisect_left(sizes, wanted)]
