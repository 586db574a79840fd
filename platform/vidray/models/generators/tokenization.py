"""A generator's tokenization and length limits, which are available without its weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from vidray.errors import ModelError
from vidray.schema import Prompt

if TYPE_CHECKING:
    from transformers import ProcessorMixin

MAX_QUOTED_CHARACTERS = 40


class GeneratorTokenizer(ABC):
    """In all methods, `max_input_tokens` truncates the question and never an option."""

    max_answer_tokens: int
    """The maximum output length, including the end token."""

    def __init__(self, name: str, processor: "ProcessorMixin") -> None:
        self.name = name
        self.processor = processor
        self.tokenizer = processor.tokenizer

    def encode_text(self, text: str) -> list[int]:
        """Tokenize the user input `text`, treating the names of special tokens as plain text."""
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def encode_answer(self, text: str) -> list[int]:
        """Return the decoder's target tokens for `text`, without the end token."""
        return self.encode_text(text)

    def decode_tokens(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True).strip()

    @abstractmethod
    def is_truncated(self, prompt: Prompt, max_input_tokens: int) -> bool: ...

    @abstractmethod
    def measure_answer_capacity(
        self, prompt: Prompt, max_input_tokens: int | None, frame_count: int | None
    ) -> int:
        """Return how many answer tokens fit after `prompt`; raise `ModelError` if it is too long.

        `frame_count` is the number of frames of early fusion, and None for other fusions.
        """

    def check_answer_length(self, text: str, token_count: int, capacity: int) -> None:
        if token_count > capacity:
            raise ModelError(
                f"The target or option {text[:MAX_QUOTED_CHARACTERS]!r}... has {token_count} tokens"
                f", and {self.name} can write at most {capacity} after its prompt. Shorten it."
            )


class EncoderDecoderTokenizer(GeneratorTokenizer):
    """A prompt is `start_token`, then the question and each option, each with `separator_token`."""

    start_token: int
    separator_token: int
    max_prompt_tokens: int

    def get_question(self, prompt: Prompt) -> str:
        return prompt.text

    def encode_prompt(self, prompt: Prompt, max_input_tokens: int | None) -> list[int]:
        """Tokenize `prompt`. `max_input_tokens` counts `start_token` and one `separator_token`."""
        max_question_tokens = max_input_tokens - 2 if max_input_tokens else None
        question_tokens = self.encode_text(self.get_question(prompt))[:max_question_tokens]
        tokens = [self.start_token, *question_tokens, self.separator_token]
        for option in prompt.options:
            tokens += [*self.encode_text(option), self.separator_token]
        if len(tokens) > self.max_prompt_tokens:
            raise ModelError(
                f"The question {prompt.text[:MAX_QUOTED_CHARACTERS]!r}... has {len(tokens)} tokens"
                f"{' with its options' if prompt.options else ''}, and {self.name} reads at most "
                f"{self.max_prompt_tokens}. Shorten it."
            )
        return tokens

    def is_truncated(self, prompt: Prompt, max_input_tokens: int) -> bool:
        return len(self.encode_text(self.get_question(prompt))) > max_input_tokens - 2

    def measure_answer_capacity(
        self, prompt: Prompt, max_input_tokens: int | None, frame_count: int | None
    ) -> int:
        self.encode_prompt(prompt, max_input_tokens)
        return self.max_answer_tokens
