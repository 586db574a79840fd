"""Predicting a split with an `Executor`."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from vidray.retrieval.frame_index import FaissIndex, FrameIndex
from vidray.runtime.progress import show_progress
from vidray.schema import convert_table_to_samples
from vidray.tasks import Batch, Prediction, Task
from vidray_pipelines.cluster import connect_to_cluster
from vidray_pipelines.cluster.executor import BatchWorker, Callback, Executor, ModelWorkload
from vidray_pipelines.cluster.executor_selection import select_model_executor
from vidray_pipelines.cluster.paths import require_readable_path
from vidray_pipelines.index.build import ensure_index
from vidray_pipelines.predict.predictions import PredictionFile
from vidray_pipelines.predict.sample_failures import (
    ConsecutiveFailureLimit,
    collate_for_prediction,
    predict_batch,
)

MAX_LOCAL_PREDICTIONS = 256

VariantPredictions = tuple[str, list[Prediction]]
"""A variant's name, and its predictions for one batch."""


@dataclass(frozen=True)
class Predictor:
    """Runs `variants`: copies of `task` with different request options for the same weights."""

    task: Task
    variants: Mapping[str, Task]
    executor: Executor
    frame_index: FrameIndex | None

    def predict_examples(
        self, examples: pa.Table, files: Mapping[str, PredictionFile]
    ) -> dict[str, list[Prediction]]:
        """Write each variant's predictions to `files[name]`, and return them in sample order."""
        batches = [
            convert_table_to_samples(examples.take(row_indices))
            for row_indices in self.task.compute_batch_indices(examples)
        ]
        with show_progress("Evaluating", len(examples) * len(self.variants)) as progress_callback:

            def save_predictions(result: VariantPredictions) -> None:
                variant_name, predictions = result
                progress_callback(files[variant_name].append_predictions(predictions))

            self.executor.map_batches(partial(_PredictionWorker, self), batches, save_predictions)
        samples = convert_table_to_samples(examples)
        return {
            name: prediction_file.sort_lines(samples) for name, prediction_file in files.items()
        }


@contextmanager
def open_predictor(
    task: Task, variants: Mapping[str, Task], sample_count: int, worker_count: int | None
) -> Iterator[Predictor]:
    """Select an executor whose batches are lists of samples, and open `task`'s frame index."""
    load_batch = partial(collate_for_prediction, task)
    workload = ModelWorkload("Evaluation", task.config, worker_count, load_batch)
    executor = select_model_executor(workload, sample_count * len(variants), MAX_LOCAL_PREDICTIONS)
    with open_frame_index(task, is_local=executor.is_local) as frame_index:
        yield Predictor(task, variants, executor, frame_index)


def open_frame_index(
    task: Task, *, is_local: bool = False
) -> AbstractContextManager[FrameIndex | None]:
    """Embed new frames, and open the index that `task` needs, if any, in Ray actors or locally."""
    if not is_local:
        connect_to_cluster()
        require_readable_path(task.store.location, "The store")
    if task.retriever is None:
        return nullcontext()
    vectors = ensure_index(task.store, task.retriever)
    if is_local:
        return nullcontext(FaissIndex(vectors.read_vectors()))
    from vidray_pipelines.index.pool import open_index_pool

    return open_index_pool(vectors)


class _PredictionWorker(BatchWorker[Batch, VariantPredictions]):
    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._model = predictor.task.load_model()
        self._failure_limits = {
            variant_name: ConsecutiveFailureLimit() for variant_name in predictor.variants
        }

    def process_batch(self, batch: Batch, emit_result: Callback[VariantPredictions]) -> None:
        batch = batch.attach_index(self._predictor.frame_index)
        for variant_name, task in self._predictor.variants.items():
            predictions = predict_batch(task, self._model, batch)
            emit_result((variant_name, predictions))
            self._failure_limits[variant_name].check_predictions(predictions)
