"""Decoding, resizing and normalization of stored JPEGs for a vision model."""

import io
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import simplejpeg
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from vidray.runtime.devices import to_device


def open_jpeg(jpeg: bytes) -> Image.Image:
    return Image.open(io.BytesIO(jpeg)).convert("RGB")


@dataclass(frozen=True)
class SquareImageTransform:
    """Resizes (bicubic) to a square of `image_size`, and normalizes with `mean` and `std`.

    `should_crop` selects a center crop instead of stretching.
    """

    image_size: int
    mean: Sequence[float]
    std: Sequence[float]
    should_crop: bool

    def __call__(self, jpegs: Sequence[bytes], reference_tensor: Tensor) -> Tensor:
        """Convert `jpegs` to [frames, 3, size, size] with `reference_tensor`'s device and dtype."""
        with ThreadPoolExecutor(min(len(jpegs), torch.get_num_threads())) as pool:
            if reference_tensor.is_cuda:
                pixels = self._resize_on_device(jpegs, reference_tensor.device, pool)
            else:
                images = np.stack(list(pool.map(self._resize_on_host, jpegs)))
                pixels = torch.from_numpy(images).permute(0, 3, 1, 2)
        mean_std = to_device(torch.tensor([self.mean, self.std]) * 255, pixels.device)
        mean, std = mean_std[..., None, None]
        return ((pixels - mean) / std).to(reference_tensor.dtype)

    def _resize_on_host(self, jpeg: bytes) -> np.ndarray:
        """Decode and resize `jpeg` to uint8 [size, size, 3]."""
        image = open_jpeg(jpeg)
        (height, width), rows, columns = self._compute_geometry(image.height, image.width)
        return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))[rows, columns]

    def _resize_on_device(
        self, jpegs: Sequence[bytes], device: torch.device, pool: Executor
    ) -> Tensor:
        """Decode `jpegs` on the CPU, and resize them on `device`.

        Return float32 [frames, 3, size, size] in 0 to 255.
        """
        indices_by_size = defaultdict(list)
        for index, jpeg in enumerate(jpegs):
            indices_by_size[simplejpeg.decode_jpeg_header(jpeg)[:2]].append(index)
        frame_order = [index for indices in indices_by_size.values() for index in indices]
        # The frames of one size are contiguous in `pinned_buffer`, which is copied once.
        byte_counts = [3 * h * w for (h, w), indices in indices_by_size.items() for _ in indices]
        pinned_buffer = torch.empty(sum(byte_counts), dtype=torch.uint8, pin_memory=True)
        buffers = np.split(pinned_buffer.numpy(), np.cumsum(byte_counts)[:-1])
        list(
            pool.map(
                lambda i, buffer: simplejpeg.decode_jpeg(jpegs[i], buffer=buffer),
                frame_order,
                buffers,
            )
        )
        size_groups = pinned_buffer.to(device, non_blocking=True).split(
            [3 * h * w * len(indices) for (h, w), indices in indices_by_size.items()]
        )
        resized_batches = []
        for (height, width), size_group in zip(indices_by_size, size_groups, strict=True):
            images = size_group.view(-1, height, width, 3).permute(0, 3, 1, 2)
            images = images.to(torch.float32, memory_format=torch.contiguous_format)
            resized_shape, rows, columns = self._compute_geometry(height, width)
            images = functional.interpolate(images, resized_shape, mode="bicubic", antialias=True)
            resized_batches.append(images[:, :, rows, columns])
        return torch.cat(resized_batches)[
            to_device(torch.tensor(frame_order).argsort(), device)
        ].clamp_(0, 255)

    def _compute_geometry(self, height: int, width: int) -> tuple[tuple[int, int], slice, slice]:
        """Return the resized `height` and `width`, and the row and column slices of the crop."""
        size, short_side = self.image_size, min(height, width)
        if not self.should_crop:
            return (size, size), slice(None), slice(None)
        height, width = size * height // short_side, size * width // short_side
        top, left = round((height - size) / 2), round((width - size) / 2)
        return (height, width), slice(top, top + size), slice(left, left + size)
