"""The user message for chat models, both local and remote."""

from collections.abc import Sequence
from typing import Any

from vidray.schema import Prompt

# Open chat models are commonly fine-tuned on `CAPTION_INSTRUCTION` and `ANSWER_INSTRUCTION`.
CAPTION_INSTRUCTION = "Provide a one-sentence caption for the provided {subject}."
ANSWER_INSTRUCTION = "Answer the question using a single word or phrase."
CHOICE_INSTRUCTION = "Answer with the exact text of one option."


def build_user_message(
    prompt: Prompt, seconds: Sequence[float] | None, image_parts: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """Return a message of `image_parts`, timestamped by `seconds`, and the instruction of `prompt`.

    If `seconds` is None, the message has only `image_parts[0]`, without a timestamp.
    """
    if seconds is None:
        content_parts = [image_parts[0], _build_text_part(_format_instruction(prompt, "image"))]
        return {"role": "user", "content": content_parts}
    content_parts = [_build_text_part("You are given frames of one video, in order.\n")]
    for timestamp_seconds, image_part in zip(seconds, image_parts, strict=True):
        whole_minutes, remaining_seconds = divmod(int(timestamp_seconds), 60)
        content_parts += [
            _build_text_part(f"\nFrame from {whole_minutes:02d}:{remaining_seconds:02d}:"),
            image_part,
        ]
    content_parts.append(_build_text_part("\n\n" + _format_instruction(prompt, "video")))
    return {"role": "user", "content": content_parts}


def _format_instruction(prompt: Prompt, subject: str) -> str:
    if prompt.is_caption:
        # Omit `prompt.text`, the retriever's null query: a chat model's reply to it is too long.
        return CAPTION_INSTRUCTION.format(subject=subject)
    if not prompt.options:
        return f"{prompt.text}\n{ANSWER_INSTRUCTION}"
    option_lines = [f"- {option}" for option in prompt.options]
    return "\n".join([prompt.text, "Options:", *option_lines, CHOICE_INSTRUCTION])


def _build_text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
