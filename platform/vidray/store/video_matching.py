"""Finding the samples that two sources have for the same video."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from vidray.datasets.clip_ids import TRIM_PATTERN, parse_clip_id
from vidray.runtime.text_validation import normalize_text
from vidray.storage.locations import get_scheme, join_location
from vidray.store.manifest import SourceEntry
from vidray.store.tables import look_up_values, select_rows

KEY_BATCH_ROWS = 32_768


class SourceSamples:
    """The `samples` of `source`, with the frame checksum of each sample's clip in `frames`."""

    def __init__(
        self, source: SourceEntry, samples: pa.Table, members: pa.Table, clips: pa.Table
    ) -> None:
        content_hashes = look_up_values(samples["place"], members, "place", "content")
        self._directory = join_location(source.location, "..")
        checksums = look_up_values(content_hashes, clips, "content", "checksum")
        table = samples.select(["clip", "kind", "benchmark", "text", "place"])
        self._table = table.append_column("frames", checksums)

    def __len__(self) -> int:
        return len(self._table)

    def select_duplicates(self, other_samples: Self) -> pa.Table:
        """Return the samples that have the text and label kind of one of `other_samples`.

        Their clips must have an equal frame checksum or location hash, or overlapping trims.
        """
        return self._select_matches(other_samples, compare_text=True)

    def select_samples_with_same_video(self, other_samples: Self) -> pa.Table:
        """Return the samples with the same video and label kind as one of `other_samples`."""
        return self._select_matches(other_samples, compare_text=False)

    def _select_matches(self, other_samples: Self, compare_text: bool) -> pa.Table:
        table = self._table.append_column("index", pa.arange(0, len(self._table)))
        matching_indices: set[int] = set()
        # Match by frame checksum (for a renamed file), then by location hash (for a modified file).
        for column in ("frames", "place"):
            candidate_rows = select_rows(other_samples._table, column, table[column])
            other_keys = {
                (row[column], lookup_key)
                for row, lookup_key in _iterate_rows(candidate_rows, compare_text)
            }
            candidate_rows = select_rows(table, column, other_samples._table[column])
            for row, label_key in _iterate_rows(candidate_rows, compare_text):
                if (row[column], label_key) in other_keys:
                    matching_indices.add(row["index"])
        if self._has_trims() or other_samples._has_trims():
            matching_indices.update(self._match_trims(other_samples, compare_text))
        return self._table.take(pa.array(sorted(matching_indices), pa.int64()))

    def _has_trims(self) -> bool:
        is_trimmed = pc.match_substring_regex(self._table["clip"], TRIM_PATTERN)
        return pc.any(is_trimmed, min_count=0).as_py()

    def _match_trims(self, other_samples: Self, compare_text: bool) -> Iterator[int]:
        """Yield the indices of the rows that match a row of `other_samples` by path and label key.

        Paths are compared because trims have different frames. With `compare_text`, the trims must
        overlap as well.
        """
        shared_rows = select_rows(self._table, "clip", other_samples._table["clip"])
        shared_ids, intervals = set(shared_rows["clip"].to_pylist()), defaultdict(list)
        for row, label_key in _iterate_rows(other_samples._table, compare_text):
            paths, start_seconds, end_seconds = other_samples._parse_trim(row["clip"], shared_ids)
            for path in paths:
                intervals[path, label_key].append((start_seconds, end_seconds))
        # Index the intervals by sorted start time, with the running maximum of their end times.
        interval_index = {}
        for lookup_key, key_intervals in intervals.items():
            start_times, end_times = zip(*sorted(key_intervals), strict=True)
            interval_index[lookup_key] = start_times, list(accumulate(end_times, max))
        for row_index, (row, label_key) in enumerate(_iterate_rows(self._table, compare_text)):
            paths, start_seconds, end_seconds = self._parse_trim(row["clip"], shared_ids)
            for lookup_key in interval_index.keys() & {(path, label_key) for path in paths}:
                start_times, max_end_times = interval_index[lookup_key]
                preceding_count = bisect_left(start_times, end_seconds)
                has_overlap = preceding_count and max_end_times[preceding_count - 1] > start_seconds
                if has_overlap or not compare_text:
                    yield row_index

    def _parse_trim(self, clip_id: str, shared_ids: set[str]) -> tuple[set[str], float, float]:
        """Return the paths that identify the file of `clip_id`, and the trim in seconds.

        A relative path matches a moved dataset. It is omitted for `shared_ids`, the clips that
        both sources list, because their frame checksums determine whether they are the same video.
        """
        path, start_seconds, end_seconds = parse_clip_id(clip_id)
        paths = {path if get_scheme(path) else join_location(self._directory, path)}
        if clip_id not in shared_ids:
            paths.add(path)
        return paths, start_seconds or 0, end_seconds or math.inf


def _iterate_rows(table: pa.Table, compare_text: bool) -> Iterator[tuple[dict[str, Any], object]]:
    """Yield each row and its label key: `kind`, `benchmark` and, with `compare_text`, `text`."""
    for batch in table.to_batches(KEY_BATCH_ROWS):
        for row in batch.to_pylist():
            yield row, (row["kind"], row["benchmark"], compare_text and normalize_text(row["text"]))
