"""`train`: checking a recipe, training across worker failures, and registering the model."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import yaml

from vidray.errors import RecipeError
from vidray.models.export import read_spec
from vidray.storage.retries import retry_call
from vidray.store.lock import acquire_write_lock
from vidray_pipelines.tracking import Run, resolve_model, start_run
from vidray_pipelines.tracking.client import TrackingError, create_client, translate_mlflow_errors
from vidray_pipelines.tracking.lineage import build_parent_tags
from vidray_pipelines.tracking.registry import find_registered_uri
from vidray_pipelines.tracking.runs import KEY_TAG, MetricPoint
from vidray_pipelines.train.checkpoint_directory import METADATA_FILE, CheckpointMetadata
from vidray_pipelines.train.history import IDENTITY_TAG, RunComparison
from vidray_pipelines.train.inputs import resolve_model_paths
from vidray_pipelines.train.launch import run_workers
from vidray_pipelines.train.plan import TrainingPlan, require_shared_registry
from vidray_pipelines.train.recipe import Recipe
from vidray_pipelines.train.recorder import Recorder

MLFLOW_TIMEOUT_SECONDS = 300
BEST_METRIC_PREFIX = "best/"
FINAL_LOSS_METRIC = "final_loss"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    run_id: str
    model: str
    """The export's local directory."""
    model_uri: str
    """The export's `models:/` URI."""
    metrics: dict[str, float]
    """The export's validation scores, and the last step's loss."""
    reused: bool = False


@dataclass(frozen=True)
class FinishedRun:
    result: TrainedModel
    comparison: RunComparison
    has_identity_tag: bool
    """Whether the run has `IDENTITY_TAG`, which vidray 0.2.0 did not set."""


def train(recipe: Recipe, *, reuse: bool = False) -> TrainedModel:
    """Train, validate after each epoch, and register the model with the best validation score.

    An interrupted run of the same recipe and data is resumed. With `reuse`, the result of a
    finished run is returned without training.
    """
    plan, parent_models = _plan_main_stage(recipe), recipe.model.get_source_models()
    if warm_up_plan := _plan_warm_up(recipe):
        require_shared_registry()
        warm_up_run = _find_warm_up_run(recipe, warm_up_plan, reuse)
        warm_up_model = (
            _reuse_run(warm_up_run) if warm_up_run else _train_stage(warm_up_plan, parent_models)
        )
        parent_models = parent_models | {"warm_up": warm_up_model.model_uri}
        plan = _plan_after_warm_up(recipe, warm_up_model)
    if reuse and (finished_run := _find_finished_run(plan)):
        return _reuse_run(finished_run)
    return _train_stage(plan, parent_models)


def dry_run(recipe: Recipe) -> dict[str, Any]:
    """Run the checks of `train`, and return the resolved `recipe`, `resources` and `work`."""
    plan = next_plan = _plan_main_stage(recipe)
    if warm_up_plan := _plan_warm_up(recipe):
        next_plan = warm_up_plan
        if warm_up_run := _find_warm_up_run(recipe, warm_up_plan, should_reuse=False):
            plan = next_plan = _plan_after_warm_up(recipe, warm_up_run.result)
    initial_state = next_plan.compute_initial_state()
    next_plan.log_start_notices(initial_state.metadata)
    return plan.build_summary(initial_state if next_plan is plan else plan.compute_initial_state())


def _plan_main_stage(recipe: Recipe) -> TrainingPlan:
    if recipe.ingest or recipe.evaluate:
        raise RecipeError("A recipe with an `ingest` or `evaluate` section needs `vidray run`.")
    return TrainingPlan.from_recipe(recipe)


def _plan_warm_up(recipe: Recipe) -> TrainingPlan | None:
    recipe = resolve_model_paths(recipe)
    if not (config := recipe.model.get_warm_up_config()):
        return None
    recipe = recipe.model_copy(update={"name": f"{recipe.name}-warm-up", "alias": None})
    return TrainingPlan.from_recipe(recipe.with_overrides(model=config))


def _plan_after_warm_up(recipe: Recipe, warm_up_model: TrainedModel) -> TrainingPlan:
    recipe = resolve_model_paths(recipe)
    config = recipe.model.apply_warm_up_result(read_spec(warm_up_model.model).config)
    return TrainingPlan.from_recipe(recipe.with_overrides(model=config))


def _find_warm_up_run(
    recipe: Recipe, warm_up_plan: TrainingPlan, should_reuse: bool
) -> FinishedRun | None:
    """Find a reusable run of `warm_up_plan`.

    A run with outdated defaults is accepted only if the main stage of `recipe` used it.
    """
    warm_up_run = _find_finished_run(warm_up_plan)
    if not (warm_up_run and warm_up_run.comparison.changes):
        return warm_up_run
    plan = _plan_after_warm_up(recipe, warm_up_run.result)
    if plan.resumed_run or (should_reuse and _find_finished_run(plan)):
        return warm_up_run
    logger.warning(
        f"The warm-up {warm_up_run.result.model_uri} is not reused, since defaults have changed: "
        f"{warm_up_run.comparison.describe_changes()}."
    )
    return None


