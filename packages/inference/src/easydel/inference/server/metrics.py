"""What /metrics reports. No label holds a client's text."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..outputs import Stats

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)


class Metrics(Collector):
    def __init__(self, stats: Callable[[], Stats]):
        self._stats = stats
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("easydel_requests", "Requests that ended", ("route", "status"), registry=registry)
        self.places = Gauge("easydel_places", "Samples that may run or wait at once", registry=registry)
        self.taken = Gauge("easydel_places_taken", "Places that requests hold", registry=registry)
        self.first_token = Histogram(
            "easydel_first_token_seconds", "From a request to its first token", buckets=_SECONDS, registry=registry
        )
        self.latency = Histogram(
            "easydel_request_seconds", "From a request to the end of its reply", buckets=_SECONDS, registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        yield GaugeMetricFamily("easydel_samples_running", "Samples that the engine is working on", stats.running)
        yield GaugeMetricFamily("easydel_samples_waiting", "Samples in the engine's queue", stats.waiting)
        yield GaugeMetricFamily("easydel_pages", "Pages in the cache", stats.pages)
        yield GaugeMetricFamily("easydel_pages_used", "Pages that running samples hold", stats.used_pages)
        yield CounterMetricFamily("easydel_prompt_tokens", "Tokens of prompts", stats.prompt_tokens)
        yield CounterMetricFamily("easydel_cached_tokens", "Tokens from the prefix cache", stats.cached_tokens)
        yield CounterMetricFamily("easydel_generated_tokens", "Tokens of replies", stats.generated_tokens)
        yield CounterMetricFamily("easydel_preemptions", "Samples that gave up their pages", stats.preemptions)
