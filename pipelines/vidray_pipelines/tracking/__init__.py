"""Recording runs in MLflow, and resolving the models that they registered."""

from vidray_pipelines.tracking.client import get_tracking_uri
from vidray_pipelines.tracking.model_copies import ModelCopies
from vidray_pipelines.tracking.registry import resolve_model
from vidray_pipelines.tracking.runs import Run, start_run

__all__ = ["ModelCopies", "Run", "get_tracking_uri", "resolve_model", "start_run"]
