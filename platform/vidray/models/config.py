"""The base class of model configs. Data workers import it, so it must not import torch."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol, Self

from vidray.errors import VidrayError
from vidray.models.video_batch import VideoBatch
from vidray.retrieval.retriever import RetrievalConfig
from vidray.runtime.settings import Settings
from vidray.schema import Prompt, View

if TYPE_CHECKING:
    from vidray.store import Store


@dataclass(frozen=True)
class TextReport:
    """The result of `ModelConfig.check_texts`."""

    errors: Mapping[int, str] = field(default_factory=dict)
    """Maps the index of each invalid sample to an error message that includes an error hint."""
    truncated_prompt_count: int = 0
    """The number of training prompts that an explicit `max_input_tokens` truncates."""
    truncated_target_count: int = 0
    """The number of training targets that an explicit `max_output_tokens` truncates."""
    longest_target_tokens: int = 0
    """The smallest `max_output_tokens` that fits every target that is not in `errors`."""


@dataclass(frozen=True)
class Ranking:
    """How the retrieval task ranks clips: by `encoder`, if any, and then by a `Reranker`."""

    encoder: str | None
    shortlist: int | None = None
    """The number of top-ranked clips to rerank, or None to rerank all clips."""
    options: tuple[str, ...] = ()
    """The options of `evaluate` that affect the ranking."""
    description: str = "best frame by the encoder, among {clip_count} clips"


class SourceResolver(Protocol):
    """Resolves the model names in a recipe, which may be MLflow URIs or relative paths."""

    def resolve_path(self, source: str) -> str:
        """Return `source` as an absolute path if it is an MLflow URI or a path, else unchanged."""

    def resolve_encoder(self, key: str, source: str) -> str:
        """Return the dual encoder in `source`, or raise a `RecipeError` that names `key`."""

    def read_config(self, source: str) -> "ModelConfig":
        """Return the config of `source`, an export or a pretrained generator."""


class ModelConfig(Settings):
    """A model family's settings and capabilities: the `model` section of a recipe or an export."""

    view: ClassVar[View]
    """The stored view that the model reads."""
    request_option_fields: ClassVar[dict[str, str]]
    """Maps each request option to the field that it overrides."""
    is_reranker: ClassVar[bool] = False
    """Whether the model is a `Reranker`, whose scores replace those of `search_encoder`."""
    selectors: ClassVar[tuple[str, ...]] = ("uniform",)

    def apply_request_options(self, **options: object) -> Self:
        """Return a validated copy with request `options`, such as `k`. None values are ignored."""
        field_names = self.request_option_fields
        overrides = {key: value for key, value in options.items() if value is not None}
        if unsupported_keys := sorted(overrides.keys() - field_names.keys()):
            raise VidrayError(
                f"{unsupported_keys[0]} does not apply to this model, which takes "
                f"{', '.join(field_names)}."
            )
        return self.with_overrides(**{field_names[key]: overrides[key] for key in overrides})

    @abstractmethod
    def prefetch_videos(
        self, store: "Store", clip_ids: Sequence[str], seed: int | None
    ) -> VideoBatch:
        """Prefetch `clip_ids` from `store` in a data worker. `seed` is set only for training."""

    @abstractmethod
    def resolve_export_paths(self, directory: Path) -> Self:
        """Return a copy whose relative paths are resolved against the export's `directory`."""

    @abstractmethod
    def resolve_sources(self, resolver: SourceResolver) -> Self:
        """Return a copy whose model names `resolver` has validated and resolved for all workers."""

    @abstractmethod
    def get_source_models(self) -> dict[str, str]:
        """Return the name of the model that initializes each component."""

    @property
    def retrieval_config(self) -> RetrievalConfig | None:
        """The options of the retrieval stage, or None if the model answers without retrieval."""
        return None

    @property
    @abstractmethod
    def search_encoder(self) -> str:
        """The dual encoder whose index a search with this model reads."""

    def compute_search_depth(self, top: int) -> int:
        """Return the number of clips to retrieve from the index for `top` results."""
        return top

    def get_ranking(self) -> Ranking:
        """Return the `Ranking` with which the retrieval task evaluates this model."""
        return Ranking(self.search_encoder)

    def check_texts(
        self, prompts: Sequence[Prompt], targets: Sequence[str] | None = None
    ) -> TextReport:
        """Check that `prompts` and `targets` fit the context length, without loading weights.

        If `targets` is None, `prompts` are checked for inference, and otherwise for training.
        """
        return TextReport()

    def check_input_captions(self, captions: Sequence[str], is_training: bool) -> TextReport:
        """Check the lengths of the `captions` that are input to pre-training and retrieval."""
        return TextReport()

    def fit_output_limit(self, longest_target_tokens: int) -> Self:
        """Return a copy whose `max_output_tokens`, if unset, fits `longest_target_tokens`."""
        return self

    def count_unlearnable_answers(self, answers: Iterable[str]) -> int:
        """Count the `answers` to open questions that the model cannot output."""
        return 0

    def to_fine_tuning_config(self) -> Self:
        """Return a copy without pre-training objectives."""
        return self

    def get_warm_up_config(self) -> Self | None:
        """Return the config of a training run that must precede the main run, if any."""
        return None

    def apply_warm_up_result(self, warm_up_config: "ModelConfig") -> Self:
        """Return the main run's config, given `warm_up_config` from the warm-up run's export."""
        return self
