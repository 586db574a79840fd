"""VIOLETv2's settings: the `model` section of a recipe, and part of an exported model."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from vidray.errors import RecipeError
from vidray.models.config import ModelConfig, Ranking, SourceResolver, TextReport
from vidray.models.encoders import CLIP
from vidray.models.video_batch import VideoBatch
from vidray.models.weights import resolve_model_file
from vidray.runtime import limits
from vidray.runtime.settings import Settings
from vidray.schema import Prompt, View

if TYPE_CHECKING:
    from vidray.models.violet.tokenization import TaskTokenizer
    from vidray.store import Store

PATCH_SIZE = 32
"""The width and height, in pixels, of the patch that becomes one video token."""
MAX_FRAME_COUNT = 6
MAX_GRID_SIZE = 14
MAX_MULTIPLIER = 1e6
DEFAULT_SHORTLIST_SIZE = 32
DEFAULT_OUTPUT_TOKENS = 50
FRAME_ORDER = "order"
EXPORT_KEYS = ("weights", "backbone", "side", "fusion_layers")
"""The settings that an export in `weights` overrides."""
LossWeight = Annotated[float, Field(gt=0, le=MAX_MULTIPLIER)]
MaskingStrategy = Literal["random", "blockwise", "attended"]
LayerCount = Annotated[int, Field(ge=1, le=limits.MAX_LAYER_COUNT)]

SWIN_SIZES = {
    "tiny": {"width": 96, "depths": (2, 2, 6, 2)},
    "small": {"width": 96, "depths": (2, 2, 18, 2)},
    "base": {"width": 128, "depths": (2, 2, 18, 2)},
    "large": {"width": 192, "depths": (2, 2, 18, 2)},
}


@dataclass(frozen=True)
class TargetEntry:
    """A masked visual modeling target, described so that validation need not import torch."""

    class_path: str
    """`module:Class` within the `targets` package."""
    min_frame_count: int = 1
    required_teacher: str = ""
    """A description of the teacher that `teachers` must specify, if there is no default."""


TARGETS = {
    "pixel": TargetEntry("pixels:PixelTarget"),
    "hog": TargetEntry("pixels:HogTarget"),
    "depth": TargetEntry("features:DepthTarget"),
    "flow": TargetEntry("flow:OpticalFlowTarget", min_frame_count=2),
    "sif": TargetEntry("features:SpatialFeatureTarget"),
    "tvf": TargetEntry(
        "features:TemporalFeatureTarget",
        required_teacher="a Video Swin other than model.backbone_init, such as Video Swin-L",
    ),
    "vq": TargetEntry("features:VisualTokenTarget"),
    "clip": TargetEntry("features:ClipFeatureTarget"),
}


class SwinShape(Settings):
    """A Video Swin's architecture: a name in `SWIN_SIZES`, or explicit values."""

    width: int = Field(default=128, ge=1, le=limits.MAX_LAYER_WIDTH)
    depths: tuple[LayerCount, LayerCount, LayerCount, LayerCount] = (2, 2, 18, 2)
    head_width: int = Field(default=32, ge=1, le=limits.MAX_LAYER_WIDTH)

    @model_validator(mode="before")
    @classmethod
    def _expand_size_name(cls, values: Any) -> Any:
        if isinstance(values, str) and values not in SWIN_SIZES:
            raise ValueError(f"{values!r} is not one of {', '.join(SWIN_SIZES)}")
        return SWIN_SIZES[values] if isinstance(values, str) else values

    @model_validator(mode="after")
    def _check_head_width(self) -> Self:
        if self.width % self.head_width:
            raise ValueError("width must be a multiple of head_width")
        return self


class PretrainingSettings(Settings):
    targets: tuple[str, ...] = ("sif",)
    """Keys of `TARGETS`, or only `order` for frame order modeling. Empty disables both."""
    teachers: dict[str, str] = Field(default_factory=dict)
    """Overrides of each target's `default_teacher`, by target name."""
    masking: tuple[MaskingStrategy, ...] = Field(default=("random", "blockwise"), min_length=1)
    video_ratio: float = Field(default=0.3, gt=0, lt=1)
    text_ratio: float = Field(default=0.15, gt=0, lt=1)
    distance: Literal["l1", "l2"] = "l1"
    head: Literal["linear", "mlp"] | None = None
    """None selects the paper's head for each target."""
    use_text: bool = True
    negatives: int = Field(default=3, ge=1, le=limits.MAX_BATCH_SIZE)
    symmetric_matching: bool = False
    """Also rank each caption's video among the videos that the caption was fused with. The paper
    ranks only captions, which leaves a per-video score offset unconstrained."""
    loss_weights: dict[str, LossWeight] = Field(default_factory=dict)
    """Loss multipliers by name: `vtm`, `mlm` or a target name. The default is 1."""

    @field_validator("targets", "masking", mode="before")
    @classmethod
    def _wrap_single_name(cls, names: Any) -> Any:
        return (names,) if isinstance(names, str) else names

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        target_names = [*TARGETS, FRAME_ORDER]
        for name in (*self.targets, *self.teachers):
            if name not in target_names:
                raise ValueError(f"the target {name!r} is not one of {', '.join(target_names)}")
        for name in self.loss_weights:
            if name not in (loss_names := ["vtm", "mlm", *target_names]):
                raise ValueError(f"loss_weights.{name} is not one of {', '.join(loss_names)}")
        if FRAME_ORDER in self.targets and len(self.targets) > 1:
            raise ValueError(f"{FRAME_ORDER} excludes the other targets: specify it alone")
        for name in self.targets:
            if name in TARGETS and TARGETS[name].required_teacher and name not in self.teachers:
                description = TARGETS[name].required_teacher
                raise ValueError(f"{name} needs {description}. Set teachers.{name} to its file")
        if not self.use_text and not self.targets:
            raise ValueError("use_text=false with empty targets leaves no loss to train")
        return self


