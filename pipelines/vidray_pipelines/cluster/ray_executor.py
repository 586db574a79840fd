"""Running model workers as a Ray Data actor pool."""

import pickle
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import ray.data

from vidray_pipelines.cluster.events import open_event_channel
from vidray_pipelines.cluster.executor import (
    BatchWorker,
    Callback,
    Executor,
    ModelWorkload,
    T,
    WorkerFactory,
)
from vidray_pipelines.cluster.failures import StallError, retry_on_worker_failure
from vidray_pipelines.cluster.ray_internals import add_execution_step_callback
from vidray_pipelines.cluster.ray_tasks import map_rows_on_loaders, pickle_to_table
from vidray_pipelines.cluster.workers import WorkerAllocation


@dataclass(frozen=True)
class RayExecutor(Executor):
    """Runs model workers as actors, and resubmits the unfinished batches if one of them dies."""

    is_local = False
    workload: ModelWorkload

    def map_batches(
        self, create_worker: WorkerFactory[T], batches: Sequence[Any], result_callback: Callback[T]
    ) -> None:
        pending_batches = dict(enumerate(batches))
        timeout_seconds = ray.data.DataContext.get_current().execution_no_progress_timeout_s
        operation, last_progress_time = self.workload.operation, time.monotonic()
        # Ray deprecates passing `max_restarts`, but offers no replacement.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")

        def handle_result(result: T) -> None:
            nonlocal last_progress_time
            last_progress_time = time.monotonic()
            result_callback(result)

        def check_progress() -> None:
            if 0 < timeout_seconds < time.monotonic() - last_progress_time:
                stall_message = f"{operation} stopped because no worker reported progress"
                raise StallError.from_timeout(stall_message, timeout_seconds)

        def process_pending_batches(is_retry: bool) -> None:
            nonlocal last_progress_time
            if not pending_batches:
                return
            allocation = WorkerAllocation.from_cluster(
                self.workload.worker_count, len(pending_batches), allow_fewer=is_retry
            ).attach_models(self.workload.model_settings)
            dataset = self._create_dataset(list(pending_batches.items())).map(
                _ModelActor,
                fn_constructor_args=(create_worker, allocation, emit_result),
                compute=ray.data.ActorPoolStrategy(size=allocation.count),
                num_cpus=allocation.cpus,
                num_gpus=allocation.gpus,
                # By default, Ray retries indefinitely a batch that exhausts a worker's memory.
                max_restarts=0,
            )
            # Ray's no-progress timeout counts finished blocks, so a slow block would fail a healthy
            # worker. `check_progress` enforces `timeout_seconds` between results instead.
            dataset.context.execution_no_progress_timeout_s = -1
            last_progress_time = time.monotonic()
            add_execution_step_callback(dataset, check_progress)
            # Prefetching would delay a finished block, and a retry would repeat its batches.
            for block in dataset.iter_batches(batch_size=None, prefetch_batches=0):
                for batch_index in block["batch_index"].tolist():
                    del pending_batches[batch_index]

        # Results bypass Ray Data, which returns whole blocks and drops one that fails partway.
        with open_event_channel(handle_result) as emit_result:
            retry_on_worker_failure(
                process_pending_batches, lambda: len(batches) - len(pending_batches)
            )

    def _create_dataset(self, indexed_batches: Sequence[tuple[int, Any]]) -> ray.data.Dataset:
        table = pickle_to_table(indexed_batches)
        if load_batch := self.workload.load_batch:
            return map_rows_on_loaders(table, partial(_load_indexed_batch, load_batch))
        return ray.data.from_items(table.to_pylist(), override_num_blocks=len(table))


def _load_indexed_batch(load_batch: Callable[[Any], Any], row: dict[str, Any]) -> tuple[int, Any]:
    batch_index, batch = pickle.loads(row["payload"])
    return batch_index, load_batch(batch)


@dataclass(repr=False)
class _ModelActor:
    create_worker: WorkerFactory[Any]
    allocation: WorkerAllocation
    emit_result: Callback[Any]

    @cached_property
    def worker(self) -> BatchWorker[Any, Any]:
        # Ray would report an error in the constructor as a dead actor, which hides its cause.
        self.allocation.prepare_process()
        return self.create_worker()

    def __call__(self, row: dict[str, Any]) -> dict[str, int]:
        batch_index, batch = pickle.loads(row["payload"])
        self.worker.process_batch(batch, self.emit_result)
        return {"batch_index": batch_index}
