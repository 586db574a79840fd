"""Creating, logging to and searching MLflow runs."""

import io
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from vidray.errors import VidrayError
from vidray.runtime.dotted_keys import flatten_settings
from vidray.storage.locations import redact_credentials
from vidray_pipelines.tracking import pyfunc, registry
from vidray_pipelines.tracking.client import (
    TrackingError,
    create_client,
    get_artifact_root,
    has_tracking_server,
    translate_mlflow_errors,
)
from vidray_pipelines.tracking.lineage import compute_version_tags
from vidray_pipelines.tracking.model_sources import MODEL_ARTIFACT

DEFAULT_EXPERIMENT = "vidray"
KEY_TAG = "vidray.key"
POINTS_PER_REQUEST = 1000

logger = logging.getLogger(__name__)


class MetricPoint(NamedTuple):
    name: str
    value: float
    timestamp_ms: int
    step: int


def create_metric_points(metrics: Mapping[str, float], step: int = 0) -> list[MetricPoint]:
    timestamp_ms = int(time.time() * 1000)
    return [MetricPoint(name, value, timestamp_ms, step) for name, value in metrics.items()]


class Run:
    """An active MLflow run. Each method raises a `TrackingError` if MLflow fails."""

    def __init__(self, client: Any, run_id: str) -> None:
        self.client = client
        self.id = run_id

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        self.log_points(create_metric_points(metrics, step))

    def log_points(self, points: Sequence[MetricPoint]) -> None:
        from mlflow.entities import Metric

        metrics = [Metric(*point) for point in points]
        with translate_mlflow_errors("log metrics"):
            for offset in range(0, len(metrics), POINTS_PER_REQUEST):
                self.client.log_batch(self.id, metrics[offset : offset + POINTS_PER_REQUEST])

    def log_file(self, path: Path) -> None:
        with translate_mlflow_errors(f"log {path.name}"):
            self.client.log_artifact(self.id, str(path))

    def log_text(self, text: str, artifact_path: str) -> None:
        with translate_mlflow_errors(f"log {artifact_path}"):
            self.client.log_text(self.id, redact_credentials(text), artifact_path)

    def log_image(self, png: bytes, artifact_path: str) -> None:
        from PIL import Image

        with translate_mlflow_errors(f"log {artifact_path}"):
            self.client.log_image(self.id, Image.open(io.BytesIO(png)), artifact_path)

    def log_rows(self, rows: Sequence[Mapping[str, Any]], artifact_path: str) -> None:
        """Append `rows` to the table `artifact_path`. A cell may be a PIL image."""
        columns = {key: [row[key] for row in rows] for key in rows[0]}
        with translate_mlflow_errors(f"log {artifact_path}"):
            self.client.log_table(self.id, columns, artifact_path)

    def log_model(self, export_directory: Path, name: str, alias: str | None) -> str:
        """Upload `export_directory`, register it under `name`, and return its `models:/` URI."""
        with translate_mlflow_errors(f"register the model {name!r}"):
            self.client.log_artifacts(self.id, str(export_directory), MODEL_ARTIFACT)
            self.log_text(pyfunc.build_mlmodel_yaml(self.id), f"{MODEL_ARTIFACT}/MLmodel")
            model_uri = registry.register_model(self.client, self.id, name, compute_version_tags())
        logger.info("Registered the model of run %s as %s", self.id, model_uri)
        if alias:
            registry.set_alias(model_uri, alias)
        return model_uri

    def set_tag(self, key: str, value: str) -> None:
        with translate_mlflow_errors(f"set the tag {key}"):
            self.client.set_tag(self.id, key, redact_credentials(value))

    def check_connection(self) -> None:
        with translate_mlflow_errors(f"read the run {self.id}"):
            self.client.get_run(self.id)

    def set_terminated(self, status: str) -> None:
        with translate_mlflow_errors(f"set the run's status to {status}"):
            self.client.set_terminated(self.id, status)


@contextmanager
def start_run(
    name: str,
    settings: Mapping[str, Any],
    tags: Mapping[str, str] | None = None,
    resumed_run_id: str | None = None,
) -> Iterator[Run]:
    """Start a run, or continue `resumed_run_id` if it exists, and set its status on exit."""
    with translate_mlflow_errors("start a run"):
        client = create_client()
        if resumed_run_id and _search_runs(client, f"attributes.run_id = '{resumed_run_id}'"):
            client.update_run(resumed_run_id, "RUNNING")
            run = Run(client, resumed_run_id)
        else:
            run = _create_run(client, name, settings, {**compute_version_tags(), **(tags or {})})
    logger.info("Logging %s to the MLflow run %s", name, run.id)
    try:
        yield run
    except BaseException as error:
        with suppress(TrackingError):
            run.set_terminated("FAILED" if isinstance(error, Exception) else "KILLED")
        raise
    run.set_terminated("FINISHED")


def list_finished_runs(field: str, value: str) -> list[Any]:
    """Return up to 1,000 finished runs whose search `field` equals `value`, newest first."""
    with translate_mlflow_errors("list runs"):
        return _search_runs(
            create_client(), f"{field} = '{value}' and attributes.status = 'FINISHED'"
        )


def _create_run(
    client: Any, run_name: str, settings: Mapping[str, Any], tags: Mapping[str, str]
) -> Run:
    from mlflow.entities import Param

    tags = {key: redact_credentials(value) for key, value in tags.items()}
    run_info = client.create_run(
        _get_or_create_experiment(client), run_name=run_name, tags=tags
    ).info
    artifact_directory = Path(run_info.artifact_uri)
    if not has_tracking_server() and artifact_directory.is_relative_to(get_artifact_root()):
        # `create_client` detects a moved `VIDRAY_HOME` by its run directories.
        artifact_directory.mkdir(parents=True, exist_ok=True)
    setting_items = flatten_settings(settings).items()
    parameters = [
        Param(key, redact_credentials(str(value))) for key, value in setting_items if value != {}
    ]
    client.log_batch(run_info.run_id, params=parameters)
    return Run(client, run_info.run_id)


def _search_runs(client: Any, filter_string: str) -> list[Any]:
    return list(client.search_runs([_get_or_create_experiment(client)], filter_string))


def _get_or_create_experiment(client: Any) -> str:
    """Return the id of `MLFLOW_EXPERIMENT_NAME` or `DEFAULT_EXPERIMENT`, creating it if needed."""
    experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT
    if experiment := client.get_experiment_by_name(experiment_name):
        if experiment.lifecycle_stage == "deleted":
            raise VidrayError(
                f"The MLflow experiment {experiment_name!r} was deleted. "
                "Restore it, or set MLFLOW_EXPERIMENT_NAME to another name."
            )
        return experiment.experiment_id
    # Without a server, MLflow's default artifact location is the working directory.
    artifact_location = None if has_tracking_server() else str(get_artifact_root())
    return client.create_experiment(experiment_name, artifact_location)