class VioletConfig(ModelConfig):
    view: ClassVar[View] = "count"
    retriever: ClassVar[None] = None
    is_reranker: ClassVar[bool] = True
    request_option_fields: ClassVar[dict[str, str]] = {
        "k": "frames",
        "selector": "selector",
        "shortlist": "shortlist",
        "average_clips": "average_clips",
    }

    family: Literal["violet"] = "violet"
    weights: str | None = None
    """An export to start from. If set, `backbone_init` and `text_init` are ignored."""
    backbone: SwinShape = SwinShape()
    side: int = Field(
        default=224, ge=PATCH_SIZE, le=PATCH_SIZE * MAX_GRID_SIZE, multiple_of=PATCH_SIZE
    )
    fusion_layers: int | None = Field(default=None, ge=1, le=limits.MAX_LAYER_COUNT)
    """The number of `text_init`'s layers that the fusion encoder uses. None uses all."""
    backbone_init: str = "kinetics"
    text_init: str = "google-bert/bert-base-uncased"

    frames: int = Field(default=5, ge=1, le=MAX_FRAME_COUNT)
    selector: Literal["uniform"] = "uniform"
    max_input_tokens: int | None = Field(default=None, ge=3, le=limits.MAX_TOKENS)
    """If set, training truncates longer captions and questions. Options are never truncated."""
    max_output_tokens: int | None = Field(default=None, ge=3, le=limits.MAX_TOKENS)
    """The maximum length of a generated caption, in tokens. If None, `fit_output_limit` sets it."""
    choice: Literal["matching", "digits"] = "matching"
    option_separator: bool = True
    """With `choice: matching`, put [SEP] between the question and the option."""
    shortlist: int | None = Field(default=None, ge=1, le=limits.MAX_SEARCH_RESULTS)
    """In retrieval, rerank only the `shortlist` clips that `shortlist_encoder` ranks highest."""
    shortlist_encoder: str = CLIP
    average_clips: bool = False
    """In retrieval, average the video tokens over every strided sampling of the stored frames."""

    dropout: float | None = Field(default=None, ge=0, lt=1)
    """The dropout probability in the text embeddings, fusion encoder and heads. None keeps each
    layer's default."""
    balanced_init: bool = False
    """Initialize video tokens to the scale of text tokens, and matching scores near 0. This
    shortens the initial plateau of the matching loss."""
    uniform_attention_gain: float | None = Field(default=None, gt=0, le=MAX_MULTIPLIER)
    """If set, the last fusion layer starts with uniform attention, whose output is multiplied by
    `uniform_attention_gain`. A text model's first layer leaves [CLS] almost constant, so the
    matching loss requires this setting when `fusion_layers` is 1."""
    drop_path: float = Field(default=0.2, ge=0, lt=1)
    backbone_rate: float = Field(default=1.0, ge=0, le=MAX_MULTIPLIER)
    """The backbone's learning rate as a multiple of `optimizer.learning_rate`. 0 freezes it."""
    pretraining: PretrainingSettings | None = None

    @model_validator(mode="after")
    def _check_frame_count(self) -> Self:
        for target_name in self.pretraining.targets if self.pretraining else ():
            min_count = 2 if target_name == FRAME_ORDER else TARGETS[target_name].min_frame_count
            if self.frames < min_count:
                raise ValueError(f"the target {target_name} needs at least {min_count} frames")
        return self

    @property
    def text_source(self) -> str:
        """The directory or model id of the tokenizer and BERT's configuration."""
        return str(Path(self.weights) / "text") if self.weights else self.text_init

    @property
    def search_encoder(self) -> str:
        return self.shortlist_encoder

    def compute_search_depth(self, top: int) -> int:
        return max(top, self.shortlist or DEFAULT_SHORTLIST_SIZE)

    def get_ranking(self) -> Ranking:
        scope = f"CLIP's best {self.shortlist} of" if self.shortlist else "exhaustive over"
        sampling = "all strided samplings averaged" if self.average_clips else "even frames"
        description = f"matching head, {scope} {{clip_count}} clips, {sampling}"
        encoder_name = self.shortlist_encoder if self.shortlist else None
        return Ranking(
            encoder_name, self.shortlist, ("k", "shortlist", "average_clips"), description
        )

    def uses_matching_head(self, prompt: Prompt) -> bool:
        return bool(prompt.options) and self.choice == "matching"

    def tokenize_prompt(
        self, tokenizer: "TaskTokenizer", prompt: Prompt, limit: int | None
    ) -> list[list[int]]:
        """Return the token ids of each input sequence for `prompt`, truncated to `limit`."""
        if self.uses_matching_head(prompt):
            return tokenizer.tokenize_options(prompt, limit, self.option_separator)
        return [tokenizer.tokenize_question(prompt, limit)]

    def check_texts(
        self, prompts: Sequence[Prompt], targets: Sequence[str] | None = None
    ) -> TextReport:
        tokenizer = self._load_tokenizer()
        captions = {i: target for i, target in enumerate(targets or ()) if prompts[i].is_caption}
        caption_errors, *target_counts = tokenizer.check_captions(captions, self.max_output_tokens)
        token_limit = None if targets is None else self.max_input_tokens
        questions = ((i, prompt) for i, prompt in enumerate(prompts) if not prompt.is_caption)
        tokenize_prompt = partial(self.tokenize_prompt, tokenizer)
        errors, truncated_count, _ = tokenizer.check_texts(questions, tokenize_prompt, token_limit)
        return TextReport(caption_errors | errors, truncated_count, *target_counts)

    def check_input_captions(self, captions: Sequence[str], is_training: bool) -> TextReport:
        token_limit = self.max_input_tokens if is_training else None
        tokenizer = self._load_tokenizer()
        errors, truncated_count, _ = tokenizer.check_captions(
            dict(enumerate(captions)), token_limit
        )
        return TextReport(errors, truncated_count)

    def fit_output_limit(self, longest_target_tokens: int) -> Self:
        fitted_limit = max(DEFAULT_OUTPUT_TOKENS, longest_target_tokens)
        return self.with_overrides(max_output_tokens=self.max_output_tokens or fitted_limit)

    def count_unlearnable_answers(self, answers: Iterable[str]) -> int:
        tokenizer, answer_counts = self._load_tokenizer(), Counter(answers)
        return sum(
            answer_counts[answer]
            for answer in answer_counts
            if tokenizer.get_answer_id(answer) is None
        )

    def to_fine_tuning_config(self) -> Self:
        return self.model_copy(update={"pretraining": None})

    def to_pretraining_config(self) -> Self:
        return self.with_overrides(pretraining=self.pretraining or PretrainingSettings())

    def to_image_config(self) -> Self:
        # Skip validation: image batches use no target, so `min_frame_count` does not apply.
        return self.model_copy(update={"frames": 1})

    @property
    def pretrains_on_text(self) -> bool:
        return self.pretraining is not None and self.pretraining.use_text

    def prefetch_videos(
        self, store: "Store", clip_ids: Sequence[str], seed: int | None
    ) -> VideoBatch:
        from vidray.models.inputs.crops import crop_clips

        crops = crop_clips(store, clip_ids, self.frames, self.side, seed)
        return VideoBatch(clip_ids, None, store, crops)

    def resolve_export_paths(self, directory: Path) -> Self:
        # An export without the key `option_separator` was trained without the separator.
        has_separator = self.option_separator and "option_separator" in self.model_fields_set
        return self.with_overrides(weights=str(directory), option_separator=has_separator)

    def get_source_models(self) -> dict[str, str]:
        if self.weights:
            return {"weights": self.weights}
        return {"backbone": self.backbone_init, "text": self.text_init}

    def resolve_sources(self, resolver: SourceResolver) -> Self:
        resolve_path = resolver.resolve_path
        config = self.with_overrides(shortlist_encoder=resolve_path(self.shortlist_encoder))
        # Without `shortlist`, training never loads `shortlist_encoder`, so do not download it.
        if config.shortlist:
            resolver.resolve_encoder("model.shortlist_encoder", config.shortlist_encoder)
        if pretraining := config.pretraining:
            teachers = {k: resolve_path(v) for k, v in pretraining.teachers.items()}
            pretraining = pretraining.with_overrides(teachers=teachers)
            config = config.with_overrides(pretraining=pretraining)
        if config.weights is None:
            backbone_init, text_init = map(resolve_path, (config.backbone_init, config.text_init))
            for model_source in {backbone_init, text_init} - {"kinetics", "random"}:
                if not Path(model_source).exists():
                    resolve_model_file(model_source, "config.json")
            return config.with_overrides(backbone_init=backbone_init, text_init=text_init)
        export_config = resolver.read_config(config.weights)
        if not isinstance(export_config, VioletConfig):
            raise RecipeError(f"model.weights must be an exported VIOLETv2, not {config.weights}.")
        return config.model_copy(update={key: getattr(export_config, key) for key in EXPORT_KEYS})

    def _load_tokenizer(self) -> "TaskTokenizer":
        from vidray.models.violet.tokenization import TaskTokenizer

        return TaskTokenizer(self.text_source)
