"""The interfaces through which inference calls a model. Importing them does not import torch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from vidray.models.config import ModelConfig
from vidray.models.generators import CacheStatistics
from vidray.models.video_batch import VideoBatch
from vidray.retrieval.retriever import RetrievalResult
from vidray.schema import Answer, Prompt
from vidray.store.frame_source import FrameSource

if TYPE_CHECKING:
    from torch import Tensor

    from vidray.models.inputs.crops import CroppedFrames


@dataclass(frozen=True)
class AnswerRequest:
    """A `prompt` about the clip `clip_id`. `config` holds the request's options."""

    prompt: Prompt
    clip_id: str
    config: ModelConfig
    retrieval: RetrievalResult | None = None
    """The result of `retrieve_evidence`; None if `config.retrieval_config` is None."""


class AnswerModel(Protocol):
    """The generation stage of a model. Subclasses inherit defaults for the optional members."""

    @property
    def is_remote(self) -> bool:
        """Whether each request is sent to a server."""
        return False

    def generate_answers(
        self,
        requests: Sequence[AnswerRequest],
        frame_source: FrameSource,
        crops: "CroppedFrames | None" = None,
    ) -> list[Answer]:
        """Answer `requests`, which share one config. `crops` is `VideoBatch.crops`."""
        ...

    def validate_config(self, config: ModelConfig) -> None:
        """Raise `ModelError` if the loaded model does not support an option in `config`."""
        return

    def pop_cache_statistics(self) -> CacheStatistics:
        """Return and reset the hit and miss counts of the feature cache."""
        return CacheStatistics()

    def disable_cache(self) -> None:
        """Disable the feature cache, for latency measurements."""
        return


class CacheableFrameSource(FrameSource, Protocol):
    """A frame source whose `fingerprint` identifies its content, such as a `Store`."""

    @property
    def fingerprint(self) -> str: ...


@runtime_checkable
class Reranker(Protocol):
    """A model that scores text-clip pairs jointly. Its config has `is_reranker` set."""

    def score_clips(
        self,
        texts: Sequence[str],
        frame_source: CacheableFrameSource,
        clip_ids: Sequence[str],
        pair_mask: np.ndarray,
        config: ModelConfig,
    ) -> np.ndarray:
        """Score `texts` against `clip_ids` as [texts, clips], with 0 where `pair_mask` is False."""

    def evict_clips(self, clip_ids: Collection[str]) -> None:
        """Evict the features of `clip_ids` that `score_clips` has cached."""

    def compute_retrieval_loss(self, texts: Sequence[str], videos: VideoBatch) -> "Tensor":
        """Return the contrastive loss, in which `texts[i]` matches `videos.clip_ids[i]`."""
