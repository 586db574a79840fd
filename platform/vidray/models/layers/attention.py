"""Multi-head attention, with the fastest implementation for each device and dtype."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from vidray.models.layers.dropout import apply_dropout

MAX_CPU_SCORES_PER_CHUNK = 4_000_000


def split_heads(states: Tensor, head_count: int) -> Tensor:
    """Reshape `states` [batch, length, width] to [batch, head_count, length, head_width]."""
    return states.unflatten(-1, (head_count, -1)).transpose(1, 2)


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    dropout: float = 0.0,
) -> Tensor:
    """Map `query`, `key` and `value` [batch, heads, length, head_width] to [batch, length, width].

    `mask` is 4D: either boolean, true for the keys to attend to, or a bias added to the scores.
    """
    # On a CPU, the fused kernel does not support `dropout`, and in bf16 it is no faster than matrix
    # products on chunks of `MAX_CPU_SCORES_PER_CHUNK` scores, which fit the CPU cache.
    if query.is_cuda or is_causal or (query.dtype != torch.bfloat16 and not dropout):
        output = scaled_dot_product_attention(query, key, value, mask, dropout, is_causal)
        return output.transpose(1, 2).flatten(2)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(query.dtype)
    scores_per_row = max(1, query.shape[1] * query.shape[2] * key.shape[2])
    chunk_size = max(1, MAX_CPU_SCORES_PER_CHUNK // scores_per_row)
    query = query * query.shape[-1] ** -0.5
    outputs = []
    chunks = zip(*(tensor.split(chunk_size) for tensor in (query, key, value)), strict=True)
    for i, (query_chunk, key_chunk, value_chunk) in enumerate(chunks):
        scores = query_chunk @ key_chunk.contiguous().mT
        if mask is not None:
            scores += mask if len(mask) == 1 else mask[i * chunk_size : (i + 1) * chunk_size]
        # Overwrite `scores`: page faults from a new allocation would cost more than the softmax.
        probabilities = torch.softmax(scores, -1, out=None if scores.requires_grad else scores)
        outputs.append((apply_dropout(probabilities, dropout) @ value_chunk).transpose(1, 2))
    return torch.cat(outputs).flatten(2)
