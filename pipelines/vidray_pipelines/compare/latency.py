"""Measuring the latency of one question with each frame selector."""

import time
from contextlib import suppress
from functools import partial
from statistics import median

from vidray.errors import VidrayError
from vidray.runtime.progress import show_progress
from vidray.schema import convert_table_to_samples
from vidray.tasks import Batch
from vidray_pipelines.cluster.executor import BatchWorker, Callback
from vidray_pipelines.predict.run import Predictor

TIMED_QUESTION_COUNT = 3

Measurement = tuple[str, float | None]
"""A selector's name and its latency in seconds for one question, or None if the question failed."""


def measure_latencies(predictor: Predictor, failed_ids: set[str]) -> dict[str, float | None]:
    """Return each variant's median seconds per question, or None if no question succeeded.

    It times a fixed random subset of up to `TIMED_QUESTION_COUNT` questions not in `failed_ids`.
    """
    task, variants = predictor.task, predictor.variants
    candidates = convert_table_to_samples(
        task.select_examples(TIMED_QUESTION_COUNT + len(failed_ids))
    )
    samples = [sample for sample in candidates if sample.id not in failed_ids][
        :TIMED_QUESTION_COUNT
    ]
    durations_by_selector: dict[str, list[float]] = {selector: [] for selector in variants}
    with show_progress("Timing", len(samples) * len(variants)) as progress_callback:

        def record_duration(measurement: Measurement) -> None:
            selector, latency_seconds = measurement
            if latency_seconds is not None:
                durations_by_selector[selector].append(latency_seconds)
            progress_callback(1)

        # A single batch runs on a single worker, so no other worker competes for its cores.
        batches = [samples] if samples else []
        predictor.executor.map_batches(partial(_TimingWorker, predictor), batches, record_duration)
    return {
        name: median(latencies) if latencies else None
        for name, latencies in durations_by_selector.items()
    }


class _TimingWorker(BatchWorker[Batch, Measurement]):
    def __init__(self, predictor: Predictor) -> None:
        from vidray.models.base import VideoModel

        self._predictor = predictor
        self._model = predictor.task.load_model()
        assert isinstance(self._model, VideoModel)
        # With the feature cache, each selector would reuse the frames of the previous ones.
        self._model.disable_cache()

    def process_batch(self, batch: Batch, emit_result: Callback[Measurement]) -> None:
        frame_index = self._predictor.frame_index
        for sample in batch.samples:
            for selector, task in self._predictor.variants.items():
                start_time, latency_seconds = time.perf_counter(), None
                # If a question fails, its latency is None and timing continues.
                with suppress(VidrayError):
                    # Collate again, since the latency includes reading the frames.
                    sample_batch = task.collate_batch([sample]).attach_index(frame_index)
                    task.predict_batch(self._model, sample_batch)
                    latency_seconds = time.perf_counter() - start_time
                emit_result((selector, latency_seconds))
