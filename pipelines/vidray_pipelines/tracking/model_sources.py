"""Finding the artifact directory that a `models:/` or `runs:/` URI refers to."""

import re
from dataclasses import dataclass
from typing import Any

from vidray.errors import ModelError

MODEL_ARTIFACT = "model"
RUNS_SCHEME = "runs:/"
REGISTRY_URI_PATTERN = re.compile(r"models:/(m-\w+|[^/?#]+(@[^/?#]+|/[A-Za-z0-9]+))/?")
"""A logged model's id, or a name with an alias, a version or a stage. MLflow's parser would
ignore a host or a query."""


@dataclass(frozen=True)
class ModelSource:
    pinned_uri: str
    """The `models:/` or `runs:/` URI, with a version number in place of an alias or `latest`."""
    artifact_uri: str
    """A local path, or a URI from which MLflow downloads."""
    run_id: str | None
    """The id of the source run, or None if the version was registered without a run."""


def find_model_source(client: Any, uri: str) -> ModelSource:
    """Look up `uri` in MLflow's metadata, without accessing the artifacts."""
    from mlflow.store.artifact.utils.models import get_model_name_and_version

    if uri.startswith(RUNS_SCHEME):
        return _find_run_artifact(client, uri)
    if not REGISTRY_URI_PATTERN.fullmatch(uri):
        raise ModelError(f"{uri} is not of the form models:/NAME/VERSION or models:/NAME@ALIAS.")
    model_name, *version_numbers = get_model_name_and_version(client, uri.rstrip("/"))
    if not version_numbers:
        logged_model = client.get_logged_model(model_name)
        return ModelSource(uri, logged_model.artifact_location, logged_model.source_run_id or None)
    return find_version_source(client, client.get_model_version(model_name, *version_numbers))


def find_version_source(client: Any, version: Any) -> ModelSource:
    artifact_uri = client.get_model_version_download_uri(version.name, version.version)
    if artifact_uri.startswith(RUNS_SCHEME):
        artifact_uri = _find_run_artifact(client, artifact_uri).artifact_uri
    pinned_uri = f"models:/{version.name}/{version.version}"
    return ModelSource(pinned_uri, artifact_uri.rstrip("/"), version.run_id or None)


def _find_run_artifact(client: Any, uri: str) -> ModelSource:
    run_id, _, artifact_path = uri.removeprefix(RUNS_SCHEME).rstrip("/").partition("/")
    if not run_id or {"", ".", ".."} & set(artifact_path.split("/")):
        raise ModelError(
            f"{uri} does not name a directory within a run. "
            f"Write {RUNS_SCHEME}RUN_ID/{MODEL_ARTIFACT} for the model that a run trained."
        )
    artifact_root = client.get_run(run_id).info.artifact_uri.rstrip("/")
    return ModelSource(uri, f"{artifact_root}/{artifact_path}", run_id)
