"""BLIP-VQA. transformers loads the weights, and `blip_layers` implements the forward pass."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from transformers import BlipConfig, BlipForQuestionAnswering, BlipImageProcessor, BlipProcessor

from vidray.errors import ModelError
from vidray.models.export_checksums import is_format_1_component
from vidray.models.generators.blip_layers import BlipDecoder, run_text_encoder, run_vision_tower
from vidray.models.generators.mixture import DecoderContext
from vidray.models.generators.token_generator import (
    FrameFeatures,
    Requests,
    TokenGenerator,
    pad_tokens,
)
from vidray.models.generators.tokenization import EncoderDecoderTokenizer
from vidray.models.inputs.transforms import SquareImageTransform
from vidray.models.loading import load_pretrained
from vidray.runtime.devices import to_device

CPU_BATCH_ROWS = 32


class BlipTokenizer(EncoderDecoderTokenizer):
    def __init__(self, name: str) -> None:
        super().__init__(name, load_pretrained(BlipProcessor, name))
        text_config = load_pretrained(BlipConfig, name).text_config
        self.start_token = self.tokenizer.cls_token_id
        self.separator_token = text_config.sep_token_id
        self.max_prompt_tokens = self.max_answer_tokens = text_config.max_position_embeddings

    def decode_tokens(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.clean_up_tokenization(super().decode_tokens(tokens))


class BlipGenerator(TokenGenerator):
    fusions = ("mar", "fid")
    model_class = BlipForQuestionAnswering
    tokenizer_class = BlipTokenizer
    text_tokenizer: BlipTokenizer

    def __init__(self, name: str, precision: str = "auto") -> None:
        super().__init__(name, precision)
        self.start_token = self.model.config.text_config.bos_token_id
        self.end_tokens = [self.text_tokenizer.separator_token]
        image_processor = self.processor.image_processor
        image_size = self.model.config.vision_config.image_size
        # An export in format 1 was trained with `self.transform`, regardless of `image_processor`.
        if not is_format_1_component(Path(name)):
            _check_image_processor(name, image_processor, image_size)
        self.transform = SquareImageTransform(
            image_size, image_processor.image_mean, image_processor.image_std, False
        )
        for layer in self.model.text_encoder.encoder.layer:
            # The key bias cancels in the softmax, so it is not applied and gets no gradient.
            layer.crossattention.self.key.bias.requires_grad_(False)

    def get_vision_modules(self) -> Sequence[nn.Module]:
        return [self.model.vision_model]

    def get_encoder_modules(self) -> Sequence[nn.Module]:
        return [self.model.text_encoder]

    def encode_images(self, jpegs: Sequence[bytes]) -> Sequence[Tensor]:
        vision_tower = self.model.vision_model
        return run_vision_tower(
            vision_tower, self.transform(jpegs, vision_tower.post_layernorm.weight)
        ).unbind()

    def encode_per_frame(self, requests: Requests, features: FrameFeatures) -> DecoderContext:
        frame_inputs = []
        for request, request_features in zip(requests, features, strict=True):
            max_input_tokens = request.config.max_input_tokens
            tokens = self.text_tokenizer.encode_prompt(request.prompt, max_input_tokens)
            frame_inputs += [(tokens, frame_features) for frame_features in request_features]
        device = self.model.device
        _, attention_mask = pad_tokens([tokens for tokens, _ in frame_inputs], device)
        # Padding is expensive on a CPU, so sort by token count and batch up to `CPU_BATCH_ROWS`.
        row_order = torch.tensor(
            sorted(range(len(frame_inputs)), key=lambda index: len(frame_inputs[index][0]))
        )
        batch_count = math.ceil(len(frame_inputs) / CPU_BATCH_ROWS) if device.type == "cpu" else 1
        batch_outputs = []
        for batch_indices in row_order.chunk(batch_count):
            batch_tokens, batch_features = zip(
                *(frame_inputs[index] for index in batch_indices.tolist()), strict=True
            )
            encoder_states = run_text_encoder(
                self.model.text_encoder,
                *pad_tokens(batch_tokens, device),
                torch.stack(batch_features),
            )
            batch_outputs.append(
                functional.pad(
                    encoder_states, (0, 0, 0, attention_mask.shape[1] - encoder_states.shape[1])
                )
            )
        encoder_states = torch.cat(batch_outputs)[to_device(row_order.argsort(), device)]
        return DecoderContext(encoder_states, attention_mask, range(len(frame_inputs)))

    def compute_teacher_forced_logits(self, context: DecoderContext, tokens: Tensor) -> Tensor:
        start_tokens = torch.full_like(tokens[:, :1], self.start_token)
        decoder = BlipDecoder(self.model.text_decoder, context)
        return decoder.feed_tokens(torch.cat([start_tokens, tokens[:, :-1]], dim=1))

    def start_decoding(self, context: DecoderContext) -> BlipDecoder:
        decoder = BlipDecoder(self.model.text_decoder, context)
        tokens = torch.full((len(decoder.mask), 1), self.start_token, device=decoder.mask.device)
        decoder.logits = decoder.feed_tokens(tokens)[:, 0]
        return decoder


def _check_image_processor(name: str, processor: BlipImageProcessor, image_size: int) -> None:
    """Reject the settings of `processor` that `SquareImageTransform` would ignore."""
    support_by_key = {
        "do_resize": processor.do_resize,
        "size": (processor.size["height"], processor.size["width"]) == (image_size, image_size),
        "resample": processor.resample == Image.Resampling.BICUBIC,
        "do_rescale": processor.do_rescale,
        "rescale_factor": math.isclose(processor.rescale_factor, 1 / 255, rel_tol=1e-4),
        "do_normalize": processor.do_normalize,
    }
    unsupported_keys = [key for key, is_supported in support_by_key.items() if not is_supported]
    if unsupported_settings := ", ".join(
        f"{key}={getattr(processor, key)}" for key in unsupported_keys
    ):
        raise ModelError(
            f"The image processor of {name} has {unsupported_settings}. vidray's BLIP resizes "
            f"bicubically to {image_size=}, rescales by 1/255 and normalises. Correct the "
            "processor's config."
        )
