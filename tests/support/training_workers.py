"""Running the real training loop on DeepSpeed and gloo, without Ray Train's process startup."""

import atexit
import gc
import math
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from vidray.errors import ModelError
from vidray.retrieval.frame_index import FaissIndex
from vidray.runtime.garbage_collection import raise_gc_threshold
from vidray.schema import convert_table_to_samples
from vidray_pipelines.cluster.connection import LOOPBACK_ENVIRONMENT
from vidray_pipelines.cluster.workers import WorkerAllocation
from vidray_pipelines.index.build import ensure_index
from vidray_pipelines.train import launch, loop
from vidray_pipelines.train.checkpoint_directory import CheckpointDirectory, CheckpointMetadata
from vidray_pipelines.train.inputs import open_tasks, resolve_model_paths
from vidray_pipelines.train.recipe import Recipe
from vidray_pipelines.train.schedule import SampleSource, Schedule

WORKER_TIMEOUT_SECONDS = 600


def collate_batches(tasks, samples, batch_specs, frame_indexes):
    """Yield the same batches for `batch_specs` as `load_batches`, without Ray Data."""
    for spec in batch_specs:
        batch = tasks[spec.task_index].collate_batch(
            convert_table_to_samples(samples.take(spec.row_indices)), spec.seed
        )
        yield batch.attach_index(frame_indexes[spec.task_index])


@contextmanager
def join_process_group(rank=0, world_size=1, rendezvous_directory=None):
    """Join as `rank` of `world_size`. DeepSpeed caches the group, so it is never destroyed."""
    import torch.distributed as distributed

    rank_variables = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}
    gc_thresholds = gc.get_threshold()
    with (
        patch.dict(os.environ, LOOPBACK_ENVIRONMENT | rank_variables, DS_ACCELERATOR="cpu"),
        patch.object(loop, "load_batches", collate_batches),
        # `prepare_process` would change the logging and thread count of the test process.
        patch.object(WorkerAllocation, "prepare_process"),
    ):
        if not distributed.is_initialized():
            if rendezvous_directory is None:
                rendezvous_directory = Path(tempfile.mkdtemp(prefix="vidray-rendezvous-"))
                atexit.register(shutil.rmtree, rendezvous_directory, ignore_errors=True)
            init_method = (rendezvous_directory / "rendezvous").as_uri()
            distributed.init_process_group("gloo", init_method, None, world_size, rank)
        try:
            yield
        finally:
            gc.unfreeze()
            gc.set_threshold(*gc_thresholds)


@contextmanager
def train_in_process():
    """Within the block, `train` runs a single CPU worker in this process. Other jobs use Ray."""
    launch_on_ray = launch.launch_job

    def launch_job(job, has_started):
        if job.workers.count > 1 or job.workers.gpus:
            return launch_on_ray(job, has_started)
        with join_process_group():
            loop.TrainingWorker(job, "node").train_model()
        return True

    with patch.object(launch, "launch_job", launch_job):
        yield


@dataclass
class TrainingCase:
    recipe: Recipe
    checkpoint_path: Path
    crash_copies: tuple[Path, ...] = ()
    """Paths to which `checkpoint_path` is copied after step 4, to simulate a crash."""
    stop_request: tuple[str, int] | None = None
    """Request a stop during ("training", N), or during the ("validation", N) after step N."""
    failing_id_prefix: str | None = None
    """Validation raises for each sample whose id starts with `failing_id_prefix`."""


class InstrumentedWorker(loop.TrainingWorker):
    """Injects the events of `case` at exact steps."""

    def __init__(self, job, case):
        super().__init__(job, "node")
        self.case = case

    def _request_stop_if_due(self, phase, step):
        if self.case.stop_request == (phase, step):
            self.job.directory.request_stop()
            self.last_poll_time = -math.inf

    def _predict_examples(self, examples):
        self._request_stop_if_due("validation", self.step)
        return super()._predict_examples(examples)

    def _train_step(self, batches, epoch):
        if (self.rank, self.step) == (0, 4):
            for copy_path in self.case.crash_copies:
                shutil.copytree(self.case.checkpoint_path, copy_path)
        self._request_stop_if_due("training", self.step + 1)
        return super()._train_step(batches, epoch)


def inject_prediction_failures(task, id_prefix):
    original_predict = task.predict_batch

    def predict_or_raise(model, batch):
        if any(sample.id.startswith(id_prefix) for sample in batch.samples):
            raise ModelError("injected failure")
        return original_predict(model, batch)

    task.predict_batch = predict_or_raise


def run_case(case):
    """Run `case` and return `{metric: {step: value}}`, plus any `failures` and `error` entries."""
    import torch.distributed as distributed

    recipe, worker_count = resolve_model_paths(case.recipe), distributed.get_world_size()
    [task], validation_task = open_tasks(recipe)
    if case.failing_id_prefix:
        inject_prediction_failures(validation_task, case.failing_id_prefix)
    frame_index = task.retriever and FaissIndex(
        ensure_index(task.store, task.retriever).read_vectors()
    )
    checkpoint_directory = CheckpointDirectory.from_location(str(case.checkpoint_path))
    if distributed.get_rank() == 0:
        if not checkpoint_directory.read_metadata():
            checkpoint_directory.commit_metadata(CheckpointMetadata("", recipe.micro_batch_size))
        checkpoint_directory.clear_stop_request()
    distributed.barrier()
    result = defaultdict(dict)

    def record_report(report):
        if report.failures:
            result["failures"][report.step] = report.failures
        for metric_name, value in report.metrics.items():
            result[metric_name][report.step] = value

    sample_sources = [SampleSource(len(task.load_samples()))]
    schedule = Schedule(recipe, sample_sources, worker_count, recipe.micro_batch_size)
    workers = WorkerAllocation(worker_count, thread_count=1, cpus=1, gpus=0)
    job = loop.TrainingJob(
        schedule,
        [task],
        validation_task,
        [frame_index],
        workers,
        checkpoint_directory,
        record_report,
    )
    worker = InstrumentedWorker(job, case)
    try:
        worker.train_model()
    except ModelError as error:
        result["error"] = str(error)
    distributed.barrier()
    return dict(result)


def run_cases_in_subprocesses(cases, worker_count, scratch_directory):
    """Run `cases` in order on one group of processes, and return rank 0's results by name."""
    (scratch_directory / "cases").write_bytes(pickle.dumps(cases))
    command = [sys.executable, "-c", "from support.training_workers import main; main()"]
    import_paths = filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths), "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [*command, scratch_directory, str(rank), str(worker_count)], env=environment
        )
        for rank in range(worker_count)
    ]
    try:
        exit_statuses = [process.wait(WORKER_TIMEOUT_SECONDS) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert exit_statuses == [0] * worker_count
    return pickle.loads((scratch_directory / "results").read_bytes())


def main():
    raise_gc_threshold()
    scratch_directory, rank, world_size = Path(sys.argv[1]), *map(int, sys.argv[2:])
    cases = pickle.loads((scratch_directory / "cases").read_bytes())
    with join_process_group(rank, world_size, scratch_directory):
        results = {name: run_case(case) for name, case in cases.items()}
    if rank == 0:
        (scratch_directory / "results").write_bytes(pickle.dumps(results))
