"""Running the workers on Ray Train, and restarting them after a failure."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext

from vidray.errors import VidrayError
from vidray.runtime.progress import show_progress
from vidray.storage.atomic_writes import generate_unique_name
from vidray_pipelines.cluster import is_embedded_cluster
from vidray_pipelines.cluster.events import open_event_channel
from vidray_pipelines.cluster.failures import WorkerLostError, retry_on_worker_failure
from vidray_pipelines.cluster.ray_internals import (
    create_loopback_torch_config,
    create_torch_trainer_class,
    disable_placement_group_cleaner,
)
from vidray_pipelines.cluster.workers import WorkerAllocation
from vidray_pipelines.predict.run import open_frame_index
from vidray_pipelines.train.loop import TrainingJob, run_worker
from vidray_pipelines.train.plan import TrainingPlan
from vidray_pipelines.train.recorder import Recorder
from vidray_pipelines.train.schedule import Schedule
from vidray_pipelines.train.signals import StopSignals

WORKER_START_TIMEOUT_SECONDS = 30 * 60

logger = logging.getLogger(__name__)


def run_workers(
    plan: TrainingPlan,
    workers: WorkerAllocation,
    schedule: Schedule,
    recorder: Recorder,
    check_lock: Callable[[], None],
) -> None:
    """Train to `schedule`'s last step. A retry reallocates `workers`: the cluster may differ."""
    directory, tasks = plan.directory, plan.training_tasks
    with ExitStack() as stack:
        frame_indexes = [stack.enter_context(open_frame_index(task)) for task in tasks]
        progress_title = f"Training {plan.recipe.name}"
        progress_callback = stack.enter_context(show_progress(progress_title, schedule.step_count))
        handle_report = stack.enter_context(recorder.record_reports(progress_callback))
        send_report = stack.enter_context(open_event_channel(handle_report))

        def run_attempt(is_retry: bool) -> None:
            nonlocal workers, schedule
            deadline = time.monotonic() + WORKER_START_TIMEOUT_SECONDS
            while not (metadata := directory.require_metadata()).is_complete(schedule.step_count):
                check_lock()
                if is_retry:
                    had_gpus = bool(workers.gpus)
                    workers, schedule = plan.allocate_workers(metadata, allow_fewer=True)
                    if had_gpus and not workers.gpus:
                        raise VidrayError("The cluster has lost its GPUs. Add GPUs, and run again.")
                job = TrainingJob(
                    schedule,
                    tasks,
                    plan.validation_task,
                    frame_indexes,
                    workers,
                    directory,
                    send_report,
                )
                recorder.has_report.clear()
                if launch_job(job, recorder.has_report):
                    continue
                if time.monotonic() > deadline:
                    raise VidrayError(
                        f"The cluster did not start {workers.count} workers, each with "
                        f"{workers.cpus:g} CPUs and {workers.gpus} GPUs, within "
                        f"{WORKER_START_TIMEOUT_SECONDS // 60} minutes. Free these resources, add "
                        "nodes or lower `workers`, and run the same command again."
                    )
                logger.warning("Waiting for free resources for %d workers.", workers.count)
                is_retry = True

        retry_on_worker_failure(run_attempt, lambda: directory.require_metadata().step)


def launch_job(job: TrainingJob, has_started: threading.Event) -> bool:
    """Run `job` once, and return False if its workers did not start before Ray Train times out.

    The caller sets `has_started` at the first report. Ray Train's own retries are disabled,
    because they would reuse `job.workers` on a changed cluster.
    """
    from ray.train import ControllerError, FailureConfig, PreemptionError, RunConfig, ScalingConfig

    stop_signals = StopSignals(job.directory, has_started)
    directory, workers = job.directory, job.workers
    trainer = create_torch_trainer_class(stop_signals.install_handlers)(
        run_worker,
        train_loop_config={"job": job},
        torch_config=create_loopback_torch_config() if is_embedded_cluster() else None,
        scaling_config=ScalingConfig(
            num_workers=workers.count,
            use_gpu=workers.gpus > 0,
            resources_per_worker={"CPU": workers.cpus},
            # CPU workers use twice the CPUs that they reserve, so `PACK` would overload a node.
            placement_strategy="PACK" if workers.gpus else "SPREAD",
        ),
        run_config=RunConfig(
            name=generate_unique_name(),
            storage_path=directory.get_path("ray"),
            storage_filesystem=directory.filesystem,
            failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
        ),
    )
    try:
        with (
            stop_signals,
            disable_placement_group_cleaner() if is_embedded_cluster() else nullcontext(),
        ):
            trainer.fit()
    except (ControllerError, PreemptionError) as error:
        cause_name = type(getattr(error, "controller_failure", error)).__name__
        if cause_name == "WorkerGroupStartupTimeoutError":
            return False
        if cause_name in ("WorkerGroupStartupFailedError", "PreemptionError"):
            raise WorkerLostError(f"Workers failed to start or were preempted: {error}") from error
        raise
    return True
