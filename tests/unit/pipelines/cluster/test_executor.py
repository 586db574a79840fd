"""The executors that run in this process."""

import threading

import pytest

from vidray_pipelines.cluster import connection
from vidray_pipelines.cluster.executor import (
    BatchWorker,
    LocalExecutor,
    ModelWorkload,
    ThreadExecutor,
)


class SquareWorker(BatchWorker):
    """Emits `value` squared. It raises on -1, and blocks on 0 until it is cancelled."""

    def __init__(self):
        self.cancel_event = threading.Event()
        self.is_closed = False

    def process_batch(self, value, emit_result):
        if value == -1:
            raise ValueError("negative number")
        if value == 0:
            self.cancel_event.wait(60)
        emit_result(value**2)

    def cancel_batch(self):
        self.cancel_event.set()

    def close(self):
        self.is_closed = True


def test_local_executor_loads_each_batch_before_processing_it():
    results = []
    executor = LocalExecutor(ModelWorkload("Test", "model", load_batch=int))
    executor.map_batches(SquareWorker, ["1", "2", "3"], results.append)
    assert results == [1, 4, 9]


def test_thread_executor_returns_result_of_every_batch():
    results = []
    ThreadExecutor().map_batches(SquareWorker, range(1, 20), results.append)
    assert sorted(results) == [value**2 for value in range(1, 20)]


def test_thread_executor_cancels_and_closes_workers_after_error(monkeypatch):
    monkeypatch.setattr(connection, "count_local_cores", lambda: 2)
    workers = [SquareWorker(), SquareWorker()]
    with pytest.raises(ValueError, match="negative number"):
        ThreadExecutor().map_batches(iter(workers).__next__, [0, -1], [].append)
    assert all(worker.cancel_event.is_set() and worker.is_closed for worker in workers)
