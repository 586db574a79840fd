"""`run`: ingesting, indexing, training and evaluating, with finished stages skipped."""

import logging
import shlex
from dataclasses import dataclass, replace

from vidray.errors import StoreError, VidrayError
from vidray.models.encoders import load_encoder
from vidray.runtime.progress import console
from vidray.store import Store
from vidray.store.vectors import StoredVectors
from vidray.store.writer import read_frame_settings
from vidray.tasks import TASKS, Task, get_task_class
from vidray_pipelines.cluster.workers import WorkerAllocation
from vidray_pipelines.evaluate import evaluate, require_held_out_split
from vidray_pipelines.index.build import embed_missing_shards
from vidray_pipelines.ingest import ingest
from vidray_pipelines.ingest.options import DownloadPolicy
from vidray_pipelines.predict.leakage import require_disjoint_splits
from vidray_pipelines.predict.sample_failures import FAILED_COUNT_METRIC
from vidray_pipelines.tracking.lineage import compute_run_key
from vidray_pipelines.tracking.registry import set_alias
from vidray_pipelines.tracking.runs import KEY_TAG, list_finished_runs
from vidray_pipelines.train.identity import compute_unordered_digest
from vidray_pipelines.train.inputs import open_tasks, resolve_model_paths
from vidray_pipelines.train.plan import check_cluster, require_shared_registry
from vidray_pipelines.train.recipe import EvaluateSettings, IngestSettings, Recipe
from vidray_pipelines.train.run import TrainedModel, train

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChainResult:
    run_id: str
    model: str
    model_uri: str
    metrics: dict[str, float]
    """The metrics of `train`."""
    test_metrics: dict[str, float]
    test_failures: dict[str, str]
    """The error of each scored sample that failed, by id."""
    stages: dict[str, str]
    """The status of each stage: `ran`, or `skipped` if its output was up to date."""


def run_chain(recipe: Recipe) -> ChainResult:
    """Ingest, index, train and evaluate. Set `recipe.alias` only after evaluation succeeds."""
    training_recipe = recipe.model_copy(update={"ingest": None, "evaluate": None, "alias": None})
    # `train` also checks the model paths and the cluster, but after an ingest that may take hours.
    resolved_recipe = resolve_model_paths(training_recipe)
    check_cluster(resolved_recipe)
    WorkerAllocation.from_cluster(recipe.workers)
    require_shared_registry()
    stage_statuses = {}

    def record_stage(stage: str, has_run: bool) -> None:
        stage_statuses[stage] = "ran" if has_run else "skipped"
        console.print(f"{stage}: {'done' if has_run else 'nothing to do'}")

    record_stage("ingest", bool(recipe.ingest and _run_ingest(recipe.ingest, recipe.store)))
    tasks, validation_task = open_tasks(resolved_recipe)
    settings = resolve_evaluation_settings(recipe, tasks[0].store)
    test_task = _create_test_task(settings, recipe, tasks[0].store) if settings else None
    # `train` and `evaluate` also check the splits, but after stages that may take hours.
    require_disjoint_splits(tasks, validation_task)
    if test_task:
        require_disjoint_splits(tasks, test_task)
        require_held_out_split(test_task)
    vector_sets = [
        StoredVectors(task.store, load_encoder(task.retriever).encoder_id)
        for task in tasks
        if task.retriever
    ]
    record_stage("index", bool(sum(map(embed_missing_shards, vector_sets))))
    trained_model = train(training_recipe, reuse=True)
    record_stage("train", not trained_model.reused)
    scores, failures, has_evaluated = (
        _evaluate_model(settings, recipe, trained_model) if settings else ({}, {}, False)
    )
    record_stage("evaluate", has_evaluated)
    if recipe.alias:
        set_alias(trained_model.model_uri, recipe.alias)
    return ChainResult(
        trained_model.run_id,
        trained_model.model,
        trained_model.model_uri,
        trained_model.metrics,
        scores,
        failures,
        stage_statuses,
    )


