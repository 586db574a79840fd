"""Chat models that embed images as tokens, such as SmolVLM, LLaVA and Qwen-VL."""

import inspect
import io
from collections.abc import Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText

from vidray.errors import ModelError
from vidray.models.generators.architectures import IMAGE_OPTIONS
from vidray.models.generators.base import GeneratorTrainingConfig
from vidray.models.generators.causal_decoder import CausalDecoder, EmbeddedPrompts
from vidray.models.generators.chat_tokenizer import ChatTokenizer
from vidray.models.generators.mixture import DecoderContext
from vidray.models.generators.token_generator import (
    FrameFeatures,
    Requests,
    TokenGenerator,
    pad_tokens,
)
from vidray.models.inputs.transforms import open_jpeg
from vidray.runtime.devices import to_device

PROBE_IMAGE_SIZE = (224, 224)


class PromptRow(NamedTuple):
    """A prompt's `tokens`, their `positions` [length] or [length, 3], and its frame `features`."""

    tokens: Sequence[int]
    positions: Tensor
    features: Sequence[Tensor]


class DecoderOnlyGenerator(TokenGenerator):
    fusions = ("early", "mar")
    model_class = AutoModelForImageTextToText
    tokenizer_class = ChatTokenizer
    text_tokenizer: ChatTokenizer

    def __init__(self, name: str, precision: str = "auto") -> None:
        super().__init__(name, precision)
        self.image_options = IMAGE_OPTIONS[self.text_tokenizer.config.model_type]
        self.image_token = self.text_tokenizer.config.image_token_id
        eos_tokens = self.model.generation_config.eos_token_id
        eos_tokens = eos_tokens if isinstance(eos_tokens, list) else [eos_tokens]
        eos_tokens = [*eos_tokens, self.processor.tokenizer.eos_token_id]
        end_tokens = dict.fromkeys(self.text_tokenizer.turn_end_tokens + eos_tokens)
        self.end_tokens = [token for token in end_tokens if token is not None]

    def get_vision_modules(self) -> Sequence[nn.Module]:
        decoder = self.model.get_decoder()
        return [module for module in self.model.base_model.children() if module is not decoder]

    def encode_images(self, jpegs: Sequence[bytes]) -> Sequence[Tensor]:
        return self._run_vision_tower([open_jpeg(jpeg) for jpeg in jpegs])

    def encode_per_frame(self, requests: Requests, features: FrameFeatures) -> DecoderContext:
        prompt_rows = []
        for request, request_features in zip(requests, features, strict=True):
            max_input_tokens = request.config.max_input_tokens
            tokens = self.text_tokenizer.encode_prompt(request.prompt, None, max_input_tokens)
            for jpeg, frame_features in zip(request.jpegs, request_features, strict=True):
                prompt_rows.append(self._build_prompt_row(tokens, [jpeg], [frame_features]))
        return self._embed_prompt_rows(prompt_rows)

    def encode_per_request(self, requests: Requests, features: FrameFeatures) -> DecoderContext:
        prompt_rows = []
        for request, request_features in zip(requests, features, strict=True):
            max_input_tokens = request.config.max_input_tokens
            tokens = self.text_tokenizer.encode_prompt(
                request.prompt, request.seconds, max_input_tokens
            )
            prompt_rows.append(self._build_prompt_row(tokens, request.jpegs, request_features))
        return self._embed_prompt_rows(prompt_rows)

    def compute_teacher_forced_logits(self, context: DecoderContext, tokens: Tensor) -> Tensor:
        decoder = self.start_decoding(context)
        logits = [decoder.logits[:, None]]
        if tokens.shape[1] > 1:
            logits.append(decoder.head(decoder.feed_tokens(tokens[:, :-1])))
        return torch.cat(logits, dim=1)

    def start_decoding(self, context: DecoderContext) -> CausalDecoder:
        assert isinstance(context, EmbeddedPrompts)
        return CausalDecoder(self.model, context)

    def get_answer_capacities(self, context: DecoderContext) -> list[int]:
        assert isinstance(context, EmbeddedPrompts)
        prompt_lengths = [context.lengths[index] for index in context.prompt_indices]
        return list(map(self.text_tokenizer.compute_answer_capacity, prompt_lengths))

    def prepare_training(self, config: GeneratorTrainingConfig) -> None:
        super().prepare_training(config)
        vision_tower = nn.ModuleList(self.get_vision_modules())
        if trainable_weights := [
            weight for weight in vision_tower.parameters() if weight.requires_grad
        ]:
            # LLaVA uses an intermediate layer of `vision_tower`, so later layers get no gradient.
            [features] = self._run_vision_tower([Image.new("RGB", PROBE_IMAGE_SIZE)])
            gradients = torch.autograd.grad(features.sum(), trainable_weights, allow_unused=True)
            for weight, gradient in zip(trainable_weights, gradients, strict=True):
                weight.requires_grad_(gradient is not None)

    def _run_vision_tower(self, images: Sequence[Image.Image]) -> list[Tensor]:
        image_inputs = self.processor.image_processor(
            [[image] for image in images], return_tensors="pt", **self.image_options
        )
        get_image_features = self.model.base_model.get_image_features
        argument_names = (
            inspect.signature(get_image_features).parameters.keys() & image_inputs.keys()
        )
        arguments = {
            name: to_device(image_inputs[name], self.model.device) for name in argument_names
        }
        arguments["pixel_values"] = arguments["pixel_values"].to(self.model.dtype)
        return list(get_image_features(**arguments, return_dict=True).pooler_output)

    def _build_prompt_row(
        self, prompt_tokens: Sequence[int], jpegs: Sequence[bytes], features: Sequence[Tensor]
    ) -> PromptRow:
        """Expand each `image_token` in `prompt_tokens` to its frame's `ImagePlaceholder`."""
        if prompt_tokens.count(self.image_token) != len(jpegs):
            raise ModelError(f"The chat template of {self.name} did not emit {len(jpegs)} images.")
        image_sizes = [Image.open(io.BytesIO(jpeg)).size for jpeg in jpegs]
        placeholders = list(map(self.text_tokenizer.get_placeholder, image_sizes))
        placeholder_iterator = iter(placeholders)
        tokens: list[int] = []
        for token in prompt_tokens:
            tokens += next(placeholder_iterator).tokens if token == self.image_token else [token]
        if tokens.count(self.image_token) != sum(map(len, features)):
            raise ModelError(f"The processor and model of {self.name} use different image sizes.")
        image_grids = [
            placeholder.grid for placeholder in placeholders if placeholder.grid is not None
        ]
        if not image_grids:
            return PromptRow(tokens, torch.arange(len(tokens)), features)
        input_ids = torch.tensor([tokens])
        token_types = (input_ids == self.image_token).int()
        position_ids, _ = self.model.base_model.get_rope_index(
            input_ids, mm_token_type_ids=token_types, image_grid_thw=torch.cat(image_grids)
        )
        return PromptRow(tokens, position_ids[:, 0].T, features)

    def _embed_prompt_rows(self, rows: Sequence[PromptRow]) -> EmbeddedPrompts:
        row_order = sorted(range(len(rows)), key=lambda index: len(rows[index].tokens))
        rows = [rows[index] for index in row_order]
        tokens, attention_mask = pad_tokens([row.tokens for row in rows], self.model.device)
        token_embeddings = self.model.get_input_embeddings()(tokens)
        image_features = torch.cat(
            [frame_features for row in rows for frame_features in row.features]
        )
        is_image = (tokens == self.image_token) & attention_mask
        position_ids = pad_sequence([row.positions for row in rows], batch_first=True)
        return EmbeddedPrompts(
            token_embeddings.masked_scatter(
                is_image[..., None], image_features.to(token_embeddings.dtype)
            ),
            attention_mask,
            prompt_indices=torch.tensor(row_order).argsort().tolist(),
            lengths=[len(row.tokens) for row in rows],
            positions=to_device(position_ids.movedim((0, 1), (-2, -1)), tokens.device),
        )
