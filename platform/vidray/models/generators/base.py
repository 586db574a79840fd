"""The generator interfaces, and their requests and results. This module imports no torch."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

from pydantic import Field

from vidray.errors import ModelError
from vidray.models.generators.tokenization import GeneratorTokenizer
from vidray.runtime.limits import MAX_LAYER_WIDTH
from vidray.runtime.settings import Settings
from vidray.schema import Prompt

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

Fusion = Literal["mar", "fid", "early"]

MIN_OUTPUT_TOKENS = 32
"""The smallest output token limit that an unset `max_output_tokens` resolves to."""
MAX_PRETRAINED_OUTPUT_TOKENS = 128
"""With `max_output_tokens` unset, the token limit of an output that has no end token."""


class LoraSettings(Settings):
    rank: int = Field(default=16, ge=1, le=MAX_LAYER_WIDTH)
    alpha: float = Field(default=32, gt=0, le=1e6)
    dropout: float = Field(default=0.0, ge=0, lt=1)


@dataclass(frozen=True)
class GeneratorTrainingConfig:
    """Which weights to train. If `lora` is set, only the LoRA adapters are trained."""

    train_vision: bool = True
    train_encoder: bool = True
    lora: LoraSettings | None = None


@dataclass(frozen=True)
class GenerationConfig:
    """A request's options. `max_input_tokens` and `label_smoothing` apply only to the loss."""

    fusion: Fusion | None = None
    beams: int = 6
    no_repeat_ngram: int = 3
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None
    label_smoothing: float = 0.1

    def get_target_limit(self, prompt: Prompt) -> int | None:
        """Return a training target's limit `max_output_tokens`, or None if `prompt` has options."""
        return None if prompt.options else self.max_output_tokens


@dataclass(frozen=True)
class GenerationRequest:
    """A `prompt` with `jpegs` in temporal order, and their float32 `log_weights` [frames]."""

    prompt: Prompt
    jpegs: Sequence[bytes]
    seconds: Sequence[float]
    log_weights: "Tensor | np.ndarray"
    config: GenerationConfig = GenerationConfig()


@dataclass(frozen=True)
class GenerationResult:
    text: str
    shares: Sequence[float] | None = None
    """Each frame's contribution to `text`, summing to 1. None unless the fusion is `mar`."""


class CacheStatistics(NamedTuple):
    hit_count: int = 0
    miss_count: int = 0


class Generator(Protocol):
    """Generates text from frames. A subclass has to implement only `generate_answers`."""

    name: str
    fusions: ClassVar[tuple[Fusion, ...]] = ("early",)
    """The supported fusions. The first is the default."""
    is_remote: ClassVar[bool] = False

    def __init__(self, name: str, precision: str = "auto") -> None:
        self.name = name

    @abstractmethod
    def generate_answers(self, requests: Sequence[GenerationRequest]) -> list[GenerationResult]:
        """Return an answer, a caption or one of `prompt.options` for each of `requests`."""

    @classmethod
    def resolve_fusion(cls, name: str, fusion: Fusion | None) -> Fusion:
        """Return `fusion`, or `fusions[0]` for None. Raise `ModelError` if not in `fusions`."""
        if fusion not in (None, *cls.fusions):
            raise ModelError(
                f"{name} cannot use fusion {fusion!r}. Use {' or '.join(cls.fusions)}."
            )
        return fusion or cls.fusions[0]

    @classmethod
    def load_tokenizer(cls, name: str) -> GeneratorTokenizer | None:
        """Load only the tokenizer of `name`, or return None to disable the text length checks."""
        return None

    def prepare_inference(self) -> None:
        """Freeze any local weights and move them to the default device."""
        return

    def pop_cache_statistics(self) -> CacheStatistics:
        """Return the feature cache's hits and misses since the previous call."""
        return CacheStatistics()

    def disable_cache(self) -> None:
        """Stop reading and writing cached frame features."""
        return


@runtime_checkable
class TrainableGenerator(Generator, Protocol):
    """A generator with local weights. Implementations are `torch.nn.Module`s."""

    @abstractmethod
    def prepare_training(self, config: GeneratorTrainingConfig) -> None:
        """Freeze the weights that `config` excludes, and add its LoRA adapters."""

    @abstractmethod
    def compute_loss(
        self, requests: Sequence[GenerationRequest], targets: Sequence[str]
    ) -> "Tensor":
        """Return the mean loss of `targets`. All `requests` must have the same config."""

    @abstractmethod
    def save_pretrained(self, directory: Path) -> None:
        """Write the weights and the processor to `directory`, for `load_generator` to load."""
