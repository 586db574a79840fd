"""`evaluate`: predict a split, score it, and save the predictions."""

import json
import logging
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path

from vidray.errors import StoreError, VidrayError
from vidray.runtime.limits import MAX_SAMPLE_COUNT, MAX_WORKERS, validate_integer
from vidray.runtime.progress import console
from vidray.schema import convert_table_to_samples
from vidray.store import Store
from vidray.tasks import Prediction, Task, get_task_class
from vidray_pipelines.predict.leakage import require_disjoint_splits
from vidray_pipelines.predict.predictions import open_prediction_files
from vidray_pipelines.predict.run import open_predictor
from vidray_pipelines.predict.sample_failures import (
    collect_failures,
    describe_failures,
    omit_failures,
    score_predictions,
)
from vidray_pipelines.tracking import Run, resolve_model, start_run
from vidray_pipelines.tracking.lineage import build_parent_tags
from vidray_pipelines.tracking.prediction_table import (
    PREDICTION_TABLE_PATH,
    build_table_rows,
    select_table_predictions,
)

logger = logging.getLogger(__name__)

FAILURES_ARTIFACT = "failed-samples.json"


@dataclass(frozen=True)
class Evaluation:
    """The scores of `count` samples, which are recorded in the MLflow run `run_id`."""

    count: int
    metrics: dict[str, float]
    predictions: str
    """The path of a JSON Lines file with one line per sample."""
    run_id: str
    protocol: str | None
    """A description of the scoring protocol, for tasks that have several."""
    failures: dict[str, str]
    """The error of each sample that failed, by id. `metrics` counts these samples as wrong."""


def evaluate(
    store: str | Path,
    task: str,
    *,
    split: str = "test",
    model: str | Path | None = None,
    selector: str | None = None,
    k: int | None = None,
    fusion: str | None = None,
    shortlist: int | None = None,
    average_clips: bool | None = None,
    benchmark: str | None = None,
    limit: int | None = None,
    workers: int | None = None,
    tags: Mapping[str, str] | None = None,
) -> Evaluation:
    """Score `model` on `split`, and record the result in an MLflow run with `tags`.

    `limit` selects a random subset of the samples, with a fixed seed.
    """
    request_options = {"selector": selector, "k": k, "fusion": fusion}
    request_options |= {"shortlist": shortlist, "average_clips": average_clips}
    split_task = create_task(store, task, split, benchmark, model, limit, workers, request_options)
    examples = split_task.select_examples(limit)
    run_parameters = build_run_parameters(split_task, len(examples))
    tags = {**build_parent_tags({"model": str(model)} if model else {}), **(tags or {})}
    # Start the run before predicting, so that an unreachable MLflow server fails early.
    with start_run(f"evaluate-{task}", run_parameters, tags) as run:
        samples, task_variants = convert_table_to_samples(examples), {"predictions": split_task}
        with open_prediction_files(run, task_variants) as prediction_files:
            with open_predictor(split_task, task_variants, len(samples), workers) as predictor:
                [predictions] = predictor.predict_examples(examples, prediction_files).values()
            [prediction_file] = prediction_files.values()
            metrics = score_predictions(split_task, samples, predictions)
            run.log_metrics(metrics)
            run.log_file(prediction_file.path)
        if failures := collect_failures(predictions):
            console.print_lines(*describe_failures(failures))
            run.log_text(json.dumps(failures, indent=1), FAILURES_ARTIFACT)
        _log_sample_table(run, split_task, predictions)
    return Evaluation(
        len(examples), metrics, str(prediction_file.path), run.id, split_task.protocol, failures
    )


def create_task(
    store_location: str | Path,
    task_name: str,
    split: str,
    benchmark: str | None,
    model: str | Path | None,
    limit: int | None,
    worker_count: int | None,
    options: Mapping[str, object],
) -> Task:
    """Validate the arguments before any worker starts, and return the task `task_name`."""
    if limit is not None:
        validate_integer("limit", limit, 1, MAX_SAMPLE_COUNT)
    if worker_count is not None:
        validate_integer("workers", worker_count, 1, MAX_WORKERS)
    task_class, store = get_task_class(task_name), Store.open(store_location)
    model_spec = task_class.read_model_spec(resolve_model(model))
    task = task_class(store, split, model_spec.config.apply_request_options(**options), benchmark)
    for option_name, value in options.items():
        if value is not None and option_name not in task.options:
            raise VidrayError(
                f"{option_name} does not apply to the task {task_name} with this model."
            )
    task.require_samples()
    require_held_out_split(task)
    model_spec.check_store(store, str(model))
    return task


def require_held_out_split(task: Task) -> None:
    """Raise if `task`'s split shares a sample with the split `train` of the same store."""
    training_task = copy(task)
    training_task.split = "train"
    require_disjoint_splits([training_task], task)


def build_run_parameters(task: Task, sample_count: int) -> dict[str, object]:
    """Return the MLflow parameters of an evaluation of `task`."""
    return {
        "count": sample_count,
        "model": task.config.model_dump(),
        "task": task.name,
        "protocol": task.protocol,
        "store": task.store.location,
        "store_fingerprint": task.store.fingerprint,
        "split": task.split,
        "benchmark": task.benchmark,
    }


def _log_sample_table(run: Run, task: Task, predictions: Sequence[Prediction]) -> None:
    table_predictions = select_table_predictions(omit_failures(predictions))
    try:
        rows = build_table_rows(table_predictions, task.store, task.config.view)
    except StoreError as error:
        # Thumbnails use frames that the model never read, so this can fail without a failed sample.
        logger.warning("%s was not logged to MLflow: %s", PREDICTION_TABLE_PATH, error)
        return
    if rows:
        run.log_rows(rows, PREDICTION_TABLE_PATH)
