"""SeViT's config."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field, field_validator

from vidray.errors import RecipeError
from vidray.models.config import ModelConfig, SourceResolver, TextReport
from vidray.models.encoders import CLIP
from vidray.models.generators import (
    BLIP_VQA,
    MIN_OUTPUT_TOKENS,
    Fusion,
    GenerationConfig,
    LoraSettings,
    resolve_fusion,
)
from vidray.models.sevit.text_checks import check_texts
from vidray.models.video_batch import VideoBatch
from vidray.retrieval.retriever import RetrievalConfig
from vidray.retrieval.selectors import MAX_SELECTED_FRAMES, NO_VIDEO, SELECTORS
from vidray.runtime.limits import MAX_BEAMS, MAX_TOKENS
from vidray.schema import Prompt, View

if TYPE_CHECKING:
    from vidray.store import Store

MAX_MULTIPLIER = 1e6


class SevitConfig(ModelConfig):
    """A dual encoder (`retriever`) selects `train_k` or `test_k` frames for `generator`."""

    view: ClassVar[View] = "fps"
    selectors: ClassVar[tuple[str, ...]] = tuple(SELECTORS)
    request_option_fields: ClassVar[dict[str, str]] = {
        "k": "test_k",
        "selector": "selector",
        "fusion": "fusion",
    }

    family: Literal["sevit"] = "sevit"
    generator: str = BLIP_VQA
    retriever: str = CLIP
    fusion: Fusion | None = None
    """None selects the default fusion of `generator`."""

    selector: str = "mmr"
    train_k: int = Field(default=5, ge=1, le=MAX_SELECTED_FRAMES)
    test_k: int = Field(default=10, ge=1, le=MAX_SELECTED_FRAMES)
    temperature: float = Field(default=1.0, gt=0, le=MAX_MULTIPLIER)
    anneal: bool = False
    generic_discount: float = Field(default=0.7, ge=0, le=1)
    """See `RetrievalConfig.generic_discount`."""

    train_retriever: bool = True
    retriever_rate: float = Field(default=1.0, gt=0, le=MAX_MULTIPLIER)
    """The query encoder's learning rate, as a multiple of the generator's."""
    retriever_anchor: float = Field(default=1.0, ge=0, le=MAX_MULTIPLIER)
    """The weight of the loss on the query encoder's drift. 0 disables it, as in the paper."""
    train_vision: bool = True
    train_encoder: bool = True
    train_embeddings: bool = True
    lora: LoraSettings | None = None
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    max_input_tokens: int | None = Field(default=None, ge=3, le=MAX_TOKENS)
    """If set, training truncates longer questions. Options and inference are never truncated."""

    max_output_tokens: int | None = Field(default=None, ge=1, le=MAX_TOKENS)
    """The token limit of outputs and training targets. If None, `fit_output_limit` sets it."""
    beams: int = Field(default=6, ge=1, le=MAX_BEAMS)
    no_repeat_ngram: int = Field(default=3, ge=0, le=MAX_TOKENS)

    @field_validator("selector")
    @classmethod
    def _validate_selector(cls, selector: str) -> str:
        if selector not in (*SELECTORS, NO_VIDEO):
            raise ValueError(f"{selector!r} is not one of {', '.join([*SELECTORS, NO_VIDEO])}")
        return selector

    @property
    def score_temperature(self) -> float | None:
        """`temperature`, or None (equal frame weights) if `selector` ignores retrieval scores."""
        return None if self.selector in ("uniform", NO_VIDEO) else self.temperature

    @property
    def retrieval_config(self) -> RetrievalConfig | None:
        if self.selector == NO_VIDEO:
            return None
        return RetrievalConfig(self.test_k, self.selector, self.generic_discount)

    @property
    def generation_config(self) -> GenerationConfig:
        """The fields of this config that `GenerationConfig` also has."""
        return GenerationConfig(**{key: getattr(self, key) for key in vars(GenerationConfig())})

    @property
    def search_encoder(self) -> str:
        return self.retriever

    def prefetch_videos(
        self, store: "Store", clip_ids: Sequence[str], seed: int | None
    ) -> VideoBatch:
        from vidray.store.frame_source import PrefetchedFrameSource

        return VideoBatch(clip_ids, None, PrefetchedFrameSource.from_store(store, clip_ids))

    def resolve_export_paths(self, directory: Path) -> Self:
        return self.with_overrides(
            **{key: str(directory / path) for key, path in self.get_source_models().items()}
        )

    def resolve_sources(self, resolver: SourceResolver) -> Self:
        """Use `resolver` to replace an export's name by the path of its generator or retriever."""
        source_config = resolver.read_config(self.generator)
        if not isinstance(source_config, SevitConfig):
            raise RecipeError(f"model.generator cannot be {self.generator}, which is a VIOLETv2.")
        return self.with_overrides(
            generator=source_config.generator,
            retriever=resolver.resolve_encoder("model.retriever", self.retriever),
            fusion=resolve_fusion(source_config.generator, self.fusion),
        )

    def get_source_models(self) -> dict[str, str]:
        return {"generator": self.generator, "retriever": self.retriever}

    def check_texts(
        self, prompts: Sequence[Prompt], targets: Sequence[str] | None = None
    ) -> TextReport:
        k = self.test_k if targets is None else self.train_k
        frame_count = 1 if self.selector == NO_VIDEO else k
        return check_texts(self.generator, self.generation_config, frame_count, prompts, targets)

    def fit_output_limit(self, longest_target_tokens: int) -> Self:
        fitted_limit = max(MIN_OUTPUT_TOKENS, longest_target_tokens)
        return self.with_overrides(max_output_tokens=self.max_output_tokens or fitted_limit)

    def get_warm_up_config(self) -> Self | None:
        """Return a `mar` warm-up config if `train_retriever` is set and `fusion` cannot train it.

        Only `mar` can train the retriever, and only if `score_temperature` is not None.
        """
        if self.train_retriever and self.score_temperature and self.fusion in ("fid", "early"):
            return self.with_overrides(fusion="mar", anneal=False)
        return None

    def apply_warm_up_result(self, warm_up_config: ModelConfig) -> Self:
        """Freeze `warm_up_config`'s retriever. The generator restarts from its initial weights."""
        return self.with_overrides(retriever=warm_up_config.search_encoder, train_retriever=False)
