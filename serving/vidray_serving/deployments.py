"""The four Ray Serve deployments, which wrap the workers and the service."""

import asyncio
import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray import serve

from vidray.runtime.logs import ROOT_LOGGER_NAMES, is_verbose
from vidray.runtime.terminal import install_diagnostic_escaping
from vidray.schema import EncoderId
from vidray_pipelines.cluster import CORES_PER_CPU_WORKER, serve_internals
from vidray_pipelines.cluster.ray_internals import bind_replica_to_loopback
from vidray_serving import ray_backend
from vidray_serving.library import Upload
from vidray_serving.releases.last_good import LastGoodStore
from vidray_serving.releases.release import Release, ServedModel
from vidray_serving.settings import ServeSettings
from vidray_serving.workers.base import set_torch_threads
from vidray_serving.workers.jobs import AnswerJob, JobResult, SearchJob

INDEXER_THREAD_COUNT = 2
INDEXER_NICENESS = 10
BATCH_WAIT_SECONDS = 0.002
RETRIEVER_BATCH_SIZE = 32
GENERATOR_BATCH_SIZE = 8
REPLICA_POLL_SECONDS = 2
PROXY_POLL_SECONDS = 5

logger = logging.getLogger(__name__)


class _WorkerReplica:
    """Runs `worker` on `executor`, so that the event loop serves requests and health checks."""

    async def _start_worker(
        self, settings: ServeSettings, worker: Any, executor: ThreadPoolExecutor
    ) -> None:
        _configure_replica_process()
        self._worker = worker
        self._executor = executor
        try:
            await self.load_model(await asyncio.to_thread(_find_served_model, settings))
        except Exception:
            # An MLflow alias may refer to a broken model while `Api` still serves the previous one.
            logger.exception("Failed to preload the model")

    async def load_model(self, served_model: ServedModel) -> EncoderId | None:
        return await self._run_in_executor(self._worker.load_model, served_model)

    async def retain_models(self, served_models: list[ServedModel], grace_seconds: float) -> None:
        await self._run_in_executor(self._worker.retain_models, served_models, grace_seconds)

    async def _run_in_executor(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._executor.submit(function, *arguments))


class Indexer(_WorkerReplica):
    async def __init__(self, settings: ServeSettings) -> None:  # type: ignore[misc]
        from vidray_serving.workers.indexer import IndexerWorker

        executor = ThreadPoolExecutor(INDEXER_THREAD_COUNT, initializer=_lower_thread_priority)
        worker = IndexerWorker(ray_backend.open_pool, _count_node_cores())
        await self._start_worker(settings, worker, executor)

    async def index_upload(self, release: Release, upload: Upload) -> None:
        await self._run_in_executor(self._worker.index_upload, release, upload)

    async def retain_models(self, served_models: list[ServedModel], grace_seconds: float) -> None:
        # Long videos may occupy all `INDEXER_THREAD_COUNT` threads of `_executor`.
        await asyncio.to_thread(self._worker.retain_models, served_models, grace_seconds)


class Retriever(_WorkerReplica):
    async def __init__(self, settings: ServeSettings) -> None:  # type: ignore[misc]
        from vidray_serving.workers.retriever import RetrieverWorker

        executor = ThreadPoolExecutor(1, initializer=set_torch_threads, initargs=(1,))
        await self._start_worker(settings, RetrieverWorker(ray_backend.open_pool), executor)

    @serve.batch(max_batch_size=RETRIEVER_BATCH_SIZE, batch_wait_timeout_s=BATCH_WAIT_SECONDS)
    async def retrieve_evidence(self, jobs: list[AnswerJob]) -> list[JobResult]:
        return await self._run_in_executor(self._worker.retrieve_evidence, jobs)

    @serve.batch(max_batch_size=RETRIEVER_BATCH_SIZE, batch_wait_timeout_s=BATCH_WAIT_SECONDS)
    async def retrieve_hits(self, jobs: list[SearchJob]) -> list[JobResult]:
        return await self._run_in_executor(self._worker.retrieve_hits, jobs)


