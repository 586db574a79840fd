"""The number of model workers, and the resources that each reserves."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vidray.errors import VidrayError
from vidray.runtime.garbage_collection import raise_gc_threshold
from vidray.runtime.logs import configure_logging
from vidray.runtime.settings import find_absolute_paths
from vidray_pipelines.cluster.connection import CORES_PER_CPU_WORKER
from vidray_pipelines.cluster.gpus import describe_gpu_holders, wait_for_gpu_release
from vidray_pipelines.cluster.nodes import (
    NodeGroup,
    list_live_node_groups,
    list_scalable_node_groups,
)
from vidray_pipelines.cluster.paths import require_readable_model
from vidray_pipelines.tracking import ModelCopies

logger = logging.getLogger(__name__)

THREADS_PER_GPU_WORKER = 4
MAX_WORKERS_PER_CORE = 4


@dataclass(frozen=True)
class WorkerAllocation:
    """`count` workers. Each runs `thread_count` threads, and reserves `cpus` and `gpus`."""

    count: int
    thread_count: int
    cpus: float
    gpus: int
    model_copies: ModelCopies | None = None

    @classmethod
    def from_cluster(
        cls, count: int | None = None, max_count: int | None = None, *, allow_fewer: bool = False
    ) -> "WorkerAllocation":
        """Allocate `count` workers with `from_node_groups`, on GPUs that no other job reserves."""
        live_groups, scalable_groups = list_live_node_groups(), list_scalable_node_groups()
        allocation = cls.from_node_groups(
            live_groups, scalable_groups, count, max_count, allow_fewer=allow_fewer
        )
        logger.info("Requesting %s", allocation)
        if not allocation.gpus:
            return allocation
        # `capacity` includes the GPUs of nodes that an autoscaler can still start.
        capacity = int(sum(gpus * node_count for cpus, gpus, node_count in scalable_groups if cpus))
        free_count = capacity - wait_for_gpu_release(capacity - allocation.count)
        if free_count >= allocation.count:
            return allocation
        gpu_usage = f"{free_count} of {capacity} GPUs are free. In use: {describe_gpu_holders()}."
        if free_count < 1 or (count and not allow_fewer):
            count_hint = f"request workers={free_count}, " if free_count > 0 else ""
            raise VidrayError(
                f"The job needs {allocation.count if count else 1} GPUs, but {gpu_usage} "
                f"Stop those jobs, {count_hint}or add GPUs."
            )
        logger.warning("Using %d workers, since %s", free_count, gpu_usage)
        return replace(allocation, count=free_count)

    @classmethod
    def from_node_groups(
        cls,
        live_groups: Sequence[NodeGroup],
        scalable_groups: Sequence[NodeGroup],
        count: int | None = None,
        max_count: int | None = None,
        *,
        allow_fewer: bool = False,
    ) -> "WorkerAllocation":
        """Allocate `count` workers, but at most `max_count`.

        The default is one per GPU of `live_groups` or, without GPUs, one per
        `CORES_PER_CPU_WORKER` cores. A `count` above the capacity of `scalable_groups` raises,
        unless `allow_fewer` is set.
        """
        if count is not None and count < 1:
            raise VidrayError(f"workers must be at least 1, not {count}.")
        has_gpus = any(group.gpus for group in scalable_groups)
        live_groups, scalable_groups = (
            [group for group in groups if group.cpus and (group.gpus or not has_gpus)]
            for groups in (live_groups, scalable_groups)
        )
        capacity = _compute_capacity(scalable_groups, None if allow_fewer else count, has_gpus)
        # If no suitable node is live, the autoscaler will start one.
        live_groups = live_groups or [scalable_groups[0]._replace(node_count=1)]
        default_count = sum(
            int(node.gpus) or math.ceil(node.cpus / CORES_PER_CPU_WORKER) for node in live_groups
        )
        count = max(1, min(count or default_count, capacity, max_count or capacity))
        if has_gpus:
            core_count = min(
                THREADS_PER_GPU_WORKER, *(node.cpus / node.gpus for node in live_groups)
            )
        else:
            groups = live_groups if count <= default_count else scalable_groups
            core_count = _compute_cores_per_worker(groups, count)
        # Reserve only half of `core_count`, or the workers' loader tasks can never be scheduled.
        return cls(
            count,
            max(1, int(core_count)),
            math.floor(core_count / 2) or core_count / 2,
            int(has_gpus),
        )

    def attach_models(self, model_settings: object) -> "WorkerAllocation":
        """Return a copy whose workers can read all weights that `model_settings` refers to."""
        model_copies = ModelCopies.from_settings(model_settings)
        for path in set(find_absolute_paths(model_settings)):
            if not model_copies.contains_path(path):
                require_readable_model(path)
        return replace(self, model_copies=model_copies)

    def prepare_process(self) -> None:
        """Configure the calling worker and download `model_copies`. Call before loading a model."""
        configure_logging()
        raise_gc_threshold()
        if not self.gpus:
            # On Apple Silicon, DeepSpeed would select `mps` while the model stays on the CPU.
            os.environ["DS_ACCELERATOR"] = "cpu"
        import torch

        # Ray sizes thread pools by the reserved `cpus`, which are only half of the worker's cores.
        torch.set_num_threads(self.thread_count)
        if self.model_copies:
            self.model_copies.download_missing_copies()


def _compute_cores_per_worker(groups: Sequence[NodeGroup], worker_count: int) -> float:
    total_cores = sum(group.cpus * group.node_count for group in groups)
    core_count = min(max(group.cpus for group in groups), total_cores / worker_count)
    # A worker cannot span nodes, so lower `core_count` until `worker_count` workers fit.
    while (
        core_count > 1
        and sum(cpus // core_count * node_count for cpus, _, node_count in groups) < worker_count
    ):
        core_count = math.ceil(core_count) - 1
    return core_count


def _compute_capacity(
    groups: Sequence[NodeGroup], required_count: int | None, has_gpus: bool
) -> int:
    """Return the maximum number of workers on `groups`. Raise if it is below `required_count`."""
    if not groups:
        raise VidrayError("No node of the cluster has CPUs for workers. Add a worker node.")
    device_count = int(
        sum((gpus if has_gpus else cpus) * node_count for cpus, gpus, node_count in groups)
    )
    capacity = device_count if has_gpus else max(1, device_count) * MAX_WORKERS_PER_CORE
    if required_count and required_count > capacity:
        raise VidrayError(
            f"The cluster has at most {device_count} {'GPUs' if has_gpus else 'CPUs'}, too few for "
            f"workers={required_count}. Ask for {capacity} or fewer, or add nodes."
        )
    return capacity
