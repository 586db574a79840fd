"""Random masks for pre-training. They are drawn on the CPU, to avoid GPU synchronization."""

from collections.abc import Callable

import torch
from torch import Tensor

from vidray.models.violet.config import PretrainingSettings
from vidray.models.violet.tokenization import TaskTokenizer, TokenBatch
from vidray.models.violet.window_attention import GridShape

MAX_BLOCK_SIZE = 3
MASK_TOKEN_RATE, RANDOM_TOKEN_RATE = 0.8, 0.1


def draw_masks(
    settings: PretrainingSettings,
    grid_shape: GridShape,
    is_maskable: Tensor,
    get_attention_weights: Callable[[Tensor], tuple[Tensor, Tensor]],
) -> tuple[Tensor, Tensor]:
    """Return a patch mask [clips, *grid_shape] and a token mask [clips, length].

    Each clip uses a random strategy from `settings.masking`.
    `is_maskable` [clips, length] marks the text tokens that are maskable. `get_attention_weights`
    maps row indices to the attention that each patch and text token receives without masking.
    """
    clip_count = len(is_maskable)
    patch_mask = torch.rand(clip_count, *grid_shape) < settings.video_ratio
    token_mask = is_maskable & (torch.rand(is_maskable.shape) < settings.text_ratio)
    strategy_indices = torch.randint(len(settings.masking), (clip_count,))
    for strategy_index, strategy in enumerate(settings.masking):
        row_indices = (strategy_indices == strategy_index).nonzero()[:, 0]
        if strategy == "blockwise":
            patch_mask[row_indices] = draw_block_mask(
                len(row_indices), grid_shape, settings.video_ratio
            )
        elif strategy == "attended" and len(row_indices):
            patch_weights, token_weights = get_attention_weights(row_indices)
            patch_mask.flatten(1)[row_indices] = draw_weighted_mask(
                patch_weights, settings.video_ratio
            )
            token_weights = token_weights * is_maskable[row_indices]
            token_mask[row_indices] = draw_weighted_mask(token_weights, settings.text_ratio)
    return patch_mask, token_mask


def draw_block_mask(clip_count: int, grid_shape: GridShape, ratio: float) -> Tensor:
    """Mask random blocks until `ratio` of `grid_shape` is covered. The last block is truncated."""
    frame_count, row_count, column_count = grid_shape
    patch_count = frame_count * row_count * column_count

    def draw_spans(length: int, max_size: int) -> Tensor:
        span_sizes = torch.randint(1, min(max_size, length) + 1, (clip_count, patch_count, 1))
        span_starts = (torch.rand(span_sizes.shape) * (length - span_sizes + 1)).long()
        return (span_starts <= torch.arange(length)) & (
            torch.arange(length) < span_starts + span_sizes
        )

    block_masks = (
        draw_spans(frame_count, max(1, frame_count - 1))[..., None, None]
        & draw_spans(row_count, MAX_BLOCK_SIZE)[:, :, None, :, None]
        & draw_spans(column_count, MAX_BLOCK_SIZE)[:, :, None, None]
    ).flatten(2)
    first_block_index = torch.where(
        block_masks.any(dim=1), block_masks.byte().argmax(dim=1), patch_count
    )
    patch_mask = _compute_ranks(first_block_index) < max(1, round(ratio * patch_count))
    return patch_mask.view(clip_count, *grid_shape)


def draw_weighted_mask(weights: Tensor, ratio: float) -> Tensor:
    """Draw `ratio` of each row's non-zero `weights`, proportionally and without replacement."""
    # Stochastic rounding preserves the expected mask `ratio` for captions with few tokens.
    mask_counts = (ratio * (weights > 0).sum(dim=1) + torch.rand(len(weights))).floor()
    sort_keys = torch.empty_like(weights).exponential_() / weights
    return _compute_ranks(sort_keys) < mask_counts[:, None]


def find_maskable_tokens(token_batch: TokenBatch, tokenizer: TaskTokenizer) -> Tensor:
    return (
        token_batch.attention_mask
        & (token_batch.ids != tokenizer.cls_id)
        & (token_batch.ids != tokenizer.sep_id)
    )


def corrupt_tokens(
    token_batch: TokenBatch, token_mask: Tensor, tokenizer: TaskTokenizer
) -> TokenBatch:
    """Replace the tokens of `token_batch` where `token_mask` is true.

    A token becomes [MASK] with probability `MASK_TOKEN_RATE`, or a random token with probability
    `RANDOM_TOKEN_RATE`.
    """
    random_values = torch.rand(token_mask.shape)
    random_ids = torch.randint(len(tokenizer.bert_tokenizer), token_mask.shape)
    is_replaced = token_mask & (random_values < MASK_TOKEN_RATE + RANDOM_TOKEN_RATE)
    replacement_ids = random_ids.masked_fill(random_values < MASK_TOKEN_RATE, tokenizer.mask_id)
    return TokenBatch(
        torch.where(is_replaced, replacement_ids, token_batch.ids), token_batch.attention_mask
    )


def draw_frame_shuffle(clip_count: int, frame_count: int, ratio: float) -> tuple[Tensor, Tensor]:
    """Shuffle `ratio` of `frame_count` frames; return a mask and source indices [clips, frames]."""
    shuffle_count = max(2, round(ratio * frame_count))
    indices = torch.rand(clip_count, frame_count).argsort(dim=1)[:, :shuffle_count]
    shuffle_mask = torch.zeros(clip_count, frame_count, dtype=torch.bool).scatter(1, indices, True)
    identity_order = torch.arange(frame_count).repeat(clip_count, 1)
    return shuffle_mask, identity_order.scatter(1, indices.sort(dim=1).values, indices)


def _compute_ranks(values: Tensor) -> Tensor:
    return values.argsort(dim=1, stable=True).argsort(dim=1)
