"""GPU allocation and log forwarding on a verbose embedded Ray with four logical GPUs."""

import json
import os
import subprocess
import sys

import pytest

DRIVER_SCRIPT = """
import json, logging, os, psutil
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from vidray import VidrayError
from vidray.runtime.logs import configure_logging
from vidray_pipelines.cluster import connect_to_cluster, gpus
from vidray_pipelines.cluster.workers import WorkerAllocation

connect_to_cluster()

@ray.remote(num_cpus=0)
class Replica:
    def get_visible_devices(self):
        configure_logging()
        logging.getLogger("vidray.replica").debug("replica debug message")
        return os.environ.get("CUDA_VISIBLE_DEVICES")

def start_replica(**options):
    replica = Replica.options(**options).remote()
    ray.get(replica.get_visible_devices.remote())
    return replica

def get_worker_count(*arguments, **options):
    try:
        return WorkerAllocation.from_cluster(*arguments, **options).count
    except VidrayError as error:
        return str(error)

results = {"idle": get_worker_count()}
replica_without_gpu = start_replica(num_gpus=0)
results["visible"] = ray.get(replica_without_gpu.get_visible_devices.remote())
release_timeout, gpus.RELEASE_TIMEOUT_SECONDS = gpus.RELEASE_TIMEOUT_SECONDS, 1
# These replicas leave a total of 2.35 GPUs available, but only one GPU is entirely free.
replicas = [start_replica(num_gpus=0.55) for _ in range(3)]
results |= {
    "default": get_worker_count(),
    "explicit": get_worker_count(2),
    "after_failure": get_worker_count(2, allow_fewer=True),
}
group = ray.util.placement_group([{"GPU": 1}])
group_strategy = PlacementGroupSchedulingStrategy(group)
replicas.append(start_replica(num_gpus=1, scheduling_strategy=group_strategy))
results["full"] = get_worker_count()
gpus.RELEASE_TIMEOUT_SECONDS = release_timeout
ray.util.remove_placement_group(group)
del replicas
results["released"] = get_worker_count()
processes = psutil.Process().children(recursive=True)
results["listeners"] = [
    connection.laddr.ip
    for connection in psutil.net_connections()
    if connection.status == "LISTEN" and connection.pid in {process.pid for process in processes}
]
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def driver_results():
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_", "CUDA_VISIBLE_DEVICES"))
    } | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 4}', "RAY_worker_niceness": "0", "VIDRAY_VERBOSE": "1"}
    process = subprocess.run(
        [sys.executable, "-c", DRIVER_SCRIPT], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    [json_line] = [line for line in process.stdout.splitlines() if line.startswith("{")]
    return json.loads(json_line) | {"stderr": process.stderr}


def test_allocation_uses_only_entirely_free_gpus(driver_results):
    assert (driver_results["idle"], driver_results["default"], driver_results["after_failure"]) == (
        4,
        1,
        1,
    )


def test_allocation_rejects_worker_count_above_free_gpus(driver_results):
    assert "1 of 4 GPUs are free" in driver_results["explicit"]
    assert "Replica of job 01000000 (3 GPUs)" in driver_results["explicit"]
    assert "workers=1" in driver_results["explicit"]


def test_allocation_lists_gpu_holders_when_no_gpu_is_free(driver_results):
    assert "0 of 4 GPUs are free" in driver_results["full"]
    assert "(4 GPUs)" in driver_results["full"]


def test_allocation_waits_for_gpus_of_finished_stage(driver_results):
    assert driver_results["released"] == 4


def test_actor_without_gpu_reservation_has_no_visible_device(driver_results):
    assert driver_results["visible"] == ""


def test_verbose_driver_prints_worker_debug_logs(driver_results):
    assert "DEBUG vidray.replica: replica debug message" in driver_results["stderr"]


def test_verbose_cluster_listens_only_on_loopback(driver_results):
    assert set(driver_results["listeners"]) & {"127.0.0.1", "::ffff:127.0.0.1"}
    assert set(driver_results["listeners"]) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
