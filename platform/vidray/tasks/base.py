"""The task interface of training and evaluation.

Data workers import tasks for collation, so this package imports torch only lazily.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vidray.datasets.catalog import select_benchmark
from vidray.datasets.entries import normalize_split
from vidray.errors import StoreError
from vidray.models.config import TextReport
from vidray.models.export import ModelSpec, read_spec
from vidray.models.registry import AnyConfig, load_model
from vidray.models.video_batch import VideoBatch
from vidray.retrieval.frame_index import FrameIndex
from vidray.schema import Sample, SampleKind
from vidray.store import Store

if TYPE_CHECKING:
    from torch import Tensor

    from vidray.models.base import VideoModel
    from vidray.models.encoders import DualEncoder

TaskModel: TypeAlias = "VideoModel | DualEncoder"
Prediction = dict[str, Any]
"""One line of a predictions file."""
Losses = dict[str, "Tensor"]
"""The loss terms by name. Training minimises their sum."""


@dataclass(frozen=True)
class Batch:
    """Collated samples and their video inputs."""

    samples: Sequence[Sample]
    videos: VideoBatch

    def attach_index(self, index: FrameIndex | None) -> "Batch":
        """Return a copy that retrieves frames from `index`."""
        return replace(self, videos=replace(self.videos, index=index))


@dataclass(frozen=True)
class SampleStream:
    """Training samples that can be batched together."""

    samples: pa.Table
    is_image_stream: bool = False


class Task(ABC):
    """A task on one `split` of one `store`, for the model that `config` describes."""

    name: ClassVar[str]
    """The task's key in `TASKS`."""
    kind: ClassVar[SampleKind]
    primary_metric: ClassVar[str]
    """The metric that ranks models and checkpoints."""
    higher_is_better: ClassVar[bool] = True
    batch_size: ClassVar[int] = 16
    """The prediction batch size. It is fixed, so that metrics do not depend on the worker count."""

    def __init__(
        self, store: Store, split: str, config: AnyConfig, benchmark: str | None = None
    ) -> None:
        self.store = store
        self.split = normalize_split(split)
        self.config = config
        stored_benchmarks = pc.unique(store.samples(kind=self.kind)["benchmark"]).to_pylist()
        self.benchmark = select_benchmark(self.name, stored_benchmarks, benchmark)

    def __getstate__(self) -> dict[str, Any]:
        """Omit cached properties, since data workers do not need cached tables or models."""
        state = vars(self).copy()
        for attribute_name in vars(self):
            if isinstance(getattr(type(self), attribute_name, None), cached_property):
                del state[attribute_name]
        return state

    def replace_config(self, config: AnyConfig) -> Self:
        """Return this task with the request options in `config`, for the same model weights."""
        if config == self.config:
            return self
        task = copy(self)
        task.config = config
        return task

    @classmethod
    def read_model_spec(cls, model: str | None) -> ModelSpec:
        """Return the spec of `model`, the `--model` option. None selects the task's default."""
        return read_spec(model)

    @classmethod
    def is_trainable_with(cls, config: AnyConfig) -> bool:
        """Return whether `config`'s model has the capability that `compute_losses` requires."""
        return True

    @classmethod
    def build_training_config(cls, config: AnyConfig) -> AnyConfig:
        """Return a recipe's model `config` with only the objectives that this task trains."""
        return config.to_fine_tuning_config()

    @property
    def retriever(self) -> str | None:
        """The encoder whose index the batches require, if any."""
        return self.config.retriever

    @property
    def protocol(self) -> str | None:
        """A description of the evaluation protocol, if the task has several."""
        return None

    @property
    def needs_negatives(self) -> bool:
        """Whether the loss uses the other samples of a batch as negatives."""
        return False

    @property
    def options(self) -> tuple[str, ...]:
        """The options of `evaluate` that apply to this task."""
        return ("selector", "k", "fusion")

    def load_samples(self) -> pa.Table:
        """Return the labelled rows of `split`, one per training example."""
        return self.store.samples(self.kind, self.split, self.benchmark)

    def build_streams(self) -> list[SampleStream]:
        """Partition the rows of `load_samples` into groups that can be batched together."""
        return [SampleStream(self.load_samples())]

    def require_samples(self) -> None:
        """Raise `StoreError` if `load_samples` returns no rows for `split`."""
        if len(self.load_samples()):
            return
        sample_groups = (
            self.store.samples().group_by(["kind", "split"]).aggregate([([], "count_all")])
        )
        count_descriptions = sorted(
            "{count_all} {kind} in {split}".format(**row) for row in sample_groups.to_pylist()
        )
        raise StoreError(
            f"{self.store.location} has no {self.kind} samples in the split {self.split!r}. "
            f"It has {', '.join(count_descriptions) or 'no labels: ingest a manifest with labels'}."
        )

    def count_unlearnable_samples(self) -> int:
        """Count the samples whose label the model cannot output."""
        return 0

    def check_texts(self, samples: Sequence[Sample], *, is_training: bool) -> TextReport:
        """Report the `samples` whose text exceeds the model's context or is truncated."""
        return TextReport()

    def select_examples(self, limit: int | None = None) -> pa.Table:
        """Return the rows to predict, sorted by clip. `limit` takes a seeded random subset."""
        rows = self._get_evaluation_rows()
        if limit is not None and limit < len(rows):
            rows = rows.take(np.random.default_rng(0).permutation(len(rows))[:limit])
        return rows.sort_by([("clip", "ascending"), ("id", "ascending")])

    def select_validation_examples(self, limit: int | None) -> pa.Table:
        """Return at most `limit` rows to predict for validation during training."""
        return self.select_examples(limit)

    def compute_batch_indices(self, examples: pa.Table) -> list[np.ndarray]:
        """Return the row indices into `examples` of each prediction batch."""
        return split_into_batches(len(examples), self.batch_size)

    def collate_batch(self, samples: Sequence[Sample], seed: int | None = None) -> Batch:
        """Collate `samples`. `seed` is set only in training, and seeds frame sampling and crops."""
        clip_ids = [sample.clip for sample in samples]
        return Batch(samples, self.config.prefetch_videos(self.store, clip_ids, seed))

    def load_model(self) -> TaskModel:
        """Load the model that `config` describes, for prediction."""
        return load_model(self.config)

    def render_previews(self, model: "VideoModel", samples: Sequence[Sample]) -> dict[str, bytes]:
        """Return PNG visualizations of `model`'s training progress on `samples`, by name."""
        return {}

    @abstractmethod
    def compute_losses(self, model: "VideoModel", batch: Batch, annealing_factor: float) -> Losses:
        """Return the loss terms, each averaged over `batch`."""

    @abstractmethod
    def predict_batch(self, model: TaskModel, batch: Batch) -> list[Prediction]:
        """Return one prediction per sample of `batch`, in order, using `self.config`."""

    def build_failed_prediction(self, sample: Sample, error: str) -> Prediction:
        """Return a prediction for `sample`, which raised `error`. It must be scored as wrong."""
        return build_prediction(sample, answers=sample.answers, prediction="", error=error)

    @abstractmethod
    def compute_metrics(
        self, samples: Sequence[Sample], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        """Compute the metrics of `predictions` over all `samples`."""

    def _get_evaluation_rows(self) -> pa.Table:
        return self.load_samples()


def build_prediction(sample: Sample, **fields: object) -> Prediction:
    """Return the keys that identify `sample`, followed by `fields`."""
    return {"id": sample.id, "clip": sample.clip, "text": sample.text, **fields}


def split_into_batches(row_count: int, batch_size: int) -> list[np.ndarray]:
    """Split `range(row_count)` into consecutive index arrays of at most `batch_size`."""
    return np.split(np.arange(row_count), range(batch_size, row_count, batch_size))
