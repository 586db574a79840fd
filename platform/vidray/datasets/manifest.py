"""Reads a user's manifest: a table with one row per caption or question and its video."""

import ast
import difflib
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from vidray.datasets.clip_ids import format_clip_id, parse_clip_id
from vidray.datasets.entries import Entry
from vidray.datasets.files import get_base_name
from vidray.datasets.splits import SplitOption, SplitResolver, find_split_directory
from vidray.datasets.tables import Row, read_rows
from vidray.storage import locations
from vidray.storage.json_parsing import NestingDepthError, parse_json

MANIFEST_COLUMNS = ("video", "caption", "question", "answer", "options", "split", "start", "end")
_MAX_TRIM_SECONDS = 10**12
_CAPTION_SYNONYMS = ("text", "description", "sentence")
_COLUMN_SYNONYMS = {
    "choices": "options",
    "candidates": "options",
    "subset": "split",
    "partition": "split",
    "begin": "start",
    "stop": "end",
}
_TIME_PATTERN = re.compile(r"(?:(?:(\d{1,9}):)?(\d{1,9}):)?(\d++\.?\d*(?:[eE][-+]?\d+)?|\.\d+)")
_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2},\d{3}")
# A decimal part after another separator makes the grouping unambiguous: `1,250.5` or `1.250,5`.
_GROUPED_DIGITS_PATTERN = re.compile(r"[1-9]\d{0,2}([,.\s])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")


def read_manifest(location: str, split_option: SplitOption | None = None) -> Iterator[Entry]:
    """Yield one entry per sample and per unlabeled row of the manifest at `location`."""
    file_name, video_resolver = get_base_name(location), _VideoResolver(location)
    resolver = SplitResolver(
        file_name, [find_split_directory(video_resolver.directory)], split_option
    )
    seen_columns: set[str] = set()
    for row_number, row in enumerate(read_rows(location, ["video"]), 1):
        if not seen_columns.issuperset(row.cells):
            seen_columns.update(row.cells)
            _check_columns(row)
        entry = _apply_trim(video_resolver.resolve_video(row["video"]), row)
        yield from _parse_samples(entry, row, f"{file_name}:{row_number}", resolver) or [entry]


def list_columns(location: str) -> list[str]:
    """Return the column names of the manifest at `location`, including the ignored ones."""
    rows = read_rows(location, ["video"])
    return list(dict.fromkeys(column for row in rows for column in row.cells))


def locate_clips(location: str, clip_ids: Iterable[str]) -> Iterator[Entry]:
    """Resolve `clip_ids` relative to the manifest at `location`, without reading the manifest."""
    video_resolver = _VideoResolver(location)
    for clip_id in clip_ids:
        path, start, end = parse_clip_id(clip_id)
        yield video_resolver.resolve_video(path)._replace(clip=clip_id, start=start, end=end)


def get_url_error(url: str) -> str | None:
    """Return the rejection reason for `url`, or None if its scheme is http or https."""
    if url[:8].lower().startswith(("http://", "https://")):
        return None
    return f"only http and https URLs are allowed, not {locations.redact_credentials(url)[:80]!r}"


class _VideoResolver:
    """Converts values of a manifest's `video` column to entries."""

    def __init__(self, manifest_location: str) -> None:
        self.directory = locations.join_location(manifest_location, "..")
        self._scheme = locations.get_scheme(self.directory)

    def resolve_video(self, video: str) -> Entry:
        if not (scheme := locations.get_scheme(video)):
            return self._resolve_path(video)
        entry = self._resolve_uri(video, scheme)
        return entry._replace(clip=locations.redact_credentials(entry.clip))

    def _resolve_uri(self, uri: str, scheme: str) -> Entry:
        if scheme != self._scheme or scheme not in ("s3", "gs"):
            return Entry(uri, uri, get_url_error(uri))
        # The endpoint and credentials come from `self.directory`. `uri` cannot override them.
        bucket, _, key = uri.partition("://")[2].partition("/")
        if "@" in bucket:
            return Entry(uri, uri, "a row cannot give credentials; put them in the manifest's URI")
        if not re.fullmatch(r"[\w.-]+", bucket):
            return Entry(uri, uri, f"not the name of a bucket: {bucket!r}")
        manifest_uri = urlsplit(self.directory)
        credentials, separator, _ = manifest_uri.netloc.rpartition("@")
        bucket_uri = manifest_uri._replace(netloc=credentials + separator + bucket, path="")
        return Entry(uri, locations.join_location(bucket_uri.geturl(), key))

    def _resolve_path(self, path: str) -> Entry:
        if "\\" in path and (self._scheme or not os.path.exists(Path(self.directory, path))):  # noqa: PTH110
            path = path.replace("\\", "/")
        path = posixpath.normpath(path)
        if self._scheme and path.startswith("/"):
            return Entry(path, path, f"a manifest on {self._scheme} cannot name a local file")
        return Entry(path, locations.join_location(self.directory, path))


