"""Selecting an `Executor`. Ray is imported only if it is selected."""

import logging
import math

from vidray_pipelines.cluster import connection
from vidray_pipelines.cluster.executor import Executor, LocalExecutor, ModelWorkload, ThreadExecutor

logger = logging.getLogger(__name__)


def select_cpu_executor(work_size: int, max_local_size: int) -> Executor:
    """Return an executor with one worker per core.

    It uses Ray if `work_size` exceeds `max_local_size`, or if Ray is already available.
    """
    if _should_run_locally(work_size, max_local_size):
        return ThreadExecutor()
    connection.connect_to_cluster()
    from vidray_pipelines.cluster.ray_tasks import RayTaskExecutor

    return RayTaskExecutor()


def select_model_executor(workload: ModelWorkload, work_size: int, max_local_size: int) -> Executor:
    """Return an executor for `workload`. Setting `workload.worker_count` always selects Ray.

    `max_local_size`, in the unit of `work_size`, is divided by the number of workers that Ray
    would run on this machine.
    """
    # Checking `_should_run_locally` first avoids importing torch in a driver that only uses Ray.
    if workload.worker_count is None and _should_run_locally(work_size, max_local_size):
        import torch

        core_count = connection.count_local_cores()
        cpu_worker_count = math.ceil(core_count / connection.CORES_PER_CPU_WORKER)
        if work_size * (torch.cuda.device_count() or cpu_worker_count) <= max_local_size:
            logger.info("%s runs in this process (work_size=%d)", workload.operation, work_size)
            return LocalExecutor(workload)
    connection.connect_to_cluster()
    from vidray_pipelines.cluster.ray_executor import RayExecutor

    return RayExecutor(workload)


def count_available_cores() -> int:
    """Return the cluster's CPU count if Ray is available, and otherwise this machine's."""
    if not connection.is_ray_available():
        return connection.count_local_cores()
    connection.connect_to_cluster()
    import ray

    return max(1, int(ray.cluster_resources().get("CPU", 1)))


def _should_run_locally(work_size: int, max_local_size: int) -> bool:
    """Return whether `work_size` is at most `max_local_size` and Ray is not yet available."""
    return work_size <= max_local_size and not connection.is_ray_available()
