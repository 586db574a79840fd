"""Allocating workers on clusters that are described by their node groups."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vidray.errors import VidrayError
from vidray_pipelines.cluster.nodes import NodeGroup
from vidray_pipelines.cluster.workers import WorkerAllocation

HEAD_NODE = NodeGroup(cpus=0, gpus=0)
AUTOSCALER_GROUPS = [HEAD_NODE, NodeGroup(16, 0, node_count=10), NodeGroup(24, 8, node_count=4)]


def test_allocation_defaults_to_one_gpu_node_when_none_is_live():
    assert WorkerAllocation.from_node_groups([HEAD_NODE], AUTOSCALER_GROUPS) == WorkerAllocation(
        8, thread_count=3, cpus=1, gpus=1
    )


def test_allocation_defaults_to_all_live_gpus():
    live_groups = [HEAD_NODE, NodeGroup(24, 8), NodeGroup(24, 8)]
    assert WorkerAllocation.from_node_groups(live_groups, AUTOSCALER_GROUPS).count == 16


def test_allocation_accepts_count_up_to_autoscaler_maximum():
    assert WorkerAllocation.from_node_groups([HEAD_NODE], AUTOSCALER_GROUPS, 32).count == 32


def test_allocation_rejects_count_above_capacity_unless_fewer_are_allowed():
    with pytest.raises(VidrayError, match=r"at most 32 GPUs.*Ask for 32 or fewer"):
        WorkerAllocation.from_node_groups([HEAD_NODE], AUTOSCALER_GROUPS, 33, max_count=4)
    assert (
        WorkerAllocation.from_node_groups(
            [HEAD_NODE], AUTOSCALER_GROUPS, 33, allow_fewer=True
        ).count
        == 32
    )


def test_allocation_rejects_cluster_without_cpus():
    with pytest.raises(VidrayError, match="Add a worker node"):
        WorkerAllocation.from_node_groups([HEAD_NODE], [HEAD_NODE])


@given(
    st.lists(st.sampled_from([1, 2, 4, 16, 40]), min_size=1, max_size=9),
    st.none() | st.integers(1, 60),
)
def test_allocation_fits_nodes_and_leaves_cpus_for_loaders(core_counts, worker_count):
    node_groups = [HEAD_NODE, *(NodeGroup(core_count, 0) for core_count in core_counts)]
    allocation = WorkerAllocation.from_node_groups(
        node_groups, node_groups, worker_count, allow_fewer=True
    )
    assert sum(core_count // allocation.cpus for core_count in core_counts) >= allocation.count
    if allocation.thread_count > 1:
        assert (
            sum(core_count // allocation.thread_count for core_count in core_counts)
            >= allocation.count
        )
    assert allocation.count * allocation.cpus <= sum(core_counts) / 2 + 1e-9
