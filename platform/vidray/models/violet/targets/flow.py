"""The optical flow between consecutive frames, estimated by RAFT."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torchvision.models.optical_flow import Raft_Large_Weights, raft_large

from vidray.models.violet.config import PATCH_SIZE
from vidray.models.violet.losses import select_masked
from vidray.models.violet.targets.base import VisualTarget, create_image_batch, split_into_patches
from vidray.models.violet.weights import download_torchvision_weights, read_checkpoint
from vidray.models.weights import assign_weights
from vidray.runtime.devices import to_device

MIN_INPUT_SIZE = 128
"""The image size, in pixels, that RAFT's correlation pyramid requires."""
MAX_MOTION_PIXELS = 50
"""A frame pair whose flow reaches `MAX_MOTION_PIXELS` is usually a scene cut, and has no loss."""


class _NonBlockingCopyMode(TorchFunctionMode):
    """Makes `Tensor.to(device)` non-blocking: RAFT copies 14 coordinate grids from the CPU.

    `torch.set_default_device` is insufficient: RAFT creates two grids explicitly on the CPU, and
    transformers can exempt `linspace` from the default device.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_copy = func is Tensor.to and len(args) == 2 and isinstance(args[1], torch.device)
        if is_copy and args[0].is_cpu and not kwargs:
            return to_device(*args)
        return func(*args, **(kwargs or {}))


class OpticalFlowTarget(VisualTarget):
    output_width = 2 * PATCH_SIZE**2
    loss_scale = 1 / 2
    default_teacher = "torchvision"

    def load_teacher(self, source: str) -> None:
        if source == self.default_teacher:
            weights = download_torchvision_weights(Raft_Large_Weights.C_T_SKHT_V2)
        else:
            weights = read_checkpoint(Path(source).expanduser())
        # Half precision cannot represent RAFT's pixel coordinates accurately.
        self.dtype = torch.float32
        self.set_teacher(assign_weights(raft_large(), weights, source))

    def create_head(self, width: int) -> nn.Module:
        return super().create_head(2 * width)

    def compute_values(self, pixels: Tensor) -> Tensor:
        """Return the frame-to-frame flow of `pixels`: [clips, frames - 1, patches, values]."""
        size = pixels.shape[2]
        input_size = max(size, MIN_INPUT_SIZE)
        frame_pair = pixels[:, :-1], pixels[:, 1:]
        image_pair = (create_image_batch(frames / 127.5 - 1, input_size) for frames in frame_pair)
        with _NonBlockingCopyMode():
            flow = self.teacher(*(images.contiguous() for images in image_pair))[-1]
        flow = functional.interpolate(flow, (size, size), mode="area") * (size / input_size)
        return split_into_patches(flow, len(pixels))

    def compute_loss(self, head: nn.Module, states: Tensor, pixels: Tensor, mask: Tensor) -> Tensor:
        with torch.no_grad():
            flow = self.compute_values(pixels)
        pair_mask = mask[:, :-1] | mask[:, 1:]
        has_small_motion = flow.abs().amax(dim=(2, 3)) < MAX_MOTION_PIXELS
        is_valid = select_masked(has_small_motion[..., None].expand(pair_mask.shape), pair_mask)
        pair_states = select_masked(torch.cat([states[:, :-1], states[:, 1:]], dim=-1), pair_mask)
        errors = self.compute_errors(head(pair_states), select_masked(flow, pair_mask))
        return (errors * is_valid).sum() / is_valid.sum().clamp(min=1)
