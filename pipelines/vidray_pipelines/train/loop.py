"""The training loop that each worker runs."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import pyarrow as pa
import ray
import torch
import torch.distributed as distributed

from vidray.errors import ModelError
from vidray.retrieval.frame_index import FrameIndex
from vidray.runtime.devices import to_device
from vidray.schema import convert_table_to_samples
from vidray.tasks import Batch, Prediction, Task
from vidray_pipelines.cluster.workers import WorkerAllocation
from vidray_pipelines.predict.batches import BatchSpec, load_batches, prefetch_batches
from vidray_pipelines.predict.predictions import order_predictions
from vidray_pipelines.predict.sample_failures import (
    AllSamplesFailedError,
    collect_failures,
    omit_failures,
    predict_batch,
    score_predictions,
)
from vidray_pipelines.tracking.prediction_table import select_table_predictions
from vidray_pipelines.train.checkpoint_directory import CheckpointDirectory
from vidray_pipelines.train.recorder import TrainingReport
from vidray_pipelines.train.schedule import MicroBatch, Schedule
from vidray_pipelines.train.state import TrainingState, gather_from_ranks

VISUALIZED_SAMPLE_COUNT = 4
STOP_POLL_SECONDS = 0.5
StepBatches = Sequence[tuple[MicroBatch, Batch]]


@dataclass(frozen=True, repr=False)
class TrainingJob:
    """A worker's inputs. It has no `repr`, because Ray would log the credentials in its URIs."""

    schedule: Schedule
    training_tasks: Sequence[Task]
    validation_task: Task
    indexes: Sequence[FrameIndex | None]
    """The frame index of each of `training_tasks`."""
    workers: WorkerAllocation
    directory: CheckpointDirectory
    send_report: Callable[[TrainingReport], None]


def run_worker(config: dict[str, TrainingJob]) -> None:
    """Run one rank of `config["job"]`. This is Ray Train's entry point."""
    TrainingWorker(config["job"], ray.get_runtime_context().get_node_id()).train_model()


