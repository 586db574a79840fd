"""The text-to-video retrieval task."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vidray.inference.search import rerank_scores
from vidray.metrics import rank_of, score_ranks
from vidray.models.config import TextReport
from vidray.models.encoders import DualEncoder, load_encoder
from vidray.models.export import ModelSpec, read_search_spec
from vidray.models.interfaces import Reranker
from vidray.models.registry import AnyConfig
from vidray.models.video_batch import VideoBatch
from vidray.schema import Sample
from vidray.tasks.base import Batch, Losses, Prediction, Task, TaskModel, build_prediction


class RetrievalTask(Task):
    """Ranks the split's clips (the gallery) for each caption."""

    name = "retrieval"
    kind = "caption"
    primary_metric = "r1"
    batch_size = 128

    @classmethod
    def read_model_spec(cls, model: str | None) -> ModelSpec:
        return read_search_spec(model)

    @classmethod
    def is_trainable_with(cls, config: AnyConfig) -> bool:
        return config.is_reranker

    @property
    def retriever(self) -> str | None:
        return self.config.get_ranking().encoder

    @property
    def protocol(self) -> str:
        return self.config.get_ranking().description.format(clip_count=len(self._gallery_ids))

    @property
    def needs_negatives(self) -> bool:
        return True

    @property
    def options(self) -> tuple[str, ...]:
        return self.config.get_ranking().options

    def check_texts(self, samples: Sequence[Sample], *, is_training: bool) -> TextReport:
        return self.config.check_input_captions([sample.text for sample in samples], is_training)

    def select_validation_examples(self, limit: int | None) -> pa.Table:
        """Select `limit` rows, and restrict `_gallery_ids` to their clips to reduce run time."""
        examples = self.select_examples(limit)
        self._gallery_ids = sorted(pc.unique(examples["clip"]).to_pylist())
        return examples

    def collate_batch(self, samples: Sequence[Sample], seed: int | None = None) -> Batch:
        if seed is None:
            return Batch(samples, VideoBatch([], None, self.store))
        if self.benchmark == "didemo":
            rng = np.random.default_rng(seed)
            samples = [_sample_sentences(sample, rng) for sample in samples]
        return super().collate_batch(samples, seed)

    def load_model(self) -> TaskModel:
        return super().load_model() if self.config.is_reranker else self._encoder

    def compute_losses(self, model: TaskModel, batch: Batch, annealing_factor: float) -> Losses:
        assert isinstance(model, Reranker)
        captions = [sample.text for sample in batch.samples]
        return {self.name: model.compute_retrieval_loss(captions, batch.videos)}

    def predict_batch(self, model: TaskModel, batch: Batch) -> list[Prediction]:
        scores = self._compute_scores(model, batch)
        true_indices = np.searchsorted(self._gallery_ids, [sample.clip for sample in batch.samples])
        top_clip_ids = [self._gallery_ids[i] for i in scores.argmax(axis=1)]
        ranking_rows = zip(batch.samples, top_clip_ids, *rank_of(scores, true_indices), strict=True)
        return [
            build_prediction(sample, prediction=top_id, above=int(above_count), tied=int(tie_count))
            for sample, top_id, above_count, tie_count in ranking_rows
        ]

    def build_failed_prediction(self, sample: Sample, error: str) -> Prediction:
        """Rank the clip of `sample` below all of `_gallery_ids`, and outside the top 10."""
        rank_fields = {"above": max(len(self._gallery_ids), 10), "tied": 0}
        return super().build_failed_prediction(sample, error) | rank_fields

    def compute_metrics(
        self, samples: Sequence[Sample], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        rank_columns = (
            [prediction[key] for prediction in predictions] for key in ("above", "tied")
        )
        return score_ranks(*rank_columns)

    def _compute_scores(self, model: TaskModel, batch: Batch) -> np.ndarray:
        """Return the scores of the captions in `batch`, as [captions, gallery clips]."""
        captions = [sample.text for sample in batch.samples]
        scores = np.zeros((len(captions), len(self._gallery_ids)))
        if index := batch.videos.index:
            scores += index.compute_clip_scores(
                self._gallery_ids, self._encoder.embed_texts(captions)
            )
        if not isinstance(model, Reranker):
            return scores
        clip_ids, shortlist = self._gallery_ids, self.config.get_ranking().shortlist
        return rerank_scores(model, captions, clip_ids, scores, self.store, self.config, shortlist)

    @cached_property
    def _encoder(self) -> DualEncoder:
        assert self.retriever
        encoder = load_encoder(self.retriever)
        # Load the text tower now, so that a loading error is not recorded as a sample failure.
        encoder.embed_texts([""])
        return encoder

    @cached_property
    def _gallery_ids(self) -> list[str]:
        """The ids of all clips of the split, even if only some of the captions are predicted."""
        return sorted(pc.unique(self.load_samples()["clip"]).to_pylist())


def _sample_sentences(sample: Sample, rng: np.random.Generator) -> Sample:
    """Return the DiDeMo paragraph `sample` with a shuffled, non-empty random subset of sentences.

    `sample.answers` holds the sentences. A paragraph that was stored without them is one sentence.
    """
    sentences = sample.answers or [sample.text]
    sentence_indices = rng.permutation(len(sentences))[: rng.integers(len(sentences)) + 1]
    return replace(sample, text=" ".join(sentences[index] for index in sentence_indices))
