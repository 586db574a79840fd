"""The base class and tensor helpers of the masked visual modeling targets."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pkgutil import resolve_name
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from vidray.models.violet.config import PATCH_SIZE, TARGETS, PretrainingSettings
from vidray.models.violet.losses import select_masked
from vidray.models.violet.network import create_mlp
from vidray.models.weights import resolve_model_file
from vidray.runtime.devices import get_image_batch_size
from vidray.storage.json_parsing import parse_json


class VisualTarget(ABC):
    """A regression from each masked patch's fused state to a vector of target values."""

    output_width: int
    loss_scale: float = 1.0
    """The multiplier of the mean error per value. The released code sets it for each target."""
    default_head: ClassVar[str] = "linear"
    default_teacher: ClassVar[str] = ""
    is_rgb: ClassVar[bool] = False
    """Whether `compute_values` returns normalized RGB, which `preview.render_png` can draw."""

    def __init__(self, settings: PretrainingSettings, name: str, reference_tensor: Tensor) -> None:
        self.settings = settings
        self.device, self.dtype = reference_tensor.device, reference_tensor.dtype
        self.load_teacher(settings.teachers.get(name, self.default_teacher))

    def load_teacher(self, source: str) -> None:  # noqa: B027
        """Load the teacher, if any, from `source` and call `set_teacher`, or raise `ModelError`."""

    def set_teacher(self, module: nn.Module) -> None:
        self.teacher = module.requires_grad_(False).eval().to(self.device, self.dtype)

    @abstractmethod
    def compute_values(self, pixels: Tensor) -> Tensor:
        """Map uint8 `pixels` [clips, frames, H, W, 3] to [clips, frames, patches, values]."""

    def run_teacher(self, forward: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """Apply `forward` to `images` in batches of `get_image_batch_size`, to bound memory."""
        batches = images.split(get_image_batch_size(images.device))
        return torch.cat([forward(batch.to(self.dtype)) for batch in batches])

    def create_head(self, width: int) -> nn.Module:
        is_linear = (self.settings.head or self.default_head) == "linear"
        return (nn.Linear if is_linear else create_mlp)(width, self.output_width)

    def compute_loss(self, head: nn.Module, states: Tensor, pixels: Tensor, mask: Tensor) -> Tensor:
        """Average the error of `states` [clips, frames, patches, width] over the CPU `mask`."""
        predictions = head(select_masked(states, mask))
        errors = self.compute_errors(predictions, self.compute_labels(pixels, mask))
        return errors.sum() / max(1, len(errors))

    @torch.no_grad()
    def compute_labels(self, pixels: Tensor, mask: Tensor) -> Tensor:
        return select_masked(self.compute_values(pixels), mask)

    def compute_errors(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """Return the scaled L1 or L2 error between each row of `predictions` and `labels`."""
        differences = predictions.float() - labels.float()
        element_errors = (
            differences.abs() if self.settings.distance == "l1" else differences.square()
        )
        return self.loss_scale * element_errors.mean(dim=1)


def get_target_class(name: str) -> type[VisualTarget]:
    return resolve_name(f"{__package__}.{TARGETS[name].class_path}")


def split_into_patches(planes: Tensor, clip_count: int, patch_size: int = PATCH_SIZE) -> Tensor:
    """Reshape `planes` [clips · frames, C, H, W] to [clips, frames, patches, C · patch_size²]."""
    patches = functional.pixel_unshuffle(planes, patch_size).flatten(2).mT
    return patches.unflatten(0, (clip_count, -1))


def create_image_batch(pixels: Tensor, size: int | None = None) -> Tensor:
    """Reshape `pixels` [clips, frames, H, W, 3] to [clips · frames, 3, H, W].

    If `size` is set, resize the images to `size` by `size` pixels.
    """
    images = pixels.flatten(0, 1).permute(0, 3, 1, 2)
    if size in (None, images.shape[-1]):
        return images
    return functional.interpolate(images, (size, size), mode="bilinear", antialias=True)


def read_image_statistics(source: str) -> tuple[object, object]:
    """Return the pixel mean and standard deviation of the transformers model `source`."""
    preprocessor_config = parse_json(
        resolve_model_file(source, "preprocessor_config.json").read_text()
    )
    return preprocessor_config["image_mean"], preprocessor_config["image_std"]
