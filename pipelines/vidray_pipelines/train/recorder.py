"""Forwarding the reports of rank 0 to the progress bar and to MLflow."""

import json
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from vidray.runtime.progress import ProgressCallback, console
from vidray.storage.locations import redact_credentials
from vidray.tasks import Prediction, Task
from vidray_pipelines.predict.sample_failures import describe_failures
from vidray_pipelines.tracking.client import TrackingError
from vidray_pipelines.tracking.prediction_table import PREDICTION_TABLE_PATH, build_table_rows
from vidray_pipelines.tracking.runs import MetricPoint, Run, create_metric_points

FLUSH_INTERVAL_SECONDS = 1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingReport:
    step: int
    metrics: dict[str, float]
    images: dict[str, bytes] = field(default_factory=dict)
    predictions: Sequence[Prediction] = ()
    failures: Mapping[str, str] = field(default_factory=dict)
    """The error of each validation sample that failed, by id."""


class Recorder:
    """Buffers metrics and artifacts in memory, so that they survive an MLflow outage."""

    def __init__(self, run: Run, validation_task: Task, points: Iterable[MetricPoint]) -> None:
        self.run = run
        self.validation_task = validation_task
        self.pending_points = list(points)
        self.has_report = threading.Event()
        self._pending_uploads: deque[Callable[[], None]] = deque()

    @contextmanager
    def record_reports(
        self, progress_callback: ProgressCallback
    ) -> Iterator[Callable[[TrainingReport], None]]:
        """Yield a report handler that calls `progress_callback`. A thread flushes the buffers."""
        displayed_step = 0

        def handle_report(report: TrainingReport) -> None:
            nonlocal displayed_step
            self.has_report.set()
            if "validated" in report.metrics:
                progress_callback(0, f"validating {report.metrics['validated']:.0%}")
                return
            self.enqueue_report(report)
            loss = report.metrics.get("loss")
            progress_callback(
                report.step - displayed_step, "" if loss is None else f"loss {loss:.3f}"
            )
            displayed_step = report.step

        stop_event = threading.Event()
        thread = threading.Thread(target=self._flush_until_stopped, args=(stop_event,), daemon=True)
        thread.start()
        try:
            yield handle_report
        finally:
            stop_event.set()
            thread.join()

    def enqueue_report(self, report: TrainingReport) -> None:
        self.pending_points.extend(create_metric_points(report.metrics, report.step))
        for image_name, png_bytes in report.images.items():
            artifact_path = f"{image_name}/step-{report.step:06d}.png"
            self._pending_uploads.append(partial(self.run.log_image, png_bytes, artifact_path))
        if report.predictions:
            self._pending_uploads.append(partial(self._log_predictions, report))
        if report.failures:
            prefix = f"Validation at step {report.step}: "
            console.print_lines(*describe_failures(report.failures, prefix))
            artifact_path = f"failed-samples/step-{report.step:06d}.json"
            failures_json = json.dumps(report.failures, indent=1)
            self._pending_uploads.append(partial(self.run.log_text, failures_json, artifact_path))

    def flush_buffers(self) -> None:
        """Log all pending metrics and artifacts, or raise a `TrackingError`."""
        point_count = len(self.pending_points)
        self.run.log_points(self.pending_points[:point_count])
        del self.pending_points[:point_count]
        while self._pending_uploads:
            try:
                self._pending_uploads[0]()
            except Exception as error:
                # `check_connection` raises if MLflow is unreachable, so the upload is retried.
                # Other errors must not fail the run.
                self.run.check_connection()
                logger.warning("Skipped an MLflow artifact: %s", redact_credentials(str(error)))
            self._pending_uploads.popleft()

    def _log_predictions(self, report: TrainingReport) -> None:
        task = self.validation_task
        rows = build_table_rows(report.predictions, task.store, task.config.view, report.step)
        self.run.log_rows(rows, PREDICTION_TABLE_PATH)

    def _flush_until_stopped(self, stop_event: threading.Event) -> None:
        is_failing, is_stopped = False, False
        while not is_stopped:
            is_stopped = stop_event.wait(FLUSH_INTERVAL_SECONDS)
            try:
                self.flush_buffers()
                is_failing = False
            except TrackingError as error:
                if not is_failing:
                    logger.warning("Training continues, and its metrics are buffered. %s", error)
                is_failing = True
