"""/metrics, in Prometheus's text format."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .models.memory import batch_counts, held_bytes
from .models.pool import Pool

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
    def __init__(self, pool: Pool) -> None:
        self._registry = registry = CollectorRegistry()
        self._pool = pool
        self.requests = Counter(
            "seamline_requests", "POST requests; 499 is a client that left.", ["route", "status"], registry=registry
        )
        self.first_token = Histogram(
            "seamline_first_token_seconds", "From a request to its first token.", buckets=_SECONDS, registry=registry
        )
        self.duration = Histogram(
            "seamline_reply_seconds", "From a request to its last token.", buckets=_SECONDS, registry=registry
        )
        self.embedded_tokens = Counter(
            "seamline_embedded_tokens", "Tokens of texts that were embedded or ranked.", registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """A model's counters start again with each load. One that is alone has no label."""
        residents, labels = self._pool.residents, [] if self._pool.is_alone else ["model"]
        counts = {name: own for name, each in residents.items() if (own := batch_counts(each.service.loaded))}
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, (name, meaning) in table.items() if counts else ():
                yield _family(kind, name, meaning, labels, {key: getattr(own, field) for key, own in counts.items()})
        loaded = {name: int(each.status == "loaded") for name, each in residents.items()}
        yield _family(GaugeMetricFamily, "model_loaded", "1 for a model that is loaded.", labels, loaded)
        loads = {name: each.loads for name, each in residents.items()}
        yield _family(CounterMetricFamily, "model_loads", "Times that a model was loaded.", labels, loads)
        held = held_bytes(self._pool)
        yield _family(GaugeMetricFamily, "memory_held_bytes", "What models hold of a device.", ["device"], held)


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    labels: list[str],
    values: Mapping[str, int],
) -> Metric:
    family = kind(f"seamline_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric([key] if labels else [], value)
    return family