def _run_ingest(settings: IngestSettings, store: str) -> bool:
    """Ingest `settings.source`, and return whether `store` changed."""
    frame_keys = {"count", "fps", "short_side", "quality"}
    frame_options = settings.model_dump(include=frame_keys, exclude_none=True)
    report = ingest(
        store=store,
        **settings.model_dump(exclude={*frame_keys, "allow_private"}),
        settings=replace(read_frame_settings(store), **frame_options) if frame_options else None,
        downloads=DownloadPolicy(allow_private=settings.allow_private),
    )
    if report.mostly_failed:
        raise VidrayError(report.describe_failure())
    if report.corrupt:
        raise StoreError(
            f"The frames of {len(report.corrupt):,} clips in {report.store} are missing or "
            f"corrupt, such as {report.corrupt[0]!r}. "
            f"Run: vidray verify {shlex.quote(report.store)} --repair"
        )
    if retained_clips := report.kept:
        logger.warning(
            f"{len(retained_clips):,} clips keep their stored frames although their files are "
            f"unreadable, such as {retained_clips[0].id} ({retained_clips[0].reason})."
        )
    if report.unlisted:
        logger.warning(
            f"{report.unlisted:,} clips stay in the store although the source no longer lists "
            "them. To remove them, add ingest.prune=true."
        )
    if rejected_clips := report.rejected:
        logger.warning(
            f"{len(rejected_clips):,} clips were rejected, such as {rejected_clips[0].id} "
            f"({rejected_clips[0].reason}). `vidray inspect` lists them."
        )
    return bool(report.processed or report.removed or report.repaired or report.replaced)


def resolve_evaluation_settings(recipe: Recipe, store: Store) -> EvaluateSettings | None:
    """Resolve and check `recipe.evaluate`. By default, the test split is scored if it exists."""
    settings = recipe.evaluate or EvaluateSettings()
    downstream_task = TASKS[recipe.task].evaluation_task
    if downstream_task and not recipe.evaluate:
        return None
    task_class = get_task_class(settings.task or downstream_task or recipe.task)
    # A benchmark has one kind of label, so `recipe.benchmark` applies only to tasks of that kind.
    if not settings.benchmark and task_class.kind == get_task_class(recipe.task).kind:
        settings = settings.with_overrides(benchmark=recipe.benchmark)
    task = task_class(store, settings.split, recipe.model, settings.benchmark)
    if not recipe.evaluate and not len(task.load_samples()):
        return None
    task.require_samples()
    return settings.with_overrides(task=task.name)


def _create_test_task(settings: EvaluateSettings, recipe: Recipe, store: Store) -> Task:
    assert settings.task
    return get_task_class(settings.task)(store, settings.split, recipe.model, settings.benchmark)


def _evaluate_model(
    settings: EvaluateSettings, recipe: Recipe, model: TrainedModel
) -> tuple[dict[str, float], dict[str, str], bool]:
    """Return `model`'s metrics, its failures, and whether `evaluate` was called.

    The newest finished run with the same run key is reused, unless it has `FAILED_COUNT_METRIC`.
    """
    task = _create_test_task(settings, recipe, Store.open(recipe.store))
    # Digest the whole split: it determines the `settings.limit` subset and retrieval candidates.
    data_digest = compute_unordered_digest(task.store, task.load_samples())
    run_key = compute_run_key(
        {"run": model.run_id, "task": task.name, "limit": settings.limit, "data": data_digest}
    )
    finished_runs = list_finished_runs(f"tags.`{KEY_TAG}`", run_key)
    if finished_runs and FAILED_COUNT_METRIC not in finished_runs[0].data.metrics:
        return finished_runs[0].data.metrics, {}, False
    evaluation = evaluate(
        recipe.store,
        model=model.model_uri,
        workers=WorkerAllocation.from_cluster(recipe.workers, allow_fewer=True).count,
        tags={KEY_TAG: run_key},
        **settings.model_dump(),
    )
    return evaluation.metrics, evaluation.failures, True
