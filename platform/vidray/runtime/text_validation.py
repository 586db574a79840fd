"""Validating and comparing questions and labels."""

import unicodedata
from collections.abc import Sequence

from vidray.errors import VidrayError

MAX_CHARACTERS = 2000
"""The maximum length of a question, option or search text in a request."""
MAX_LABEL_CHARACTERS = 100_000
"""The maximum length of any text in a manifest, shard, annotation file or predictions file."""
MAX_LIST_LENGTH = 10_000
"""The maximum number of options, answers or captions in one row or request."""


def validate_text(text: str, role: str) -> str:
    """Return `text` stripped. If empty or over `MAX_CHARACTERS`, raise an error naming `role`."""
    text = text.strip()
    if not text:
        raise VidrayError(f"The {role} is empty. Pass its text within quotes.")
    if len(text) > MAX_CHARACTERS:
        raise VidrayError(f"The {role} has {len(text)} characters; the limit is {MAX_CHARACTERS}.")
    return text


def normalize_text(text: str) -> str:
    """Return a comparison key for `text` that ignores case, whitespace and final punctuation."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".?!。") or text


def validate_options(options: Sequence[str]) -> list[str]:
    """Return the multiple-choice `options`, each stripped and checked by `validate_text`."""
    if len(options) > MAX_LIST_LENGTH:
        raise VidrayError(f"There are {len(options):,} options; the limit is {MAX_LIST_LENGTH:,}.")
    return [validate_text(option, "option") for option in options]
