"""VIOLETv2 as a `VideoModel` that answers, reranks and pre-trains."""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from vidray.models.base import VideoModel
from vidray.models.config import ModelConfig
from vidray.models.inputs.crops import CroppedFrames, crop_clips, crop_samplings
from vidray.models.interfaces import AnswerRequest, CacheableFrameSource
from vidray.models.video_batch import VideoBatch
from vidray.models.violet import answer_formats, preview, weights
from vidray.models.violet.config import VioletConfig
from vidray.models.violet.losses import build_negative_mask, compute_contrastive_loss
from vidray.models.violet.network import HEAD_NAMES
from vidray.models.violet.pretraining import MaskedBatch, PretrainingObjective
from vidray.models.violet.tokenization import TaskTokenizer
from vidray.models.violet.weights import PRETRAINING_PREFIX, StateDict, select_by_prefix
from vidray.runtime.devices import resolve_dtype, to_device
from vidray.schema import Answer, Evidence, Prompt
from vidray.store.frame_source import FrameSource

logger = logging.getLogger(__name__)

TOKEN_CACHE_BYTES = 2**30
MAX_TOKENS_PER_BATCH = {"cpu": 2_000, "cuda": 100_000}


class Violet(VideoModel):
    """Implements `Reranker`, and the pre-training task's `PretrainableModel`."""

    def __init__(self, config: VioletConfig, *, trainable: bool = False, precision: str = "auto"):
        super().__init__()
        self.config: VioletConfig = config
        dtype = resolve_dtype(self.device, precision)
        logger.info("Loading VIOLETv2 from %s in %s", config.get_source_models(), dtype)
        self.tokenizer = TaskTokenizer(config.text_source)
        state_dict: StateDict = {}
        if config.weights:
            state_dict = weights.read_exported_weights(config.weights)
            self.network = weights.restore_network(state_dict, config, config.weights)
        else:
            self.network = weights.initialize_network(config)
        self.pretraining: PretrainingObjective | None = None
        self._token_cache: dict[tuple[object, ...], Tensor] = {}
        if trainable:
            self._prepare_training(state_dict, torch.empty(0, device=self.device, dtype=dtype))
        else:
            self.requires_grad_(False)
        self.to(self.device, dtype).train(trainable)

    def train(self, mode: bool = True) -> Self:
        self._token_cache.clear()
        super().train(mode)
        self.network.backbone.train(mode and self.config.backbone_rate > 0)
        return self

    def has_weight_decay(self, name: str, weight: Tensor) -> bool:
        """Return False if `name` is a bias, bias table or BERT (not Swin) norm.

        The authors' code excludes the same parameters.
        """
        return "bias" not in name and "LayerNorm" not in name

    def get_lr_multiplier(self, name: str) -> float:
        return self.config.backbone_rate if name.startswith("network.backbone.") else 1.0

    def save_weights(self, directory: Path) -> VioletConfig:
        head_weights = (
            self.pretraining.state_dict(prefix="pretraining.") if self.pretraining else {}
        )
        return weights.save_network(
            self.network, head_weights, self.tokenizer, self.config, directory
        )

    def compute_pretraining_losses(
        self, captions: Sequence[str], videos: VideoBatch, is_image_batch: bool
    ) -> dict[str, Tensor]:
        assert self.pretraining
        batch = self.create_masked_batch(captions, videos, is_image_batch)
        return self.pretraining.compute_losses(self.network, batch)

    def create_masked_batch(
        self, captions: Sequence[str], videos: VideoBatch, is_image_batch: bool = False
    ) -> MaskedBatch:
        """Draw the masks and negatives for a pre-training batch of `captions` and `videos`."""
        assert self.pretraining
        crops = self._get_crops(videos)
        pixels = _expand_rows(to_device(torch.from_numpy(crops.pixels), self.device), crops)
        token_batch = self.tokenizer.encode_captions(captions, self.config.max_input_tokens)
        negative_mask = build_negative_mask(videos.clip_ids, captions)
        return self.pretraining.mask_batch(
            self.network, self.tokenizer, pixels, token_batch, negative_mask, is_image_batch
        )

    def render_masking_preview(self, captions: Sequence[str], videos: VideoBatch) -> bytes | None:
        if not (self.pretraining and self.pretraining.heads):
            return None
        batch = self.create_masked_batch(captions, videos)
        return preview.render_png(self.network, self.pretraining, batch)

    def compute_loss(
        self,
        prompts: Sequence[Prompt],
        videos: VideoBatch,
        targets: Sequence[str],
        annealing_factor: float,
    ) -> Tensor:
        video_tokens = self._encode_videos(videos)
        weighted_losses = []
        for indices in _group_by_format(prompts):
            group_prompts = [prompts[index] for index in indices]
            answer_format = self._create_format(self.config, video_tokens, indices, group_prompts)
            group_loss = answer_format.compute_loss([targets[index] for index in indices])
            weighted_losses.append(group_loss * (len(indices) / len(prompts)))
        return torch.stack(weighted_losses).sum()

    def compute_retrieval_loss(self, texts: Sequence[str], videos: VideoBatch) -> Tensor:
        """Fuse all pairs of `texts` and `videos`; sum the contrastive losses of both directions."""
        video_tokens, labels = self._encode_videos(videos), torch.arange(len(texts))
        token_batch = self.tokenizer.encode_captions(texts, self.config.max_input_tokens)
        pair_inputs = (
            video_tokens.repeat_interleave(len(texts), dim=0),
            token_batch[labels.repeat(len(texts))],
        )
        scores = self.network.score_matches(*pair_inputs).view(len(video_tokens), len(texts))
        mask = build_negative_mask(videos.clip_ids, texts) | torch.eye(len(texts), dtype=torch.bool)
        video_to_text_loss = compute_contrastive_loss(scores, mask, labels)
        return video_to_text_loss + compute_contrastive_loss(scores.T, mask.T, labels)

    @torch.inference_mode()
    def generate_answers(
        self,
        requests: Sequence[AnswerRequest],
        frame_source: FrameSource,
        crops: CroppedFrames | None = None,
    ) -> list[Answer]:
        """Answer `requests`. A frame's score is its fraction of the answer's attention weights."""
        config, prompts = requests[0].config, [request.prompt for request in requests]
        assert isinstance(config, VioletConfig)
        clip_ids = [request.clip_id for request in requests]
        crops = crops or crop_clips(frame_source, clip_ids, config.frames, config.side, None)
        video_tokens = self.network.encode_crops(crops.pixels)
        answers: dict[int, Answer] = {}
        batch_size = _compute_batch_size(video_tokens)
        for group_indices in _group_by_format(prompts):
            for indices in np.split(
                group_indices, range(batch_size, len(group_indices), batch_size)
            ):
                row_indices = [crops.row_indices[index] for index in indices]
                batch_prompts = [prompts[index] for index in indices]
                answer_format = self._create_format(
                    config, video_tokens, row_indices, batch_prompts
                )
                answer_texts, frame_attention = answer_format.predict_texts()
                frame_seconds = crops.seconds[row_indices].tolist()
                evidence = map(_build_evidence, frame_seconds, frame_attention.tolist())
                answers |= dict(zip(indices, map(Answer, answer_texts, evidence), strict=True))
        return [answers[index] for index in range(len(prompts))]

    @torch.inference_mode()
    def score_clips(
        self,
        texts: Sequence[str],
        frame_source: CacheableFrameSource,
        clip_ids: Sequence[str],
        pair_mask: np.ndarray,
        config: ModelConfig,
    ) -> np.ndarray:
        """Return [texts, clips]: the matching head's score where `pair_mask` is true, else 0."""
        assert isinstance(config, VioletConfig)
        network, token_batch = self.network, self.tokenizer.encode_captions(texts, None)
        token_counts, scores = token_batch.attention_mask.sum(dim=1), np.zeros(pair_mask.shape)
        for clip_index in np.flatnonzero(pair_mask.any(axis=0)).tolist():
            video_tokens = self._get_clip_tokens(frame_source, clip_ids[clip_index], config)
            text_indices = torch.from_numpy(np.flatnonzero(pair_mask[:, clip_index]))
            # Sort `text_indices` by `token_counts` to minimize the padding in each batch.
            text_indices = text_indices[token_counts[text_indices].argsort(stable=True)]
            batch_scores = [
                network.score_matches(
                    video_tokens.expand(len(i), -1, -1, -1), token_batch[i].trim_padding()
                )
                for i in text_indices.split(_compute_batch_size(video_tokens))
            ]
            scores[text_indices.numpy(), clip_index] = torch.cat(batch_scores).cpu().numpy()
        return scores

    def evict_clips(self, clip_ids: Collection[str]) -> None:
        """Free the video tokens that `score_clips` has cached for `clip_ids`."""
        self._token_cache = {k: v for k, v in self._token_cache.items() if k[1] not in clip_ids}

    def _prepare_training(self, state_dict: StateDict, reference_tensor: Tensor) -> None:
        network, config = self.network, self.config
        for head_name in sorted(set(HEAD_NAMES) - set(network.heads)):
            network.heads[head_name] = network.create_head(head_name)
            network.untrained_heads.add(head_name)
        network.backbone.requires_grad_(config.backbone_rate > 0)
        if config.pretraining:
            hidden_size = network.bert_config.hidden_size
            self.pretraining = PretrainingObjective(
                config.pretraining, reference_tensor, hidden_size
            )
            for head_name, head in self.pretraining.heads.items():
                head_weights = select_by_prefix(state_dict, f"{PRETRAINING_PREFIX}{head_name}.")
                if _get_shapes(head_weights) == _get_shapes(head.state_dict()):
                    logger.info("Restoring the pre-training head %s from the export", head_name)
                    head.load_state_dict(head_weights)
        for module in set(self.modules()) - set(network.backbone.modules()):
            if isinstance(module, torch.nn.Dropout) and config.dropout is not None:
                module.p = config.dropout

    def _create_format(
        self,
        config: VioletConfig,
        video_tokens: Tensor,
        row_indices: list[int],
        prompts: list[Prompt],
    ) -> answer_formats.AnswerFormat:
        arguments = (
            self.network,
            self.tokenizer,
            config,
            _select_rows(video_tokens, row_indices),
            prompts,
        )
        if prompts[0].is_caption:
            return answer_formats.CaptionFormat(*arguments)
        if config.uses_matching_head(prompts[0]):
            return answer_formats.MatchedOptionFormat(*arguments)
        return answer_formats.MaskedTokenFormat(*arguments)

    def _get_crops(self, videos: VideoBatch) -> CroppedFrames:
        source, config = videos.frame_source, self.config
        return videos.crops or crop_clips(source, videos.clip_ids, config.frames, config.side, None)

    def _encode_videos(self, videos: VideoBatch) -> Tensor:
        crops = self._get_crops(videos)
        return _expand_rows(self.network.encode_crops(crops.pixels), crops)

    def _get_clip_tokens(
        self, frame_source: CacheableFrameSource, clip_id: str, config: VioletConfig
    ) -> Tensor:
        """Return the cached or computed video tokens [1, frames, tokens, width] of `clip_id`."""
        cache_key = frame_source.fingerprint, clip_id, config.frames, config.average_clips
        if cache_key in self._token_cache:
            return self._token_cache[cache_key]
        pixels = crop_samplings(
            frame_source, clip_id, config.frames, config.side, config.average_clips
        )
        video_tokens = self.network.encode_crops(pixels).mean(dim=0, keepdim=True)
        # `score_clips` always scans clips in one order, so eviction adds no `_token_cache` hits.
        if len(self._token_cache) * video_tokens.nbytes < TOKEN_CACHE_BYTES:
            self._token_cache[cache_key] = video_tokens
        return video_tokens


