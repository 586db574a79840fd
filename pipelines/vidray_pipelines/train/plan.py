"""Checking a recipe against its stores and the cluster, and computing the run's resources."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from vidray.errors import RecipeError
from vidray.runtime.home import get_home_directory
from vidray.storage.locations import join_location, resolve_location
from vidray.tasks import Task
from vidray_pipelines.cluster import connect_to_cluster, has_cluster_address, nodes
from vidray_pipelines.cluster.paths import (
    SHARED_STORAGE_HINT,
    require_readable_path,
    require_shared_directory,
)
from vidray_pipelines.cluster.workers import WorkerAllocation
from vidray_pipelines.tracking.client import get_tracking_uri, has_tracking_server
from vidray_pipelines.train.checkpoint_directory import CheckpointDirectory, CheckpointMetadata
from vidray_pipelines.train.history import RunComparison, RunHistory
from vidray_pipelines.train.identity import RunIdentity
from vidray_pipelines.train.inputs import create_tasks, open_tasks, resolve_model_paths
from vidray_pipelines.train.preflight import SampleReport, check_samples
from vidray_pipelines.train.recipe import Recipe
from vidray_pipelines.train.schedule import SampleSource, Schedule

MIN_CONTRASTIVE_MICRO_BATCH_SIZE = 4

logger = logging.getLogger(__name__)


class InitialState(NamedTuple):
    metadata: CheckpointMetadata | None
    """The checkpoint of the interrupted run to resume, or None to start a new run."""
    workers: WorkerAllocation
    schedule: Schedule


@dataclass(frozen=True)
class TrainingPlan:
    """A checked recipe with its tasks, its identity and its checkpoint directory."""

    recipe: Recipe
    """The recipe with resolved paths and `max_output_tokens`, or a resumed run's original one."""
    training_tasks: Sequence[Task]
    validation_task: Task
    sample_report: SampleReport
    history: RunHistory
    identity: RunIdentity
    directory: CheckpointDirectory
    resumed_run: RunComparison | None
    """The unfinished run in `directory`, if this plan continues it."""
    mismatched_runs: Sequence[tuple[CheckpointDirectory, RunComparison]]
    """Unfinished runs of the same name with different settings or data."""

    @classmethod
    def from_recipe(cls, requested_recipe: Recipe) -> Self:
        """Run every check of `requested_recipe` before training, without allocating workers."""
        recipe = resolve_model_paths(requested_recipe)
        tasks, validation_task = open_tasks(recipe)
        history = RunHistory(requested_recipe, recipe, tasks, validation_task)
        identity, checkpoint_root = history.identity, _get_checkpoint_root(recipe)
        interrupted_runs = history.list_interrupted_runs(checkpoint_root)
        location = join_location(checkpoint_root, f"{recipe.name}-{identity.compute_key()}")
        new_run = CheckpointDirectory.from_location(location), None
        directory, resumed_run = next((run for run in interrupted_runs if run[1].identity), new_run)
        metadata = directory.read_metadata() if recipe.resume else None
        # A run that saved no step restarts with the current defaults.
        if not metadata or (resumed_run and resumed_run.changes and not metadata.step):
            resumed_run = None
        if resumed_run and resumed_run.identity and resumed_run.changes:
            identity = resumed_run.identity
            recipe = identity.restore_recipe(recipe)
            tasks, validation_task = create_tasks(recipe, [task.store for task in tasks])
        sample_report = check_samples(tasks, validation_task, recipe.val_limit)
        config = recipe.model.fit_output_limit(sample_report.longest_target_tokens)
        recipe = recipe.with_overrides(model=config)
        _get_min_micro_batch_size(recipe, validation_task)
        check_cluster(recipe)
        return cls(
            recipe,
            [task.replace_config(recipe.model) for task in tasks],
            validation_task.replace_config(recipe.model),
            sample_report,
            history,
            identity,
            directory,
            resumed_run,
            mismatched_runs=[run for run in interrupted_runs if not run[1].identity],
        )

    def compute_initial_state(self) -> InitialState:
        """Allocate workers. A checkpoint at step 0 is used if its `micro_batch_size` matches."""
        metadata = self.directory.read_metadata() if self.resumed_run else None
        workers, schedule = self.allocate_workers(metadata if metadata and metadata.step else None)
        if metadata and metadata.micro_batch_size != schedule.micro_batch_size:
            metadata = None
        return InitialState(metadata, workers, schedule)

    def log_start_notices(self, metadata: CheckpointMetadata | None) -> None:
        """Log the sample warnings, and whether the run resumes from `metadata` or why it cannot."""
        for message in self.sample_report.list_warnings(self.recipe):
            logger.warning(message)
        if not (metadata and metadata.step and self.resumed_run):
            for directory, comparison in self.mismatched_runs:
                logger.warning(
                    f"Starting from step 0. The interrupted run in {directory} cannot be "
                    f"resumed: {comparison.describe_changes()}. Its checkpoint is kept: undo the "
                    "change to resume it, or delete that directory."
                )
            return
        logger.warning("Resuming the MLflow run %s after step %d.", metadata.run_id, metadata.step)
        if self.resumed_run.changes:
            logger.warning(
                "It keeps its original settings, although defaults have changed: "
                f"{self.resumed_run.describe_changes()}. "
                "To restart with the current defaults, add resume=false."
            )

    def allocate_workers(
        self, metadata: CheckpointMetadata | None, *, allow_fewer: bool = False
    ) -> tuple[WorkerAllocation, Schedule]:
        """Allocate workers on the current cluster. `metadata.micro_batch_size` is kept if given."""
        recipe, batch_size = self.recipe, self.recipe.batch_size
        min_size = _get_min_micro_batch_size(recipe, self.validation_task)
        # Additional workers never reduce the `recipe.micro_batch_size` of a contrastive loss.
        is_size_fixed = self.validation_task.needs_negatives and recipe.micro_batch_size
        micro_batch_size = (
            metadata.micro_batch_size if metadata else min_size if is_size_fixed else None
        )
        max_count = (
            math.ceil(batch_size / micro_batch_size) if micro_batch_size else batch_size // min_size
        )
        workers = WorkerAllocation.from_cluster(recipe.workers, max_count, allow_fewer=allow_fewer)
        micro_batch_size = micro_batch_size or _compute_micro_batch_size(
            recipe, min_size, workers.count
        )
        if (micro_batch_count := math.ceil(batch_size / micro_batch_size)) < workers.count:
            # `from_cluster` does not wait for GPUs, since more than `micro_batch_count` are free.
            workers = WorkerAllocation.from_cluster(
                recipe.workers, micro_batch_count, allow_fewer=allow_fewer
            )
        logger.info(
            "Training on %d workers with micro_batch_size=%d", workers.count, micro_batch_size
        )
        sources = [
            SampleSource(len(stream.samples), task_index, stream.is_image_stream)
            for task_index, task in enumerate(self.training_tasks)
            for stream in task.build_streams()
        ]
        return workers.attach_models(recipe.model), Schedule(
            recipe, sources, workers.count, micro_batch_size
        )

    def build_summary(self, initial_state: InitialState) -> dict[str, Any]:
        """Return the result of `train --dry-run` for a run that starts from `initial_state`."""
        metadata, workers, schedule = initial_state
        return {
            "recipe": self.recipe.to_redacted_dict(),
            "resources": {
                "workers": workers.count,
                "gpus": workers.count * workers.gpus,
                "reserved_cpus": workers.count * workers.cpus,
                "threads_per_worker": workers.thread_count,
            },
            "work": {
                "samples": self.sample_report.training_count,
                **self.sample_report.get_counts(),
                "epochs": schedule.epoch_count,
                "steps": schedule.step_count,
                "micro_batch_size": schedule.micro_batch_size,
                "accumulation": schedule.accumulation_steps,
                "warms_up_first": bool(self.recipe.model.get_warm_up_config()),
                "checkpoints": str(self.directory),
                "resumes_at_step": metadata.step if metadata else 0,
            },
        }


