"""Reading open_clip's config and weights files. An unimplemented setting is an error."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from vidray.errors import ModelError
from vidray.models.weights import resolve_model_file
from vidray.runtime.settings import Settings
from vidray.storage.json_parsing import parse_json

if TYPE_CHECKING:
    from torch import Tensor

CONFIG_FILE = "open_clip_config.json"
WEIGHTS_FILE = "open_clip_model.safetensors"
IMAGE_PREFIX = "visual."
OPENAI_MEAN = (0.48145466, 0.4578275, 0.40821073)
OPENAI_STD = (0.26862954, 0.26130258, 0.27577711)
OPENAI_HEAD_WIDTH = 64


def _parse_square_size(size: Any) -> Any:
    if not isinstance(size, list):
        return size
    if len(size) != 2 or size[0] != size[1]:
        raise ValueError(f"only square images are supported, not {size}")
    return size[0]


Dimension = Annotated[int, Field(ge=1, le=2**20)]
SquareSize = Annotated[Dimension, BeforeValidator(_parse_square_size)]
Ratio = Annotated[float, Field(gt=0, le=1000)]
Scalar = Annotated[float, Field(ge=-1000, le=1000)]


class VisionConfig(Settings):
    image_size: SquareSize = 224
    patch_size: Dimension = 16
    layers: Dimension = 12
    width: Dimension = 768
    head_width: Dimension = OPENAI_HEAD_WIDTH
    mlp_ratio: Ratio = 4.0


class TextConfig(Settings):
    context_length: Dimension = 77
    vocab_size: Dimension = 49408
    layers: Dimension = 12
    width: Dimension = 512
    heads: Dimension = 8
    mlp_ratio: Ratio = 4.0


class ArchitectureConfig(Settings):
    """The arguments of `open_clip.CLIP`, with its defaults."""

    embed_dim: Dimension
    vision_cfg: VisionConfig
    text_cfg: TextConfig
    quick_gelu: bool = False
    init_logit_scale: Scalar = 0.0
    """The initial `logit_scale`, which the value in the weights file overwrites."""
    init_logit_bias: Scalar | None = None
    nonscalar_logit_scale: bool = False
    output_dict: bool = False


class PreprocessConfig(Settings):
    """The fields of `open_clip.transform.PreprocessCfg`, with its defaults."""

    size: SquareSize | None = None
    mode: Literal["RGB"] = "RGB"
    mean: tuple[Scalar, Scalar, Scalar] = OPENAI_MEAN
    std: tuple[Ratio, Ratio, Ratio] = OPENAI_STD
    interpolation: Literal["bicubic", "random"] = "bicubic"
    """At inference, open_clip treats `random` as `bicubic`."""
    resize_mode: Literal["shortest", "squash"] = "shortest"
    fill_color: int = Field(default=0, ge=0, le=255)
    """The padding color. It is unused, because no supported `resize_mode` pads the image."""

    @model_validator(mode="before")
    @classmethod
    def _drop_null_values(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return {} if values is None else values
        return {key: value for key, value in values.items() if value is not None}


class ClipConfig(Settings):
    model_cfg: ArchitectureConfig
    preprocess_cfg: PreprocessConfig = PreprocessConfig()

    @model_validator(mode="after")
    def _check_image_size(self) -> Self:
        size, image_size = self.preprocess_cfg.size, self.model_cfg.vision_cfg.image_size
        if size not in (None, image_size):
            raise ValueError(f"preprocess_cfg.size={size} differs from image_size={image_size}")
        return self

    def get_frame_settings(self) -> dict[str, object]:
        """Return every setting that affects the frame vectors."""
        return {
            "quick_gelu": self.model_cfg.quick_gelu,
            **dict(self.model_cfg.vision_cfg),
            **self.preprocess_cfg.model_dump(include={"mean", "std", "resize_mode"}),
        }

    def get_non_openai_settings(self) -> dict[str, object]:
        """Return the non-OpenAI items of `get_frame_settings()` that affect no weight shape."""
        openai_values = {
            "quick_gelu": True,
            "mean": OPENAI_MEAN,
            "std": OPENAI_STD,
            "resize_mode": "shortest",
        }
        # Compare `head_width` only if the tower's `width` is at least `OPENAI_HEAD_WIDTH`.
        if self.model_cfg.vision_cfg.width >= OPENAI_HEAD_WIDTH:
            openai_values["head_width"] = OPENAI_HEAD_WIDTH
        settings = self.get_frame_settings()
        return {key: settings[key] for key in openai_values if settings[key] != openai_values[key]}


def read_clip_config(name: str) -> ClipConfig:
    """Read the configuration of `name`, a directory or a hub id."""
    path = resolve_model_file(name, CONFIG_FILE)
    try:
        config_json = parse_json(path.read_bytes())
        # Other top-level keys are metadata, which open_clip does not read either.
        config_sections = {
            key: value for key, value in config_json.items() if key in ClipConfig.model_fields
        }
        return ClipConfig.from_dict(config_sections, ModelError)
    except (ValueError, AttributeError) as error:
        raise ModelError(f"{path} is corrupt: {error}") from error
    except ModelError as error:
        raise ModelError(
            f"{name} is not a CLIP with OpenAI's ViT architecture and supported "
            f"preprocessing. In {CONFIG_FILE}:",
            *error.lines,
        ) from error


def read_tower_weights(path: Path, tower: Literal["image", "text"]) -> dict[str, "Tensor"]:
    """Memory-map the weights of one `tower` from the safetensors file at `path`."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        weights = load_file(path)
    except SafetensorError as error:
        raise ModelError(f"{path} is truncated or corrupt: {error}") from error
    is_image = tower == "image"
    return {
        key: value for key, value in weights.items() if key.startswith(IMAGE_PREFIX) == is_image
    }
