"""The forward passes of BLIP's three transformers, using the weights of transformers' modules.

transformers' implementation has no fused attention, projects all 577 image tokens for every
question, and ignores the padding mask in its decoder, so an answer depends on its batch.
"""

from typing import Any

import torch
from torch import Tensor

from vidray.models.generators.mixture import DecoderContext
from vidray.models.layers.activation_checkpointing import run_layer
from vidray.models.layers.attention import compute_attention, split_heads
from vidray.runtime.devices import to_device


def run_vision_tower(tower: Any, pixels: Tensor) -> Tensor:
    """Map `pixels` [frames, 3, size, size] to features [frames, image tokens, width]."""
    hidden_states = tower.embeddings(pixels)
    for layer in tower.encoder.layers:
        hidden_states = run_layer(_run_vision_layer, layer, hidden_states)
    return tower.post_layernorm(hidden_states)


def run_text_encoder(encoder: Any, tokens: Tensor, mask: Tensor, features: Tensor) -> Tensor:
    """Encode `tokens` [rows, length], attending to `features` [rows, image tokens, width]."""
    hidden_states = encoder.embeddings(input_ids=tokens)
    for layer in encoder.encoder.layer:
        hidden_states = run_layer(_run_encoder_layer, layer, hidden_states, mask, features)
    return hidden_states


class BlipDecoder:
    """An `IncrementalDecoder` with key/value caches for cross-attention and self-attention."""

    logits: Tensor

    def __init__(self, text_decoder: Any, context: DecoderContext) -> None:
        self.embeddings = text_decoder.bert.embeddings
        self.layers = text_decoder.bert.encoder.layer
        self.head = text_decoder.cls
        prompt_indices = to_device(torch.tensor(context.prompt_indices), context.mask.device)
        encoder_states = context.states[prompt_indices]
        self.mask = context.mask[prompt_indices, None, None]
        self.cross_cache = [
            _project_key_value(layer.crossattention.self, encoder_states) for layer in self.layers
        ]
        self.self_cache: list[tuple[Tensor, Tensor]] = []

    def feed_tokens(self, tokens: Tensor) -> Tensor:
        """Return the logits after `tokens` [rows, steps]. Only the first call allows steps > 1."""
        previous_cache, self.self_cache = self.self_cache, []
        cache_length = previous_cache[0][0].shape[2] if previous_cache else 0
        hidden_states = self.embeddings(input_ids=tokens, cache_length=cache_length)
        for layer_index, layer in enumerate(self.layers):
            attention = layer.attention.self
            key, value = _project_key_value(attention, hidden_states)
            if previous_cache:
                key = torch.cat([previous_cache[layer_index][0], key], dim=2)
                value = torch.cat([previous_cache[layer_index][1], value], dim=2)
            self.self_cache.append((key, value))
            query = _project_query(attention, hidden_states)
            attention_output = _apply_attention(
                attention, query, key, value, is_causal=not previous_cache
            )
            hidden_states = layer.attention.output(attention_output, hidden_states)
            attention = layer.crossattention.self
            query = _project_query(attention, hidden_states)
            attention_output = _apply_attention(
                attention, query, *self.cross_cache[layer_index], self.mask
            )
            hidden_states = layer.feed_forward_chunk(
                layer.crossattention.output(attention_output, hidden_states)
            )
        return self.head(hidden_states)

    def append_tokens(self, rows: Tensor, tokens: Tensor) -> None:
        self.mask = self.mask[rows]
        self.cross_cache = [(key[rows], value[rows]) for key, value in self.cross_cache]
        self.self_cache = [(key[rows], value[rows]) for key, value in self.self_cache]
        self.logits = self.feed_tokens(tokens[:, None])[:, 0]


def _run_vision_layer(layer: Any, hidden_states: Tensor) -> Tensor:
    attention = layer.self_attn
    projections = attention.qkv(layer.layer_norm1(hidden_states)).chunk(3, dim=-1)
    query, key, value = (split_heads(projection, attention.num_heads) for projection in projections)
    hidden_states = hidden_states + attention.projection(
        _apply_attention(attention, query, key, value)
    )
    return hidden_states + layer.mlp(layer.layer_norm2(hidden_states))


def _run_encoder_layer(
    layer: Any, hidden_states: Tensor, attention_mask: Tensor, image_features: Tensor
) -> Tensor:
    attention = layer.attention.self
    query = _project_query(attention, hidden_states)
    key, value = _project_key_value(attention, hidden_states)
    attention_output = _apply_attention(attention, query, key, value, attention_mask[:, None, None])
    hidden_states = layer.attention.output(attention_output, hidden_states)
    attention_output = _apply_image_attention(
        layer.crossattention.self, hidden_states, image_features
    )
    return layer.feed_forward_chunk(layer.crossattention.output(attention_output, hidden_states))


def _apply_image_attention(attention: Any, hidden_states: Tensor, features: Tensor) -> Tensor:
    """Attend from `hidden_states` to `features` without projecting `features` to keys and values.

    q·(Wx) = (Wᵀq)·x and Σp(Wx) = W(Σpx). This is cheaper, because `hidden_states` has few tokens.
    """
    row_count, token_count, _ = hidden_states.shape
    head_count, head_size = attention.num_attention_heads, attention.attention_head_size
    query = (
        attention.query(hidden_states)
        .view(row_count * token_count, head_count, head_size)
        .transpose(0, 1)
    )
    query = (query * head_size**-0.5) @ _merge_lora_weight(attention.key).view(
        head_count, head_size, -1
    )
    query = query.transpose(0, 1).reshape(row_count, token_count * head_count, -1)
    output = attention.dropout((query @ features.mT).softmax(dim=-1)) @ features
    output = output.view(row_count * token_count, head_count, -1).transpose(0, 1)
    output = output @ _merge_lora_weight(attention.value).view(head_count, head_size, -1).mT
    return output.transpose(0, 1).reshape(row_count, token_count, -1) + attention.value.bias


def _merge_lora_weight(linear: Any) -> Tensor:
    """Return the weight of `linear` plus its LoRA updates, if any."""
    lora_deltas = [
        linear.get_delta_weight(adapter_name)
        for adapter_name in getattr(linear, "active_adapters", ())
    ]
    return sum(lora_deltas, linear.weight).to(linear.weight.dtype)


def _project_query(attention: Any, hidden_states: Tensor) -> Tensor:
    return split_heads(attention.query(hidden_states), attention.num_attention_heads)


def _project_key_value(attention: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    key = split_heads(attention.key(hidden_states), attention.num_attention_heads)
    return key, split_heads(attention.value(hidden_states), attention.num_attention_heads)


def _apply_attention(attention: Any, *inputs: Tensor, is_causal: bool = False) -> Tensor:
    """Compute attention with `attention.dropout`. `inputs` are query, key, value and any mask."""
    dropout_probability = attention.dropout.p if attention.training else 0.0
    return compute_attention(*inputs, is_causal=is_causal, dropout=dropout_probability)
