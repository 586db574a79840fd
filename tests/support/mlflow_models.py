"""Minimal exports in MLflow, whose weights are a short text."""

from pathlib import Path
from uuid import uuid4

from vidray.models.export_checksums import write_description
from vidray.models.sevit.config import SevitConfig
from vidray.schema import FrameSettings
from vidray_pipelines.tracking import resolve_model, start_run

WEIGHTS_PATH = "generator/weights.bin"


def write_export(directory, weights):
    """Write an export with checksums, whose only model file holds the text `weights`."""
    (directory / WEIGHTS_PATH).parent.mkdir(parents=True, exist_ok=True)
    (directory / WEIGHTS_PATH).write_text(weights)
    write_description(SevitConfig(), FrameSettings(), directory)
    return directory


def read_weights(uri):
    return Path(resolve_model(uri), WEIGHTS_PATH).read_text()


def log_run(directory):
    """Log the artifacts `model` and `other` from `directory`, and register `model` as `demo`."""
    with start_run("demo", {}) as run:
        run.log_model(write_export(directory / "model", "trained"), "demo", "champion")
        run.client.log_artifacts(run.id, str(write_export(directory / "other", "other")), "other")
    return run.id


def register_source(client, source, run_id=None):
    name = client.create_registered_model(uuid4().hex).name
    return f"models:/{name}/{client.create_model_version(name, str(source), run_id).version}"
