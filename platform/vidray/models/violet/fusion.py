"""The fusion encoder: BERT's layers, applied to video tokens followed by text tokens."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.bert.modeling_bert import BertLayer

from vidray.models.layers.activation_checkpointing import run_layer
from vidray.models.layers.attention import compute_attention, split_heads

AttentionMaps = list[Tensor] | None


@dataclass
class KeyValueCache:
    """The keys and values [batch, heads, length, head_width] of past tokens, by layer index."""

    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def append_tokens(self, layer_index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer_index in self.layers:
            past_key, past_value = self.layers[layer_index]
            key, value = torch.cat([past_key, key], dim=2), torch.cat([past_value, value], dim=2)
        self.layers[layer_index] = key, value
        return key, value

    def remove_last_token(self) -> None:
        self.layers = {i: (k[:, :, :-1], v[:, :, :-1]) for i, (k, v) in self.layers.items()}


class FusionLayer(BertLayer):
    def forward(
        self,
        states: Tensor,
        mask: Tensor | None,
        output_positions: Tensor | None = None,
        cache: KeyValueCache | None = None,
        attention_maps: AttentionMaps = None,
    ) -> Tensor:
        """Apply one layer to `states`. The parameters are those of `FusionEncoder.forward`."""
        attention = self.attention.self
        head_count = attention.num_attention_heads
        key = split_heads(attention.key(states), head_count)
        value = split_heads(attention.value(states), head_count)
        if cache is not None:
            key, value = cache.append_tokens(attention.layer_idx, key, value)
        if output_positions is not None:
            states = states.take_along_dim(output_positions[..., None], dim=1)
        query = split_heads(attention.query(states), head_count)
        if attention_maps is not None:
            scores = (query @ key.mT).float() * attention.scaling
            scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
            attention_maps.append(scores.softmax(dim=-1).mean(dim=1))
        dropout = attention.dropout.p * self.training
        attention_output = compute_attention(query, key, value, mask, dropout=dropout)
        return self.feed_forward_chunk(self.attention.output(attention_output, states))


class FusionEncoder(nn.Module):
    def __init__(self, bert_config: Any) -> None:
        super().__init__()
        layer_indices = range(bert_config.num_hidden_layers)
        self.layer = nn.ModuleList(FusionLayer(bert_config, layer_idx=i) for i in layer_indices)

    def forward(
        self,
        states: Tensor,
        mask: Tensor | None,
        output_positions: Tensor | None = None,
        cache: KeyValueCache | None = None,
        attention_maps: AttentionMaps = None,
    ) -> Tensor:
        """Encode `states` [batch, length, width].

        `mask` [batch, 1, 1 or length, keys] is true for the keys to attend to. The last layer
        computes and returns only `output_positions` [batch, n], and appends its attention weights
        [batch, queries, keys], averaged over heads, to `attention_maps`. The keys in `cache`
        precede those of `states`, which are appended to `cache`.
        """
        states = self.run_lower_layers(states, mask, cache)
        return self.layer[-1](states, mask, output_positions, cache, attention_maps)

    def run_lower_layers(
        self, states: Tensor, mask: Tensor | None, cache: KeyValueCache | None = None
    ) -> Tensor:
        """Apply all layers except the last to `states`."""
        for layer in list(self.layer)[:-1]:
            states = layer(states, mask, None, cache) if cache else run_layer(layer, states, mask)
        return states
