"""Assigns a split to each sample of a user's manifest or shard."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from vidray.datasets.entries import normalize_split
from vidray.datasets.files import get_base_name
from vidray.errors import DatasetError
from vidray.storage import locations

DEFAULT_SPLIT = "train"

_SPLIT_WORD = "train(?:ing)?|val(?:idation|idate|id)?|dev|test(?:ing)?"
# `_EVALUATION_WORD` denotes a split other than `train`, but does not distinguish `val` from `test`.
_EVALUATION_WORD = "eval(?:uation)?|holdout|heldout"
_SPLIT_PATTERN = re.compile(f"{_SPLIT_WORD}|{_EVALUATION_WORD}")
_CONTENT_WORD = (
    "v?qas?|mc|questions?|answers?|captions?|labels?|annotations?|annos?|meta(?:data)?|manifests?"
    "|samples?|videos?|clips?|shards?|csv|json"
)
_QUALIFIER = f"(?:data)?sets?|splits?|data|lists?|files?|{_CONTENT_WORD}"
_COMPOUND_WORD = re.compile(
    f"(?:mini|{_QUALIFIER})?((?:{_SPLIT_PATTERN.pattern})+)(?:(?<=test)s|{_QUALIFIER})?"
)
_NEGATIONS = frozenset(["no", "non", "not", "without", "except", "minus"])


class AmbiguousSplitError(DatasetError):
    """A path contains split names but does not identify one split, so `split` is required."""


@dataclass(frozen=True)
class SplitOption:
    """A value of `--split`."""

    name: str
    is_stored: bool = False  # True if from an earlier ingest; a sample's `split` then overrides.


class SplitResolver:
    """Resolves splits for one pass over one file.

    The order of precedence is a sample's `split` value, `requested_split`, then `file_name`.
    `directory_names` are the enclosing directories that may be named for a split.
    """

    def __init__(
        self, file_name: str, directory_names: Sequence[str], requested_split: SplitOption | None
    ) -> None:
        self._requested_split = requested_split
        self._default_split = requested_split.name if requested_split else DEFAULT_SPLIT
        self._ambiguity = ""
        self._has_used_default = False
        if requested_split is None:
            self._infer_default_split(file_name, directory_names)

    def resolve_split(self, cell_value: str, position: str) -> str:
        """Return the split of the sample at `position`, whose `split` cell is `cell_value`."""
        if not cell_value:
            self._has_used_default = True
            split = self._default_split
        elif (split := normalize_split(cell_value)) != self._default_split:
            self._record_split_conflict(cell_value, position)
        if self._ambiguity and self._has_used_default:
            raise AmbiguousSplitError(
                f"{position}: cannot determine the split of samples without a `split` value, "
                f"because {self._ambiguity}. If all samples belong to one split, pass --split "
                "train, --split val or --split test. Otherwise give each sample a `split` value."
            )
        return split

    def _record_split_conflict(self, cell_value: str, position: str) -> None:
        if self._requested_split and not self._requested_split.is_stored:
            raise DatasetError(
                f"{position}: `split` is {cell_value!r}, which contradicts --split "
                f"{self._default_split}. Omit --split, or change or clear that value."
            )
        if self._default_split != DEFAULT_SPLIT and not self._ambiguity:
            origin = "was ingested with --split" if self._requested_split else "is named for"
            self._ambiguity = (
                f"the file {origin} {self._default_split} but has samples of {cell_value!r}"
            )

    def _infer_default_split(self, file_name: str, directory_names: Sequence[str]) -> None:
        words = _tokenize_name(file_name)
        splits = _find_splits(words)
        is_negated = any(
            word in _NEGATIONS and _find_splits([next_word]) for word, next_word in pairwise(words)
        )
        if len(splits) > 1 or is_negated or not splits <= {"train", "val", "test"}:
            self._ambiguity = f"the name {file_name!r} does not identify exactly one split"
        elif splits:
            [self._default_split] = splits
        elif directory := next(filter(_is_evaluation_directory, directory_names), None):
            self._ambiguity = f"the directory {directory!r} may or may not be named for a split"


def parse_split_option(split: str) -> str:
    """Return the normalized value of `--split`."""
    if not re.fullmatch(r"\w[\w .+-]{0,99}", split.strip()):
        raise DatasetError(
            f"--split is {split!r:.60}, but must be a name of at most 100 characters, "
            "such as train, val or test."
        )
    return normalize_split(split)


def is_named_for_split(file_name: str) -> bool:
    """Return whether a word of `file_name` denotes a split."""
    return bool(_find_splits(_tokenize_name(file_name)))


def find_split_directory(directory: str) -> str:
    """Return the name of `directory` or its nearest ancestor, skipping `_CONTENT_WORD` names."""
    words = _tokenize_name(name := get_base_name(directory))
    if words and all(re.fullmatch(_CONTENT_WORD, word) for word in words):
        return find_split_directory(locations.join_location(directory, ".."))
    return name


def _tokenize_name(name: str) -> list[str]:
    """Return the lower-case words of `name`. Digits, punctuation and camel case separate words."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    name = re.sub(r"(hold|held)[\W_]out", r"\1out", unicodedata.normalize("NFC", name).lower())
    return re.findall(r"[^\W\d_]+", name)


def _find_splits(words: Sequence[str]) -> set[str]:
    matches = filter(None, map(_COMPOUND_WORD.fullmatch, words))
    return {normalize_split(word) for match in matches for word in _SPLIT_PATTERN.findall(match[1])}


def _is_evaluation_directory(name: str) -> bool:
    """Return whether all of `name` denotes a split other than train: `val2017`, not `test_run`."""
    words = [word for word in _tokenize_name(name) if not re.fullmatch(_QUALIFIER, word)]
    return all(map(_COMPOUND_WORD.fullmatch, words)) and not _find_splits(words) <= {DEFAULT_SPLIT}
