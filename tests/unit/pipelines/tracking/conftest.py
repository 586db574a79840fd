"""Fixtures that give a test its own `VIDRAY_HOME` and MLflow database."""

import shutil

import pytest
from mlflow import MlflowClient

from vidray_pipelines.tracking import get_tracking_uri


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """An empty MLflow database that tests copy, since creating its tables takes seconds."""
    path = tmp_path_factory.mktemp("database") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def isolated_home(empty_database, tmp_path, monkeypatch):
    (tmp_path / "home/mlflow").mkdir(parents=True)
    shutil.copy(empty_database, tmp_path / "home/mlflow")
    monkeypatch.setenv("VIDRAY_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def client(isolated_home):
    return MlflowClient(get_tracking_uri())
