"""Video Swin with a temporal stride of 1. Its weight names are torchvision's."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.swin_transformer import SwinTransformerBlock
from torchvision.models.video.swin_transformer import SwinTransformer3d

from vidray.models.layers.activation_checkpointing import run_layer
from vidray.models.violet.config import SwinShape
from vidray.models.violet.window_attention import WINDOW_SHAPE, compute_window_attention
from vidray.runtime.devices import to_device

KERNEL_SIZE = (2, 4, 4)
IMAGENET_MEAN_STD = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def normalize_pixels(pixels: Tensor, mean_std: tuple[object, object] = IMAGENET_MEAN_STD) -> Tensor:
    """Normalize uint8 `pixels` [..., 3] to float32. `mean_std` is per channel, in 0 to 1."""
    mean, std = to_device(torch.tensor(mean_std) * 255, pixels.device)
    return (pixels - mean) / std


class VideoSwin(SwinTransformer3d):
    def __init__(self, shape: SwinShape, drop_path: float = 0.0) -> None:
        super().__init__(
            patch_size=list(KERNEL_SIZE),
            embed_dim=shape.width,
            depths=list(shape.depths),
            num_heads=[
                shape.width // shape.head_width * 2**stage_index for stage_index in range(4)
            ],
            window_size=list(WINDOW_SHAPE),
            stochastic_depth_prob=drop_path,
            block=SwinBlock,
        )
        del self.head, self.avgpool

    def forward(self, pixels: Tensor) -> Tensor:
        """Encode normalized `pixels`.

        `pixels` is [clips, frames, H, W, 3]. Return [clips, frames, H / 32, W / 32, width].
        """
        projection = self.patch_embed.proj
        patches = pixels.to(projection.weight.dtype).unflatten(2, (-1, 4)).unflatten(4, (-1, 4))
        patches = patches.transpose(3, 4).flatten(4)
        next_patches = functional.pad(patches[:, 1:], (0, 0, 0, 0, 0, 0, 0, 1))
        # Compute the 3D convolution as one matrix product, which is much faster in half precision.
        kernel = projection.weight.permute(0, 2, 3, 4, 1).flatten(1)
        states = functional.linear(torch.cat([patches, next_patches], -1), kernel, projection.bias)
        return self.norm(self.features(self.patch_embed.norm(states)))


class SwinBlock(SwinTransformerBlock):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        del self.attn.relative_position_index

    def forward(self, states: Tensor) -> Tensor:
        return run_layer(self._compute_output, states)

    def _compute_output(self, states: Tensor) -> Tensor:
        grid_shape = states.shape[1], states.shape[2], states.shape[3]
        tokens = self._add_residual(
            states.flatten(1, 3),
            lambda x: compute_window_attention(self.attn, self.norm1(x), grid_shape),
        )
        return self._add_residual(tokens, lambda x: self.mlp(self.norm2(x))).view(states.shape)

    def _add_residual(self, tokens: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        """Add `branch(tokens)` with stochastic depth, without computing it for dropped clips."""
        keep_probability = 1 - self.stochastic_depth.p
        if not self.training or keep_probability == 1:
            return tokens + branch(tokens)
        clip_indices = (torch.rand(len(tokens)) < keep_probability).nonzero()[:, 0]
        if len(clip_indices) in (0, len(tokens)):
            # ZeRO requires a gradient for every weight on every worker, even if it is zero.
            return tokens.add(branch(tokens), alpha=bool(len(clip_indices)) / keep_probability)
        clip_indices = to_device(clip_indices, tokens.device)
        return tokens.index_add(
            0, clip_indices, branch(tokens.index_select(0, clip_indices)) / keep_probability
        )


def create_meta_backbone(shape: SwinShape, drop_path: float = 0.0) -> VideoSwin:
    """Create a backbone of `shape` on the meta device, as random initialization takes seconds."""
    with torch.device("meta"):
        return VideoSwin(shape, drop_path)
