"""Connecting to Ray, and running work in this process or on Ray workers."""

from vidray_pipelines.cluster.connection import (
    CORES_PER_CPU_WORKER,
    connect_to_cluster,
    count_local_cores,
    has_cluster_address,
    is_embedded_cluster,
)

__all__ = [
    "CORES_PER_CPU_WORKER",
    "connect_to_cluster",
    "count_local_cores",
    "has_cluster_address",
    "is_embedded_cluster",
]
