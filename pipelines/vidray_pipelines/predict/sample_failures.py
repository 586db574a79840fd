"""Predicting and scoring with per-sample error handling."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from vidray.errors import ModelError, VidrayError
from vidray.models.video_batch import VideoBatch
from vidray.schema import Sample
from vidray.storage.locations import redact_credentials
from vidray.tasks import Batch, Prediction, Task
from vidray.tasks.base import TaskModel

FAILED_COUNT_METRIC = "failed_samples"
MAX_LISTED_SAMPLES = 10
MAX_CONSECUTIVE_FAILURES = 64
MIN_CONSECUTIVE_FAILED_CLIPS = 3
"""A single corrupt clip can cause any number of consecutive failures."""


class AllSamplesFailedError(ModelError):
    """No sample of a split could be predicted."""


@dataclass(frozen=True)
class UncollatedBatch(Batch):
    """Samples whose collation failed. `predict_batch` collates them individually."""


def collate_for_prediction(task: Task, samples: Sequence[Sample]) -> Batch:
    """Collate `samples`, or return an `UncollatedBatch` if that raises a `VidrayError`."""
    try:
        return task.collate_batch(samples)
    except VidrayError:
        return UncollatedBatch(samples, VideoBatch([], None, task.store))


def predict_batch(task: Task, model: TaskModel, batch: Batch) -> list[Prediction]:
    """Predict each sample of `batch`. One that raises a `VidrayError` gets an `error` field."""

    def predict_samples(samples: Sequence[Sample]) -> list[Prediction]:
        sample_batch = task.collate_batch(samples).attach_index(batch.videos.index)
        return task.predict_batch(model, sample_batch)

    if not isinstance(batch, UncollatedBatch):
        with suppress(VidrayError):
            return task.predict_batch(model, batch)
    predictions_by_id: dict[str, Prediction] = {}
    for sample in batch.samples:
        try:
            [predictions_by_id[sample.id]] = predict_samples([sample])
        except VidrayError as error:
            message = redact_credentials(str(error))
            predictions_by_id[sample.id] = task.build_failed_prediction(sample, message)
    valid_samples = [
        sample for sample in batch.samples if "error" not in predictions_by_id[sample.id]
    ]
    # A contrastive loss needs the other samples as negatives.
    if task.needs_negatives and len(valid_samples) > 1:
        predictions_by_id |= {
            prediction["id"]: prediction for prediction in predict_samples(valid_samples)
        }
    return list(predictions_by_id.values())


class ConsecutiveFailureLimit:
    """Aborts an evaluation after `MAX_CONSECUTIVE_FAILURES`, as when an endpoint is down."""

    def __init__(self) -> None:
        self._failed_predictions: list[Prediction] = []

    def check_predictions(self, predictions: Sequence[Prediction]) -> None:
        """Record `predictions`, and raise `ModelError` after `MAX_CONSECUTIVE_FAILURES` failures.

        The failures must span at least `MIN_CONSECUTIVE_FAILED_CLIPS` clips.
        """
        for prediction in predictions:
            if "error" in prediction:
                self._failed_predictions.append(prediction)
            else:
                self._failed_predictions.clear()
        failure_count = len(self._failed_predictions)
        clip_count = len({prediction["clip"] for prediction in self._failed_predictions})
        if failure_count >= MAX_CONSECUTIVE_FAILURES and clip_count >= MIN_CONSECUTIVE_FAILED_CLIPS:
            last_failure = self._failed_predictions[-1]
            raise ModelError(
                f"The evaluation stopped after {failure_count:,} consecutive samples of "
                f"{clip_count:,} clips failed. "
                f"The last was {last_failure['id']}: {last_failure['error']}"
            )


def score_predictions(
    task: Task, samples: Sequence[Sample], predictions: Sequence[Prediction]
) -> dict[str, float]:
    """Score all `samples`. Failed ones count as wrong, and `FAILED_COUNT_METRIC` counts them."""
    failures = collect_failures(predictions)
    if len(failures) == len(samples):
        raise AllSamplesFailedError(
            f"All {len(samples):,} samples of the split {task.split!r} failed:",
            *list_sample_errors(list(failures.items())),
        )
    metrics = task.compute_metrics(samples, predictions)
    return metrics | {FAILED_COUNT_METRIC: len(failures)} if failures else metrics


def collect_failures(predictions: Sequence[Prediction]) -> dict[str, str]:
    """Return the error of each failed sample in `predictions`, by id."""
    return {
        prediction["id"]: prediction["error"] for prediction in predictions if "error" in prediction
    }


def omit_failures(predictions: Sequence[Prediction]) -> list[Prediction]:
    """Return the `predictions` that have no `error` field."""
    return [prediction for prediction in predictions if "error" not in prediction]


def describe_failures(failures: Mapping[str, str], prefix: str = "") -> list[str]:
    """Return the lines of a report on `failures`. The first line starts with `prefix`."""
    return [
        f"{prefix}{len(failures):,} of the samples failed, and were scored as wrong:",
        *list_sample_errors(list(failures.items())),
    ]


def list_sample_errors(errors: Sequence[tuple[str, str]]) -> list[str]:
    """Format the first `MAX_LISTED_SAMPLES` (sample, message) pairs of `errors`, one per line."""
    lines = [f"  {sample_name}: {message}" for sample_name, message in errors[:MAX_LISTED_SAMPLES]]
    if len(errors) > MAX_LISTED_SAMPLES:
        lines.append(f"  and {len(errors) - MAX_LISTED_SAMPLES:,} more")
    return lines