def _select_rows(tensor: Tensor, row_indices: Sequence[int]) -> Tensor:
    return tensor[to_device(torch.tensor(row_indices), tensor.device)]


def _expand_rows(tensor: Tensor, crops: CroppedFrames) -> Tensor:
    """Return the rows of `tensor` at `crops.row_indices`. Training batches need no expansion."""
    row_indices = crops.row_indices
    return tensor if len(tensor) == len(row_indices) else _select_rows(tensor, row_indices)


def _compute_batch_size(video_tokens: Tensor) -> int:
    return max(
        1,
        MAX_TOKENS_PER_BATCH[video_tokens.device.type]
        // (video_tokens.shape[1] * video_tokens.shape[2]),
    )


def _group_by_format(prompts: Sequence[Prompt]) -> list[list[int]]:
    """Group the indices of `prompts` by format: caption, open-ended or multiple choice."""
    indices_by_format = defaultdict(list)
    for index, prompt in enumerate(prompts):
        indices_by_format[prompt.is_caption, bool(prompt.options)].append(index)
    return list(indices_by_format.values())


def _get_shapes(state_dict: StateDict) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in state_dict.items()}


def _build_evidence(
    frame_seconds: Sequence[float], frame_attention: Sequence[float]
) -> list[Evidence]:
    """Sort frames by descending `frame_attention`, summed over duplicates in `frame_seconds`."""
    score_by_time: dict[float, float] = defaultdict(float)
    for timestamp, score in zip(frame_seconds, frame_attention, strict=True):
        score_by_time[timestamp] += score
    return sorted(
        map(Evidence, score_by_time, score_by_time.values()), key=lambda frame: -frame.score
    )
