import subprocess
import sys

import pytest

from vidray_pipelines.cluster import connection
from vidray_pipelines.cluster.executor import ModelWorkload
from vidray_pipelines.cluster.executor_selection import select_cpu_executor, select_model_executor

WORKLOAD = ModelWorkload("Test", "model")


@pytest.fixture(autouse=True)
def unavailable_ray(monkeypatch):
    monkeypatch.setattr(connection, "is_ray_available", lambda: False)
    monkeypatch.setattr(connection, "connect_to_cluster", lambda: None)


@pytest.mark.parametrize(
    ("core_count", "gpu_count", "expected_limit"),
    [(2, 0, 256), (64, 0, 32), (64, 1, 256), (8, 4, 64)],
)
def test_model_executor_divides_local_limit_by_worker_count(
    monkeypatch, core_count, gpu_count, expected_limit
):
    monkeypatch.setattr(connection, "count_local_cores", lambda: core_count)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpu_count)
    assert select_model_executor(WORKLOAD, expected_limit, 256).is_local
    assert not select_model_executor(WORKLOAD, expected_limit + 1, 256).is_local


def test_model_executor_uses_ray_for_explicit_worker_count():
    assert not select_model_executor(ModelWorkload("Test", "model", 1), 1, 256).is_local


def test_cpu_executor_uses_ray_above_local_limit():
    assert select_cpu_executor(100, 100).is_local
    assert not select_cpu_executor(101, 100).is_local


def test_executor_selection_uses_available_ray_below_local_limit(monkeypatch):
    monkeypatch.setattr(connection, "is_ray_available", lambda: True)
    assert not select_cpu_executor(1, 100).is_local
    assert not select_model_executor(WORKLOAD, 1, 100).is_local


def test_local_selection_does_not_import_ray():
    script = (
        "import sys\n"
        "from vidray_pipelines.cluster.executor_selection import select_cpu_executor\n"
        "assert select_cpu_executor(1, 100).is_local\n"
        "assert not {'ray', 'vidray_pipelines.cluster.ray_internals'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
