"""VIOLETv2's network, with its embeddings and heads. Attribute names are the state dict's keys."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.bert.modeling_bert import BertEmbeddings, BertPredictionHeadTransform

from vidray.errors import ModelError
from vidray.models.layers.dropout import FastDropout, replace_dropout_layers
from vidray.models.violet.backbone import VideoSwin, normalize_pixels
from vidray.models.violet.config import MAX_FRAME_COUNT, MAX_GRID_SIZE
from vidray.models.violet.fusion import AttentionMaps, FusionEncoder
from vidray.models.violet.tokenization import TokenBatch
from vidray.runtime.devices import to_device

INITIAL_STD = 0.02
HEAD_NAMES = ("matching", "words")


class VideoEmbeddings(nn.Module):
    """Projects patch features, prepends `summary` to each frame and adds position embeddings."""

    def __init__(self, feature_width: int, width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(feature_width, width)
        self.summary = nn.Parameter(INITIAL_STD * torch.randn(width))
        self.spatial = nn.Parameter(INITIAL_STD * torch.randn(1 + MAX_GRID_SIZE**2, width))
        self.temporal = nn.Parameter(INITIAL_STD * torch.randn(MAX_FRAME_COUNT, width))
        self.displaced = nn.Parameter(INITIAL_STD * torch.randn(width))
        self.norm = nn.LayerNorm(width)

    def forward(self, features: Tensor, shuffle_mask: Tensor | None = None) -> Tensor:
        """Embed `features` [clips, frames, grid, grid, feature_width] as video tokens.

        The result is [clips, frames, 1 + grid², width].
        Where `shuffle_mask` [clips, frames] is true, `displaced` replaces the temporal embedding.
        """
        patches = self.projection(features.flatten(2, 3))
        clip_count, frame_count, patch_count, _ = patches.shape
        tokens = torch.cat([self.summary.expand(clip_count, frame_count, 1, -1), patches], dim=2)
        time_embeddings = self.temporal[:frame_count]
        if shuffle_mask is not None:
            time_embeddings = torch.where(shuffle_mask[..., None], self.displaced, time_embeddings)
        return self.norm(tokens + self.spatial[: 1 + patch_count] + time_embeddings[..., None, :])


class TextEmbeddings(BertEmbeddings):
    def __init__(self, bert_config: Any) -> None:
        super().__init__(bert_config)
        del self.position_ids, self.token_type_ids

    def forward(self, token_ids: Tensor, start_position: int = 0) -> Tensor:
        """Return the embeddings [batch, length, width] of `token_ids` [batch, length].

        The position indices begin at `start_position`.
        """
        end_position = start_position + token_ids.shape[1]
        positions = torch.arange(start_position, end_position, device=token_ids.device)[None]
        return super().forward(token_ids, torch.zeros_like(positions), positions)


class MaskedLanguageHead(nn.Module):
    """BERT's masked language modeling head, with a decoder that is not tied to the embeddings."""

    def __init__(self, bert_config: Any) -> None:
        super().__init__()
        self.transform = BertPredictionHeadTransform(bert_config)
        self.decoder = nn.Linear(bert_config.hidden_size, bert_config.vocab_size)

    def forward(self, states: Tensor) -> Tensor:
        return self.decoder(self.transform(states)).float()


def create_mlp(width: int, output_width: int) -> nn.Sequential:
    return nn.Sequential(
        FastDropout(0.1), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, output_width)
    )


class VioletNetwork(nn.Module):
    """Video tokens have the shape [clips, frames, 1 + patches, width] throughout."""

    def __init__(self, backbone: VideoSwin, bert_config: Any, head_names: Sequence[str]) -> None:
        super().__init__()
        self.bert_config = bert_config
        self.backbone = backbone
        self.video = VideoEmbeddings(backbone.num_features, bert_config.hidden_size)
        self.text = TextEmbeddings(bert_config)
        self.fusion = FusionEncoder(bert_config)
        self.heads = nn.ModuleDict({name: self.create_head(name) for name in head_names})
        self.untrained_heads: set[str] = set()
        """The names of the randomly initialized, untrained `heads`. An export omits them."""
        replace_dropout_layers(self)

    def create_head(self, name: str) -> nn.Module:
        if name == "words":
            return MaskedLanguageHead(self.bert_config)
        return create_mlp(self.bert_config.hidden_size, 1)

    def run_head(self, name: str, states: Tensor) -> Tensor:
        """Apply the head `name`. With gradients enabled, remove `name` from `untrained_heads`."""
        if name not in self.heads:
            raise ModelError(f"This model has no {name} head. Fine-tune it on this task first.")
        if torch.is_grad_enabled():
            self.untrained_heads.discard(name)
        return self.heads[name](states)

    def encode_video(self, pixels: Tensor, shuffle_mask: Tensor | None = None) -> Tensor:
        """Return the video tokens of normalized `pixels` [clips, frames, size, size, 3]."""
        return self.video(self.backbone(pixels), shuffle_mask)

    def encode_crops(self, pixels: np.ndarray) -> Tensor:
        """Return the video tokens of uint8 `pixels` [clips, frames, size, size, 3]."""
        device = self.video.summary.device
        return self.encode_video(normalize_pixels(to_device(torch.from_numpy(pixels), device)))

    def build_fusion_input(
        self, video_tokens: Tensor, token_batch: TokenBatch
    ) -> tuple[Tensor, Tensor]:
        """Concatenate `video_tokens` and the embedded `token_batch` to [batch, length, width].

        Return the concatenated states and their key mask [batch, 1, 1, length].
        """
        video_tokens = video_tokens.flatten(1, 2)
        states = torch.cat(
            [video_tokens, self.text(to_device(token_batch.ids, video_tokens.device))], dim=1
        )
        mask = functional.pad(token_batch.attention_mask, (video_tokens.shape[1], 0), value=True)
        return states, to_device(mask, video_tokens.device)[:, None, None]

    def fuse_at_positions(
        self,
        video_tokens: Tensor,
        token_batch: TokenBatch,
        positions: Tensor,
        attention_maps: AttentionMaps,
    ) -> Tensor:
        """Return [batch, width]: the fused state at `positions` [batch] within `token_batch`."""
        positions = to_device(
            positions[:, None] + video_tokens.shape[1] * video_tokens.shape[2], video_tokens.device
        )
        states, key_mask = self.build_fusion_input(video_tokens, token_batch)
        return self.fusion(states, key_mask, positions, attention_maps=attention_maps)[:, 0]

    def score_matches(
        self, video_tokens: Tensor, token_batch: TokenBatch, attention_maps: AttentionMaps = None
    ) -> Tensor:
        """Return the matching logit [batch] of each row of `video_tokens` and `token_batch`."""
        cls_positions = torch.zeros(len(video_tokens), dtype=torch.long)
        cls_states = self.fuse_at_positions(
            video_tokens, token_batch, cls_positions, attention_maps
        )
        return self.run_head("matching", cls_states)[:, 0].float()


def compute_frame_attention(attention_maps: list[Tensor], video_tokens: Tensor) -> Tensor:
    """Return [batch, frames]: the last query's attention to each frame of `video_tokens`.

    The weights come from `attention_maps[-1]`, and each row is normalized to sum to 1.
    """
    _, frame_count, tokens_per_frame, _ = video_tokens.shape
    attention_weights = attention_maps[-1][:, -1, : frame_count * tokens_per_frame]
    return functional.normalize(
        attention_weights.unflatten(1, (frame_count, -1)).sum(dim=2), p=1, dim=1
    )
