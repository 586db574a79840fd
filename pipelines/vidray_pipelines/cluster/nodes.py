"""A cluster's live nodes, and the nodes that its autoscaler can start."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vidray_pipelines.cluster.ray_internals import list_autoscaler_groups

Result = TypeVar("Result")


class NodeGroup(NamedTuple):
    """`node_count` identical nodes, each with `cpus` CPUs and `gpus` GPUs."""

    cpus: float
    gpus: float
    node_count: int = 1


def list_live_node_groups() -> list[NodeGroup]:
    """Return one group per live node."""
    return [_create_node_group(node["Resources"], 1) for node in list_live_nodes()]


def list_scalable_node_groups() -> list[NodeGroup]:
    """Return the autoscaler's groups at their maximum size or, without one, the live nodes."""
    groups = [_create_node_group(resources, count) for resources, count in list_autoscaler_groups()]
    return [group for group in groups if group.node_count] or list_live_node_groups()


def has_multiple_nodes() -> bool:
    """Return whether the cluster has, or can scale to, more than one node."""
    max_node_count = sum(group.node_count for group in list_scalable_node_groups())
    return len(list_live_nodes()) > 1 or max_node_count > 1


def list_live_nodes() -> list[dict[str, Any]]:
    """Return the entries of `ray.nodes()` that are alive."""
    return [node for node in ray.nodes() if node["Alive"]]


def create_node_affinity(node_id: str | None = None) -> NodeAffinitySchedulingStrategy:
    """Return a scheduling strategy that requires the node `node_id`, by default the caller's."""
    node_id = node_id or ray.get_runtime_context().get_node_id()
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def run_on_other_nodes(function: Callable[[], Result]) -> list[tuple[str, Result]]:
    """Run `function` on every other node, and return (address, result) pairs.

    For an unresponsive node, this blocks until Ray marks it as dead, and omits it.
    """
    ray_task = ray.remote(num_cpus=0, max_retries=0)(lambda: function())
    remote_calls = [
        (node, ray_task.options(scheduling_strategy=create_node_affinity(node["NodeID"])).remote())
        for node in list_live_nodes()
        if node["NodeID"] != ray.get_runtime_context().get_node_id()
    ]
    results = []
    for node, result_ref in remote_calls:
        with suppress(RayError):
            results.append((node["NodeManagerAddress"], ray.get(result_ref)))
    return results


def _create_node_group(node_resources: dict[str, int], node_count: int) -> NodeGroup:
    return NodeGroup(node_resources.get("CPU", 0), node_resources.get("GPU", 0), node_count)
