"""Combining the decoder's outputs for several frames into one next-token distribution.

Every fusion is represented as a mixture, so the loss and beam search have one implementation.
Marginalization has one row per frame; Fusion-in-Decoder and early fusion have one per sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from vidray.runtime.devices import to_device


@dataclass(frozen=True)
class DecoderContext:
    """A decoder's conditioning: `states` [prompts, length, width] and `mask` [prompts, length]."""

    states: Tensor
    mask: Tensor
    prompt_indices: Sequence[int]
    """Decoder row i reads the prompt `prompt_indices[i]`, so selecting rows copies no tensor."""

    def select_rows(self, rows: Tensor) -> Self:
        return replace(self, prompt_indices=[self.prompt_indices[row] for row in rows.tolist()])


@dataclass(frozen=True)
class Mixture:
    """Sample i mixes the next `row_counts[i]` decoder rows, weighted by `log_weights` [rows]."""

    row_counts: Sequence[int]
    log_weights: Tensor

    def select_samples(self, indices: Sequence[int]) -> tuple["Mixture", Tensor]:
        """Return the mixture of the samples at `indices`, which may repeat, and its row indices."""
        sample_rows = torch.arange(sum(self.row_counts)).split(list(self.row_counts))
        row_indices = to_device(
            torch.cat([sample_rows[i] for i in indices]), self.log_weights.device
        )
        row_counts = [self.row_counts[i] for i in indices]
        return Mixture(row_counts, self.log_weights[row_indices]), row_indices

    def repeat_per_row(self, values: Tensor) -> Tensor:
        """Repeat `values[i]` `row_counts[i]` times, expanding [samples, ...] to [rows, ...]."""
        sample_indices = torch.repeat_interleave(torch.tensor(self.row_counts))
        return values[to_device(sample_indices, values.device)]

    def compute_joint_log_probs(self, logits: Tensor) -> Tensor:
        """Return log(weight · p(token | row)) in float32, from `logits` [rows, ..., vocabulary]."""
        log_weights = self.log_weights.view(-1, *[1] * (logits.ndim - 1))
        return logits.log_softmax(dim=-1, dtype=torch.float32) + log_weights

    def marginalize_rows(self, log_probs: Tensor) -> Tensor:
        """Reduce `log_probs` [rows, ...] to [samples, ...] with logsumexp."""
        if len(log_probs) == len(self.row_counts):
            return log_probs
        if len(set(self.row_counts)) == 1:
            # One kernel handles the common case, in which all `row_counts` are equal.
            return log_probs.unflatten(0, (len(self.row_counts), -1)).logsumexp(dim=1)
        return torch.stack([rows.logsumexp(0) for rows in log_probs.split(list(self.row_counts))])

    def compute_log_likelihood(
        self, logits: Tensor, tokens: Tensor, mask: Tensor, label_smoothing: float = 0.0
    ) -> Tensor:
        """Return each sample's mean log-probability of `tokens` [samples, steps] within `mask`."""
        joint_log_probs = self.compute_joint_log_probs(logits)
        row_tokens = self.repeat_per_row(tokens)[..., None]
        log_probs = self.marginalize_rows(joint_log_probs.gather(2, row_tokens)[..., 0])
        if label_smoothing:
            mean_log_probs = self.marginalize_rows(joint_log_probs).mean(dim=-1)
            log_probs = (1 - label_smoothing) * log_probs + label_smoothing * mean_log_probs
        return (log_probs * mask).sum(dim=1) / mask.sum(dim=1)
