"""The token layout of each task's text, and the checks of its length."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vidray.datasets.benchmarks import BLANK_PATTERN, MATCHING_QUESTION
from vidray.errors import VidrayError
from vidray.models.loading import load_pretrained
from vidray.schema import Prompt

DIGITS = "0123456789"
BOUNDARY_TOKEN_COUNT = 2
"""The number of special tokens around a sequence: [CLS] and [SEP]."""
TOKENIZER_BATCH_SIZE = 1024
Text = TypeVar("Text")


@dataclass(frozen=True)
class TokenBatch:
    """Padded token ids and their boolean attention mask, both [batch, length] on the CPU."""

    ids: Tensor
    attention_mask: Tensor

    def __getitem__(self, row_indices: Tensor | slice) -> "TokenBatch":
        return TokenBatch(self.ids[row_indices], self.attention_mask[row_indices])

    def trim_padding(self) -> "TokenBatch":
        max_length = int(self.attention_mask.sum(dim=1).max())
        return TokenBatch(self.ids[:, :max_length], self.attention_mask[:, :max_length])


class TaskTokenizer:
    """A BERT tokenizer. `token_limit` truncates a caption or a question, but never an option.

    `token_limit` counts [CLS] and [SEP], but not the `answer:` suffix. None disables truncation.
    """

    def __init__(self, source: str) -> None:
        from transformers import AutoConfig, AutoTokenizer

        self.max_tokens: int = load_pretrained(AutoConfig, source).max_position_embeddings
        self.bert_tokenizer = load_pretrained(AutoTokenizer, source)
        self.cls_id: int = self.bert_tokenizer.cls_token_id
        self.sep_id: int = self.bert_tokenizer.sep_token_id
        self.mask_id: int = self.bert_tokenizer.mask_token_id
        self.special_ids: list[int] = list(self.bert_tokenizer.all_special_ids)
        self.digit_ids: list[int] = self.bert_tokenizer.convert_tokens_to_ids(list(DIGITS))

    def tokenize_text(self, text: str) -> list[int]:
        return next(self.tokenize_texts([text]))

    def tokenize_texts(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """Yield the token ids of each of `texts`, without special tokens: "[MASK]" is text."""
        text_iterator = iter(texts)
        while batch := list(islice(text_iterator, TOKENIZER_BATCH_SIZE)):
            encodings = self.bert_tokenizer(
                batch, add_special_tokens=False, split_special_tokens=True
            )
            yield from encodings["input_ids"]

    def encode_captions(self, captions: Sequence[str], token_limit: int | None) -> TokenBatch:
        return self.pad_batch(
            [truncate_ids(ids, token_limit) for ids in self.tokenize_texts(captions)]
        )

    def get_answer_id(self, answer: str) -> int | None:
        """Return the token id of `answer`, or None unless it is exactly one known token."""
        ids = self.tokenize_text(answer)
        return ids[0] if len(ids) == 1 and ids[0] != self.bert_tokenizer.unk_token_id else None

    def decode_tokens(self, token_ids: Sequence[int]) -> str:
        return self.bert_tokenizer.decode(token_ids, skip_special_tokens=True)

    def tokenize_options(
        self, prompt: Prompt, token_limit: int | None, has_separator: bool
    ) -> list[list[int]]:
        """Return one token id sequence for each of `prompt.options`.

        A sequence is `prompt.text`, [SEP] if `has_separator`, and the option.
        """
        question_ids = [] if prompt.text == MATCHING_QUESTION else self.tokenize_text(prompt.text)
        separator_ids = [self.sep_id] if question_ids and has_separator else []
        prefix_ids = truncate_ids(question_ids, token_limit) + separator_ids
        return [prefix_ids + option_ids for option_ids in self.tokenize_texts(prompt.options)]

    def tokenize_question(self, prompt: Prompt, token_limit: int | None) -> list[int]:
        """Tokenize `prompt`: the question, its numbered options and a [MASK] for the answer."""
        if len(prompt.options) > len(DIGITS):
            raise VidrayError(f"A question may have at most {len(DIGITS)} options: {prompt.text!r}")
        if not prompt.options and BLANK_PATTERN.search(prompt.text):
            left_ids, right_ids = self.tokenize_texts(BLANK_PATTERN.split(prompt.text, maxsplit=1))
            # Truncate from the left if necessary, so that the [MASK] is within `token_limit`.
            start_index = (
                max(0, len(left_ids) + 1 - (token_limit - BOUNDARY_TOKEN_COUNT))
                if token_limit
                else 0
            )
            return truncate_ids([*left_ids, self.mask_id, *right_ids][start_index:], token_limit)
        token_ids = truncate_ids(self.tokenize_text(prompt.text), token_limit)
        for digit, option_ids in enumerate(self.tokenize_texts(prompt.options)):
            token_ids += [self.sep_id, *self.tokenize_text(f"option {digit}:"), *option_ids]
        suffix_ids = [] if prompt.options else self.tokenize_text("answer:")
        return [*token_ids, *suffix_ids, self.mask_id]

    def check_lengths(self, sequences: Sequence[list[int]]) -> None:
        """Raise if any of `sequences`, with its [CLS] and [SEP], exceeds `max_tokens`."""
        longest_ids = max(sequences, key=len)
        if (token_count := len(longest_ids) + BOUNDARY_TOKEN_COUNT) > self.max_tokens:
            raise VidrayError(
                f"The text '{self.decode_tokens(longest_ids[:8])} ...' has {token_count} tokens; "
                f"the limit is {self.max_tokens}. Shorten it."
            )

    def check_texts(
        self,
        texts: Iterable[tuple[int, Text]],
        build_sequences: Callable[[Text, int | None], list[list[int]]],
        token_limit: int | None,
    ) -> tuple[dict[int, str], int, int]:
        """Return the errors by index, the number of truncated `texts`, and their maximum length."""
        errors, truncated_count, max_length = {}, 0, 0
        for index, text in texts:
            try:
                sequences = build_sequences(text, token_limit)
                self.check_lengths(sequences)
            except VidrayError as error:
                errors[index] = str(error)
                continue
            full_sequences = build_sequences(text, None) if token_limit else sequences
            truncated_count += sequences != full_sequences
            max_length = max(max_length, max(map(len, full_sequences)) + BOUNDARY_TOKEN_COUNT)
        return errors, truncated_count, max_length

    def check_captions(
        self, captions: Mapping[int, str], token_limit: int | None
    ) -> tuple[dict[int, str], int, int]:
        """Apply `check_texts` to `captions`, which are tokenized in batches."""
        indexed_ids = zip(captions, self.tokenize_texts(captions.values()), strict=True)
        return self.check_texts(
            indexed_ids, lambda ids, token_limit: [truncate_ids(ids, token_limit)], token_limit
        )

    def pad_batch(self, sequences: Sequence[list[int]]) -> TokenBatch:
        """Add [CLS] and [SEP] to each of `sequences`, and pad all to the same length."""
        self.check_lengths(sequences)
        rows = [torch.tensor([self.cls_id, *token_ids, self.sep_id]) for token_ids in sequences]
        lengths = torch.tensor(list(map(len, rows)))
        padded_ids = pad_sequence(
            rows, batch_first=True, padding_value=self.bert_tokenizer.pad_token_id
        )
        return TokenBatch(padded_ids, torch.arange(padded_ids.shape[1]) < lengths[:, None])


def truncate_ids(token_ids: list[int], token_limit: int | None) -> list[int]:
    return token_ids[: token_limit - BOUNDARY_TOKEN_COUNT] if token_limit else token_ids
