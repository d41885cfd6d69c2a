"""The scheduler, over a cache that is a Python list: each place holds all the tokens that led up to it."""

import random
from dataclasses import replace

import pytest

from easydel.inference import SamplingParams
from easydel.inference.layout import Layout
from easydel.inference.requests import Context, Request, Sample
from easydel.inference.scheduler import Scheduler
from easydel.inference.text import TextStream


class Simulation:
    def __init__(self, windows, pages=None, page_size=4, seqs=4, length=96):
        layout = Layout(length, seqs, page_size, tile=4, max_tiles=3, prefix_caching=True)
        self.layout = layout.with_pages(dict.fromkeys(windows, 1), 10**9, pages)
        self.scheduler, self.cache, self.tokens_read = Scheduler(self.layout, self), {}, 0

    def copy_page(self, pool, source, target):
        for place in range(self.layout.page_size):
            self.cache[pool, target, place] = self.cache.get((pool, source, place))

    def add(self, ids, new):
        request = Request(ids, Context(), SamplingParams(), None)
        self.scheduler.waiting.append(sample := Sample(request, 0, 0, new, (), TextStream(None, [], (), False), None))
        return sample

    def add_group(self, ids, new, count):
        request = Request(ids, Context(), SamplingParams(n=count), None)
        samples = [Sample(request, n, 0, new, (), TextStream(None, [], (), False), None) for n in range(count)]
        self.scheduler.waiting += samples
        return samples

    def run(self, chunks):
        """Writes the chunks, then checks all that they would attend to."""
        size = self.layout.page_size
        for sample, start, stop in chunks:
            self.tokens_read += stop - start
            for pool, table in enumerate(sample.tables):
                for index in range(start, stop):
                    assert table[index // size]
                    self.cache[pool, table[index // size], index % size] = sample.tokens[: index + 1]
        for sample, start, stop in chunks:
            for pool, ((window, _), table) in enumerate(zip(self.layout.pools, sample.tables, strict=True)):
                for index in range(max(0, start - window + 1) if window else 0, stop):
                    assert self.cache[pool, table[index // size], index % size] == sample.tokens[: index + 1]
        self.scheduler.advance(chunks)

    def step(self):
        self.scheduler.admit()
        self.run(self.scheduler.prompt_chunks())
        self.scheduler.admit()
        self.run(chunks := self.scheduler.next_tokens())
        for sample, _, _ in chunks:
            if sample.accept((sum(sample.tokens) + sample.index) % 3, None).finish_reason:
                self.scheduler.remove(sample)

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.running and not self.scheduler.waiting:
                return
            self.step()
        raise AssertionError("It makes no progress")


@pytest.mark.parametrize("page_size", [1, 4, 32])
@pytest.mark.parametrize("windows", [[None], [7], [None, 5], [3, 40]], ids=str)
def test_random_traffic_in_the_least_memory_reads_the_right_keys_and_returns_every_page(windows, page_size):
    least = max(map(Simulation(windows, page_size=page_size).layout.pages_for_one, windows))
    simulation, draw = Simulation(windows, least + 1, page_size), random.Random(0)
    scheduler, samples = simulation.scheduler, []
    for _ in range(60):
        shared = draw.choice(samples[-4:]).tokens[: draw.randrange(60)].tolist() if samples else []
        ids = shared + draw.choices(range(3), k=draw.randrange(1, 12))
        samples += simulation.add_group(ids, draw.randrange(1, 97 - len(ids)), draw.choice([1, 1, 1, 3]))
        for _ in range(draw.randrange(30)):
            simulation.step()
        if draw.random() < 0.2 and (live := [*scheduler.running, *scheduler.waiting]):
            scheduler.remove(left := draw.choice(live))
            samples.remove(left)
    simulation.finish()
    assert all(len(sample.tokens) == sample.end for sample in samples)
    assert all(pool.free == pool.count for pool in scheduler.pools)
    assert scheduler.cached_tokens


def test_a_prompt_that_several_samples_share_is_read_once():
    simulation = Simulation([None], page_size=32)
    for _ in range(4):
        simulation.add(list(range(49)), 1)
    simulation.finish()
    assert simulation.tokens_read == 48 + 4


@pytest.mark.parametrize("windows", [[None], [None, 5]], ids=str)
def test_every_token_of_a_groups_prompt_is_read_once_and_all_groups_start_together(windows):
    simulation = Simulation(windows, seqs=8)
    samples = simulation.add_group([1] * 7, 3, 4) + simulation.add_group([2] * 4, 3, 4)
    simulation.step()
    assert [len(sample.tokens) - sample.prompt_length for sample in samples] == [1] * 8
    simulation.finish()
    assert simulation.tokens_read == 6 + 3 + 8 * 3


def test_the_place_of_a_sample_that_ends_is_refilled_from_a_running_siblings_prompt():
    simulation = Simulation([None], seqs=3)
    first, *_ = simulation.add_group([1] * 7, 9, 4)
    first.end = first.prompt_length + 2
    for _ in range(3):
        simulation.step()
    assert [sample.index for sample in simulation.scheduler.running] == [1, 2, 3]
    assert simulation.tokens_read == 6 + 3 * 3


def test_a_window_keeps_only_the_pages_that_it_reaches():
    simulation = Simulation([None, 6])
    simulation.add([1], 90)
    for _ in range(80):
        simulation.step()
    assert [pool.count - pool.free for pool in simulation.scheduler.pools] == [20, 2]


def test_samples_that_have_outgrown_a_window_leave_room_for_as_many_as_may_run():
    simulation = Simulation([4], seqs=8)
    for first in range(8):
        simulation.add([first] * 24, 70)
    for _ in range(30):
        simulation.step()
    assert len(simulation.scheduler.running) == 8 and not simulation.scheduler.preemptions


def test_keys_that_have_expired_are_not_found_again():
    simulation = Simulation([None], page_size=32)
    scheduler, sample = simulation.scheduler, simulation.add([1], 30)
    scheduler.layout = replace(scheduler.layout, scaled_from=16, expires_at=16)
    scheduler.admit()
    while scheduler.running:  # As in the engine, the host learns each token a step late.
        scheduler.advance(chunks := scheduler.next_tokens())
        if sample.pending:
            sample.accept(2, None)
        sample.pending = len(chunks)
    assert scheduler.admit() == [sample] and (sample.span, sample.read) == (17, 0)


def test_pools_fill_the_room_that_they_are_given():
    layout = Layout(1024, 8, 16, tile=16, max_tiles=2, prefix_caching=True)
    # Seven samples' windows touch four pages each, and the eighth's five, while it reads a chunk.
    assert layout.with_pages({None: 10, 32: 100}, 10**6, None).pools == ((None, 512), (32, 33))
    assert layout.with_pages({None: 10, 32: 100}, 5000, None).pools == ((None, 159), (32, 33))
    with pytest.raises(ValueError, match=r"Lower esurge\.max_model_len"):
        layout.with_pages({None: 10}, 600, None)
    with pytest.raises(ValueError, match="needs 64"):
        layout.with_pages({None: 10}, 0, 63)
