"""A preview image of a masked batch and of the model's reconstruction."""

import io

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from vidray.models.violet.backbone import IMAGENET_MEAN_STD
from vidray.models.violet.config import PATCH_SIZE
from vidray.models.violet.network import VioletNetwork
from vidray.models.violet.pretraining import MaskedBatch, PretrainingObjective, build_student_input

GAP_PIXELS = 4


@torch.no_grad()
def render_png(
    network: VioletNetwork, objective: PretrainingObjective, batch: MaskedBatch
) -> bytes:
    """Draw one row per clip in `batch`: frames, student input and each RGB target's prediction."""
    panels = [batch.pixels.cpu(), _denormalize_pixels(build_student_input(batch)[0])]
    for name in (name for name, target in objective.targets.items() if target.is_rgb):
        assert batch.patch_mask is not None
        video_states, *_ = objective.fuse_batch(network, batch)
        predictions = objective.heads[name](video_states[:, :, 1:]).float().cpu()
        planes = predictions.unflatten(2, batch.patch_mask.shape[2:]).movedim(-1, 2)
        pixels = _denormalize_pixels(functional.pixel_shuffle(planes, PATCH_SIZE).movedim(2, -1))
        mask = batch.patch_mask.repeat_interleave(PATCH_SIZE, 2).repeat_interleave(PATCH_SIZE, 3)
        panels.append(torch.where(mask[..., None], pixels, panels[0]))
    tiles = functional.pad(torch.cat(panels, 1), (0, 0, 0, GAP_PIXELS, 0, GAP_PIXELS), value=255)
    buffer = io.BytesIO()
    Image.fromarray(tiles.transpose(1, 2).flatten(2, 3).flatten(0, 1).numpy()).save(buffer, "PNG")
    return buffer.getvalue()


def _denormalize_pixels(pixels: Tensor) -> Tensor:
    mean, std = torch.tensor(IMAGENET_MEAN_STD) * 255
    return (pixels.cpu() * std + mean).round().clamp(0, 255).byte()
