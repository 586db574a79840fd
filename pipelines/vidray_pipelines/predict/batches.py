"""Collating batches ahead of a training worker, in Ray Data loader tasks."""

import pickle
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import ray.data

from vidray.retrieval.frame_index import FrameIndex
from vidray.schema import Sample
from vidray.tasks import Batch, Task
from vidray_pipelines.cluster.failures import StallError
from vidray_pipelines.cluster.ray_tasks import map_rows_on_loaders
from vidray_pipelines.predict.sample_failures import collate_for_prediction

Item = TypeVar("Item")


@dataclass(frozen=True)
class BatchSpec:
    """One batch, as row indices in a table of samples."""

    row_indices: np.ndarray
    task_index: int = 0
    """The index of the task that collates it."""
    seed: int | None = None
    """The collation seed of a training batch, or None for a prediction batch."""


def load_batches(
    tasks: Sequence[Task],
    samples: pa.Table,
    batch_specs: Sequence[BatchSpec],
    frame_indexes: Sequence[FrameIndex | None],
) -> Iterator[Batch]:
    """Yield the collated batch of each of `batch_specs`, in order.

    `frame_indexes` has one entry per item of `tasks`. Iterate through `prefetch_batches`, which
    enforces Ray Data's `execution_no_progress_timeout_s`.
    """
    if not batch_specs:
        return
    selected_samples = samples.take(np.concatenate([spec.row_indices for spec in batch_specs]))
    offsets = pa.array(np.cumsum([0, *(len(spec.row_indices) for spec in batch_specs)]), pa.int32())
    sample_structs = selected_samples.to_struct_array().combine_chunks()
    columns = {
        "samples": pa.ListArray.from_arrays(offsets, sample_structs),
        "task_index": [spec.task_index for spec in batch_specs],
        "seed": pa.array([spec.seed for spec in batch_specs], pa.int64()),
    }
    dataset = map_rows_on_loaders(pa.table(columns), partial(_collate_row, tasks))
    # Ray's no-progress timeout would include the time that the consumer spends on each batch.
    dataset.context.execution_no_progress_timeout_s = -1
    for spec, row in zip(batch_specs, dataset.iter_rows(), strict=True):
        yield pickle.loads(row["payload"]).attach_index(frame_indexes[spec.task_index])


def prefetch_batches(batches: Iterator[Item]) -> Iterator[Item]:
    """Yield `batches`, prefetching the next item in a thread so that the GPU is not idle.

    Ray Data's `execution_no_progress_timeout_s` applies to the wait for each item.
    """
    timeout_seconds = ray.data.DataContext.get_current().execution_no_progress_timeout_s
    thread_pool = ThreadPoolExecutor(1)
    try:
        batch_future = thread_pool.submit(next, batches, None)
        while wait([batch_future], timeout_seconds if timeout_seconds > 0 else None).done:
            if (batch := batch_future.result()) is None:
                return
            batch_future = thread_pool.submit(next, batches, None)
            yield batch
        raise StallError.from_timeout("No batch arrived", timeout_seconds)
    finally:
        # After a failed step, do not block on a batch that may never arrive.
        thread_pool.shutdown(wait=False)


def _collate_row(tasks: Sequence[Task], row: dict[str, Any]) -> Batch:
    samples = [Sample(**fields) for fields in row["samples"]]
    task, seed = tasks[row["task_index"]], row["seed"]
    if seed is None:
        return collate_for_prediction(task, samples)
    return task.collate_batch(samples, seed)
