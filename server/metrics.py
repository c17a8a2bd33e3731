"""/metrics, in Prometheus's text format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..engine.batching.batcher import Batcher

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_GAUGES = {
    "waiting": ("sequences_waiting", "Sequences that wait for a slot or for pages."),
    "running": ("sequences_running", "Sequences in the batch."),
    "pages": ("cache_pages", "Pages of the cache."),
    "free_pages": ("cache_pages_free", "Pages that no running sequence holds."),
}
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts."),
    "cached_tokens": ("cached_tokens", "Tokens of prompts that were found in the cache."),
    "generated_tokens": ("generated_tokens", "Tokens of replies."),
    "drafted_tokens": ("drafted_tokens", "Tokens that speculation proposed."),
    "accepted_tokens": ("accepted_tokens", "Proposed tokens that were right."),
    "recomputed": ("recomputed_sequences", "Times that a sequence gave up its pages and was computed again."),
    "steps": ("steps", "Steps of the model."),
}


class Metrics(Collector):
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._batcher: Batcher | None = None
        self.requests = Counter(
            "seamline_requests", "POST requests; 499 is a client that left.", ["route", "status"], registry=registry
        )
        self.first_token = Histogram(
            "seamline_first_token_seconds", "From a request to its first token.", buckets=_SECONDS, registry=registry
        )
        self.duration = Histogram(
            "seamline_reply_seconds", "From a request to its last token.", buckets=_SECONDS, registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def watch(self, batcher: Batcher) -> None:
        self._batcher = batcher

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        if self._batcher is not None:
            counts = self._batcher.counts()
            for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
                for field, (name, meaning) in table.items():
                    yield family(f"seamline_{name}", meaning, getattr(counts, field))
