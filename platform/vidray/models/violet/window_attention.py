"""Video Swin's shifted-window attention, using the weights of torchvision's module.

Padding, shifting and partitioning form one permutation, which is cached per input shape.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vidray.models.layers.attention import compute_attention, split_heads

WINDOW_SHAPE = (8, 7, 7)
SHIFTED_WINDOW_MASK_VALUE = -100.0
GridShape = tuple[int, int, int]
"""The number of frames, rows and columns."""


@dataclass(frozen=True)
class WindowLayout:
    permutation: Tensor
    """The token index at each window position. Indices of `prod(shape)` or more are padding."""
    inverse_permutation: Tensor
    bias_indices: Tensor
    """[window_size, window_size]: each token pair's row in the relative position bias table."""
    shift_mask: Tensor | None
    """[windows, 1, window_size, window_size]: masks pairs that are adjacent only by wraparound."""


def compute_window_attention(attention: Any, tokens: Tensor, shape: GridShape) -> Tensor:
    """Apply the module `attention` to `tokens` [clips, prod(shape), channels]."""
    clip_count, token_count, channel_count = tokens.shape
    layout = _build_layout(shape, any(attention.shift_size), tokens.device)
    permutations = layout.permutation, layout.inverse_permutation
    head_count, window_size = attention.num_heads, len(layout.bias_indices)
    if padding_length := len(layout.permutation) - token_count:
        tokens = functional.pad(tokens, (0, 0, 0, padding_length))
    windows = _Permute.apply(tokens, *permutations).view(-1, window_size, channel_count)
    query, key, value = (split_heads(x, head_count) for x in attention.qkv(windows).chunk(3, -1))
    bias_table = attention.relative_position_bias_table
    # Gather in float32: each entry's gradient sums too many terms for half precision.
    bias = bias_table.float().T.gather(1, layout.bias_indices.view(1, -1).expand(head_count, -1))
    bias = bias.to(bias_table.dtype).view(1, head_count, window_size, window_size)
    if layout.shift_mask is None:
        output = compute_attention(query, key, value, bias)
    else:
        # Fold the window axis into the head axis, so that one `bias` broadcasts over the clips.
        bias = (bias + layout.shift_mask.to(bias.dtype)).flatten(0, 1)[None]
        query, key, value = (x.reshape(clip_count, -1, *x.shape[2:]) for x in (query, key, value))
        output = compute_attention(query, key, value, bias)
        output = output.unflatten(2, (-1, channel_count)).transpose(1, 2)
    output = _Permute.apply(output.reshape(clip_count, -1, channel_count), *reversed(permutations))
    return attention.proj(output[:, :token_count] if padding_length else output)


class _Permute(torch.autograd.Function):
    """`index_select` whose backward pass is an `index_select` too, instead of a scatter-add."""

    @staticmethod
    def forward(context: Any, tokens: Tensor, indices: Tensor, inverse_indices: Tensor) -> Tensor:
        context.inverse_indices = inverse_indices
        return tokens.index_select(1, indices)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(1, context.inverse_indices), None, None


@lru_cache(64)
@torch.inference_mode(False)
def _build_layout(shape: GridShape, is_shifted: bool, device: torch.device) -> WindowLayout:
    grid_shape, max_shape = torch.tensor(shape), torch.tensor(WINDOW_SHAPE)
    window_shape = grid_shape.minimum(max_shape)
    shift = max_shape // 2 * (grid_shape > max_shape) * is_shifted
    window_counts = -(-grid_shape // window_shape)
    padded_shape = window_counts * window_shape

    def partition_windows(grid: Tensor) -> Tensor:
        grid = grid.view(torch.stack([window_counts, window_shape], dim=1).flatten().tolist())
        return grid.permute(0, 2, 4, 1, 3, 5).reshape(-1, int(window_shape.prod()))

    indices = torch.full(padded_shape.tolist(), -1)
    indices[: shape[0], : shape[1], : shape[2]] = torch.arange(prod(shape)).view(shape)
    indices[indices < 0] = torch.arange(prod(shape), indices.numel())
    permutation = partition_windows(indices.roll((-shift).tolist(), (0, 1, 2))).flatten().to(device)

    coordinates = _list_coordinates(window_shape)
    t, y, x = (coordinates[:, None] - coordinates + max_shape - 1).unbind(-1)
    bias_indices = (t * (2 * WINDOW_SHAPE[1] - 1) + y) * (2 * WINDOW_SHAPE[2] - 1) + x

    shift_mask = None
    if shift.any():
        is_wrapped = _list_coordinates(padded_shape) >= padded_shape - shift
        region_ids = partition_windows((is_wrapped * torch.tensor([1, 2, 4])).sum(dim=-1))
        is_masked = region_ids[:, None, :, None] != region_ids[:, None, None, :]
        shift_mask = (is_masked * SHIFTED_WINDOW_MASK_VALUE).to(device, torch.bfloat16)
    return WindowLayout(permutation, permutation.argsort(), bias_indices.to(device), shift_mask)


def _list_coordinates(shape: Tensor) -> Tensor:
    return torch.cartesian_prod(*map(torch.arange, shape.tolist()))
