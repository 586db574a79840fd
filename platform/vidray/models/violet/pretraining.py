"""The pre-training losses: video-text matching, masked text, and masked patches or frame order."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vidray.models.violet import masking
from vidray.models.violet.backbone import normalize_pixels
from vidray.models.violet.config import (
    FRAME_ORDER,
    MAX_FRAME_COUNT,
    PATCH_SIZE,
    PretrainingSettings,
)
from vidray.models.violet.losses import (
    compute_contrastive_loss,
    compute_cross_entropy,
    select_masked,
)
from vidray.models.violet.network import VioletNetwork, create_mlp
from vidray.models.violet.targets.base import get_target_class
from vidray.models.violet.tokenization import TaskTokenizer, TokenBatch
from vidray.runtime.devices import to_device


@dataclass(frozen=True)
class MaskedBatch:
    """A batch with its sampled masks and negatives. Only `pixels` is on the model's device."""

    pixels: Tensor
    """uint8 [clips, frames, size, size, 3], unmasked."""
    patch_mask: Tensor | None
    """[clips, frames, grid, grid], true for masked patches."""
    frame_shuffle: tuple[Tensor, Tensor] | None
    """The result of `masking.draw_frame_shuffle`."""
    texts: TokenBatch
    corrupted_texts: TokenBatch
    token_mask: Tensor
    """[clips, length], true for the text tokens to predict."""
    caption_indices: Tensor
    """[clips, 1 + negatives]: the captions that each video is fused with, the positive first."""
    candidate_mask: Tensor
    """[clips, 1 + negatives], false for a negative that also matches the video."""


