"""The targets that need no teacher: RGB values and histograms of oriented gradients (HOG)."""

import math

import torch
from skimage.draw import line
from torch import Tensor
from torch.nn import functional

from vidray.models.violet.backbone import normalize_pixels
from vidray.models.violet.config import PATCH_SIZE
from vidray.models.violet.targets.base import VisualTarget, create_image_batch, split_into_patches

BIN_COUNT = 9
CELL_SIZE = 8


class PixelTarget(VisualTarget):
    output_width = 3 * PATCH_SIZE**2
    loss_scale = 1 / 3
    is_rgb = True

    def compute_values(self, pixels: Tensor) -> Tensor:
        return split_into_patches(create_image_batch(normalize_pixels(pixels)), len(pixels))


class HogTarget(VisualTarget):
    """scikit-image's HOG visualization, batched because its loop is slower than a training step.

    As in the authors' code, the gradients are those of the ImageNet-normalized crop.
    """

    output_width = PATCH_SIZE**2

    def load_teacher(self, source: str) -> None:
        """Build `kernels`: for each orientation bin, a line through the center of a cell."""
        kernels = torch.zeros(BIN_COUNT, 1, CELL_SIZE, CELL_SIZE)
        center, radius = CELL_SIZE // 2, CELL_SIZE // 2 - 1
        for bin_index, kernel in enumerate(kernels):
            angle = math.pi * (bin_index + 0.5) / BIN_COUNT
            dy, dx = radius * math.cos(angle), radius * math.sin(angle)
            kernel[0][line(*map(int, (center - dy, center + dx, center + dy, center - dx)))] = 1
        self.kernels = kernels.to(self.device)

    def compute_values(self, pixels: Tensor) -> Tensor:
        images = create_image_batch(normalize_pixels(pixels))
        dy = functional.pad(images[..., 2:, :] - images[..., :-2, :], (0, 0, 1, 1))
        dx = functional.pad(images[..., 2:] - images[..., :-2], (1, 1))
        squared_norms, channel_indices = (dy.square() + dx.square()).max(dim=1, keepdim=True)
        dy, dx = dy.gather(1, channel_indices), dx.gather(1, channel_indices)
        # Opposite gradients share a bin. Fold `dx` so that 180° maps to bin 0, not the last bin.
        dx = dx.where(dy > 0, -dx).where(dy != 0, 1)
        bin_indices = (torch.atan2(dy.abs(), dx) * (BIN_COUNT / math.pi)).long()
        magnitudes = images.new_zeros(len(images), BIN_COUNT, *images.shape[2:])
        magnitudes.scatter_(1, bin_indices, squared_norms.sqrt())
        histograms = functional.avg_pool2d(magnitudes, CELL_SIZE)
        hog_images = functional.conv_transpose2d(histograms, self.kernels, stride=CELL_SIZE)
        return split_into_patches(hog_images, len(pixels))
