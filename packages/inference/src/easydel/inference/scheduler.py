"""Which samples run next, and in which pages. The oldest goes first, and the youngest gives way."""

import heapq
from collections import deque
from typing import NamedTuple, Protocol

from .layout import Layout
from .pages import PagePool
from .requests import Sample


class Chunk(NamedTuple):
    """Tokens of one sample that a step reads."""

    sample: Sample
    start: int
    stop: int


class Copier(Protocol):
    """A copy must run on the device before any later step does."""

    def copy_page(self, pool: int, source: int, target: int) -> None: ...
    def copy_slot(self, source: int, target: int) -> None: ...


class Scheduler:
    """All of a prompt but its last token is read in chunks. That token is read by the step that draws the next.

    One sample of a request reads its prompt. With a `copier`, the others go on from that one's pages and state.
    """

    def __init__(self, layout: Layout, copier: Copier | None) -> None:
        self.layout, self._copier = layout, copier
        self.pools = [PagePool(count, layout.page_size, window) for window, count in layout.pools]
        self.waiting: deque[Sample] = deque()
        self.running: list[Sample] = []
        self.preemptions = self.cached_tokens = 0
        self._slots = list(range(layout.max_num_seqs))

    def admit(self) -> list[Sample]:
        """Starts the waiting samples that there is room for, and returns them."""
        admitted: list[Sample] = []
        passed: list[Sample] = []  # Each keeps its turn and a slot, while its prompt is read for it.
        while self.waiting and len(self._slots) > len(passed):
            sibling = self._sibling(sample := self.waiting[0])
            if sibling and sibling.read < sample.length - 1:
                passed.append(self.waiting.popleft())
            elif self._start(sample, sibling):
                admitted.append(self.waiting.popleft())
            else:
                break
        self.waiting.extendleft(reversed(passed))
        return admitted

    def prompt_chunks(self) -> list[Chunk]:
        layout = self.layout
        unread = [sample for sample in self.running if sample.read < sample.length - 1]
        unread = unread[:1] if layout.recurrent else unread
        tiles = layout.tiles_to_fill(sum(layout.tiles(sample.length - 1 - sample.read) for sample in unread))
        chunks = []
        for sample in unread:
            stop = sample.request.context.stop(sample.read, min(sample.length - 1, sample.read + tiles * layout.tile))
            if tiles > 0 and sample.slot >= 0 and self._make_room(sample, stop):
                chunks.append(Chunk(sample, sample.read, stop))
                tiles -= layout.tiles(stop - sample.read)
        return chunks

    def next_tokens(self) -> list[Chunk]:
        """One token of each sample that is ready to draw."""
        chunks = []
        for sample in list(self.running):
            if sample.slot < 0 or sample.read != sample.length - 1 or sample.length == sample.end:
                continue
            if sample.span <= self.layout.expires_at < sample.length:
                self._requeue(sample)  # first, so that its pages are remembered under the old span
                sample.span, sample.digests = sample.length, []
            elif self._make_room(sample, sample.length):
                chunks.append(Chunk(sample, sample.read, sample.length))
        return chunks

    def advance(self, chunks: list[Chunk]) -> None:
        """Call it once the device has been given these chunks."""
        for sample, _, stop in chunks:
            sample.read = stop
            self._remember(sample)
            for pool, table in zip(self.pools, sample.tables, strict=True):
                place = pool.live(stop, stop).start - 1
                while place >= 0 and table[place]:  # It has left the window.
                    pool.release(table[place])
                    table[place], place = 0, place - 1

    def remove(self, sample: Sample) -> None:
        if sample.slot < 0:
            self.waiting.remove(sample)
            return
        self._remember(sample)
        for pool, table in zip(self.pools, sample.tables, strict=True):
            for page in filter(None, reversed(table)):  # A prefix's last pages are the first to be taken again.
                pool.release(page)
        self.running.remove(sample)
        heapq.heappush(self._slots, sample.slot)
        sample.slot, sample.read, sample.tables = -1, 0, []

    def _sibling(self, sample: Sample) -> Sample | None:
        """A running sample of the same request that has, or is about to have, all that its prompt leaves."""
        length = sample.length - 1
        if not (self._copier and length and sample.params.n > 1 and sample.length == sample.prompt_length):
            return None
        for other in reversed(self.running):
            if other.request is not sample.request or other.span != sample.span:
                continue
            if other.length == sample.length:
                return other
            # It has gone on, which changes a fixed state and may give up a window's pages.
            if not self.layout.recurrent and other.read >= length and all(map(all, self._pages_of(other, length))):
                return other
        return None

    def _pages_of(self, sample: Sample, length: int) -> list[list[int]]:
        """Those that it had after `length` tokens. One that has since left its window is 0."""
        pairs = zip(self.pools, sample.tables, strict=True)
        return [[table[place] for place in pool.live(length, length)] for pool, table in pairs]

    def _start(self, sample: Sample, sibling: Sample | None) -> bool:
        layout, size = self.layout, self.layout.page_size
        usable = (sample.request.unscored if sample.request.needs_scores else sample.length) - 1
        if sibling:
            length, found = sample.length - 1, self._pages_of(sibling, sample.length - 1)
        else:
            length, found = self._cached(sample, usable)
        if length + layout.block <= usable and self._is_coming(sample, length // layout.block):
            return False
        shared = [pages[:-1] if length % size else pages for pages in found]
        tables = [[0] * pool.live(length, length).start + pages for pool, pages in zip(self.pools, shared, strict=True)]
        for index, (pool, pages, table) in enumerate(zip(self.pools, shared, tables, strict=True)):
            promised = sum(self._lacking(pool, other.length, other.tables[index]) for other in self.running)
            if self._lacking(pool, sample.length, table) + sum(map(pool.is_free, pages)) + promised > pool.free:
                return False
        for index, (pool, pages, table) in enumerate(zip(self.pools, shared, tables, strict=True)):
            for page in pages:
                pool.hold(page)
            if length % size and self._copier:  # The sample will write to its last page, so that must be its own.
                table.append(pool.take())
                self._copier.copy_page(index, found[index][-1], table[-1])
        sample.tables = tables
        if sample.index == 0 and len(sample.tokens) == sample.prompt_length and not sample.request.output.cached_tokens:
            sample.request.output.cached_tokens = length
            self.cached_tokens += length
        sample.slot, sample.read = heapq.heappop(self._slots), length
        if sibling and self._copier and layout.recurrent:
            self._copier.copy_slot(sibling.slot, sample.slot)
        sample.remembered = length // size * size // layout.block
        self.running.append(sample)
        return True

    def _lacking(self, pool: PagePool, length: int, table: list[int]) -> int:
        """The pages that a sample still needs, to read what it has. Those that have left its window don't count."""
        unread, held = -(-length // pool.page_size) - len(table), len(table) - table.count(0)
        return max(0, min(unread, self.layout.pages_for_one(pool.window) - held))

    def _cached(self, sample: Sample, usable: int) -> tuple[int, list[list[int]]]:
        """The longest prefix that every pool still has, and its pages."""
        block = self.layout.block
        if self.layout.prefix_caching:
            sample.digest_blocks(block, self.layout.salt(sample.span))
            for length in range(usable // block * block, 0, -block):
                found = [pool.recall(sample.digests, length, block) for pool in self.pools]
                if None not in found:
                    return length, found  # type: ignore[return-value]
        return 0, [[] for _ in self.pools]

    def _is_coming(self, sample: Sample, index: int) -> bool:
        """Whether a running sample is about to read this very block. A shared prompt is then computed once."""
        wanted, end = sample.digests[index : index + 1], (index + 1) * self.layout.block
        return any(other.read < end and wanted == other.digests[index : index + 1] != [] for other in self.running)

    def _remember(self, sample: Sample) -> None:
        layout = self.layout
        if not layout.prefix_caching:
            return
        sample.digest_blocks(layout.block, layout.salt(sample.span))
        known = min(len(sample.digests), sample.read // layout.block)
        for index in range(sample.remembered, known):
            for pool, table in zip(self.pools, sample.tables, strict=True):
                if page := table[index * layout.block // layout.page_size]:
                    pool.remember(sample.digests[index], page)
        sample.remembered = known

    def _make_room(self, sample: Sample, stop: int) -> bool:
        """Gives the sample pages up to `stop`. False if it was itself the one to give way."""
        for pool, table in zip(self.pools, sample.tables, strict=True):
            while len(table) * pool.page_size < stop:
                if pool.free:
                    table.append(pool.take())
                    continue
                self.preemptions += 1
                self._requeue(self.running[-1])
                if sample.slot < 0:
                    return False
        return True

    def _requeue(self, sample: Sample) -> None:
        self.remove(sample)
        self.waiting.appendleft(sample)