class PretrainingObjective(nn.Module):
    """The pre-training heads. Teachers are not submodules, so they are not optimized or saved."""

    def __init__(self, settings: PretrainingSettings, reference_tensor: Tensor, width: int) -> None:
        """Load the teachers of `settings.targets` with `reference_tensor`'s device and dtype."""
        super().__init__()
        self.settings = settings
        target_types = {
            name: get_target_class(name) for name in settings.targets if name != FRAME_ORDER
        }
        self.targets = {k: cls(settings, k, reference_tensor) for k, cls in target_types.items()}
        self.heads = nn.ModuleDict({k: v.create_head(width) for k, v in self.targets.items()})
        if FRAME_ORDER in settings.targets:
            self.heads[FRAME_ORDER] = create_mlp(width, MAX_FRAME_COUNT)

    def mask_batch(
        self,
        network: VioletNetwork,
        tokenizer: TaskTokenizer,
        pixels: Tensor,
        token_batch: TokenBatch,
        negative_mask: Tensor,
        is_image_batch: bool,
    ) -> MaskedBatch:
        """Draw masks for `pixels` and `token_batch`, and negatives from `negative_mask`.

        `negative_mask` is [clips, captions].
        """
        clip_count, frame_count, crop_size = pixels.shape[:3]
        patch_mask, token_mask = masking.draw_masks(
            self.settings,
            (frame_count, crop_size // PATCH_SIZE, crop_size // PATCH_SIZE),
            masking.find_maskable_tokens(token_batch, tokenizer),
            lambda row_indices: _compute_received_attention(
                network, pixels, token_batch, row_indices
            ),
        )
        frame_shuffle = None
        if FRAME_ORDER in self.heads and not is_image_batch:
            frame_shuffle = masking.draw_frame_shuffle(
                clip_count, frame_count, self.settings.video_ratio
            )
        # Sorting by `sort_keys` puts the positive first, then the negatives in random order.
        positive_mask = torch.eye(clip_count, dtype=torch.bool)
        sort_keys = torch.rand(clip_count, clip_count) + negative_mask + 2 * positive_mask
        caption_indices = sort_keys.argsort(dim=1, descending=True)[
            :, : 1 + self.settings.negatives
        ]
        return MaskedBatch(
            pixels,
            patch_mask if self.targets and not is_image_batch else None,
            frame_shuffle,
            token_batch,
            masking.corrupt_tokens(token_batch, token_mask, tokenizer),
            token_mask,
            caption_indices,
            (positive_mask | negative_mask).gather(1, caption_indices),
        )

    def compute_losses(self, network: VioletNetwork, batch: MaskedBatch) -> dict[str, Tensor]:
        """Return the weighted losses of `batch` by name: `vtm`, `mlm` and one per target."""
        video_states, text_states, cls_states = self.fuse_batch(network, batch)
        losses = {}
        if self.settings.use_text:
            scores = network.run_head("matching", cls_states)[..., 0].float()
            losses["vtm"] = self._compute_matching_loss(scores, batch)
            logits = network.run_head("words", select_masked(text_states, batch.token_mask))
            losses["mlm"] = compute_cross_entropy(logits, batch.texts.ids[batch.token_mask])
        if batch.patch_mask is not None:
            for name, target in self.targets.items():
                states, mask = video_states[:, :, 1:], batch.patch_mask.flatten(2)
                losses[name] = target.compute_loss(self.heads[name], states, batch.pixels, mask)
        if batch.frame_shuffle is not None:
            shuffle_mask, source_indices = batch.frame_shuffle
            # Shuffled frames have identical summary tokens, so classify the mean of all tokens.
            states = select_masked(video_states.mean(dim=2), shuffle_mask)
            logits = self.heads[FRAME_ORDER](states)[:, : video_states.shape[1]]
            losses[FRAME_ORDER] = compute_cross_entropy(logits, source_indices[shuffle_mask])
        loss_weights = self.settings.loss_weights
        return {name: loss * loss_weights.get(name, 1.0) for name, loss in losses.items()}

    def _compute_matching_loss(self, scores: Tensor, batch: MaskedBatch) -> Tensor:
        """Compute `vtm` from `scores` [clips, 1 + negatives], ordered as `caption_indices`."""
        clip_count, indices, mask = len(scores), batch.caption_indices, batch.candidate_mask
        loss = compute_contrastive_loss(scores, mask, torch.zeros(clip_count).long())
        if not self.settings.symmetric_matching:
            return loss
        # Scatter `scores` and `mask` to [clips, captions]. `mask` is false for unfused pairs.
        shape = clip_count, clip_count
        scores = scores.new_zeros(shape).scatter(1, to_device(indices, scores.device), scores)
        mask = torch.zeros(shape).bool().scatter(1, indices, mask)
        return (loss + compute_contrastive_loss(scores.T, mask.T, torch.arange(clip_count))) / 2

    def fuse_batch(self, network: VioletNetwork, batch: MaskedBatch) -> tuple[Tensor, ...]:
        """Return the video and text states of the positive pairs in `batch`, and the [CLS] states.

        The [CLS] states cover all pairs: [clips, 1 + negatives, width].
        """
        video_tokens = network.encode_video(*build_student_input(batch))
        if not self.settings.use_text:
            states = network.fusion(video_tokens.flatten(1, 2), None)
            return states.view(video_tokens.shape), states[:, :0], states[:, :0]
        # The positive pairs come first. `vtm`, `mlm` and the visual losses share their states.
        clip_count, captions_per_clip = batch.caption_indices.shape
        token_batch = batch.corrupted_texts[batch.caption_indices.T.flatten()]
        states, key_mask = network.build_fusion_input(
            video_tokens.repeat(captions_per_clip, 1, 1, 1), token_batch
        )
        states = network.fusion.run_lower_layers(states, key_mask)
        positive_states, negative_states = states.split([clip_count, len(states) - clip_count])
        last_layer, text_start = (
            network.fusion.layer[-1],
            video_tokens.shape[1] * video_tokens.shape[2],
        )
        positive_states = last_layer(positive_states, key_mask[:clip_count])
        video_states, text_states = positive_states.tensor_split([text_start], dim=1)
        cls_states = text_states[:, :1]
        if captions_per_clip > 1:
            cls_positions = torch.full((len(negative_states), 1), text_start, device=states.device)
            negative_states = last_layer(negative_states, key_mask[clip_count:], cls_positions)
            cls_states = torch.cat([cls_states, negative_states])
        cls_states = cls_states.view(captions_per_clip, clip_count, -1).transpose(0, 1)
        return video_states.unflatten(1, video_tokens.shape[1:3]), text_states, cls_states


def build_student_input(batch: MaskedBatch) -> tuple[Tensor, Tensor | None]:
    """Return `encode_video`'s arguments: `batch.pixels`, shuffled or with masked patches at 0."""
    pixels, device = normalize_pixels(batch.pixels), batch.pixels.device
    if batch.frame_shuffle is not None:
        shuffle_mask, indices = (to_device(tensor, device) for tensor in batch.frame_shuffle)
        return pixels[torch.arange(len(pixels), device=device)[:, None], indices], shuffle_mask
    if batch.patch_mask is not None:
        patches = pixels.unflatten(2, (-1, PATCH_SIZE)).unflatten(4, (-1, PATCH_SIZE))
        patches.masked_fill_(to_device(batch.patch_mask, device)[:, :, :, None, :, None, None], 0)
    return pixels, None


@torch.no_grad()
def _compute_received_attention(
    network: VioletNetwork, pixels: Tensor, token_batch: TokenBatch, row_indices: Tensor
) -> tuple[Tensor, Tensor]:
    """Sum each patch's and text token's received attention over layers and queries.

    Only the `row_indices` of `pixels` and `token_batch` are encoded.
    """
    video_tokens = network.encode_video(
        normalize_pixels(pixels[to_device(row_indices, pixels.device)])
    )
    states, key_mask = network.build_fusion_input(video_tokens, token_batch[row_indices])
    attention_maps: list[Tensor] = []
    for layer in network.fusion.layer:
        states = layer(states, key_mask, attention_maps=attention_maps)
    token_weights = (key_mask[:, 0].float() @ torch.stack(attention_maps).sum(dim=0))[:, 0].cpu()
    video_weights, text_weights = token_weights.tensor_split(
        [video_tokens.shape[1] * video_tokens.shape[2]], dim=1
    )
    return video_weights.unflatten(1, video_tokens.shape[1:3])[:, :, 1:].flatten(1), text_weights
