"""The loss and prediction of each answer format: one token, a scored option, or a caption."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from vidray.models.violet.config import DEFAULT_OUTPUT_TOKENS, VioletConfig
from vidray.models.violet.fusion import AttentionMaps, KeyValueCache
from vidray.models.violet.losses import compute_cross_entropy, select_masked
from vidray.models.violet.network import VioletNetwork, compute_frame_attention
from vidray.models.violet.tokenization import TaskTokenizer
from vidray.runtime.devices import to_device
from vidray.schema import Prompt

CAPTION_MASK_RATIO = 0.15


@dataclass(frozen=True)
class AnswerFormat(ABC):
    """A batch of `prompts` with one format, and their `video` [prompts, frames, tokens, width]."""

    network: VioletNetwork
    tokenizer: TaskTokenizer
    config: VioletConfig
    video: Tensor
    prompts: Sequence[Prompt]

    @abstractmethod
    def compute_loss(self, targets: Sequence[str]) -> Tensor: ...

    @abstractmethod
    def predict_texts(self) -> tuple[list[str], Tensor]:
        """Return the answers to `prompts` and their frame attention weights, [prompts, frames]."""


class MaskedTokenFormat(AnswerFormat):
    """The answer is the token at a [MASK]. For multiple choice, it is the option's digit."""

    def compute_loss(self, targets: Sequence[str]) -> Tensor:
        states = self._fuse_at_mask(self.config.max_input_tokens, None)
        label_ids = list(map(self._get_label_id, self.prompts, targets))
        has_label = torch.tensor([label_id is not None for label_id in label_ids])
        labels = torch.tensor([label_id or 0 for label_id in label_ids])[has_label]
        logits = self.network.run_head("words", select_masked(states, has_label))
        return compute_cross_entropy(logits, labels)

    def predict_texts(self) -> tuple[list[str], Tensor]:
        attention_maps: list[Tensor] = []
        states = self._fuse_at_mask(None, attention_maps)
        logits = self.network.run_head("words", states).cpu()
        logits[:, self.tokenizer.special_ids] = -torch.inf
        answers = list(map(self._decode_answer, self.prompts, logits))
        return answers, compute_frame_attention(attention_maps, self.video)

    def _fuse_at_mask(self, token_limit: int | None, attention_maps: AttentionMaps) -> Tensor:
        tokenizer = self.tokenizer
        token_batch = tokenizer.pad_batch(
            [tokenizer.tokenize_question(p, token_limit) for p in self.prompts]
        )
        mask_positions = (token_batch.ids == tokenizer.mask_id).int().argmax(dim=1)
        return self.network.fuse_at_positions(
            self.video, token_batch, mask_positions, attention_maps
        )

    def _get_label_id(self, prompt: Prompt, target: str) -> int | None:
        if prompt.options:
            return self.tokenizer.digit_ids[prompt.options.index(target)]
        return self.tokenizer.get_answer_id(target)

    def _decode_answer(self, prompt: Prompt, logits: Tensor) -> str:
        if prompt.options:
            digit_ids = self.tokenizer.digit_ids[: len(prompt.options)]
            return prompt.options[int(logits[digit_ids].argmax())]
        return self.tokenizer.decode_tokens([int(logits.argmax())]).removeprefix("##")


class MatchedOptionFormat(AnswerFormat):
    """The answer is the option with the highest score from the matching head."""

    def compute_loss(self, targets: Sequence[str]) -> Tensor:
        labels = [p.options.index(target) for p, target in zip(self.prompts, targets, strict=True)]
        scores = self._score_options(self.config.max_input_tokens, None)
        return compute_cross_entropy(scores, torch.tensor(labels))

    def predict_texts(self) -> tuple[list[str], Tensor]:
        attention_maps: list[Tensor] = []
        indices = self._score_options(None, attention_maps).argmax(dim=1).tolist()
        option_counts = [len(prompt.options) for prompt in self.prompts]
        attention = compute_frame_attention(attention_maps, self.video).split(option_counts)
        answers = [prompt.options[i] for prompt, i in zip(self.prompts, indices, strict=True)]
        return answers, torch.stack([rows[i] for rows, i in zip(attention, indices, strict=True)])

    def _score_options(self, token_limit: int | None, attention_maps: AttentionMaps) -> Tensor:
        """Return scores [prompts, options], padded with -inf. `token_limit` truncates questions."""
        option_counts = [len(prompt.options) for prompt in self.prompts]
        sequences = [
            self.config.tokenize_prompt(self.tokenizer, p, token_limit) for p in self.prompts
        ]
        token_batch = self.tokenizer.pad_batch(
            [token_ids for option_sequences in sequences for token_ids in option_sequences]
        )
        row_indices = to_device(
            torch.repeat_interleave(torch.tensor(option_counts)), self.video.device
        )
        video_tokens = self.video.index_select(0, row_indices)
        scores = self.network.score_matches(video_tokens, token_batch, attention_maps)
        return pad_sequence(
            list(scores.split(option_counts)), batch_first=True, padding_value=-torch.inf
        )


