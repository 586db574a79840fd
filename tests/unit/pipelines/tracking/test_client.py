"""MLflow's artifact paths are updated after `VIDRAY_HOME` is moved or copied."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from support.mlflow_models import log_run, read_weights
from vidray_pipelines.tracking import resolve_model, start_run
from vidray_pipelines.tracking.client import create_client


@pytest.mark.parametrize("transfer_directory", [shutil.move, shutil.copytree])
def test_client_relocates_artifact_paths_after_home_directory_move(
    isolated_home, client, tmp_path, monkeypatch, transfer_directory
):
    old_run_id = log_run(tmp_path)
    external_root = tmp_path / "external/mlflow/artifacts"
    client.create_run(client.create_experiment("external", str(external_root)))
    new_home = Path(transfer_directory(isolated_home, tmp_path / "new_100% home"))
    monkeypatch.setenv("VIDRAY_HOME", str(new_home))
    new_run_id = log_run(tmp_path)
    for version, run_id in enumerate([old_run_id, new_run_id], 1):
        expected_directory = str(new_home / "mlflow/artifacts" / run_id / "artifacts/model")
        assert resolve_model(f"models:/demo/{version}") == expected_directory
        assert resolve_model(f"runs:/{run_id}/model") == expected_directory
    assert create_client().get_experiment_by_name("external").artifact_location == str(
        external_root
    )
    with closing(sqlite3.connect(new_home / "mlflow/mlflow.db")) as database:
        assert str(isolated_home) not in "".join(database.iterdump())


def test_client_relocates_empty_artifact_root_after_home_directory_move(
    isolated_home, tmp_path, monkeypatch
):
    with start_run("no artifacts", {}):
        pass
    monkeypatch.setenv("VIDRAY_HOME", str(isolated_home.rename(tmp_path / "moved")))
    log_run(tmp_path)
    assert read_weights("models:/demo/1") == "trained"
    assert not isolated_home.exists()
