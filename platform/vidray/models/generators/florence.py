"""Florence-2, a vision tower followed by BART. It replaces the SeViT paper's OFA."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    Florence2Config,
    Florence2ForConditionalGeneration,
    Florence2Processor,
)

from vidray.models.generators.mixture import DecoderContext
from vidray.models.generators.shared_prefix import SharedPrefixDecoder, deduplicate_indices
from vidray.models.generators.token_generator import FrameFeatures, Requests, TokenGenerator
from vidray.models.generators.tokenization import EncoderDecoderTokenizer
from vidray.models.inputs.transforms import open_jpeg
from vidray.models.loading import load_pretrained
from vidray.runtime.devices import to_device
from vidray.schema import Prompt


class FlorenceTokenizer(EncoderDecoderTokenizer):
    def __init__(self, name: str) -> None:
        super().__init__(name, load_pretrained(Florence2Processor, name))
        text_config = load_pretrained(Florence2Config, name).text_config
        self.start_token, self.separator_token = text_config.bos_token_id, text_config.eos_token_id
        position_count = text_config.max_position_embeddings
        self.max_prompt_tokens = position_count - self.processor.image_processor.image_seq_length
        # The decoder's input has the two `prefix_tokens`, and excludes the last generated token.
        self.max_answer_tokens = position_count - 1

    def get_question(self, prompt: Prompt) -> str:
        """Expand a task token in `prompt`, such as <OCR>, to Florence's training sentence."""
        text = "<CAPTION>" if prompt.is_caption else prompt.text
        return self.processor.task_prompts_without_inputs.get(text, text)


class FlorenceGenerator(TokenGenerator):
    fusions = ("mar", "fid")
    model_class = Florence2ForConditionalGeneration
    tokenizer_class = FlorenceTokenizer
    text_tokenizer: FlorenceTokenizer

    def __init__(self, name: str, precision: str = "auto") -> None:
        super().__init__(name, precision)
        text_config = self.model.config.text_config
        self.end_tokens = [text_config.eos_token_id]
        # Every output starts with `prefix_tokens`, so they are decoder inputs and not predictions.
        self.prefix_tokens = [text_config.decoder_start_token_id, text_config.bos_token_id]

    def get_vision_modules(self) -> Sequence[nn.Module]:
        return [self.model.model.vision_tower, self.model.model.multi_modal_projector]

    def get_encoder_modules(self) -> Sequence[nn.Module]:
        return [self.model.get_encoder()]

    def encode_images(self, jpegs: Sequence[bytes]) -> Sequence[Tensor]:
        images = [open_jpeg(jpeg) for jpeg in jpegs]
        pixels = self.processor.image_processor(images, return_tensors="pt")["pixel_values"]
        pixels = to_device(pixels, self.model.device).to(self.model.dtype)
        return self.model.get_image_features(pixels).pooler_output.unbind()

    def encode_per_frame(self, requests: Requests, features: FrameFeatures) -> DecoderContext:
        frame_states: list[Tensor] = []
        # The rows of one request have equal lengths, so they need neither padding nor a mask.
        for request, request_features in zip(requests, features, strict=True):
            max_input_tokens = request.config.max_input_tokens
            prompt_tokens = self.text_tokenizer.encode_prompt(request.prompt, max_input_tokens)
            tokens = to_device(torch.tensor(prompt_tokens), self.model.device)
            prompt_embeddings = self.model.get_input_embeddings()(tokens)
            prompt_embeddings = prompt_embeddings.expand(len(request.jpegs), -1, -1)
            input_embeddings = torch.cat(
                [torch.stack(list(request_features)), prompt_embeddings], dim=1
            )
            frame_states += self.model.get_encoder()(
                inputs_embeds=input_embeddings
            ).last_hidden_state.unbind()
        masks = [torch.ones_like(row_states[:, 0], dtype=torch.bool) for row_states in frame_states]
        states, mask = (
            pad_sequence(tensors, batch_first=True) for tensors in (frame_states, masks)
        )
        return DecoderContext(states, mask, range(len(frame_states)))

    def compute_teacher_forced_logits(self, context: DecoderContext, tokens: Tensor) -> Tensor:
        decoder = BartDecoder(self.model, context)
        input_tokens = torch.cat([self._repeat_prefix_tokens(len(tokens)), tokens[:, :-1]], dim=1)
        return decoder.head(decoder.feed_tokens(input_tokens)[:, -tokens.shape[1] :])

    def start_decoding(self, context: DecoderContext) -> "BartDecoder":
        decoder = BartDecoder(self.model, context)
        hidden_states = decoder.feed_tokens(self._repeat_prefix_tokens(len(decoder.prompt_indices)))
        decoder.logits = decoder.head(hidden_states[:, -1])
        return decoder

    def _repeat_prefix_tokens(self, row_count: int) -> Tensor:
        return to_device(torch.tensor([self.prefix_tokens] * row_count), self.model.device)


class BartDecoder(SharedPrefixDecoder):
    """Runs BART's layers directly, since its decoder gives all beams consecutive positions."""

    def __init__(self, model: Florence2ForConditionalGeneration, context: DecoderContext) -> None:
        self.decoder = model.model.language_model.decoder
        unique_indices, prompt_indices = deduplicate_indices(context.prompt_indices)
        row_indices = to_device(torch.tensor(unique_indices), context.mask.device)
        self.encoder_states = context.states[row_indices]
        self.encoder_mask = context.mask[row_indices]
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        cache_mask = self.encoder_mask[:, :0]
        super().__init__(model, cache, prompt_indices, cache_mask, torch.zeros_like(row_indices))

    def run_layers(self, tokens: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        decoder, position_embedding = self.decoder, self.decoder.embed_positions
        hidden_states = (
            decoder.embed_tokens(tokens)
            + position_embedding.weight[positions + position_embedding.offset]
        )
        hidden_states = decoder.layernorm_embedding(hidden_states)
        hidden_states = functional.dropout(hidden_states, decoder.dropout, decoder.training)
        cross_mask = self.to_additive_mask(~self.encoder_mask[:, None, None])
        for layer in decoder.layers:
            hidden_states = layer(
                hidden_states,
                mask,
                self.encoder_states,
                encoder_attention_mask=cross_mask,
                cache=self.cache,
            )
        return hidden_states

    def select_prompts(self, indices: Tensor) -> None:
        super().select_prompts(indices)
        self.encoder_states = self.encoder_states[indices]
        self.encoder_mask = self.encoder_mask[indices]
