"""Creating MLflow clients, translating their errors, and maintaining the local database."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from vidray.errors import VidrayError
from vidray.runtime.home import get_home_directory
from vidray.storage.locations import redact_credentials

ARTIFACT_SUBDIRECTORY = "mlflow/artifacts"
PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


class TrackingError(VidrayError):
    """MLflow is unreachable, or rejected a request."""


def get_tracking_uri() -> str:
    """Return `MLFLOW_TRACKING_URI`, or the URI of a SQLite database under `VIDRAY_HOME`."""
    return (
        os.environ.get("MLFLOW_TRACKING_URI")
        or f"sqlite:///{get_home_directory('mlflow') / 'mlflow.db'}"
    )


def get_registry_uri() -> str:
    """Return `MLFLOW_REGISTRY_URI`, or the tracking URI if it is not set."""
    return os.environ.get("MLFLOW_REGISTRY_URI") or get_tracking_uri()


def get_artifact_root() -> Path:
    """Return the directory of the runs' artifacts, for tracking without a server."""
    return get_home_directory(ARTIFACT_SUBDIRECTORY)


def has_tracking_server() -> bool:
    """Return whether the tracking URI is a server, which then selects the artifact location."""
    return get_tracking_uri().startswith(("http", "databricks"))


def create_client(uri: str | None = None, registry_uri: str | None = None) -> Any:
    """Create an `MlflowClient` for `uri` and `registry_uri`.

    They default to `get_tracking_uri()` and `get_registry_uri()`.
    """
    from mlflow import MlflowClient

    for logger_name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    uri = uri or get_tracking_uri()
    client = MlflowClient(uri, registry_uri or get_registry_uri())
    if uri.startswith("sqlite:///"):
        _relocate_artifacts(Path(uri.removeprefix("sqlite:///").partition("?")[0]))
    return client


@contextmanager
def translate_mlflow_errors(
    action: str, error_type: type[VidrayError] = TrackingError
) -> Iterator[None]:
    """Re-raise MLflow's errors as `error_type`, with the message "Failed to `action`"."""
    from mlflow.exceptions import MlflowException

    try:
        yield
    except (MlflowException, OSError, sqlite3.Error) as error:
        location = f"MLflow at {get_tracking_uri()}"
        if get_registry_uri() != get_tracking_uri():
            location += f", MLFLOW_REGISTRY_URI={get_registry_uri()}"
        raise error_type(redact_credentials(f"Failed to {action} ({location}): {error}")) from error


def _relocate_artifacts(database_path: Path) -> None:
    """Update the artifact paths in the database at `database_path` after `VIDRAY_HOME` has moved.

    A recorded artifact root has moved if `get_artifact_root()` contains the directory of one of its
    runs. It is replaced even if it still exists, so a copied `VIDRAY_HOME` never uses the source's
    files.
    """
    artifact_root = get_artifact_root()
    with closing(sqlite3.connect(database_path)) as database, database:
        run_rows = database.execute(
            "SELECT artifact_location, run_uuid FROM experiments JOIN runs USING (experiment_id) "
            "WHERE artifact_location LIKE ? AND artifact_location != ?",
            (f"/%{ARTIFACT_SUBDIRECTORY}", str(artifact_root)),
        ).fetchall()
        for old_root in {
            location for location, run_id in run_rows if (artifact_root / run_id).is_dir()
        }:
            for table, column in PATH_COLUMNS:
                database.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                    {"old": old_root, "new": str(artifact_root)},
                )
