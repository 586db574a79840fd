"""Running a causal language model on embedded prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache, PreTrainedModel

from vidray.models.generators.architectures import check_context_length
from vidray.models.generators.mixture import DecoderContext
from vidray.models.generators.shared_prefix import SharedPrefixDecoder, deduplicate_indices
from vidray.runtime.devices import to_device

CPU_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class EmbeddedPrompts(DecoderContext):
    """Right-padded prompt embeddings, sorted by ascending length."""

    lengths: Sequence[int]
    positions: Tensor
    """The position ids [prompts, length], or [3, prompts, length] for models with M-RoPE."""


class CausalDecoder(SharedPrefixDecoder):
    def __init__(self, model: PreTrainedModel, prompts: EmbeddedPrompts) -> None:
        self.decoder, self.config = model.get_decoder(), model.config
        unique_indices, prompt_indices = deduplicate_indices(prompts.prompt_indices)
        device, max_length = prompts.states.device, prompts.lengths[unique_indices[-1]]
        self.row_lengths = [prompts.lengths[index] for index in prompts.prompt_indices]
        check_context_length(self.config, max_length)
        is_cpu = device.type == "cpu"
        index_batches = (
            _batch_indices_by_length(unique_indices, prompts.lengths)
            if is_cpu
            else [unique_indices]
        )
        prefill_outputs = [
            self._prefill_cache(prompts, batch_indices) for batch_indices in index_batches
        ]
        caches, final_states = zip(*prefill_outputs, strict=True)
        row_indices = to_device(torch.tensor(unique_indices), device)
        next_positions = prompts.positions.amax(dim=-1).view(-1, len(prompts.mask)).amax(dim=0) + 1
        cache = caches[0] if len(caches) == 1 else _concatenate_caches(caches, max_length)
        cache_mask = prompts.mask[row_indices, :max_length]
        super().__init__(model, cache, prompt_indices, cache_mask, next_positions[row_indices])
        self.logits = self.head(torch.cat(final_states))[self._to_tensor(prompt_indices)]

    def append_tokens(self, rows: Tensor, tokens: Tensor) -> None:
        self.row_lengths = [self.row_lengths[row] + 1 for row in rows.tolist()]
        check_context_length(self.config, max(self.row_lengths))
        super().append_tokens(rows, tokens)

    def run_layers(self, tokens: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        return self.decoder(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=mask,
            cache=self.cache,
            use_cache=True,
        ).last_hidden_state

    def _prefill_cache(
        self, prompts: EmbeddedPrompts, indices: Sequence[int]
    ) -> tuple[DynamicCache, Tensor]:
        """Return the cache and last hidden states [prompts, width] of `prompts` at `indices`."""
        prompt_lengths = [prompts.lengths[index] for index in indices]
        row_indices, row_lengths = to_device(
            torch.tensor([indices, prompt_lengths]), prompts.states.device
        )
        cache = DynamicCache()
        # No `attention_mask` is needed, because causal attention never attends to right padding.
        hidden_states = self.decoder(
            inputs_embeds=prompts.states[row_indices, : prompt_lengths[-1]],
            position_ids=prompts.positions[..., row_indices, : prompt_lengths[-1]],
            cache=cache,
            use_cache=True,
        ).last_hidden_state
        return cache, hidden_states[
            torch.arange(len(indices), device=row_indices.device), row_lengths - 1
        ]


def _batch_indices_by_length(
    indices: Sequence[int], prompt_lengths: Sequence[int]
) -> Iterator[list[int]]:
    """Batch `indices` by similar `prompt_lengths`, up to `CPU_BATCH_TOKENS`, to reduce padding."""
    batch_indices: list[int] = []
    for index in indices:
        if batch_indices and (len(batch_indices) + 1) * prompt_lengths[index] > CPU_BATCH_TOKENS:
            yield batch_indices
            batch_indices = []
        batch_indices.append(index)
    yield batch_indices


def _concatenate_caches(caches: Sequence[DynamicCache], padded_length: int) -> DynamicCache:
    def pad_tensor(tensor: Tensor) -> Tensor:
        return functional.pad(tensor, (0, 0, 0, padded_length - tensor.shape[2]))

    return DynamicCache(
        (
            torch.cat([pad_tensor(layer.keys) for layer in layers]),
            torch.cat([pad_tensor(layer.values) for layer in layers]),
        )
        for layers in zip(*(cache.layers for cache in caches), strict=True)
    )
