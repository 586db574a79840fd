"""The encoder interfaces. This module imports no torch."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from vidray.errors import ModelError
from vidray.models.encoders.generic_questions import GENERIC_QUESTIONS
from vidray.schema import EncoderId

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn

    from vidray.models.encoders.trainable import TrainableTextEncoder
    from vidray.models.inputs.transforms import SquareImageTransform


class PatchEncoder(NamedTuple):
    """A frozen image tower, where `module(pixels)[1]` has shape [images, patches, width]."""

    module: "nn.Module"
    transform: "SquareImageTransform"
    width: int


class TextEncoder(Protocol):
    @abstractmethod
    def embed_texts(self, texts: Sequence[str]) -> "np.ndarray":
        """Embed `texts` as float32 unit vectors [texts, width]."""

    def embed_questions(self, questions: Sequence[str], generic_discount: float) -> "Tensor":
        """Embed `questions` as vectors [questions, width], with a generic component subtracted.

        That component is `generic_discount` times the mean vector of `GENERIC_QUESTIONS`.
        Subtracting it lowers the scores of frames, such as title cards, that match any question.
        """
        import torch

        vectors = torch.from_numpy(self.embed_texts([*questions, *GENERIC_QUESTIONS]))
        return vectors[: len(questions)] - generic_discount * vectors[len(questions) :].mean(dim=0)


class DualEncoder(TextEncoder, Protocol):
    """Embeds frames and texts. The constructor must not load weights."""

    name: str

    def __init__(self, name: str, precision: str = "auto") -> None:
        self.name = name

    @property
    @abstractmethod
    def encoder_id(self) -> EncoderId:
        """The key of stored vectors. It must depend on the image weights and the preprocessing."""

    @abstractmethod
    def embed_images(
        self, jpegs: Sequence[bytes], progress_callback: Callable[[int], None] | None = None
    ) -> "np.ndarray":
        """Embed `jpegs` as float16 unit vectors [frames, width].

        `progress_callback` receives the frame count of each batch.
        """

    def preload_image_tower(self) -> None:
        """Load the image tower now, instead of in the first call to `embed_images`."""
        return

    def compute_legacy_fingerprint(self) -> str:
        """Return the fingerprint under which vidray 0.2.0 stored this encoder's vectors."""
        return self.encoder_id.fingerprint

    def load_trainable_text_encoder(self) -> "TrainableTextEncoder":
        """Load a new copy of the text tower on the CPU."""
        raise ModelError(f"The encoder {self.name} cannot be trained. Name a CLIP.")

    def load_patch_encoder(self) -> PatchEncoder:
        """Load a new copy of the image tower that also returns its patch tokens."""
        raise ModelError(f"The encoder {self.name} provides no patch features. Name a CLIP.")