def _check_columns(row: Row) -> None:
    """Reject a likely misspelled column name in `row`, which would otherwise be ignored."""
    missing_columns = [column for column in MANIFEST_COLUMNS if column not in row.cells]
    for column in (column for column in row.cells if column not in MANIFEST_COLUMNS):
        stem = re.sub(r"[_-]?\(?(time|s|secs?|seconds|text|path|url|file|name)\)?$", "", column)
        stem = _COLUMN_SYNONYMS.get(column) or _COLUMN_SYNONYMS.get(stem, stem)
        if column in _CAPTION_SYNONYMS and "question" in missing_columns:
            stem = "caption"
        if similar_columns := difflib.get_close_matches(stem, missing_columns, n=1, cutoff=0.82):
            raise row.create_error(
                f"there is a column `{column}` but no column `{similar_columns[0]}`. Rename it to "
                f"`{similar_columns[0]}`, or to a dissimilar name if it should be ignored."
            )


def _apply_trim(entry: Entry, row: Row) -> Entry:
    if "start" not in row.cells and "end" not in row.cells:
        return entry
    start_seconds, end_seconds = _parse_seconds(row, "start") or None, _parse_seconds(row, "end")
    if start_seconds is None and end_seconds is None:
        return entry
    if end_seconds is not None and end_seconds <= (start_seconds or 0):
        raise row.create_error(
            f"`end` ({end_seconds:g} s) must be later than `start` ({start_seconds or 0:g} s)."
        )
    clip_id = format_clip_id(entry.clip, start_seconds, end_seconds)
    return Entry(clip_id, entry.uri, entry.problem, start_seconds, end_seconds)


def _parse_seconds(row: Row, column: str) -> float | None:
    if not (text := row.get_text(column)):
        return None
    if _THOUSANDS_PATTERN.fullmatch(text):
        alternatives = f"{text.replace(',', '.')} or {text.replace(',', '')}"
        raise row.create_value_error(column, f"could be {alternatives} seconds. Write one of those")
    if match := _GROUPED_DIGITS_PATTERN.fullmatch(text):
        text = text.replace(match[1], "")
    if not (match := _TIME_PATTERN.fullmatch(text.replace(",", "."))):
        raise row.create_value_error(column, "is invalid. Write seconds (75.5) or 0:01:15.5")
    hours, minutes, seconds = match.groups("0")
    total_seconds = int(hours) * 3600 + int(minutes) * 60 + float(seconds)
    if total_seconds > _MAX_TRIM_SECONDS:
        raise row.create_value_error(column, f"is too large; the limit is {_MAX_TRIM_SECONDS:,} s")
    return total_seconds


def _parse_samples(entry: Entry, row: Row, row_id: str, resolver: SplitResolver) -> list[Entry]:
    captions = row.get_texts("caption")
    has_question = row.get_text("question") or row.get_texts("answer") or row.cells.get("options")
    if not captions and not has_question:
        return []
    split = resolver.resolve_split(row.get_text("split"), row.position)
    samples = [entry.to_sample(row_id, "caption", split, caption) for caption in captions]
    if has_question:
        samples.append(_parse_question(entry, row, row_id, split))
    if len(samples) > 1:
        return [sample._replace(id=f"{row_id}.{i}") for i, sample in enumerate(samples, 1)]
    return samples


def _parse_question(entry: Entry, row: Row, row_id: str, split: str) -> Entry:
    question, options = row["question"], _parse_options(row)
    if not options:
        answers = row.get_texts("answer") or [row["answer"]]
        return entry.to_sample(row_id, "qa", split, question, answers)
    if row["answer"] not in options:
        raise row.create_error(
            f"the answer {row['answer']!r:.200} is not among the options {options!s:.1000}. "
            "Set `answer` to the correct option's text."
        )
    return entry.to_sample(row_id, "choice", split, question, [row["answer"]], options)


def _parse_options(row: Row) -> list[str]:
    if type(cell := row.cells.get("options")) is str:
        try:
            row = replace(row, cells={"options": _parse_list(row.get_text("options"))})
        except NestingDepthError as error:
            raise row.create_error(f"`options` must list strings, but its {error}.") from error
    options = row.get_texts("options")
    if len(options) == 1:
        raise row.create_error(
            f"`options` is {cell!r:.200}, but must list two or more: "
            'write ["red", "green"] or red|green.'
        )
    return options


def _parse_list(text: str) -> list[object]:
    if text.startswith("[") and text.endswith("]"):
        # pandas writes a list as a Python literal.
        for parser in (parse_json, ast.literal_eval):
            try:
                # Nested lists and objects are preserved so that `Row.get_texts` rejects them.
                return [x if isinstance(x, list | dict) else str(x) for x in parser(text)]
            except (NestingDepthError, RecursionError, MemoryError):
                # Python's parser raises `RecursionError` or `MemoryError` on stack overflow.
                raise NestingDepthError from None
            except (ValueError, SyntaxError, TypeError):
                continue
    return list(text.split("|"))