class TrainingWorker:
    """One rank of an initialized `torch.distributed` process group."""

    def __init__(self, job: TrainingJob, node_id: str) -> None:
        job.workers.prepare_process()
        self.job = job
        self.recipe = job.schedule.recipe
        self.rank = distributed.get_rank()
        self.state = TrainingState(job.schedule, job.directory, node_id)
        self.last_save_time = time.monotonic()
        self.is_checkpoint_due = False
        self.is_stopping = False
        """Whether all ranks will save a checkpoint and exit."""
        self.last_poll_time = -math.inf
        node_count = len(set(gather_from_ranks([node_id])))
        self._report_metrics(
            {"start/step": self.step, "start/workers": job.workers.count, "start/nodes": node_count}
        )

    @property
    def step(self) -> int:
        return self.state.metadata.step

    def train_model(self) -> None:
        """Train and validate from the checkpoint to the last step, or until a stop request."""
        schedule = self.job.schedule
        streams = [stream for task in self.job.training_tasks for stream in task.build_streams()]
        samples = pa.concat_tables([stream.samples for stream in streams])
        examples = self.job.validation_task.select_validation_examples(self.recipe.val_limit)
        first_step = self.step - int(self.state.metadata.is_validation_pending)
        for epoch in range(first_step // schedule.steps_per_epoch, schedule.epoch_count):
            self._train_epoch(epoch, samples)
            if not self.is_stopping:
                self._validate_epoch(epoch, examples, streams[0].samples)
            if self.is_stopping:
                last_step = min((epoch + 1) * schedule.steps_per_epoch, schedule.step_count)
                self.state.save_checkpoint(is_validation_pending=self.step == last_step)
                return
        self.state.commit_metadata(state_name=None)

    def _train_epoch(self, epoch: int, samples: pa.Table) -> None:
        schedule = self.job.schedule
        epoch_step = self.step - epoch * schedule.steps_per_epoch
        skipped_count = epoch_step * schedule.accumulation_steps
        micro_batches = list(schedule.iter_micro_batches(epoch, self.rank))[skipped_count:]
        batches = load_batches(self.job.training_tasks, samples, micro_batches, self.job.indexes)
        batch_pairs = zip(micro_batches, batches, strict=True)
        step_iterator = iter(lambda: list(islice(batch_pairs, schedule.accumulation_steps)), [])
        start_time = time.perf_counter()
        for step_batches in prefetch_batches(step_iterator):
            wait_seconds = time.perf_counter() - start_time
            # Save before the step, so that an epoch's last checkpoint refers to its export.
            if self.is_checkpoint_due:
                self.state.save_checkpoint()
                self.last_save_time = time.monotonic()
                start_time = time.perf_counter() - wait_seconds
            lr_factor = schedule.compute_lr_factor(self.step)
            metrics, sample_count = self._train_step(step_batches, epoch)
            step_seconds = time.perf_counter() - start_time
            metrics |= {"step_seconds": step_seconds, "data_wait_seconds": wait_seconds}
            metrics["samples_per_second"] = sample_count / step_seconds
            metrics["learning_rate"] = self.recipe.optimizer.learning_rate * lr_factor
            self._report_metrics(metrics)
            if self.is_stopping:
                return
            start_time = time.perf_counter()

    def _train_step(self, batches: StepBatches, epoch: int) -> tuple[dict[str, float], float]:
        """Run one optimizer step on `batches`. Return all ranks' mean losses and sample count."""
        engine, losses = self.state.engine, []
        annealing_factor = self.job.schedule.compute_anneal_factor(epoch)
        for micro_batch, batch in batches:
            torch.manual_seed(micro_batch.seed or 0)
            task = self.job.training_tasks[micro_batch.task_index]
            compute_losses = partial(
                task.compute_losses, batch=batch, annealing_factor=annealing_factor
            )
            losses.append(engine.train_micro_batch(compute_losses, micro_batch.weight, self.step))
        loss_matrix = torch.stack([torch.stack(list(loss_terms.values())) for loss_terms in losses])
        is_overdue = time.monotonic() - self.last_save_time > 60 * self.recipe.checkpoint_minutes
        local_sample_count = sum(len(spec.row_indices) for spec, _ in batches if spec.weight)
        # Transfer and reduce all scalars together, since each synchronization stalls the GPU.
        scalars: list[float] = [local_sample_count, is_overdue, self._poll_stop_request()]
        scalars += [micro_batch.weight for micro_batch, _ in batches]
        counters, weights = to_device(torch.tensor(scalars), loss_matrix.device).tensor_split([3])
        totals = torch.cat([weights @ loss_matrix, counters])
        distributed.all_reduce(totals)
        *mean_losses, sample_count, overdue_rank_count, stopping_rank_count = totals.tolist()
        self.is_stopping = bool(stopping_rank_count)
        self.state.record_step(loss := sum(mean_losses))
        if not (math.isfinite(loss) and engine.has_finite_gradient()):
            raise self._create_divergence_error(batches, loss_matrix.sum(dim=1).tolist(), loss)
        interval_steps = self.recipe.checkpoint_steps
        self.is_checkpoint_due = bool(
            overdue_rank_count or (interval_steps and not self.step % interval_steps)
        )
        metric_names = [f"loss/{loss_name}" for loss_name in losses[0]]
        return {"loss": loss, **dict(zip(metric_names, mean_losses, strict=True))}, sample_count

    def _poll_stop_request(self) -> bool:
        """Check `STOP_FILE`, at most every `STOP_POLL_SECONDS` because it may be in a bucket."""
        if time.monotonic() - self.last_poll_time < STOP_POLL_SECONDS:
            return False
        self.last_poll_time = time.monotonic()
        return self.job.directory.is_stop_requested()

    def _create_divergence_error(
        self, batches: StepBatches, batch_losses: Sequence[float], loss: float
    ) -> ModelError:
        is_loss_finite = math.isfinite(loss)
        local_sample_ids = [
            sample.id
            for (_, batch), batch_loss in zip(batches, batch_losses, strict=True)
            if is_loss_finite or not math.isfinite(batch_loss)
            for sample in batch.samples
        ]
        cause_message = "The gradient is not finite" if is_loss_finite else f"The loss is {loss}"
        sample_ids = ", ".join(dict.fromkeys(gather_from_ranks(local_sample_ids)))
        return ModelError(
            f"{cause_message} at step {self.step}, on the samples {sample_ids}. "
            "Lower optimizer.learning_rate, or set engine.precision=fp32."
        )

    def _validate_epoch(self, epoch: int, examples: pa.Table, training_samples: pa.Table) -> None:
        try:
            with self.state.engine.enter_eval_mode():
                predictions = self._predict_examples(examples)
                if not self.is_stopping:
                    self._score_epoch(epoch, examples, predictions, training_samples)
        except AllSamplesFailedError:
            # Every rank raises `AllSamplesFailedError`, so all can save the epoch's checkpoint.
            self.state.save_checkpoint(is_validation_pending=True)
            raise

    def _score_epoch(
        self,
        epoch: int,
        examples: pa.Table,
        rank_predictions: list[Prediction],
        training_samples: pa.Table,
    ) -> None:
        task, samples = self.job.validation_task, convert_table_to_samples(examples)
        predictions = order_predictions(samples, rank_predictions)
        # Without a validation split, `score` is `epoch`, so that the last model is kept.
        metrics, score = {}, float(epoch)
        if samples:
            scores = score_predictions(task, samples, predictions)
            metrics = {f"val/{name}": value for name, value in scores.items()}
            score = scores[task.primary_metric] * (1 if task.higher_is_better else -1)
        if self.rank == 0:
            images = self._render_images(training_samples)
            table_rows = select_table_predictions(omit_failures(predictions))
            failures = collect_failures(predictions)
            epoch_metrics = {**metrics, "epoch": epoch + 1}
            report = TrainingReport(self.step, epoch_metrics, images, table_rows, failures)
            self.job.send_report(report)
        self.state.export_if_best(score, {**metrics, "best_epoch": epoch + 1}, task.store.settings)

    def _predict_examples(self, examples: pa.Table) -> list[Prediction]:
        """Predict `examples` on all ranks. The result is partial if this sets `is_stopping`."""
        if not len(examples):
            return []
        task, is_stop_requested = self.job.validation_task, False
        batch_rows = task.compute_batch_indices(examples)[self.rank :: self.job.workers.count]
        predictions: list[Prediction] = []
        batches = load_batches([task], examples, list(map(BatchSpec, batch_rows)), self.job.indexes)
        for batch in prefetch_batches(batches):
            if is_stop_requested := self._poll_stop_request():
                break
            predictions += predict_batch(task, self.state.model, batch)
            self._report_metrics({"validated": len(predictions) / sum(map(len, batch_rows))})
        self.is_stopping = any(gather_from_ranks([is_stop_requested]))
        return gather_from_ranks(predictions)

    def _render_images(self, samples: pa.Table) -> dict[str, bytes]:
        """Render up to `VISUALIZED_SAMPLE_COUNT` evenly spaced `samples`, the same every epoch."""
        if not len(samples):
            return {}
        stride = math.ceil(len(samples) / VISUALIZED_SAMPLE_COUNT)
        selected_samples = convert_table_to_samples(samples[::stride])
        torch.manual_seed(self.recipe.seed)
        return self.job.training_tasks[0].render_previews(self.state.model, selected_samples)

    def _report_metrics(self, metrics: dict[str, float]) -> None:
        if self.rank == 0:
            self.job.send_report(TrainingReport(self.step, metrics))
