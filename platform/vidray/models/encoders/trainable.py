"""The interface of a text tower that can be fine-tuned."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from vidray.models.encoders.generic_questions import GENERIC_QUESTIONS


class TrainableTextEncoder(nn.Module, ABC):
    """A `TextEncoder` whose `forward` and `embed_questions` are differentiable."""

    _cached_generic_mean: Tensor | None = None

    @abstractmethod
    def forward(self, texts: Sequence[str]) -> Tensor:
        """Embed `texts` as float32 unit vectors [texts, width]."""

    @abstractmethod
    def save_pretrained(self, directory: Path) -> None:
        """Write a dual encoder to `directory`: this text tower and the unchanged image tower."""

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        return self(texts).cpu().numpy()

    def embed_questions(self, questions: Sequence[str], generic_discount: float) -> Tensor:
        if not generic_discount:
            return self(questions)
        return self(questions) - generic_discount * self._embed_generic_mean()

    def _embed_generic_mean(self) -> Tensor:
        is_trainable = any(weight.requires_grad for weight in self.parameters())
        if is_trainable or not torch.is_inference_mode_enabled():
            return self(GENERIC_QUESTIONS).mean(dim=0)
        # Cache the mean vector: it is expensive to compute, and constant while weights are frozen.
        if self._cached_generic_mean is None:
            self._cached_generic_mean = self(GENERIC_QUESTIONS).mean(dim=0)
        return self._cached_generic_mean