class CaptionFormat(AnswerFormat):
    """Masked language modeling under a causal mask, with greedy decoding.

    Video tokens do not attend to text, so `cache_video` computes their keys and values once.
    """

    def compute_loss(self, targets: Sequence[str]) -> Tensor:
        token_batch = self.tokenizer.encode_captions(targets, self.config.max_output_tokens)
        token_mask = token_batch.attention_mask & (
            torch.rand(token_batch.ids.shape) < CAPTION_MASK_RATIO
        )
        token_ids = to_device(
            token_batch.ids.masked_fill(token_mask, self.tokenizer.mask_id), self.video.device
        )
        states = self.fuse_causally(self.cache_video(), token_ids, 0, None)
        logits = self.network.run_head("words", select_masked(states, token_mask))
        return compute_cross_entropy(logits, token_batch.ids[token_mask])

    def predict_texts(self) -> tuple[list[str], Tensor]:
        tokenizer, video_tokens, cache = self.tokenizer, self.video, self.cache_video()
        suppressed_ids = torch.tensor([i for i in tokenizer.special_ids if i != tokenizer.sep_id])
        suppressed_ids = to_device(suppressed_ids, video_tokens.device)
        output_ids = [
            torch.full((len(video_tokens),), tokenizer.cls_id, device=video_tokens.device)
        ]
        mask_ids = torch.full_like(output_ids[0], tokenizer.mask_id)
        is_active = torch.ones_like(mask_ids, dtype=torch.bool)
        frame_attention = torch.zeros(video_tokens.shape[:2], device=video_tokens.device)
        token_limit = min(
            self.config.max_output_tokens or DEFAULT_OUTPUT_TOKENS, tokenizer.max_tokens
        )
        while len(output_ids) < token_limit and is_active.any():
            attention_maps: list[Tensor] = []
            input_ids = torch.stack([output_ids[-1], mask_ids], dim=1)
            states = self.fuse_causally(cache, input_ids, len(output_ids) - 1, attention_maps)
            cache.remove_last_token()
            logits = self.network.run_head("words", states[:, 1])
            logits.index_fill_(1, suppressed_ids, -torch.inf)
            frame_attention += (
                compute_frame_attention(attention_maps, video_tokens) * is_active[:, None]
            )
            output_ids.append(logits.argmax(dim=1).where(is_active, tokenizer.sep_id))
            is_active = output_ids[-1] != tokenizer.sep_id
        captions = list(map(tokenizer.decode_tokens, torch.stack(output_ids, dim=1).tolist()))
        return captions, functional.normalize(frame_attention, p=1, dim=1)

    def cache_video(self) -> KeyValueCache:
        video_tokens, cache = self.video, KeyValueCache()
        output_positions = torch.zeros(
            len(video_tokens), 1, dtype=torch.long, device=video_tokens.device
        )
        self.network.fusion(video_tokens.flatten(1, 2), None, output_positions, cache)
        return cache

    def fuse_causally(
        self,
        cache: KeyValueCache,
        token_ids: Tensor,
        start_position: int,
        attention_maps: AttentionMaps,
    ) -> Tensor:
        """Return the states of `token_ids` [batch, length] with causal attention after `cache`."""
        length, cache_length = token_ids.shape[1], cache.layers[0][0].shape[2]
        mask = torch.ones(
            1, 1, length, cache_length + length, dtype=torch.bool, device=token_ids.device
        )
        states = self.network.text(token_ids, start_position)
        return self.network.fusion(states, mask.tril(cache_length), None, cache, attention_maps)
