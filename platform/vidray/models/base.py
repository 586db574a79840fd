"""The base class of the model families."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from vidray.models.config import ModelConfig
from vidray.models.interfaces import AnswerModel
from vidray.models.video_batch import VideoBatch
from vidray.retrieval.frame_index import FrameIndex
from vidray.retrieval.retriever import Retriever
from vidray.runtime.devices import get_default_device
from vidray.schema import Prompt


class VideoModel(nn.Module, AnswerModel):
    """A complete model. Subclasses are constructed as `cls(config, trainable=, precision=)`."""

    config: ModelConfig
    """The construction and training config. Inference options are passed per request."""

    def __init__(self) -> None:
        super().__init__()
        self.device: torch.device = get_default_device()

    def create_retriever(self, index: FrameIndex | None) -> Retriever | None:
        """Return the model's retriever over `index`, or None if it reads fixed frames."""
        return None

    @abstractmethod
    def compute_loss(
        self,
        prompts: Sequence[Prompt],
        videos: VideoBatch,
        targets: Sequence[str],
        annealing_factor: float,
    ) -> Tensor:
        """Return the mean loss of `targets`.

        `annealing_factor` is 1 in the first epoch and 0 in the last.
        """

    @abstractmethod
    def save_weights(self, directory: Path) -> ModelConfig:
        """Write the weights to `directory`, and return a config with paths relative to it."""

    def has_weight_decay(self, name: str, weight: Tensor) -> bool:
        """Return whether weight decay applies to `weight`, the parameter named `name`."""
        return weight.ndim > 1

    def get_lr_multiplier(self, name: str) -> float:
        """Return the multiplier of the recipe's learning rate for the parameter `name`."""
        return 1.0
