"""Building the application for clusters whose nodes share no directory."""

import pytest

from vidray.errors import VidrayError
from vidray_serving import ServeSettings, application


def simulate_cluster(monkeypatch, node_cpu_counts):
    def reject_directory(location, label, error_hint):
        raise VidrayError(f"{label} is not shared. {error_hint}")

    resources = [{"CPU": cpu_count} if cpu_count else {} for cpu_count in node_cpu_counts]
    nodes = [{"Alive": True, "Resources": node_resources} for node_resources in resources]
    total_resources = {"CPU": sum(node_cpu_counts)} if any(node_cpu_counts) else {}
    monkeypatch.setattr("ray.nodes", lambda: nodes)
    monkeypatch.setattr("ray.cluster_resources", lambda: total_resources)
    monkeypatch.setattr("vidray_pipelines.cluster.paths.require_shared_directory", reject_directory)
    monkeypatch.setattr("vidray_pipelines.cluster.paths.require_readable_path", lambda *_: None)


def test_build_rejects_unshared_library(monkeypatch, tmp_path):
    simulate_cluster(monkeypatch, (0, 2, 2))
    with pytest.raises(VidrayError, match=r"library is not shared.*uploads: false"):
        application.build(ServeSettings(library=str(tmp_path)))


@pytest.mark.parametrize("node_cpu_counts", [(0, 2, 2), (0,)])
def test_build_reserves_positive_cpus_within_worker_capacity(monkeypatch, node_cpu_counts):
    simulate_cluster(monkeypatch, node_cpu_counts)
    settings = ServeSettings(store="s3://corpus/store", uploads=False)
    api_deployment = application.build(settings)._bound_deployment
    stages = [stage._bound_deployment for stage in api_deployment.init_args[2:]]
    assert [stage.name for stage in stages] == ["Retriever", "Generator"]
    reserved_cpus = [stage.ray_actor_options["num_cpus"] for stage in stages]
    # Each stage has up to two replicas, and twice as many during an update.
    assert min(reserved_cpus) > 0 and 4 * sum(reserved_cpus) <= 4


def test_settings_without_uploads_require_store():
    with pytest.raises(VidrayError, match="Set `store`"):
        ServeSettings().with_overrides(uploads=False)
