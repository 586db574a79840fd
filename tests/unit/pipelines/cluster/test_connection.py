"""The checks before Ray is initialized."""

import json
import os
import tomllib
from pathlib import Path
from unittest.mock import patch

import pytest
import ray
from ray._private import ray_constants
from ray._private.node import Node

from vidray.errors import VidrayError
from vidray_pipelines.cluster import connect_to_cluster, connection, is_embedded_cluster
from vidray_pipelines.cluster.ray_internals import RAY_VERSION


def test_connect_rejects_other_ray_version(monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.50.0")
    with pytest.raises(VidrayError, match=rf"needs Ray {RAY_VERSION}, but 2\.50\.0"):
        connect_to_cluster()


def test_checked_ray_version_matches_dependency_pin():
    project = tomllib.loads((Path(__file__).parents[4] / "pyproject.toml").read_text())["project"]
    assert f"ray[data,serve,train]=={RAY_VERSION}" in project["dependencies"]


def test_connect_rejects_jobs_api_address(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with pytest.raises(VidrayError, match="ray job submit -- vidray"):
        connect_to_cluster()


@pytest.mark.parametrize(
    ("verbose_value", "job_variables", "expected_value"),
    [("0", {}, None), ("1", {}, "1"), ("1", {"VIDRAY_VERBOSE": "1"}, None)],
)
def test_connect_forwards_verbosity_unless_set_in_job_environment(
    monkeypatch, verbose_value, job_variables, expected_value
):
    init_options = {}

    def refuse_connection(**options):
        init_options.update(options)
        raise ConnectionError("Connection refused.")

    job_config = json.dumps({"runtime_env": {"env_vars": job_variables}})
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", job_config)
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    monkeypatch.setenv("VIDRAY_VERBOSE", verbose_value)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", refuse_connection)
    with pytest.raises(VidrayError, match="Cannot reach the Ray cluster"):
        connect_to_cluster()
    assert init_options["log_to_driver"] == (verbose_value == "1")
    assert init_options["runtime_env"]["env_vars"].get("VIDRAY_VERBOSE") == expected_value


@pytest.mark.parametrize("verbose_value", ["0", "1"])
def test_interrupted_embedded_start_stays_on_loopback_without_dashboard(monkeypatch, verbose_value):
    start_api_server = Node.start_api_server

    def check_options_and_interrupt(**options):
        assert (options["address"], options["include_dashboard"]) == ("local", False)
        assert Node.start_api_server is not start_api_server
        assert not ray_constants.ENABLE_RAY_CLUSTER
        assert connection.LOOPBACK_ENVIRONMENT.items() <= os.environ.items()
        raise KeyboardInterrupt

    monkeypatch.setattr(connection, "_is_embedded_cluster", False)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", check_options_and_interrupt)
    with patch.dict(os.environ, VIDRAY_VERBOSE=verbose_value), pytest.raises(KeyboardInterrupt):
        connect_to_cluster()
    assert is_embedded_cluster()
