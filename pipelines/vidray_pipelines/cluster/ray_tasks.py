"""Running work that needs no model as Ray Data tasks."""

import math
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa
import ray.data

from vidray.runtime.logs import configure_logging
from vidray_pipelines.cluster.executor import Callback, Executor, T, WorkerFactory
from vidray_pipelines.cluster.failures import unwrap_worker_errors
from vidray_pipelines.cluster.ray_internals import add_execution_step_callback

LOADER_CPUS = 0.25
MAX_LOADERS = 4
MAX_ROWS_PER_BLOCK = 16
TARGET_BLOCK_COUNT = 64
SCHEDULER_PAUSE_SECONDS = 0.025

RowLoader = Callable[[dict[str, Any]], object]


class RayTaskExecutor(Executor):
    """Runs each batch as a task on the next free core. Ray retries the tasks of a dead worker.

    Every task receives all of `batches` and calls `create_worker`, so `batches` must be small and
    `create_worker` must be fast.
    """

    is_local = False

    def map_batches(
        self, create_worker: WorkerFactory[T], batches: Sequence[Any], result_callback: Callback[T]
    ) -> None:
        dataset = ray.data.range(len(batches), override_num_blocks=len(batches)).map_batches(
            _run_batch_task, fn_args=(create_worker, batches), batch_size=None
        )
        # The workers enforce their own timeouts, which may exceed Ray's no-progress timeout.
        dataset.context.execution_no_progress_timeout_s = -1
        blocks = dataset.iter_batches(batch_size=None, prefetch_batches=0)
        with unwrap_worker_errors(), closing(iter(blocks)) as block_iterator:
            for block in block_iterator:
                for payload in block["payload"]:
                    for result in pickle.loads(payload):
                        result_callback(result)


def map_rows_on_loaders(table: pa.Table, load_row: RowLoader) -> ray.data.Dataset:
    """Return a dataset with the pickled `load_row(row)` of each row as `payload`, in order."""
    block_size = min(MAX_ROWS_PER_BLOCK, math.ceil(len(table) / TARGET_BLOCK_COUNT))
    # `take` copies the rows: a pickled slice would include the whole table.
    blocks = [
        table.take(list(range(start_row, min(start_row + block_size, len(table)))))
        for start_row in range(0, len(table), block_size)
    ]
    # `from_arrow` would start tasks that reserve a whole CPU, which a single core never has free.
    dataset = ray.data.from_blocks(blocks)
    dataset.context.execution_options.preserve_order = True
    # Without `SCHEDULER_PAUSE_SECONDS`, Ray Data's scheduler busy-waits and contends for the GIL.
    add_execution_step_callback(dataset, lambda: time.sleep(SCHEDULER_PAUSE_SECONDS))
    # Without `loader_count` as a limit, Ray would start one loader process per `LOADER_CPUS`.
    loader_count = min(MAX_LOADERS, max(1, int(ray.cluster_resources().get("CPU", 1)) // 2))
    return dataset.map_batches(
        _load_block,
        fn_args=(load_row,),
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=LOADER_CPUS,
        compute=ray.data.TaskPoolStrategy(size=loader_count),
    )


def pickle_to_table(values: Sequence[object]) -> pa.Table:
    """Return a table whose `payload` column has one pickled item of `values` per row."""
    return pa.table({"payload": pa.array(map(pickle.dumps, values), pa.large_binary())})


def _load_block(block: pa.Table, load_row: RowLoader) -> Iterator[pa.Table]:
    configure_logging()
    for row in block.to_pylist():
        yield pickle_to_table([load_row(row)])


def _run_batch_task(
    block: dict[str, Any], create_worker: WorkerFactory[Any], batches: Sequence[Any]
) -> pa.Table:
    configure_logging()
    worker = create_worker()
    return pickle_to_table([worker.collect_results(batches[i]) for i in block["id"].tolist()])
