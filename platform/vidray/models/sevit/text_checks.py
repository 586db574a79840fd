"""Validation of text lengths against a generator's context, before training or evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from vidray.errors import ModelError
from vidray.models.config import TextReport
from vidray.models.generators import GenerationConfig, get_generator_class, resolve_fusion
from vidray.schema import Prompt


def check_texts(
    generator_name: str,
    config: GenerationConfig,
    frame_count: int,
    prompts: Sequence[Prompt],
    targets: Sequence[str] | None,
) -> TextReport:
    """Implement `ModelConfig.check_texts` for `generator_name`. Retrieval has no length limit."""
    if (tokenizer := get_generator_class(generator_name).load_tokenizer(generator_name)) is None:
        return TextReport()
    input_limit = None if targets is None else config.max_input_tokens
    is_early_fusion = resolve_fusion(generator_name, config.fusion) == "early"
    early_frame_count = frame_count if is_early_fusion else None

    @cache
    def count_answer_tokens(text: str) -> int:
        return len(tokenizer.encode_answer(text)) + 1

    @cache
    def check_prompt(prompt: Prompt) -> tuple[int, bool]:
        """Return the maximum answer length in tokens, and whether `prompt` is truncated."""
        token_capacity = tokenizer.measure_answer_capacity(prompt, input_limit, early_frame_count)
        for option in prompt.options:
            tokenizer.check_answer_length(option, count_answer_tokens(option), token_capacity)
        return token_capacity, input_limit is not None and tokenizer.is_truncated(
            prompt, input_limit
        )

    errors_by_index = {}
    truncated_prompt_count = truncated_target_count = longest_target_tokens = 0
    for index, prompt in enumerate(prompts):
        try:
            token_capacity, is_truncated = check_prompt(
                replace(prompt, options=tuple(prompt.options))
            )
            if targets is not None:
                token_count = count_answer_tokens(targets[index])
                target_length = min(token_count, config.get_target_limit(prompt) or token_count)
                tokenizer.check_answer_length(targets[index], target_length, token_capacity)
                truncated_target_count += target_length < token_count
                longest_target_tokens = max(longest_target_tokens, token_count)
            truncated_prompt_count += is_truncated
        except ModelError as error:
            errors_by_index[index] = str(error)
    return TextReport(
        errors_by_index, truncated_prompt_count, truncated_target_count, longest_target_tokens
    )
