"""Counting the GPUs that other jobs have reserved."""

import time
from collections import defaultdict

from vidray_pipelines.cluster.nodes import list_live_nodes
from vidray_pipelines.cluster.ray_internals import get_available_gpus_by_node, list_gpu_reservations

RELEASE_TIMEOUT_SECONDS = 10.0
POLL_INTERVAL_SECONDS = 0.25


def count_reserved_gpus() -> int:
    """Return how many GPUs of the live nodes are reserved, wholly or in part."""
    available_gpus = get_available_gpus_by_node()
    reserved_indices = defaultdict(set)
    for reservation in list_gpu_reservations():
        reserved_indices[reservation.node_id].add(reservation.gpu_index)
    reserved_count = 0
    for node in list_live_nodes():
        node_id, gpu_count = node["NodeID"], int(node["Resources"].get("GPU", 0))
        unavailable_count = gpu_count - int(available_gpus.get(node_id, gpu_count))
        # `unavailable_count` includes tasks and placement groups, but can miss fractional GPUs.
        reserved_count += max(unavailable_count, len(reserved_indices[node_id]))
    return reserved_count


def wait_for_gpu_release(max_reserved_count: int) -> int:
    """Return `count_reserved_gpus()` once it is at most `max_reserved_count`.

    Ray frees the GPUs of a finished stage asynchronously, so the next stage must wait for them.
    After `RELEASE_TIMEOUT_SECONDS`, the current count is returned even if it is higher.
    """
    deadline = time.monotonic() + RELEASE_TIMEOUT_SECONDS
    while (gpu_count := count_reserved_gpus()) > max_reserved_count and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_SECONDS)
    return gpu_count


def describe_gpu_holders() -> str:
    """List the actors that reserve GPUs, such as `RayTrainWorker of job 02000000 (4 GPUs)`."""
    gpus_by_holder = defaultdict(set)
    for node_id, gpu_index, actor_class, job_id in list_gpu_reservations():
        gpus_by_holder[f"{actor_class} of job {job_id}"].add((node_id, gpu_index))
    holders = [
        f"{holder} ({len(gpus)} GPU{'s' * (len(gpus) > 1)})"
        for holder, gpus in sorted(gpus_by_holder.items())
    ]
    return ", ".join(holders) or "tasks or placement groups of other jobs"
