"""Detecting sources whose labels duplicate, contradict or supersede each other."""

import os
import posixpath
from collections.abc import Collection
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from vidray.storage.locations import get_scheme
from vidray.store.manifest import SourceEntry
from vidray.store.tables import (
    compute_pending_mask,
    select_non_null_rows,
    select_rows,
    serialize_rows,
)
from vidray.store.video_matching import SourceSamples
from vidray.store.writer import StoreWriter

LABEL_COLUMNS = ["clip", "kind", "text", "answers", "options", "group", "benchmark"]


class Conflict(NamedTuple):
    """An overlap between a new source and a stored source."""

    source: str
    """The name of the stored source."""
    description: str
    is_deleted: bool
    """Whether the stored source's file no longer exists."""
    sample_count: int
    unrepeated_count: int
    """The number of the stored source's samples that the new source does not repeat."""


def find_moved_source(
    writer: StoreWriter, source: SourceEntry, members: pa.Table, *, compare_splits: bool
) -> str | None:
    """Return the name of the stored source of which `source` is a moved or renamed copy, if any.

    A stored source matches if its file is deleted and it has the same labels and content hashes
    as `source`. A row of `members` that is not decoded yet matches the clip of the same name.
    """
    if writer.manifest.find_source(source.name) is not None:
        return None
    samples = writer.read_samples(source)
    label_columns = LABEL_COLUMNS + ["split"] * compare_splits
    pending_names = members["clip"].filter(compute_pending_mask(members))
    matching_names = []
    for stored_source in filter(_is_deleted, writer.manifest.sources):
        stored_samples = writer.read_samples(stored_source)
        if len(stored_samples) != len(samples):
            continue
        stored_members = select_non_null_rows(writer.read_members(stored_source.name), "content")
        if len(samples):
            stored_members = select_rows(stored_members, "place", stored_samples["place"])
        is_shared = pc.or_(
            pc.is_in(stored_members["content"], members["content"], skip_nulls=True),
            pc.is_in(stored_members["clip"], pending_names),
        )
        has_same_clips = pc.all(is_shared, min_count=0).as_py()
        if has_same_clips and _has_equal_labels(stored_samples, samples, label_columns):
            matching_names.append(stored_source.name)
    file_name = posixpath.basename(source.name)
    return max(
        matching_names,
        key=lambda source_name: posixpath.basename(source_name) == file_name,
        default=None,
    )


def _has_equal_labels(samples: pa.Table, other_samples: pa.Table, columns: list[str]) -> bool:
    labels, other_labels = (
        serialize_rows(table.select(columns)).cast(pa.large_string()).sort()
        for table in (samples, other_samples)
    )
    return labels.equals(other_labels)


def find_conflicts(
    writer: StoreWriter,
    source: SourceEntry,
    members: pa.Table,
    outcomes: pa.Table,
    replaced_names: Collection[str],
) -> list[Conflict]:
    """Return the conflicts of a staged `source` with the stored sources that it does not replace.

    Overlaps that exist in the stored version of `source` or in `replaced_names` are ignored.
    """
    superseded_names, stored_sources = {source.name, *replaced_names}, writer.manifest.sources
    other_sources = [entry for entry in stored_sources if entry.name not in superseded_names]
    if not other_sources or len(writer.read_samples(source)) == 0:
        return []
    checksum_columns = ["content", "checksum"]
    decoded_clips = select_non_null_rows(outcomes, "checksum")
    clips = pa.concat_tables(
        [writer.store.clips().select(checksum_columns), decoded_clips.select(checksum_columns)]
    )

    def read_samples(entry: SourceEntry) -> SourceSamples:
        entry_members = members if entry is source else writer.read_members(entry.name)
        return SourceSamples(entry, writer.read_samples(entry), entry_members, clips)

    samples = read_samples(source)
    predecessors = [
        read_samples(entry) for entry in stored_sources if entry.name in superseded_names
    ]
    is_new_source = writer.manifest.find_source(source.name) is None
    duplicate_conflicts, deleted_source_conflicts = [], []
    for entry in other_sources:
        stored_samples = read_samples(entry)
        is_deleted, sample_count = _is_deleted(entry), len(stored_samples)
        if len(duplicates := samples.select_duplicates(stored_samples)):
            if not any(
                len(predecessor.select_duplicates(stored_samples)) for predecessor in predecessors
            ):
                unrepeated_count = sample_count - len(stored_samples.select_duplicates(samples))
                description = _describe_duplicates(duplicates)
                duplicate_conflicts.append(
                    Conflict(entry.name, description, is_deleted, sample_count, unrepeated_count)
                )
        elif (
            is_new_source
            and is_deleted
            and len(shared_samples := samples.select_samples_with_same_video(stored_samples))
            and not any(
                len(predecessor.select_samples_with_same_video(stored_samples))
                for predecessor in predecessors
            )
        ):
            description = _describe_deleted_source(shared_samples)
            deleted_source_conflicts.append(
                Conflict(entry.name, description, True, sample_count, sample_count)
            )
    # If several files moved together, replacing the sources in `duplicate_conflicts` may also
    # resolve `deleted_source_conflicts`.
    return duplicate_conflicts or deleted_source_conflicts


def _is_deleted(source: SourceEntry) -> bool:
    return not get_scheme(source.location) and not os.path.lexists(source.location)


def _describe_duplicates(samples: pa.Table) -> str:
    sample = samples.slice(0, 1).to_pylist()[0]
    return (
        f"it already has {len(samples):,} of these questions or captions for the same videos, "
        f"such as {sample['text'][:80]!r} for {sample['clip']!r}"
    )


def _describe_deleted_source(samples: pa.Table) -> str:
    sample = samples.slice(0, 1).to_pylist()[0]
    return (
        f"its file no longer exists, and it has labels of the kind {sample['kind']!r} for the "
        f"same videos, such as {sample['clip']!r}"
    )
