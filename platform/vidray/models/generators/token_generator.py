"""Loss, beam search and option scoring for any generator that exposes its token logits."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GradientCheckpointingLayer, PreTrainedModel

from vidray.models.generators.base import (
    MAX_PRETRAINED_OUTPUT_TOKENS,
    MIN_OUTPUT_TOKENS,
    CacheStatistics,
    GenerationConfig,
    GenerationRequest,
    GenerationResult,
    GeneratorTrainingConfig,
    TrainableGenerator,
)
from vidray.models.generators.beam_search import (
    BeamSearchConfig,
    Hypothesis,
    IncrementalDecoder,
    run_beam_search,
)
from vidray.models.generators.feature_cache import FeatureCache
from vidray.models.generators.lora import add_lora_adapters, merge_lora_weights
from vidray.models.generators.mixture import DecoderContext, Mixture
from vidray.models.generators.tokenization import GeneratorTokenizer
from vidray.models.layers.activation_checkpointing import run_layer
from vidray.models.loading import load_weights
from vidray.runtime.devices import get_default_device, resolve_dtype, to_device
from vidray.runtime.gpu_memory import (
    FREE_MEMORY_HINT,
    map_batches_with_halving,
    translate_out_of_memory,
)

CAPTION_LENGTH_PENALTY = 1.0

Requests = Sequence[GenerationRequest]
FrameFeatures = Sequence[Sequence[Tensor]]
"""For each request, the features [image tokens, width] of each of its frames."""


class TokenGenerator(nn.Module, TrainableGenerator):
    """A local transformers model.

    A subclass defines `model_class`, `tokenizer_class`, `end_tokens` and the forward pass.
    """

    model_class: type[PreTrainedModel]
    tokenizer_class: Callable[[str], GeneratorTokenizer]
    end_tokens: Sequence[int]

    def __init__(self, name: str, precision: str = "auto") -> None:
        super().__init__()
        self.name = name
        self.text_tokenizer = self.load_tokenizer(name)
        self.processor = self.text_tokenizer.processor
        dtype = resolve_dtype(get_default_device(), precision)
        self.model = load_weights(self.model_class, name, dtype)
        self.feature_cache = FeatureCache(
            self.encode_images, self.get_vision_modules, self._get_vision_settings
        )

    @classmethod
    def load_tokenizer(cls, name: str) -> GeneratorTokenizer:
        return cls.tokenizer_class(name)

    @abstractmethod
    def get_vision_modules(self) -> Sequence[nn.Module]:
        """Return the modules that `encode_images` uses."""

    def get_encoder_modules(self) -> Sequence[nn.Module]:
        """Return the modules that `encode_per_frame` uses and the decoder does not."""
        return []

    @abstractmethod
    def encode_images(self, jpegs: Sequence[bytes]) -> Sequence[Tensor]:
        """Return the prompt-independent features [image tokens, width] of each of `jpegs`."""

    @abstractmethod
    def encode_per_frame(self, requests: Requests, features: FrameFeatures) -> DecoderContext:
        """Encode each frame's `features` with its prompt in `requests`, into one row per frame."""

    def encode_per_request(self, requests: Requests, features: FrameFeatures) -> DecoderContext:
        """Encode `features` into one row for each of `requests` (default: Fusion-in-Decoder)."""
        context = self.encode_per_frame(requests, features)
        frame_counts = [len(request.jpegs) for request in requests]
        states, mask = (
            pad_sequence([rows.flatten(0, 1) for rows in tensor.split(frame_counts)], True)
            for tensor in (context.states, context.mask)
        )
        return DecoderContext(states, mask, range(len(requests)))

    @abstractmethod
    def compute_teacher_forced_logits(self, context: DecoderContext, tokens: Tensor) -> Tensor:
        """Return logits [rows, steps, vocabulary], where step t predicts `tokens[:, t]`."""

    @abstractmethod
    def start_decoding(self, context: DecoderContext) -> IncrementalDecoder:
        """Return a decoder with one empty output per row of `context`."""

    def get_answer_capacities(self, context: DecoderContext) -> list[int]:
        """Return the maximum output length of each row of `context`, including the end token."""
        return [self.text_tokenizer.max_answer_tokens] * len(context.prompt_indices)

    @translate_out_of_memory("answering one question", "Lower k, or use a smaller generator.")
    @torch.inference_mode()
    def generate_answers(self, requests: Requests) -> list[GenerationResult]:
        # Options are scored instead of generated, and captions use `CAPTION_LENGTH_PENALTY`.
        indices_by_group = defaultdict(list)
        for index, request in enumerate(requests):
            prompt = request.prompt
            indices_by_group[bool(prompt.options), prompt.is_caption, request.config].append(index)
        results: dict[int, GenerationResult] = {}
        for (has_options, _, config), request_indices in indices_by_group.items():
            answer_batch = self._select_options if has_options else self._generate_texts
            # `max_input_tokens` truncates questions only in `compute_loss`, not in inference.
            config = replace(config, max_input_tokens=None)
            request_group = [replace(requests[index], config=config) for index in request_indices]
            result_batches = map_batches_with_halving(
                answer_batch, request_group, len(request_group)
            )
            results.update(zip(request_indices, chain.from_iterable(result_batches), strict=True))
        return [results[index] for index in range(len(requests))]

    def compute_loss(self, requests: Requests, targets: Sequence[str]) -> Tensor:
        config = requests[0].config
        if any(request.config != config for request in requests):
            raise ValueError("All requests passed to compute_loss must have the same config.")
        context, mixture = self._fuse_frames(requests)
        token_limits = [config.get_target_limit(request.prompt) for request in requests]
        token_capacities = self._get_sample_capacities(context, mixture)
        tokens, target_mask = self._tokenize_targets(targets, token_limits, token_capacities)
        logits = self.compute_teacher_forced_logits(context, mixture.repeat_per_row(tokens))
        return -mixture.compute_log_likelihood(
            logits, tokens, target_mask, config.label_smoothing
        ).mean()

    @translate_out_of_memory("loading the model", FREE_MEMORY_HINT)
    def prepare_inference(self) -> None:
        self.requires_grad_(False).to(get_default_device()).eval()

    def prepare_training(self, config: GeneratorTrainingConfig) -> None:
        frozen_modules = [] if config.train_encoder else [*self.get_encoder_modules()]
        if config.lora or not config.train_vision:
            frozen_modules += self.get_vision_modules()
        for module in frozen_modules:
            module.requires_grad_(False)
        if config.lora:
            add_lora_adapters(self.model, config.lora, excluded_modules=frozen_modules)
        # Decoder layers are not checkpointed, because they write to a key/value cache.
        encoders = nn.ModuleList([*self.get_vision_modules(), *self.get_encoder_modules()])
        for layer in encoders.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(run_layer, layer.forward)

    def save_pretrained(self, directory: Path) -> None:
        self.model.save_pretrained(directory, state_dict=merge_lora_weights(self.model))
        self.processor.save_pretrained(directory)

    def pop_cache_statistics(self) -> CacheStatistics:
        statistics, self.feature_cache.statistics = self.feature_cache.statistics, CacheStatistics()
        return statistics

    def disable_cache(self) -> None:
        self.feature_cache.disk_cache = None

    def _get_vision_settings(self) -> object:
        # Omit `_name_or_path`, so that an export with a frozen tower reuses the base model's cache.
        model_config = self.model.config.to_dict() | {"_name_or_path": None}
        return model_config, self.processor.image_processor.to_dict()

    def _generate_texts(self, requests: Requests) -> list[GenerationResult]:
        config = requests[0].config
        context, mixture = self._fuse_frames(requests)
        max_tokens = min(
            config.max_output_tokens or MAX_PRETRAINED_OUTPUT_TOKENS,
            self.text_tokenizer.max_answer_tokens,
        )
        search_config = BeamSearchConfig(
            config.beams,
            min(config.max_output_tokens or MIN_OUTPUT_TOKENS, max_tokens),
            config.no_repeat_ngram,
            # Answers maximize total probability, which would make captions too short.
            length_penalty=CAPTION_LENGTH_PENALTY if requests[0].prompt.is_caption else 0.0,
            end_tokens=self.end_tokens,
        )
        decode_tokens = self.text_tokenizer.decode_tokens
        return [
            self._build_result(decode_tokens(hypothesis.tokens), hypothesis.contributions, config)
            for hypothesis in self._search_until_end_token(
                context, mixture, search_config, max_tokens
            )
        ]

    def _select_options(self, requests: Requests) -> list[GenerationResult]:
        context, mixture = self._fuse_frames(requests)
        token_capacities = self._get_sample_capacities(context, mixture)
        results = []
        for sample_index, request in enumerate(requests):
            options = request.prompt.options
            option_mixture, row_indices = mixture.select_samples([sample_index] * len(options))
            tokens, target_mask = self._tokenize_targets(
                options, [None] * len(options), [token_capacities[sample_index]] * len(options)
            )
            row_tokens = option_mixture.repeat_per_row(tokens)
            logits = self.compute_teacher_forced_logits(
                context.select_rows(row_indices), row_tokens
            )
            option_index = int(
                option_mixture.compute_log_likelihood(logits, tokens, target_mask).argmax()
            )
            log_probs = option_mixture.compute_joint_log_probs(logits)
            log_probs = log_probs.gather(2, row_tokens[..., None])[..., 0]
            frame_shares = log_probs.unflatten(0, (len(options), -1))[option_index].softmax(dim=0)
            contributions = frame_shares[:, : int(target_mask[option_index].sum()) - 1].sum(dim=1)
            results.append(self._build_result(options[option_index], contributions, request.config))
        return results

    def _fuse_frames(self, requests: Requests) -> tuple[DecoderContext, Mixture]:
        fusion = self.resolve_fusion(self.name, requests[0].config.fusion)
        device = self.model.device
        features = self.feature_cache.get_features([request.jpegs for request in requests])
        if fusion != "mar":
            mixture = Mixture([1] * len(requests), torch.zeros(len(requests), device=device))
            return self.encode_per_request(requests, features), mixture
        log_weights = [torch.as_tensor(request.log_weights).to(device) for request in requests]
        mixture = Mixture([len(request.jpegs) for request in requests], torch.cat(log_weights))
        return self.encode_per_frame(requests, features), mixture

    def _search_until_end_token(
        self, context: DecoderContext, mixture: Mixture, config: BeamSearchConfig, max_tokens: int
    ) -> list[Hypothesis]:
        """Run beam search; double `config.max_tokens` for unfinished samples, up to `max_tokens`.

        `config.max_tokens` starts low, because a caption's search time is proportional to it.
        """
        hypotheses = run_beam_search(self.start_decoding(context), mixture, config)
        output_lengths = [len(hypothesis.tokens) for hypothesis in hypotheses]
        retry_indices = [
            i for i, token_count in enumerate(output_lengths) if token_count == config.max_tokens
        ]
        if retry_indices and config.max_tokens < max_tokens:
            mixture, row_indices = mixture.select_samples(retry_indices)
            config = replace(config, max_tokens=min(2 * config.max_tokens, max_tokens))
            retried_hypotheses = self._search_until_end_token(
                context.select_rows(row_indices), mixture, config, max_tokens
            )
            for index, hypothesis in zip(retry_indices, retried_hypotheses, strict=True):
                hypotheses[index] = hypothesis
        return hypotheses

    def _get_sample_capacities(self, context: DecoderContext, mixture: Mixture) -> list[int]:
        row_capacities = self.get_answer_capacities(context)
        row_ranges = zip(mixture.row_counts, accumulate(mixture.row_counts), strict=True)
        return [
            min(row_capacities[end_row - row_count : end_row]) for row_count, end_row in row_ranges
        ]

    def _tokenize_targets(
        self,
        texts: Sequence[str],
        token_limits: Sequence[int | None],
        token_capacities: Sequence[int],
    ) -> tuple[Tensor, Tensor]:
        token_rows = []
        for text, token_limit, token_capacity in zip(
            texts, token_limits, token_capacities, strict=True
        ):
            token_rows.append(
                [*self.text_tokenizer.encode_answer(text), self.end_tokens[0]][:token_limit]
            )
            self.text_tokenizer.check_answer_length(text, len(token_rows[-1]), token_capacity)
        return pad_tokens(token_rows, self.model.device)

    def _build_result(
        self, text: str, contributions: Tensor, config: GenerationConfig
    ) -> GenerationResult:
        if self.resolve_fusion(self.name, config.fusion) != "mar" or not contributions.any():
            return GenerationResult(text)
        return GenerationResult(text, (contributions / contributions.sum()).tolist())


def pad_tokens(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return `rows` right-padded to [rows, max length], and their attention mask, on `device`."""
    tokens = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    mask = torch.arange(tokens.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return to_device(tokens, device), to_device(mask, device)
