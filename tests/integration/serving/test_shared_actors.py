"""The index pool and the snapshot transfer, which use Ray without Serve."""

import os
import shutil

import ray

from support.processes import wait_until
from vidray.models.export_checksums import verify_export
from vidray_pipelines.index.pool import NAMESPACE, SharedIndexPool
from vidray_serving.library import Library, UploadedVectors
from vidray_serving.snapshots import create_snapshot
from vidray_serving.snapshots.snapshot import copy_from_node, find_nodes_with_directory


def list_actor_names():
    named_actors = ray.util.list_named_actors(all_namespaces=True)
    return [actor["name"] for actor in named_actors if actor["namespace"] == NAMESPACE]


def test_idle_pool_exits_and_restarts_on_use(cluster, tmp_path):
    uploaded_vectors = UploadedVectors(Library.open(tmp_path), "key")
    index_pool = SharedIndexPool(
        "idle", None, uploaded_vectors, actor_count=1, idle_timeout_seconds=4
    )
    index_pool.sync_all_clips()
    assert "idle-0-of-1" in list_actor_names()
    wait_until(lambda: "idle-0-of-1" not in list_actor_names())
    assert index_pool.search_clips(None, 1) == []


def test_snapshot_is_copied_from_a_peer_after_its_source_changed(
    cluster, sevit_export, tmp_path, monkeypatch
):
    source_directory = shutil.copytree(sevit_export, tmp_path / "source")
    snapshot = create_snapshot(source_directory, None)
    # The single node acts as the peer, with its copy at another path.
    monkeypatch.setattr(
        "vidray_pipelines.cluster.nodes.run_on_other_nodes",
        lambda function: [("127.0.0.1", ray.get(ray.remote(num_cpus=0)(function).remote()))],
    )
    [node_id] = find_nodes_with_directory(snapshot.directory)
    peer_directory = snapshot.directory.rename(tmp_path / "peer")
    assert find_nodes_with_directory(snapshot.directory) == []
    module_name = "vidray_serving.snapshots.snapshot"
    monkeypatch.setattr(f"{module_name}.find_nodes_with_directory", lambda _: ["0" * 56, node_id])
    monkeypatch.setattr(
        f"{module_name}.copy_from_node",
        lambda node, _, *arguments: copy_from_node(node, peer_directory, *arguments),
    )
    os.truncate(source_directory / "generator" / "model.safetensors", 10)
    snapshot.fetch_files()
    assert verify_export(snapshot.directory)
