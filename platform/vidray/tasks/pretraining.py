"""Self-supervised pre-training on captioned videos and images."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Protocol, Self, runtime_checkable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vidray.datasets.columns import SAMPLE_SCHEMA
from vidray.errors import VidrayError
from vidray.models.config import TextReport
from vidray.models.export import ModelSpec
from vidray.models.registry import AnyConfig
from vidray.models.video_batch import VideoBatch
from vidray.schema import Sample
from vidray.store.tables import replace_column
from vidray.tasks.base import Batch, Losses, Prediction, SampleStream, Task, split_into_batches


@runtime_checkable
class PretrainableConfig(Protocol):
    """The config of a model that supports pre-training."""

    @property
    def pretrains_on_text(self) -> bool: ...
    def to_pretraining_config(self) -> Self: ...
    def to_image_config(self) -> Self: ...


@runtime_checkable
class PretrainableModel(Protocol):
    """The model of a `PretrainableConfig`."""

    def compute_pretraining_losses(
        self, captions: Sequence[str], videos: VideoBatch, is_image_batch: bool
    ) -> Losses: ...
    def render_masking_preview(self, captions: Sequence[str], videos: VideoBatch) -> bytes | None:
        """Return a PNG of the masked `videos`, or None if no visual input is masked."""


class PretrainingTask(Task):
    """Trains the objectives in `model.pretraining`. Validation reports the same losses."""

    name = "pretrain"
    kind = "caption"
    primary_metric = "loss"
    higher_is_better = False

    @classmethod
    def read_model_spec(cls, model: str | None) -> ModelSpec:
        raise VidrayError("pretrain is a task of `vidray train`. To score, use --task retrieval.")

    @classmethod
    def is_trainable_with(cls, config: AnyConfig) -> bool:
        return isinstance(config, PretrainableConfig)

    @classmethod
    def build_training_config(cls, config: AnyConfig) -> AnyConfig:
        assert isinstance(config, PretrainableConfig)
        return config.to_pretraining_config()

    @property
    def needs_negatives(self) -> bool:
        return isinstance(self.config, PretrainableConfig) and self.config.pretrains_on_text

    def load_samples(self) -> pa.Table:
        caption_samples = super().load_samples()
        if self.needs_negatives:
            return caption_samples
        # With `use_text=false`, each video is one sample. Unlabeled videos belong to `train`.
        video_ids = self.store.clips().filter(~pc.field("is_image"))["id"]
        split_samples = (
            caption_samples if len(caption_samples) else self.store.samples(split=self.split)
        )
        is_in_split = pc.is_in(video_ids, split_samples["clip"])
        if self.split == "train":
            is_labeled = pc.is_in(video_ids, self.store.samples()["clip"])
            is_in_split = pc.or_(is_in_split, pc.invert(is_labeled))
        clip_ids = video_ids.filter(is_in_split)
        empty_row = vars(Sample("", "", self.kind, self.split, ""))
        rows = pa.Table.from_pylist([empty_row], SAMPLE_SCHEMA).take(np.zeros(len(clip_ids), int))
        return replace_column(replace_column(rows, "id", clip_ids), "clip", clip_ids)

    def require_samples(self) -> None:
        # With `use_text=false`, an image store has no samples, which is valid with a video store.
        if self.needs_negatives:
            super().require_samples()

    def check_texts(self, samples: Sequence[Sample], *, is_training: bool) -> TextReport:
        """Apply `max_input_tokens` regardless of `is_training`: validation computes losses."""
        captions = [sample.text for sample in samples]
        return self.config.check_input_captions(captions, is_training=True)

    def build_streams(self) -> list[SampleStream]:
        samples = self.load_samples()
        is_image = pc.is_in(samples["clip"], self._image_ids)
        video_samples, image_samples = samples.filter(pc.invert(is_image)), samples.filter(is_image)
        return [SampleStream(video_samples), SampleStream(image_samples, is_image_stream=True)]

    def compute_batch_indices(self, examples: pa.Table) -> list[np.ndarray]:
        """Shuffle `examples` so that batches have negatives. Batch images and videos separately."""
        is_image = pc.is_in(examples["clip"], self._image_ids).to_numpy()
        row_indices = np.random.default_rng(0).permutation(len(examples))
        index_groups = filter(
            len, (row_indices[~is_image[row_indices]], row_indices[is_image[row_indices]])
        )
        return [
            rows[i] for rows in index_groups for i in split_into_batches(len(rows), self.batch_size)
        ]

    def collate_batch(self, samples: Sequence[Sample], seed: int | None = None) -> Batch:
        config, clip_ids = self.config, [sample.clip for sample in samples]
        assert isinstance(config, PretrainableConfig)
        if self.store.is_image(clip_ids[0]):
            config = config.to_image_config()
        return Batch(samples, config.prefetch_videos(self.store, clip_ids, seed))

    def compute_losses(self, model: object, batch: Batch, annealing_factor: float) -> Losses:
        assert isinstance(model, PretrainableModel)
        captions = [sample.text for sample in batch.samples]
        is_image_batch = self.store.is_image(batch.samples[0].clip)
        return model.compute_pretraining_losses(captions, batch.videos, is_image_batch)

    def render_previews(self, model: object, samples: Sequence[Sample]) -> dict[str, bytes]:
        assert isinstance(model, PretrainableModel)
        captions = [sample.text for sample in samples]
        png_bytes = model.render_masking_preview(captions, self.collate_batch(samples).videos)
        return {"masking": png_bytes} if png_bytes else {}

    def predict_batch(self, model: object, batch: Batch) -> list[Prediction]:
        """Return the losses of `batch` for each sample. The mask seed is fixed over epochs."""
        import torch

        with torch.no_grad(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(zlib.crc32(batch.samples[0].id.encode()))
            loss_tensors = self.compute_losses(model, batch, 0)
        losses = {name: float(tensor) for name, tensor in loss_tensors.items()}
        return [{"id": sample.id, "losses": losses} for sample in batch.samples]

    def build_failed_prediction(self, sample: Sample, error: str) -> Prediction:
        """Return a prediction with empty `losses`. The sample is reported in `failed_samples`."""
        return super().build_failed_prediction(sample, error) | {"losses": {}}

    def compute_metrics(
        self, samples: Sequence[Sample], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        sample_losses = [prediction["losses"] for prediction in predictions]
        mean_losses = {
            f"loss/{name}": fmean(losses[name] for losses in sample_losses if name in losses)
            for name in sorted(set().union(*sample_losses))
        }
        return {"loss": sum(mean_losses.values()), **mean_losses}

    @cached_property
    def _image_ids(self) -> pa.Array:
        return self.store.clips().filter(pc.field("is_image"))["id"].combine_chunks()
