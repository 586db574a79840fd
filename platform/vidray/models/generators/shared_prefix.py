"""Decoding many continuations of a prompt with one copy of its keys and values.

Beams and options have no cache rows of their own. Their tokens are appended to their prompt's
row, and `attention_mask` restricts each token to the prompt and its own preceding tokens.
Reordering beams then only reorders the rows of `attention_mask`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from vidray.runtime.devices import to_device


class SharedPrefixDecoder(ABC):
    """An `IncrementalDecoder` whose row i continues the prompt `prompt_indices[i]`."""

    logits: Tensor

    def __init__(
        self,
        model: PreTrainedModel,
        cache: Cache,
        prompt_indices: Sequence[int],
        cache_mask: Tensor,
        next_positions: Tensor,
    ) -> None:
        """Start from `cache`, `cache_mask` [prompts, length] and `next_positions` [prompts]."""
        self.head = model.get_output_embeddings()
        self.dtype = model.dtype
        self.cache = cache
        self.prompt_indices = list(prompt_indices)
        self.next_positions = next_positions
        self.attention_mask = cache_mask[self._to_tensor(self.prompt_indices)]

    @abstractmethod
    def run_layers(self, tokens: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        """Cache `tokens` [prompts, length]; return last hidden states. `mask` is additive."""

    def select_prompts(self, indices: Tensor) -> None:
        self.cache.batch_select_indices(indices)
        self.next_positions = self.next_positions[indices]

    def feed_tokens(self, tokens: Tensor) -> Tensor:
        """Return the last hidden states [rows, steps, width] of `tokens` [rows, steps]."""
        step_count = tokens.shape[1]
        slot_counts: Counter[int] = Counter()
        slot_indices = []
        for prompt_index in self.prompt_indices:
            slot_indices.append(slot_counts[prompt_index])
            slot_counts[prompt_index] += 1
        grid_shape = len(slot_counts), max(slot_counts.values()), step_count
        grid_index = self._to_tensor(self.prompt_indices), self._to_tensor(slot_indices)

        token_offsets = torch.arange(grid_shape[1] * step_count, device=tokens.device)
        slot_starts = grid_index[1][:, None, None] * step_count
        slot_mask = (token_offsets >= slot_starts) & (
            token_offsets <= slot_starts + token_offsets[:step_count, None]
        )
        cache_mask = self.attention_mask[:, None].expand(-1, step_count, -1)
        row_mask = torch.cat([cache_mask, slot_mask], dim=2)
        # Padding slots attend to all tokens to avoid NaN outputs. No token attends to them.
        is_masked = row_mask.new_zeros(*grid_shape, row_mask.shape[2])
        is_masked = is_masked.index_put(grid_index, ~row_mask).flatten(1, 2)[:, None]

        grid_tokens = tokens.new_zeros(grid_shape).index_put(grid_index, tokens).flatten(1)
        position_ids = self.next_positions[:, None] + token_offsets % step_count
        hidden_states = self.run_layers(grid_tokens, position_ids, self.to_additive_mask(is_masked))
        self.attention_mask = row_mask[:, -1]
        self.next_positions = self.next_positions + step_count
        return hidden_states.unflatten(1, grid_shape[1:])[grid_index]

    def append_tokens(self, rows: Tensor, tokens: Tensor) -> None:
        self.attention_mask = self.attention_mask[rows]
        prompt_indices = [self.prompt_indices[row] for row in rows.tolist()]
        unique_indices, self.prompt_indices = deduplicate_indices(prompt_indices)
        if len(unique_indices) < len(self.next_positions):
            self.select_prompts(self._to_tensor(unique_indices))
        self.logits = self.head(self.feed_tokens(tokens[:, None])[:, 0])

    def to_additive_mask(self, is_masked: Tensor) -> Tensor:
        return is_masked.to(self.dtype) * torch.finfo(self.dtype).min

    def _to_tensor(self, values: Sequence[int]) -> Tensor:
        return to_device(torch.tensor(values), self.next_positions.device)


def deduplicate_indices(indices: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the sorted unique `indices`, and the position of each of `indices` among them."""
    position_by_index = {index: position for position, index in enumerate(sorted(set(indices)))}
    return list(position_by_index), [position_by_index[index] for index in indices]