class Generator(_WorkerReplica):
    async def __init__(self, settings: ServeSettings) -> None:  # type: ignore[misc]
        from vidray_serving.workers.generator import GeneratorWorker

        self._thread_count = _count_node_cores()
        await self._start_worker(settings, GeneratorWorker(), ThreadPoolExecutor(1))
        if (core_count := int(ray.cluster_resources().get("CPU", 1))) < 2 * CORES_PER_CPU_WORKER:
            self._rebalancing_task = asyncio.create_task(self._rebalance_thread_count(core_count))

    @serve.batch(max_batch_size=GENERATOR_BATCH_SIZE, batch_wait_timeout_s=BATCH_WAIT_SECONDS)
    async def generate_answers(self, jobs: list[AnswerJob]) -> list[JobResult]:
        await self._run_in_executor(set_torch_threads, self._thread_count)
        return await self._run_in_executor(self._worker.generate_answers, jobs)

    async def rerank_hits(self, *arguments: Any) -> JobResult:
        return await self._run_in_executor(self._worker.rerank_hits, *arguments)

    async def _rebalance_thread_count(self, core_count: int) -> None:
        """Divide `core_count` among the `Generator` replicas, to avoid thread oversubscription."""
        max_thread_count = self._thread_count
        while True:
            try:
                replica_count = max(1, (await ray_backend.count_replicas())["Generator"])
                self._thread_count = max(1, min(max_thread_count, core_count // replica_count))
            except Exception:
                logger.exception("Failed to count the Generator replicas")
            await asyncio.sleep(REPLICA_POLL_SECONDS)


@serve.ingress()
class Api:
    async def __init__(  # type: ignore[misc]
        self, settings: ServeSettings, key_digest: str | None, *stage_handles: Any
    ) -> None:
        from vidray_serving.service.service import Service

        _configure_replica_process()
        serve_internals.enable_replica_backpressure()
        self._backpressure_task = asyncio.create_task(_maintain_proxy_backpressure())
        self._service = Service(settings, ray_backend.create_backend(*stage_handles))
        self._key_digest = key_digest
        await self._service.start_serving()

    def __serve_build_asgi_app__(self) -> Any:
        from vidray_serving.api.app import create_app

        return create_app(self._service, self._key_digest)

    async def collect_metrics(self) -> Any:
        return self._service.metrics.collect_families()


def _configure_replica_process() -> None:
    """Bind to loopback on embedded Ray, and send vidray's log records to Serve's handlers."""
    bind_replica_to_loopback()
    install_diagnostic_escaping()
    for package_logger in map(logging.getLogger, ROOT_LOGGER_NAMES):
        package_logger.setLevel(logging.DEBUG if is_verbose() else logging.INFO)
        package_logger.handlers = list(logging.getLogger("ray.serve").handlers)
        package_logger.propagate = False


def _find_served_model(settings: ServeSettings) -> ServedModel:
    """Return the model that the cluster serves, which may differ from the one in `settings`."""
    last_good_release = LastGoodStore(
        settings, ray_backend.ClusterKeyValueStore()
    ).load_from_cluster()
    return last_good_release.model if last_good_release else ServedModel.from_settings(settings)


async def _maintain_proxy_backpressure() -> None:
    """Call `enable_proxy_backpressure` every `PROXY_POLL_SECONDS`.

    Serve starts unpatched proxies on new nodes and after a crash.
    """
    while True:
        try:
            await serve_internals.enable_proxy_backpressure(serve.get_replica_context().app_name)
        except Exception:
            logger.exception("Failed to limit a proxy's upload buffer; retrying")
        await asyncio.sleep(PROXY_POLL_SECONDS)


def _count_node_cores() -> int:
    """Return this node's CPU count, at most `CORES_PER_CPU_WORKER`.

    Ray would size thread pools by the replica's `num_cpus`, which is smaller.
    """
    node_id = ray.get_runtime_context().get_node_id()
    [node] = (node for node in ray.nodes() if node["NodeID"] == node_id)
    return max(1, min(CORES_PER_CPU_WORKER, int(node["Resources"].get("CPU", 1))))


def _lower_thread_priority() -> None:
    # On Linux, `nice` applies to the calling thread and to the threads and processes it starts.
    if sys.platform == "linux":
        os.nice(INDEXER_NICENESS)
