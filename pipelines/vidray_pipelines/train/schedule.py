"""The samples and learning rate of each rank and step, derived only from `recipe.seed`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vidray_pipelines.predict.batches import BatchSpec
from vidray_pipelines.train.recipe import Recipe

IMAGES_PER_VIDEO = 4
MAX_IMAGES_PER_MICRO_BATCH = 128


@dataclass(frozen=True)
class SampleSource:
    """`sample_count` consecutive rows of the training table. Each step reads one source."""

    sample_count: int
    task_index: int = 0
    is_images: bool = False


@dataclass(frozen=True)
class MicroBatch(BatchSpec):
    weight: float = 0.0
    """Its fraction of the step's samples, or 0 for padding that keeps the ranks synchronized."""


@dataclass(frozen=True)
class Schedule:
    """Splits each epoch into steps, and each step into seeded micro-batches."""

    recipe: Recipe
    sources: Sequence[SampleSource]
    worker_count: int
    micro_batch_size: int

    @property
    def steps_per_epoch(self) -> int:
        return sum(
            math.ceil(source.sample_count / self._get_batch_sizes(source)[0])
            for source in self.sources
        )

    @property
    def step_count(self) -> int:
        step_count = self.recipe.epochs * self.steps_per_epoch
        return min(step_count, self.recipe.max_steps or step_count)

    @property
    def epoch_count(self) -> int:
        return math.ceil(self.step_count / self.steps_per_epoch)

    @property
    def accumulation_steps(self) -> int:
        """The number of micro-batches per rank and step."""
        return math.ceil(self.recipe.batch_size / (self.micro_batch_size * self.worker_count))

    def compute_lr_factor(self, step: int) -> float:
        """Return the fraction of the peak learning rate at the zero-based `step`."""
        settings = self.recipe.optimizer
        warmup_steps = round(settings.warmup * self.step_count)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        decay_factor = (self.step_count - step) / max(1, self.step_count - warmup_steps)
        return max(decay_factor, min(1, settings.least_rate / settings.learning_rate))

    def compute_anneal_factor(self, epoch: int) -> float:
        """Return 1 for the first `epoch`, decreasing linearly to 0 for the last."""
        return (self.epoch_count - 1 - epoch) / max(1, self.epoch_count - 1)

    def iter_micro_batches(self, epoch: int, rank: int) -> Iterator[MicroBatch]:
        """Yield the micro-batches of `rank`. A source's last batch may be partial."""
        rng = np.random.default_rng([self.recipe.seed, epoch])
        batches = self._shuffle_batches(rng)[: self.step_count - epoch * self.steps_per_epoch]
        micro_batch_count = self.accumulation_steps * self.worker_count
        for source, batch_rows in batches:
            step_seed, micro_batch_size = int(rng.integers(2**62)), self._get_batch_sizes(source)[1]
            for batch_index in range(rank, micro_batch_count, self.worker_count):
                row_indices = batch_rows[
                    batch_index * micro_batch_size : (batch_index + 1) * micro_batch_size
                ]
                weight = len(row_indices) / len(batch_rows)
                yield MicroBatch(
                    row_indices if weight else batch_rows[:1],
                    source.task_index,
                    step_seed + batch_index,
                    weight,
                )

    def _shuffle_batches(self, rng: np.random.Generator) -> list[tuple[SampleSource, np.ndarray]]:
        """Return the row indices of all sources' batches, shuffled and interleaved with `rng`."""
        batches, first_row = [], 0
        for source in self.sources:
            row_indices = first_row + rng.permutation(source.sample_count)
            batch_size = self._get_batch_sizes(source)[0]
            batches += [
                (source, row_indices[i : i + batch_size])
                for i in range(0, len(row_indices), batch_size)
            ]
            first_row += source.sample_count
        return [batches[index] for index in rng.permutation(len(batches))]

    def _get_batch_sizes(self, source: SampleSource) -> tuple[int, int]:
        """Return the batch and micro-batch sizes of `source`, larger for images than for videos."""
        batch_size, video_count = self.recipe.batch_size, self.micro_batch_size
        if not source.is_images:
            return batch_size, video_count
        image_count = min(IMAGES_PER_VIDEO * video_count, MAX_IMAGES_PER_MICRO_BATCH)
        image_count = max(video_count, image_count)
        return batch_size * image_count // video_count, image_count
