"""The `Executor` interface, and its implementations that run in this process without Ray."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from vidray_pipelines.cluster import connection

Batch = TypeVar("Batch")
T = TypeVar("T")
Callback = Callable[[T], None]


class BatchWorker(ABC, Generic[Batch, T]):
    """Converts batches to results of type `T`, and holds shared state such as a model."""

    @abstractmethod
    def process_batch(self, batch: Batch, emit_result: Callback[T]) -> None:
        """Call `emit_result` any number of times. A batch is repeated if its worker dies."""

    def cancel_batch(self) -> None:
        """Interrupt `process_batch`. Only `ThreadExecutor` calls this, from another thread."""

    def close(self) -> None:
        """Release resources. Only `ThreadExecutor` calls this."""

    def collect_results(self, batch: Batch) -> list[T]:
        """Process `batch`, and return the emitted results."""
        results: list[T] = []
        self.process_batch(batch, results.append)
        return results


WorkerFactory = Callable[[], BatchWorker[Any, T]]


class Executor(Protocol):
    """Distributes batches among workers."""

    is_local: ClassVar[bool]
    """Whether the workers run in this process. Otherwise all arguments must be picklable."""

    def map_batches(
        self, create_worker: WorkerFactory[T], batches: Sequence[Any], result_callback: Callback[T]
    ) -> None:
        """Process all `batches` in any order, and call `result_callback` serially in the driver."""


@dataclass(frozen=True)
class ModelWorkload:
    """Describes a job whose workers each load a model."""

    operation: str
    """The job's name in error messages, such as `Indexing`."""
    model_settings: object
    """A model's config or name. Every node must be able to read the weights that it refers to."""
    worker_count: int | None = None
    """The number of Ray workers that the user requested, if any."""
    load_batch: Callable[[Any], Any] | None = None
    """Converts each batch to the worker's input. `RayExecutor` prefetches it in loader tasks."""


@dataclass(frozen=True)
class LocalExecutor(Executor):
    """Runs one model worker in the calling thread."""

    is_local = True
    workload: ModelWorkload

    def map_batches(
        self, create_worker: WorkerFactory[T], batches: Sequence[Any], result_callback: Callback[T]
    ) -> None:
        import torch

        # torch's default thread count ignores a container's CPU quota.
        torch.set_num_threads(min(torch.get_num_threads(), connection.count_local_cores()))
        worker, load_batch = create_worker(), self.workload.load_batch
        for batch in batches:
            worker.process_batch(load_batch(batch) if load_batch else batch, result_callback)
        # Free the model's GPU memory, since Ray workers may use this GPU next.
        del worker
        torch.cuda.empty_cache()


class ThreadExecutor(Executor):
    """Runs one worker per core in a thread pool, for work that releases the GIL."""

    is_local = True

    def map_batches(
        self, create_worker: WorkerFactory[T], batches: Sequence[Any], result_callback: Callback[T]
    ) -> None:
        workers = [create_worker() for _ in range(connection.count_local_cores())]
        idle_workers = deque(workers)

        def process_batch(batch: Any) -> list[T]:
            worker = idle_workers.pop()
            try:
                return worker.collect_results(batch)
            finally:
                idle_workers.append(worker)

        pool = ThreadPoolExecutor(len(workers))
        try:
            for future in as_completed(pool.submit(process_batch, batch) for batch in batches):
                for result in future.result():
                    result_callback(result)
        finally:
            for worker in workers:
                worker.cancel_batch()
            pool.shutdown(cancel_futures=True)
            for worker in workers:
                worker.close()
