"""Registering models, and resolving MLflow model URIs to local directories."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from vidray.errors import ModelError
from vidray.models.export import MLFLOW_SCHEMES
from vidray_pipelines.tracking.client import create_client, translate_mlflow_errors
from vidray_pipelines.tracking.model_copies import RemoteModel
from vidray_pipelines.tracking.model_sources import (
    MODEL_ARTIFACT,
    RUNS_SCHEME,
    find_model_source,
    find_version_source,
)


def resolve_model(model: str | Path | None) -> str | None:
    """Resolve `models:/name@alias`, `models:/name/3` or `runs:/id/model` to a local directory.

    Any other `model` is returned unchanged.
    """
    if model is None or not str(model).startswith(MLFLOW_SCHEMES):
        return None if model is None else str(model)
    with translate_mlflow_errors(f"resolve {model}", ModelError):
        client = create_client()
        model_source = find_model_source(client, str(model))
    if urlsplit(model_source.artifact_uri).scheme:
        return str(RemoteModel(model_source, client.tracking_uri).ensure_copy())
    directory = Path(model_source.artifact_uri)
    if not directory.is_absolute():
        raise ModelError(
            f"{model} is registered with the relative path {directory}, which depends on the "
            "working directory. Register it with an absolute path."
        )
    if not directory.is_dir():
        raise ModelError(f"{model} refers to {directory}, which is not a local directory.")
    return str(directory)


def register_model(client: Any, run_id: str, name: str, tags: Mapping[str, str]) -> str:
    """Register `run_id`'s model as a version of `name`, idempotently. Return its `models:/` URI."""
    from mlflow.exceptions import MlflowException

    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    if registered_uri := find_registered_uri(run_id, name):
        return registered_uri
    # `mlflow.register_model` rejects artifacts that were not logged as a model.
    artifact_uri = _get_model_artifact_uri(client, run_id)
    version = client.create_model_version(name, artifact_uri, run_id, dict(tags))
    return f"models:/{version.name}/{version.version}"


def find_registered_uri(run_id: str, name: str | None = None) -> str | None:
    """Return the `models:/` URI of the first version of `run_id`'s model, if it is registered.

    Versions of the run's other artifacts are ignored, as are names other than `name`.
    """
    with translate_mlflow_errors("list model versions"):
        client = create_client()
        artifact_uri = _get_model_artifact_uri(client, run_id)
        versions = client.search_model_versions(f"run_id = '{run_id}'")
        for version in sorted(versions, key=lambda version: version.creation_timestamp):
            # A version with an invalid source is not the run's model.
            with suppress(ModelError):
                model_source = find_version_source(client, version)
                if model_source.artifact_uri == artifact_uri and name in (None, version.name):
                    return model_source.pinned_uri
    return None


def set_alias(model_uri: str, alias: str) -> None:
    """Point `alias` at `model_uri`, which has the form `models:/NAME/VERSION`."""
    _, model_name, version = model_uri.split("/")
    with translate_mlflow_errors(f"set alias={alias!r} on {model_uri}"):
        create_client().set_registered_model_alias(model_name, alias, version)


def _get_model_artifact_uri(client: Any, run_id: str) -> str:
    return find_model_source(client, f"{RUNS_SCHEME}{run_id}/{MODEL_ARTIFACT}").artifact_uri
