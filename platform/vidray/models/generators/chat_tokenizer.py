"""Tokenizing a chat model's prompts and answers with its chat template."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from PIL import Image
from torch import Tensor
from transformers import AutoConfig, AutoProcessor

from vidray.errors import ModelError
from vidray.models.generators.architectures import (
    IMAGE_OPTIONS,
    check_architecture,
    check_context_length,
    get_context_length,
)
from vidray.models.generators.chat_prompt import build_user_message
from vidray.models.generators.tokenization import GeneratorTokenizer
from vidray.models.loading import load_pretrained
from vidray.schema import Prompt

REPLY_MARKER = "REPLY"
MIN_IMAGE_SIZE = (32, 32)


class ImagePlaceholder(NamedTuple):
    """An image's prompt `tokens` and M-RoPE `grid` [1, 3]. Both depend only on the image size."""

    tokens: Sequence[int]
    grid: Tensor | None


class ChatTokenizer(GeneratorTokenizer):
    def __init__(self, name: str) -> None:
        self.config = load_pretrained(AutoConfig, name)
        check_architecture(name, self.config)
        processor = load_pretrained(AutoProcessor, name)
        if not getattr(processor, "chat_template", None):
            raise ModelError(f"{name} has no chat template. Use its instruction-tuned version.")
        super().__init__(name, processor)
        self.max_answer_tokens = get_context_length(self.config)
        self._placeholders: dict[tuple[int, int], ImagePlaceholder] = {}
        bos_token = self.tokenizer.bos_token_id
        self._bos_tokens = [token for token in self.tokenizer.encode("") if token == bos_token]
        user_message = build_user_message(Prompt("?"), None, [{"type": "image"}])
        assistant_message = {
            "role": "assistant",
            "content": [{"type": "text", "text": REPLY_MARKER}],
        }
        prompt_text = processor.apply_chat_template([user_message], add_generation_prompt=True)
        chat_text = processor.apply_chat_template([user_message, assistant_message])
        prefix, _, suffix = chat_text.rpartition(REPLY_MARKER)
        self._reply_prefix = " " if prefix.endswith(" ") and not prompt_text.endswith(" ") else ""
        added_tokens = self.tokenizer.added_tokens_decoder
        self.turn_end_tokens = [
            token
            for token in self.tokenizer.encode(suffix, add_special_tokens=False)
            if token in added_tokens and added_tokens[token].special
        ][:1]
        """The special token that the chat template appends to a reply, if any."""

    def encode_prompt(
        self, prompt: Prompt, seconds: Sequence[float] | None, max_input_tokens: int | None
    ) -> list[int]:
        """Return the tokens of `prompt` that precede the reply, with one image token per frame."""
        if max_input_tokens and self.is_truncated(prompt, max_input_tokens):
            question_tokens = self.encode_text(prompt.text)[:max_input_tokens]
            prompt = replace(prompt, text=self.tokenizer.decode(question_tokens))
        image_parts = [{"type": "image"} for _ in ([0.0] if seconds is None else seconds)]
        try:
            tokens = self.tokenizer.apply_chat_template(
                [build_user_message(prompt, seconds, image_parts)],
                chat_template=self.processor.chat_template,
                add_generation_prompt=True,
                sanitize_control_tokens=True,
                return_dict=False,
            )
        except ValueError as error:
            raise ModelError(f"{self.name} cannot read {prompt.text[:40]!r}: {error}") from error
        # Some templates omit the BOS token, and rely on the tokenizer to add it.
        has_bos_token = tokens[: len(self._bos_tokens)] == self._bos_tokens
        return tokens if has_bos_token else self._bos_tokens + tokens

    def encode_answer(self, text: str) -> list[int]:
        # Prepend a newline, because some tokenizers insert a space at the start of a string.
        tokens = self.encode_text(f"\n{self._reply_prefix}{text.strip()}")
        return tokens[len(self.encode_text("\n")) :]

    def is_truncated(self, prompt: Prompt, max_input_tokens: int) -> bool:
        return not prompt.is_caption and len(self.encode_text(prompt.text)) > max_input_tokens

    def measure_answer_capacity(
        self, prompt: Prompt, max_input_tokens: int | None, frame_count: int | None
    ) -> int:
        """Return how many answer tokens fit after `prompt`.

        The result assumes frames of `MIN_IMAGE_SIZE`. For Qwen-VL it is an upper bound, because
        the image token count increases with the frame size.
        """
        seconds = [0.0] * frame_count if frame_count else None
        token_count = len(self.encode_prompt(prompt, seconds, max_input_tokens))
        token_count += (frame_count or 1) * (len(self.get_placeholder(MIN_IMAGE_SIZE).tokens) - 1)
        return self.compute_answer_capacity(token_count)

    def compute_answer_capacity(self, prompt_token_count: int) -> int:
        check_context_length(self.config, prompt_token_count)
        # The last generated token is never an input, so it needs no position id.
        return get_context_length(self.config) - prompt_token_count + 1

    def get_placeholder(self, image_size: tuple[int, int]) -> ImagePlaceholder:
        """Return the placeholder of an image with `image_size` (width, height) in pixels."""
        if image_size not in self._placeholders:
            processor_output = self.processor(
                images=[[Image.new("RGB", image_size)]],
                text=[self.processor.image_token],
                add_special_tokens=False,
                return_tensors="pt",
                **IMAGE_OPTIONS[self.config.model_type],
            )
            tokens = processor_output["input_ids"][0].tolist()
            self._placeholders[image_size] = ImagePlaceholder(
                tokens, processor_output.get("image_grid_thw")
            )
        return self._placeholders[image_size]
