"""An MLflow URI resolves to the model that it refers to, or raises `ModelError`."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlflow import MlflowClient

from support.mlflow_models import log_run, read_weights, register_source, write_export
from vidray.errors import ModelError
from vidray_pipelines.tracking import resolve_model, start_run
from vidray_pipelines.tracking.lineage import build_parent_tags
from vidray_pipelines.tracking.registry import find_registered_uri


@pytest.fixture(params=["local", "downloaded"])
def run_id(request, client, tmp_path):
    if request.param == "downloaded":
        client.create_experiment("vidray", (tmp_path / "remote").as_uri())
    return log_run(tmp_path)


def test_uri_resolves_to_named_artifact(client, run_id):
    artifact_root = client.get_run(run_id).info.artifact_uri
    other_artifact_uris = [
        f"runs:/{run_id}/other",
        f"runs:/{run_id}/other/",
        register_source(client, f"{artifact_root}/other", run_id),
        register_source(client, f"runs:/{run_id}/other", run_id),
    ]
    other_artifact_uris.append(register_source(client, other_artifact_uris[-1]))
    model_uris = [f"runs:/{run_id}/model", "models:/demo@champion", "models:/demo/latest"]
    assert set(map(read_weights, other_artifact_uris)) == {"other"}
    assert set(map(read_weights, model_uris)) == {"trained"}
    assert len(set(map(resolve_model, other_artifact_uris + model_uris))) == 2


def test_resolve_model_includes_invalid_uri_in_error(client, run_id):
    client.create_registered_model("empty")
    run_uris = [f"runs:/{run_id}{path}" for path in ("", "/absent", "/..", "/model/MLmodel")]
    model_uris = [
        f"models:/demo{suffix}" for suffix in ("", "/2", "/²", "@", "@champion/other", "/1/other")
    ]
    malformed_uris = [
        "runs:/",
        "models:/",
        "models:/empty/latest",
        "models://host/demo/1",
        "models://[",
    ]
    for uri in [*run_uris, *model_uris, *malformed_uris]:
        with pytest.raises(ModelError) as error_info:
            resolve_model(uri)
        assert uri in str(error_info.value)


def test_arbitrary_uri_resolves_to_directory_or_raises_model_error(isolated_home, tmp_path):
    run_id = log_run(tmp_path)
    uri_fragments = [run_id, "demo", "model", "1", "9" * 30, "latest", "..", "²", "\0", *"/@?#[% '"]

    @settings(max_examples=150)
    @given(
        st.sampled_from(["models:/", "runs:/"]),
        st.lists(st.sampled_from(uri_fragments), max_size=4),
    )
    def check_uri(scheme, uri_parts):
        try:
            weights = read_weights(scheme + "".join(uri_parts))
        except ModelError:
            return
        assert weights == "trained"

    check_uri()


def test_resolve_model_returns_registered_source_directory(client, tmp_path):
    directory = write_export(tmp_path / "export", "exported")
    uri = register_source(client, directory)
    assert resolve_model(uri) == str(directory)
    latest_uri = f"{uri.rpartition('/')[0]}/latest"
    expected_tags = {"vidray.parent.model": latest_uri, "vidray.parent.model.uri": uri}
    assert build_parent_tags({"model": latest_uri}) == expected_tags
    shutil.rmtree(directory)
    with pytest.raises(ModelError, match=f"{directory}, which is not a local directory"):
        resolve_model(uri)


def test_resolve_model_rejects_relative_source_path(client, tmp_path, monkeypatch):
    monkeypatch.chdir(write_export(tmp_path / "export", "exported").parent)
    with pytest.raises(ModelError, match="relative path export"):
        resolve_model(register_source(client, "export"))


def test_logged_model_id_resolves_to_its_artifacts(client, tmp_path):
    experiment_id = client.create_experiment("logged", str(tmp_path / "artifacts"))
    model_id = client.create_logged_model(experiment_id).model_id
    client.log_model_artifacts(model_id, str(write_export(tmp_path / "export", "logged")))
    assert read_weights(f"models:/{model_id}") == "logged"


def test_registration_ignores_versions_of_other_artifacts_and_names(client, tmp_path):
    with start_run("demo", {}) as run:
        register_source(client, f"runs:/{run.id}/other", run.id)
        register_source(client, f"runs:/{run.id}", run.id)
        assert find_registered_uri(run.id) is None
        register_source(client, f"runs:/{run.id}/model", run.id)
        export_directory = write_export(tmp_path / "export", "trained")
        uris = [run.log_model(export_directory, "demo", None) for _ in range(2)]
    assert uris == ["models:/demo/1"] * 2


def test_client_uses_registry_uri_environment_variable(
    client, empty_database, tmp_path, monkeypatch
):
    client.create_registered_model("demo")
    client.create_model_version("demo", str(write_export(tmp_path / "decoy", "decoy")))
    registry_uri = f"sqlite:///{shutil.copy(empty_database, tmp_path / 'registry.db')}"
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry_uri)
    with pytest.raises(ModelError, match=f"MLFLOW_REGISTRY_URI={registry_uri}"):
        resolve_model("models:/demo/1")
    run_id = log_run(tmp_path)
    assert MlflowClient(registry_uri).get_model_version("demo", "1").run_id == run_id
    assert read_weights("models:/demo/1") == "trained"
