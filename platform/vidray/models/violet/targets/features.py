"""The targets that a frozen vision model computes: patch features, depth and visual tokens."""

import math

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from vidray.errors import ModelError
from vidray.models.encoders import load_encoder
from vidray.models.loading import load_pretrained, load_weights
from vidray.models.violet.backbone import create_meta_backbone, normalize_pixels
from vidray.models.violet.config import PATCH_SIZE, SwinShape
from vidray.models.violet.losses import compute_cross_entropy, select_masked
from vidray.models.violet.targets.base import (
    VisualTarget,
    create_image_batch,
    read_image_statistics,
    split_into_patches,
)
from vidray.models.violet.weights import infer_swin_shape, load_backbone_weights
from vidray.models.weights import assign_weights

SPATIAL_TEACHER_TYPES = ("swin", "resnet", "deit", "vit")
PREFIX_TOKEN_COUNTS = {"vit": 1, "deit": 2}
"""The number of class and distillation tokens before the patch tokens, by `model_type`."""
CODES_PER_SIDE = 4
"""A codebook index covers 8x8 pixels, so a 32x32 patch has 4x4 indices."""


class FeatureTarget(VisualTarget):
    default_head = "mlp"

    def _set_output_width(self, width: int) -> None:
        # The released code sums a patch's errors and divides by the 3 color channels.
        self.output_width, self.loss_scale = width, width / 3


class SpatialFeatureTarget(FeatureTarget):
    """The last feature map of a 2D Swin (before its final LayerNorm), ResNet, DeiT or ViT."""

    default_teacher = "microsoft/swin-base-patch4-window7-224-in22k"

    def load_teacher(self, source: str) -> None:
        config = load_pretrained(transformers.AutoConfig, source)
        if config.model_type not in SPATIAL_TEACHER_TYPES:
            raise ModelError(
                f"The sif teacher {source} has model_type={config.model_type!r}. Set "
                f"pretraining.teachers.sif to one of type {', '.join(SPATIAL_TEACHER_TYPES)}."
            )
        is_resnet = config.model_type == "resnet"
        # Classification checkpoints of DeiT and ViT contain no pooler weights.
        load_options = {} if is_resnet else {"add_pooling_layer": False}
        teacher = load_weights(transformers.AutoModel, source, torch.float32, **load_options)
        # A ResNet's stride is `PATCH_SIZE` at any input size, so the crop needs no resizing.
        self.input_size = None if is_resnet else config.image_size
        self._set_output_width(config.hidden_sizes[-1] if is_resnet else config.hidden_size)
        if config.model_type == "swin":
            teacher.layernorm = torch.nn.Identity()
        self.set_teacher(teacher)
        self.prefix_token_count = PREFIX_TOKEN_COUNTS.get(config.model_type, 0)
        self.mean_std = read_image_statistics(source)

    def compute_values(self, pixels: Tensor) -> Tensor:
        images = create_image_batch(normalize_pixels(pixels, self.mean_std), self.input_size)
        tokens = self.run_teacher(self._encode_patches, images)
        # Average the teacher's square grid of `tokens` onto the student's patch grid.
        feature_maps = tokens.mT.unflatten(2, (math.isqrt(tokens.shape[1]), -1))
        feature_maps = functional.adaptive_avg_pool2d(feature_maps, pixels.shape[2] // PATCH_SIZE)
        return split_into_patches(feature_maps, len(pixels), patch_size=1)

    def _encode_patches(self, images: Tensor) -> Tensor:
        """Encode `images` to [images, patches, width], without class and distillation tokens."""
        states = self.teacher(images).last_hidden_state
        return states.flatten(2).mT if states.ndim == 4 else states[:, self.prefix_token_count :]


class TemporalFeatureTarget(FeatureTarget):
    """The output of a Video Swin."""

    def load_teacher(self, source: str) -> None:
        weights = load_backbone_weights(source, SwinShape())
        teacher = create_meta_backbone(infer_swin_shape(weights, source))
        self.set_teacher(assign_weights(teacher, weights, source))
        self._set_output_width(teacher.num_features)

    def compute_values(self, pixels: Tensor) -> Tensor:
        return self.teacher(normalize_pixels(pixels)).flatten(2, 3)


class ClipFeatureTarget(SpatialFeatureTarget):
    """The patch tokens of CLIP's vision tower, after its final LayerNorm."""

    default_teacher = "timm/vit_base_patch32_clip_224.openai"

    def load_teacher(self, source: str) -> None:
        teacher, transform, width = load_encoder(source).load_patch_encoder()
        self.mean_std, self.input_size = (transform.mean, transform.std), transform.image_size
        self.set_teacher(teacher)
        self._set_output_width(width)

    def _encode_patches(self, images: Tensor) -> Tensor:
        return self.teacher(images)[1]


class DepthTarget(VisualTarget):
    """The raw output of a depth estimator."""

    output_width = PATCH_SIZE**2
    loss_scale = 1 / 3
    default_teacher = "Intel/dpt-large"

    def load_teacher(self, source: str) -> None:
        estimator = load_weights(transformers.AutoModelForDepthEstimation, source, torch.float32)
        self.set_teacher(estimator)
        self.mean_std = read_image_statistics(source)

    def compute_values(self, pixels: Tensor) -> Tensor:
        images = create_image_batch(normalize_pixels(pixels, self.mean_std))
        depth = self.run_teacher(lambda x: self.teacher(pixel_values=x).predicted_depth, images)
        depth = functional.interpolate(depth[:, None].float(), images.shape[2:], mode="bilinear")
        return split_into_patches(depth, len(pixels))


class VisualTokenTarget(VisualTarget):
    default_head = "mlp"
    default_teacher = "facebook/flava-image-codebook"

    def load_teacher(self, source: str) -> None:
        codebook = load_weights(transformers.FlavaImageCodebook, source, torch.float32)
        self.set_teacher(codebook)
        self.output_width = codebook.vocab_size

    def create_head(self, width: int) -> nn.Module:
        return VisualTokenHead(width, super().create_head(width // 8))

    def compute_values(self, pixels: Tensor) -> Tensor:
        """Return the codebook indices [clips, frames, patches, 16] of `pixels`."""
        images = create_image_batch(0.8 * pixels / 255 + 0.1)
        codes = self.run_teacher(lambda x: self.teacher(x).argmax(dim=1, keepdim=True), images)
        return split_into_patches(codes, len(pixels), CODES_PER_SIDE)

    def compute_loss(self, head: nn.Module, states: Tensor, pixels: Tensor, mask: Tensor) -> Tensor:
        logits = head(select_masked(states, mask)).flatten(0, 1)
        return compute_cross_entropy(logits, self.compute_labels(pixels, mask).flatten())


class VisualTokenHead(nn.Module):
    def __init__(self, width: int, classifier: nn.Module) -> None:
        super().__init__()
        self.spread = nn.Linear(width, width // 8 * CODES_PER_SIDE**2)
        self.classify = classifier

    def forward(self, states: Tensor) -> Tensor:
        """Map `states` [patches, width] to logits [patches, 16, codebook_size]."""
        return self.classify(self.spread(states).unflatten(1, (-1, CODES_PER_SIDE**2)).mT)