def check_cluster(recipe: Recipe) -> None:
    """Raise if the cluster lacks the capacity or the shared paths that `recipe` needs."""
    connect_to_cluster()
    # Unlike `from_cluster`, `from_node_groups` does not wait for other jobs to release GPUs.
    node_groups = nodes.list_live_node_groups(), nodes.list_scalable_node_groups()
    WorkerAllocation.from_node_groups(*node_groups, recipe.workers)
    for store in (recipe.store, *recipe.more_stores):
        require_readable_path(store, "The store")
    error_hint = f"Set checkpoint_folder. {SHARED_STORAGE_HINT}"
    require_shared_directory(_get_checkpoint_root(recipe), "The checkpoint directory", error_hint)


def require_shared_registry() -> None:
    """Raise unless the workers of a stage can load the model that a previous stage registered."""
    if has_cluster_address() and nodes.has_multiple_nodes() and not has_tracking_server():
        description = f"The artifact directory of MLflow at {get_tracking_uri()}"
        error_hint = "Set MLFLOW_TRACKING_URI to an MLflow server."
        require_shared_directory(get_home_directory("mlflow"), description, error_hint)


def _compute_micro_batch_size(recipe: Recipe, min_size: int, worker_count: int) -> int:
    """Return the micro-batch size. It depends on `worker_count` only if a worker would be idle."""
    batch_size = recipe.batch_size
    default_size = math.ceil(batch_size / 2) if batch_size >= 2 * min_size else batch_size
    micro_batch_size = min(recipe.micro_batch_size or default_size, batch_size)
    has_idle_worker = math.ceil(batch_size / micro_batch_size) < worker_count
    return math.ceil(batch_size / worker_count) if has_idle_worker else micro_batch_size


def _get_min_micro_batch_size(recipe: Recipe, task: Task) -> int:
    """Return the minimum micro-batch size for in-batch negatives, or 1 if `task` needs none."""
    if not task.needs_negatives:
        return 1
    if min(recipe.batch_size, recipe.micro_batch_size or 2) < 2:
        raise RecipeError(
            f"task={recipe.task} takes its negatives from the other samples of a micro-batch, so "
            "batch_size and micro_batch_size must be at least 2."
        )
    return min(recipe.batch_size, recipe.micro_batch_size or MIN_CONTRASTIVE_MICRO_BATCH_SIZE)


def _get_checkpoint_root(recipe: Recipe) -> str:
    return resolve_location(recipe.checkpoint_folder or str(get_home_directory("runs")))
