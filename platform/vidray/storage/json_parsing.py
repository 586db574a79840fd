"""JSON parsing with a nesting limit, and the check of a stored document's format version."""

import json
from typing import Any

from vidray.errors import StoreError, VidrayError

MAX_NESTING_DEPTH = 100
"""Far below Python's recursion limit, so that a parsed value can be printed and validated."""

_DEFAULT_DECODER = json.JSONDecoder()


class NestingDepthError(ValueError):
    """A document is nested more than `MAX_NESTING_DEPTH` levels deep."""

    def __str__(self) -> str:
        return f"nesting exceeds the limit of {MAX_NESTING_DEPTH} levels"


def parse_json(text: str | bytes, decoder: json.JSONDecoder = _DEFAULT_DECODER) -> Any:
    """Parse `text` like `json.loads`, but raise `ValueError` for every invalid document."""
    if isinstance(text, bytes):
        text = text.decode("utf-8-sig")
    try:
        document = decoder.decode(text)
    except RecursionError:
        raise NestingDepthError from None
    if text.count("[") + text.count("{") > MAX_NESTING_DEPTH:
        _validate_depth(document)
    return document


def validate_format_version(
    version: int, max_version: int, subject: str, error_type: type[VidrayError] = StoreError
) -> None:
    """Raise `error_type` if `version` exceeds `max_version`; `subject` begins the message.

    A `version` that is not a number raises `TypeError`, which callers report as corruption.
    """
    if version > max_version:
        raise error_type(
            f"{subject} was written by a newer vidray: it has format version {version}, and this "
            f"vidray reads up to {max_version}. Upgrade vidray."
        )


def _validate_depth(document: object) -> None:
    nested_values: list[Any] = [document]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [value for value in nested_values if type(value) in (list, dict)]
        if not containers:
            return
        nested_values = []
        for container in containers:
            nested_values.extend(container.values() if isinstance(container, dict) else container)
    raise NestingDepthError
