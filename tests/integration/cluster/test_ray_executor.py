"""`RayExecutor` with stub workers, which are local classes so that Ray pickles them by value."""

import os
import time
from types import SimpleNamespace

import pytest
import ray.data

from vidray_pipelines.cluster import ray_executor
from vidray_pipelines.cluster.executor import BatchWorker, ModelWorkload
from vidray_pipelines.cluster.failures import StallError

pytestmark = pytest.mark.usefixtures("cluster")

TIMEOUT_SECONDS = 2


@pytest.fixture
def short_timeout(monkeypatch):
    context = ray.data.DataContext.get_current()
    monkeypatch.setattr(context, "execution_no_progress_timeout_s", TIMEOUT_SECONDS)


def run_batches(process_batch, batches, result_callback):
    class StubWorker(BatchWorker):
        def process_batch(self, batch, emit_result):
            process_batch(batch, emit_result)

    executor = ray_executor.RayExecutor(ModelWorkload("Indexing", None, worker_count=1))
    executor.map_batches(StubWorker, batches, result_callback)


def test_executor_retries_after_crash_and_resets_timeout_on_each_result(
    short_timeout, monkeypatch, tmp_path
):
    crash_marker = tmp_path / "crashed"

    def process_batch(batch, emit_result):
        if batch == "slow" and not crash_marker.exists():
            # Let the driver receive the first batch's block before the crash.
            time.sleep(2)
            crash_marker.touch()
            os._exit(1)
        for _ in range(TIMEOUT_SECONDS + 1 if batch == "slow" else 0):
            emit_result("progress")
            time.sleep(1)
        emit_result(batch)

    results = []
    # `len(results)` as the clock excludes worker start-up, whose duration depends on CPU load.
    monkeypatch.setattr(ray_executor, "time", SimpleNamespace(monotonic=lambda: len(results)))
    run_batches(process_batch, ["first", "slow", "last"], results.append)
    assert crash_marker.exists()
    assert set(results) == {"first", "progress", "slow", "last"}
    assert results.count("first") == 1
    assert results.count("progress") == TIMEOUT_SECONDS + 1


def test_executor_fails_and_releases_cpus_when_worker_stalls(short_timeout):
    with pytest.raises(StallError, match=f"no worker reported progress for {TIMEOUT_SECONDS} sec"):
        run_batches(lambda batch, emit_result: time.sleep(600), ["batch"], [].append)
    # This task is scheduled only if the stalled worker has released its CPUs.
    task = ray.remote(num_cpus=ray.cluster_resources()["CPU"])(lambda: "scheduled")
    assert ray.get(task.remote(), timeout=60) == "scheduled"
