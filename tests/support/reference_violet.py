"""A reference implementation of VIOLETv2's pre-training step, on unmodified library modules.

It runs the fusion encoder on five video-caption pairs per clip, pads every caption to
`max_input_tokens`, and applies the heads at every position.
"""

import copy

import torch
from torch import nn
from torch.nn import functional
from torchvision.models.video.swin_transformer import SwinTransformer3d
from transformers import BertModel

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def create_reference_backbone(backbone, shape, drop_path=0.0):
    """Return torchvision's Video Swin with the weights of `backbone`."""
    head_counts = [shape.width // shape.head_width * 2**stage for stage in range(4)]
    swin = SwinTransformer3d(
        [2, 4, 4],
        shape.width,
        shape.depths,
        head_counts,
        [8, 7, 7],
        stochastic_depth_prob=drop_path,
    )
    swin.head = nn.Identity()
    missing_keys, unexpected_keys = swin.load_state_dict(backbone.state_dict(), strict=False)
    assert not unexpected_keys
    assert all(key.endswith("relative_position_index") for key in missing_keys)
    swin.patch_embed.proj.stride = (1, 4, 4)
    return swin


def compute_reference_features(swin, pixels):
    """Apply torchvision's `swin` to normalized `pixels` [clips, frames, H, W, 3]."""
    padded_video = functional.pad(pixels.permute(0, 4, 1, 2, 3), (0, 0, 0, 0, 0, 1))
    patches = swin.patch_embed.proj(padded_video).permute(0, 2, 3, 4, 1)
    return swin.norm(swin.features(swin.patch_embed.norm(patches)))


def copy_with_torch_dropout(module):
    module = copy.deepcopy(module)
    for name, child in module.named_children():
        if isinstance(child, nn.Dropout):
            setattr(module, name, nn.Dropout(child.p))
    return module


class ReferenceViolet(nn.Module):
    def __init__(self, model):
        super().__init__()
        network, config = model.network, model.config
        self.text_length = config.max_input_tokens or 32
        self.swin = create_reference_backbone(network.backbone, config.backbone, config.drop_path)
        self.bert = BertModel(copy.deepcopy(network.bert_config), add_pooling_layer=False)
        self.bert.embeddings.load_state_dict(network.text.state_dict())
        self.bert.encoder.load_state_dict(network.fusion.state_dict())
        self.video_embeddings = copy.deepcopy(network.video)
        self.matching_head = copy_with_torch_dropout(network.heads["matching"])
        self.mlm_head = copy.deepcopy(network.heads["words"])
        if model.pretraining and "sif" in model.pretraining.heads:
            self.sif_head = copy_with_torch_dropout(model.pretraining.heads["sif"])
        self.train(model.training)

    def encode_video(self, pixels):
        embeddings = self.video_embeddings
        features = compute_reference_features(self.swin, pixels.to(embeddings.summary.dtype))
        patches = embeddings.projection(features.flatten(2, 3))
        clip_count, frame_count, patch_count, _ = patches.shape
        tokens = torch.cat([embeddings.summary.repeat(clip_count, frame_count, 1, 1), patches], 2)
        tokens = tokens + embeddings.spatial[: patch_count + 1]
        return embeddings.norm(tokens + embeddings.temporal[:frame_count, None]).flatten(1, 2)

    def fuse_inputs(self, video_tokens, token_ids, is_causal=False):
        video_length = video_tokens.shape[1]
        hidden_states = torch.cat([video_tokens, self.bert.embeddings(token_ids)], dim=1)
        attention_mask = functional.pad(token_ids != 0, (video_length, 0), value=True)[
            :, None, None
        ]
        if is_causal:
            positions = torch.arange(hidden_states.shape[1])
            attention_mask = attention_mask & (
                (positions < video_length) | (positions <= positions[:, None])
            )
        hidden_states = self.bert.encoder(
            hidden_states, attention_mask=attention_mask
        ).last_hidden_state
        return hidden_states[:, :video_length], hidden_states[:, video_length:]

    def compute_losses(self, batch, teacher, mean_std=(MEAN, STD)):
        """Return the losses of a `MaskedBatch`. `teacher` is a transformers `SwinModel`."""
        clip_count, frame_count = batch.pixels.shape[:2]
        pixel_mask = batch.patch_mask.repeat_interleave(32, 2).repeat_interleave(32, 3)[..., None]
        video_tokens = self.encode_video((batch.pixels / 255 - MEAN) / STD * ~pixel_mask)
        padding = (0, self.text_length - batch.texts.ids.shape[1])
        token_ids = functional.pad(batch.corrupted_texts.ids, padding)
        labels = functional.pad(batch.texts.ids.where(batch.token_mask, -100), padding, value=-100)

        video_states, text_states = self.fuse_inputs(video_tokens, token_ids)
        logits = self.mlm_head(text_states)
        mlm_loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        with torch.no_grad():
            mean, std = map(torch.as_tensor, mean_std)
            images = ((batch.pixels / 255 - mean) / std).flatten(0, 1).permute(0, 3, 1, 2)
            teacher_features = teacher(
                images.to(video_tokens.dtype), output_hidden_states=True
            ).hidden_states[-1]
        predictions = self.sif_head(video_states.unflatten(1, (frame_count, -1))[:, :, 1:])
        l1_errors = (predictions.flatten(0, 1).float() - teacher_features.float()).abs().sum(dim=-1)
        patch_mask = batch.patch_mask.view(l1_errors.shape)
        sif_loss = (l1_errors * patch_mask).sum() / patch_mask.sum() / 3

        captions_per_clip = batch.caption_indices.shape[1]
        _, text_states = self.fuse_inputs(
            video_tokens.repeat_interleave(captions_per_clip, 0),
            token_ids[batch.caption_indices.flatten()],
        )
        matching_logits = self.matching_head(text_states[:, 0]).view(clip_count, -1).float() / 0.05
        vtm_loss = functional.cross_entropy(
            matching_logits, torch.zeros(clip_count, dtype=torch.long)
        )
        return {"vtm": vtm_loss, "mlm": mlm_loss, "sif": sif_loss}
