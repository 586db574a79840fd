"""Restarting the workers on a changed cluster, with a fake `launch_job`."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

from support import training_project
from vidray.errors import VidrayError
from vidray_pipelines.cluster import nodes
from vidray_pipelines.cluster.failures import MAX_CONSECUTIVE_WORKER_FAILURES, WorkerLostError
from vidray_pipelines.cluster.nodes import NodeGroup
from vidray_pipelines.train import launch, run

ONE_GPU, TWO_GPUS, NO_GPUS = NodeGroup(8, 1), NodeGroup(8, 2), NodeGroup(8, 0)


class FakeLauncher:
    """Applies one of `failures` per launch, and completes the run when none is left."""

    def __init__(self, project):
        self.project = project
        self.failures = []
        """The failure's kind, the step that it commits, and the cluster's nodes afterwards."""
        self.launches = []
        """The first step, worker count and micro-batch size of each launch."""

    def train_model(self):
        return run.train(self.project.load_recipe("workers=2", "batch_size=8"))

    def launch_job(self, job, has_started):
        metadata, schedule = job.directory.read_metadata(), job.schedule
        self.launches.append((metadata.step, job.workers.count, schedule.micro_batch_size))
        if not self.failures:
            self.project.complete_run(job.directory, schedule)
            return True
        failure_kind, step, training_project.NODE_GROUPS[0] = self.failures.pop(0)
        job.directory.commit_metadata(replace(metadata, step=step))
        if failure_kind == "worker_lost":
            raise WorkerLostError("injected failure")
        return False


@pytest.fixture
def launcher(project, monkeypatch):
    fake_launcher = FakeLauncher(project)
    monkeypatch.setattr(training_project, "NODE_GROUPS", [TWO_GPUS])
    monkeypatch.setattr(run, "run_workers", launch.run_workers)
    monkeypatch.setattr(launch, "launch_job", fake_launcher.launch_job)
    monkeypatch.setattr(launch, "open_frame_index", nullcontext)
    monkeypatch.setattr(launch, "open_event_channel", nullcontext)
    monkeypatch.setattr(nodes, "run_on_other_nodes", lambda function: None)
    return fake_launcher


def test_workers_restart_from_checkpoint_on_remaining_gpus(launcher):
    launcher.failures = [("start_timeout", 0, ONE_GPU), ("worker_lost", 1, TWO_GPUS)]
    launcher.failures += [("worker_lost", 2, ONE_GPU)]
    assert launcher.train_model().metrics["steps"] > 2
    assert launcher.launches == [(0, 2, 4), (0, 1, 4), (1, 2, 4), (2, 1, 4)]


def test_workers_do_not_restart_on_cpus_after_gpu_loss(launcher):
    launcher.failures = [("worker_lost", 1, NO_GPUS)]
    with pytest.raises(VidrayError, match="lost its GPUs"):
        launcher.train_model()


def test_workers_do_not_restart_after_failures_without_progress(launcher):
    launcher.failures = [("worker_lost", 0, TWO_GPUS)] * MAX_CONSECUTIVE_WORKER_FAILURES
    with pytest.raises(WorkerLostError):
        launcher.train_model()
    assert len(launcher.launches) == MAX_CONSECUTIVE_WORKER_FAILURES


def test_start_timeout_raises_after_deadline(launcher, monkeypatch):
    monkeypatch.setattr(launch, "WORKER_START_TIMEOUT_SECONDS", -1)
    launcher.failures = [("start_timeout", 0, TWO_GPUS)]
    with pytest.raises(VidrayError, match="did not start 2 workers"):
        launcher.train_model()
