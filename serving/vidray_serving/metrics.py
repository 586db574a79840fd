"""Prometheus metrics. Each API replica records its own requests."""

import secrets
import time
from collections.abc import Iterable, Mapping
from functools import partial
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.types import ASGIApp, Message, Receive, Scope, Send

SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
SIZE_BUCKETS = (1, 2, 4, 8, 16, 32)


class Metrics:
    def __init__(self) -> None:
        self._replica_id = secrets.token_hex(4)
        self._registry = CollectorRegistry()
        create_counter = partial(Counter, registry=self._registry)
        create_histogram = partial(Histogram, buckets=SECONDS_BUCKETS, registry=self._registry)
        self.request_seconds = create_histogram(
            "vidray_request_seconds", "Time to serve a request.", ["route", "status"]
        )
        self.stage_seconds = create_histogram(
            "vidray_stage_seconds", "Time in a stage, its queue included.", ["stage"]
        )
        self.batch_size = create_histogram(
            "vidray_batch_size", "The size of each job's batch.", ["stage"], buckets=SIZE_BUCKETS
        )
        self.queue_depth = Gauge(
            "vidray_queue_depth", "Pending jobs of a stage.", ["stage"], registry=self._registry
        )
        self.cache_hits = create_counter("vidray_feature_cache_hits", "Frames read from the cache.")
        self.cache_misses = create_counter(
            "vidray_feature_cache_misses", "Frames that were encoded."
        )

    def collect_families(self) -> list[Metric]:
        """Return all metric families, with a `replica` label on each sample."""
        families = list(self._registry.collect())
        for family in families:
            family.samples = [
                sample._replace(labels=sample.labels | {"replica": self._replica_id})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
        return families


class TimingMiddleware:
    """Records the duration of each request, by route and status."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time, status_label = time.perf_counter(), "aborted"

        async def send_and_record_status(message: Message) -> None:
            nonlocal status_label
            status_label = str(message.get("status", status_label))
            await send(message)

        try:
            return await self._app(scope, receive, send_and_record_status)
        finally:
            # Label by `route_name`, because URL paths would give the label unbounded cardinality.
            route_name = getattr(scope.get("route"), "name", None) or "other"
            elapsed_seconds = time.perf_counter() - start_time
            self._metrics.request_seconds.labels(route_name, status_label).observe(elapsed_seconds)


def render_metrics(
    families_by_replica: Iterable[list[Metric]], replica_counts: Mapping[str, int]
) -> bytes:
    """Merge `families_by_replica` and `replica_counts`, as a scrape reaches only one replica."""
    replica_gauge = GaugeMetricFamily("vidray_replicas", "Running replicas.", labels=["deployment"])
    for deployment_name, replica_count in replica_counts.items():
        replica_gauge.add_metric([deployment_name], replica_count)
    merged_families: dict[str, Metric] = {replica_gauge.name: replica_gauge}
    for families in families_by_replica:
        for family in families:
            if merged_families.setdefault(family.name, family) is not family:
                merged_families[family.name].samples += family.samples
    return generate_latest(SimpleNamespace(collect=merged_families.values))