def _find_finished_run(plan: TrainingPlan) -> FinishedRun | None:
    """Return the finished run matching `plan`, or log why the newest same-named run does not."""
    should_search = plan.recipe.resume and not plan.resumed_run
    if not (should_search and (run_match := plan.history.find_finished_run())):
        return None
    run, comparison = run_match
    run_id, run_name = run.info.run_id, plan.recipe.name
    if not (comparison.identity and (model_uri := find_registered_uri(run_id, run_name))):
        reason = (
            "it has no registered model" if comparison.identity else comparison.describe_changes()
        )
        logger.warning(
            "The finished MLflow run %s of %s is not reused: %s.", run_id, run_name, reason
        )
        return None
    metrics = {
        key.removeprefix(BEST_METRIC_PREFIX): value
        for key, value in run.data.metrics.items()
        if key.startswith(BEST_METRIC_PREFIX)
    }
    metrics |= {"loss": run.data.metrics[FINAL_LOSS_METRIC], "steps": int(run.data.params["steps"])}
    trained_model = TrainedModel(
        run_id, str(resolve_model(model_uri)), model_uri, metrics, reused=True
    )
    return FinishedRun(trained_model, comparison, IDENTITY_TAG in run.data.tags)


def _reuse_run(finished_run: FinishedRun) -> TrainedModel:
    result, comparison = finished_run.result, finished_run.comparison
    if comparison.identity and not finished_run.has_identity_tag:
        with translate_mlflow_errors("connect"):
            run = Run(create_client(), result.run_id)
        run.set_tag(IDENTITY_TAG, json.dumps(comparison.identity.to_record()))
    if comparison.changes:
        logger.warning(
            f"Reusing {result.model_uri}, although defaults have changed since it was trained: "
            f"{comparison.describe_changes()}. "
            "To train with the current defaults, add resume=false."
        )
    return result


def _train_stage(plan: TrainingPlan, parent_models: dict[str, str]) -> TrainedModel:
    """Train with `plan.directory` locked, and delete that directory on success."""
    with acquire_write_lock(plan.directory, "run of this recipe") as check_lock:
        result = _train_in_mlflow_run(plan, build_parent_tags(parent_models), check_lock)
        plan.directory.delete_file(METADATA_FILE)
    plan.directory.delete_all_files()
    return result


def _train_in_mlflow_run(
    plan: TrainingPlan, lineage_tags: dict[str, str], check_lock: Callable[[], None]
) -> TrainedModel:
    directory, recipe_values = plan.directory, plan.recipe.to_redacted_dict()
    metadata, workers, schedule = plan.compute_initial_state()
    plan.log_start_notices(metadata)
    run_parameters = recipe_values | {
        "workers": workers.count,
        "micro_batch_size": schedule.micro_batch_size,
        "steps": schedule.step_count,
        "store_fingerprint": " ".join(task.store.fingerprint for task in plan.training_tasks),
        **plan.sample_report.get_counts(),
    }
    tags = {KEY_TAG: plan.identity.compute_key(), **lineage_tags}
    identity_record = plan.identity.to_record()
    resumed_run_id = metadata.run_id if metadata else None
    with start_run(plan.recipe.name, run_parameters, tags, resumed_run_id) as run:
        run.set_tag(IDENTITY_TAG, json.dumps(identity_record))
        run.log_text(yaml.safe_dump(recipe_values, sort_keys=False), "recipe.yaml")
        metadata = metadata or CheckpointMetadata(run.id, schedule.micro_batch_size)
        directory.commit_metadata(
            replace(metadata, run_id=run.id, unsent=[], identity=identity_record)
        )
        directory.clear_stop_request()
        recorder = Recorder(run, plan.validation_task, map(MetricPoint._make, metadata.unsent))
        try:
            run_workers(plan, workers, schedule, recorder, check_lock)
        except (KeyboardInterrupt, SystemExit):
            step = directory.require_metadata().step
            logger.warning("Interrupted. The same command resumes after step %d.", step)
            raise
        check_lock()
        metadata = directory.require_metadata()
        model_uri = _register_best_model(plan, recorder, metadata)
    metrics = {**metadata.metrics, "loss": metadata.loss, "steps": metadata.step}
    return TrainedModel(run.id, str(resolve_model(model_uri)), model_uri, metrics)


def _register_best_model(
    plan: TrainingPlan, recorder: Recorder, metadata: CheckpointMetadata
) -> str:
    """Register `metadata.model`, and return its URI.

    If MLflow fails for `MLFLOW_TIMEOUT_SECONDS`, save `recorder.pending_points` and raise.
    """
    assert metadata.model
    metrics = {f"{BEST_METRIC_PREFIX}{name}": value for name, value in metadata.metrics.items()}
    with plan.directory.read_subdirectory(metadata.model) as export_directory:

        def upload_results() -> str:
            recorder.flush_buffers()
            recorder.run.log_metrics(metrics | {FINAL_LOSS_METRIC: metadata.loss})
            return recorder.run.log_model(export_directory, plan.recipe.name, plan.recipe.alias)

        try:
            return retry_call(
                upload_results, TrackingError, repeat(1), timeout_seconds=MLFLOW_TIMEOUT_SECONDS
            )
        except TrackingError as error:
            plan.directory.commit_metadata(replace(metadata, unsent=list(recorder.pending_points)))
            raise TrackingError(
                f"Training has finished, and its model is saved in {plan.directory}. "
                f"Run the same command again to register it. {error}"
            ) from error
