"""The service's interface to the cluster, which `ray_backend` implements, and its job queues."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from vidray_serving.errors import UPLOADS_DISABLED_MESSAGE, ForbiddenError, UnavailableError
from vidray_serving.metrics import Metrics
from vidray_serving.releases.last_good import KeyValueStore
from vidray_serving.releases.release import LiveIndexOpener
from vidray_serving.workers.jobs import JobResult


class Stage(Protocol):
    """A client of one deployment's replicas."""

    async def call_replica(self, method_name: str, *arguments: Any) -> Any:
        """Call `method_name` with `arguments` on one replica; retry on another if it crashes."""

    async def call_all_replicas(self, method_name: str, *arguments: Any) -> list[Any]: ...


@dataclass(frozen=True)
class Backend:
    """The stages and the cluster's shared state. Without uploads, `indexer` is None."""

    indexer: Stage | None
    retriever: Stage
    generator: Stage
    api: Stage
    open_index: LiveIndexOpener
    count_replicas: Callable[[], Awaitable[dict[str, int]]]
    key_value_store: KeyValueStore


class StageQueue:
    """Bounds and measures the jobs at `stage`, which is None for the indexer without uploads."""

    def __init__(
        self, stage_name: str, stage: Stage | None, max_depth: int, metrics: Metrics
    ) -> None:
        self._stage_name = stage_name
        self._stage = stage
        self._max_depth = max_depth
        self._metrics = metrics
        self.depth = 0
        self.reply_time = 0.0
        """The `time.monotonic()` of the stage's latest reply."""
        metrics.queue_depth.labels(stage_name).set_function(lambda: self.depth)

    def check_capacity(self) -> None:
        """Raise `UnavailableError` if `max_depth` jobs are pending."""
        if self.depth >= self._max_depth:
            raise UnavailableError(
                f"The {self._stage_name} is overloaded: {self.depth} jobs are pending. "
                "Try again soon."
            )

    async def call_stage(self, method_name: str, *arguments: Any) -> Any:
        """Call `method_name` with `arguments` on one replica, even if `depth` is at `max_depth`."""
        if self._stage is None:
            raise ForbiddenError(UPLOADS_DISABLED_MESSAGE)
        self.depth += 1
        try:
            with self._metrics.stage_seconds.labels(self._stage_name).time():
                reply = await self._stage.call_replica(method_name, *arguments)
        finally:
            self.depth -= 1
        self.reply_time = time.monotonic()
        return reply

    async def run_job(self, method_name: str, *arguments: Any) -> Any:
        """Call `method_name`, and return the value or raise the exception of its `JobResult`."""
        self.check_capacity()
        result: JobResult = await self.call_stage(method_name, *arguments)
        self._metrics.batch_size.labels(self._stage_name).observe(result.batch_size)
        self._metrics.cache_hits.inc(result.cache_statistics.hit_count)
        self._metrics.cache_misses.inc(result.cache_statistics.miss_count)
        return result.get_value()
