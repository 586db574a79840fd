"""The record that every reader yields."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from vidray.schema import SampleKind

_SPLIT_ALIASES = {"": "train", "training": "train", "testing": "test"}
_SPLIT_ALIASES |= dict.fromkeys(["dev", "valid", "validate", "validation"], "val")


class Entry(NamedTuple):
    """One row of `SOURCE_SCHEMA`. If `kind` is None, it is a clip without labels."""

    clip: str
    uri: str | None = None
    problem: str | None = None
    start: float | None = None
    end: float | None = None
    offset: int | None = None
    size: int | None = None
    id: str | None = None
    kind: SampleKind | None = None
    split: str | None = None
    text: str | None = None
    answers: Sequence[str] | None = None
    options: Sequence[str] | None = None
    group: str | None = None
    benchmark: str | None = None

    def to_sample(
        self,
        sample_id: str,
        kind: SampleKind,
        split: str,
        text: str,
        answers: Sequence[str] = (),
        options: Sequence[str] = (),
        group: str = "",
    ) -> "Entry":
        """Copy this entry as a sample, with `text`, `answers` and `options` normalized."""
        answers = answers and [normalize_label(answer) for answer in answers]
        options = options and [normalize_label(option) for option in options]
        text = normalize_label(text)
        return Entry._make((*self[:7], sample_id, kind, split, text, answers, options, group, ""))


@lru_cache(maxsize=256)
def normalize_split(name: str) -> str:
    """Return the canonical form of the split `name`, such as `val` for `Validation`."""
    name = unicodedata.normalize("NFKC", name).strip(" .").lower()
    return _SPLIT_ALIASES.get(name, name)


def normalize_label(label: str) -> str:
    """Apply NFC to `label` and replace non-breaking spaces, so equivalent labels are equal."""
    if label.isascii():
        return label
    return unicodedata.normalize("NFC", label).replace("\xa0", " ")
