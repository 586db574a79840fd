"""Loss functions that pre-training and the downstream tasks share."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from vidray.runtime.devices import to_device

MATCHING_TEMPERATURE = 0.05


def select_masked(values: Tensor, mask: Tensor) -> Tensor:
    """Return `values[mask]` for a `mask` on the CPU, without synchronizing with the device."""
    indices = to_device(mask.flatten().nonzero()[:, 0], values.device)
    return values.flatten(0, mask.ndim - 1).index_select(0, indices)


def compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy of `logits` for `labels`, or a differentiable 0 if empty."""
    labels = labels if labels.is_cuda else to_device(labels, logits.device)
    return functional.cross_entropy(logits.float(), labels, reduction="sum") / max(1, len(labels))


def build_negative_mask(clip_ids: Sequence[str], captions: Sequence[str]) -> Tensor:
    """Return [clips, captions], false for every pair that occurs in `zip(clip_ids, captions)`."""
    positive_pairs = set(zip(clip_ids, captions, strict=True))
    return torch.tensor(
        [[(clip_id, caption) not in positive_pairs for caption in captions] for clip_id in clip_ids]
    )


def compute_contrastive_loss(scores: Tensor, candidate_mask: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy of `scores` [rows, columns] over the columns in `candidate_mask`."""
    logits = scores / MATCHING_TEMPERATURE
    logits = logits.masked_fill(to_device(~candidate_mask, scores.device), -torch.inf)
    return compute_cross_entropy(logits, labels)
