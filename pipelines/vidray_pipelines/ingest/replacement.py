"""Determining which stored sources a source replaces, and which splits and labels it must keep."""

import posixpath
import shlex

import pyarrow as pa
import pyarrow.compute as pc

from vidray.datasets import open_source
from vidray.datasets.files import get_base_name, is_directory
from vidray.datasets.manifest import MANIFEST_COLUMNS, list_columns
from vidray.datasets.splits import DEFAULT_SPLIT, AmbiguousSplitError, is_named_for_split
from vidray.errors import DatasetError
from vidray.store.conflicts import Conflict, find_conflicts, find_moved_source
from vidray.store.manifest import SourceEntry, match_source_names, resolve_source_name
from vidray.store.writer import StoreWriter

COLUMN_BY_KIND = {"caption": "caption", "qa": "question", "choice": "options"}
UNSPECIFIED_SPLIT = "unspecified"


class SourceConflictError(DatasetError):
    """A source conflicts with stored sources, and neither `replace` nor `add` resolves that."""


class ReplacementPolicy:
    """Resolves `queries` (`--replace`) and `add` (`--add`) for `source_name` against the store."""

    def __init__(
        self, writer: StoreWriter, source_name: str, queries: list[str], add: bool
    ) -> None:
        self._writer, self._is_additive = writer, add
        self._stored_source = writer.manifest.find_source(source_name)
        replaced_names = self._stored_source.replaces if self._stored_source else []
        # Skip a query that matches only sources that an earlier ingest has replaced.
        matching_names = [
            resolve_source_name(writer.manifest, query)
            for query in queries
            if match_source_names(writer.store.list_source_names(), query)
            or not match_source_names(replaced_names, query)
        ]
        self.requested_names = [
            matching_name
            for matching_name in dict.fromkeys(matching_names)
            if matching_name != source_name
        ]
        self._replaces_itself = source_name in matching_names

    def list_predecessors(self, source: SourceEntry, members: pa.Table) -> list[SourceEntry]:
        """Return the stored sources whose splits and label kinds `source` must preserve."""
        predecessor_names: set[str | None] = {*self.requested_names}
        # If `--replace` names the source itself, its stored labels may be discarded.
        if not self._replaces_itself:
            predecessor_names.add(source.name)
        if not self._is_additive:
            predecessor_names.add(
                find_moved_source(self._writer, source, members, compare_splits=False)
            )
        return [entry for entry in self._writer.manifest.sources if entry.name in predecessor_names]

    def list_replaced_names(
        self, source: SourceEntry, members: pa.Table, outcomes: pa.Table
    ) -> list[str]:
        """Return the source names that `source` replaces, or raise `SourceConflictError`."""
        if self._is_additive:
            return self.requested_names
        moved_name = find_moved_source(self._writer, source, members, compare_splits=True)
        replaced_names = list(dict.fromkeys(filter(None, [*self.requested_names, moved_name])))
        if conflicts := find_conflicts(self._writer, source, members, outcomes, replaced_names):
            is_stored = self._stored_source is not None
            raise SourceConflictError(_describe_conflicts(source.name, conflicts, is_stored))
        return replaced_names


def _describe_conflicts(source_name: str, conflicts: list[Conflict], is_stored: bool) -> str:
    descriptions = [f"{conflict.source}: {conflict.description}" for conflict in conflicts]
    sentences = [
        f"{source_name} conflicts with the stored source {'; and with '.join(descriptions)}."
    ]
    sentences.append("The store is unchanged.")
    for conflict in conflicts:
        if conflict.is_deleted:
            sentences.append(
                f"If {conflict.source} has moved, ingest it from its new location first."
            )
        else:
            sentences.append(
                f"If you moved these rows out of {conflict.source}, ingest that file again first; "
                "if rows moved in both directions, ingest this one with --add and then that one."
            )
    # Do not suggest `--replace` for a stored source that duplicates only part of another source.
    unrepeated_count = sum(conflict.unrepeated_count for conflict in conflicts)
    if not is_stored or not unrepeated_count:
        sample_count = sum(conflict.sample_count for conflict in conflicts)
        replace_flags = " ".join(
            f"--replace {shlex.quote(conflict.source)}" for conflict in conflicts
        )
        sentences.append(
            f"If this source is a corrected version, ingest it with {replace_flags} to discard the "
            f"stored labels ({sample_count:,} in all, of which it lacks {unrepeated_count:,})."
        )
    return " ".join([*sentences, "To keep both sets of labels, ingest it with --add."])


def find_inherited_split(
    writer: StoreWriter, source: SourceEntry, location: str, predecessors: list[SourceEntry]
) -> str | None:
    """Return the split that `source`, without `--split`, inherits from `predecessors`, if any."""
    splits = _read_distinct_values(writer, [source], "split")
    stored_sources = [entry for entry in predecessors if len(writer.read_samples(entry))]
    if not splits or not stored_sources:
        return None
    file_name = get_base_name(location)
    has_split_name = not is_directory(location) and is_named_for_split(file_name)
    stored_file_names = {posixpath.basename(entry.name) for entry in stored_sources}
    if has_split_name and stored_file_names != {file_name}:
        return None
    split_options = {entry.options.get("split") for entry in stored_sources}
    if len(split_options) == 1 and None not in split_options:
        return split_options.pop()
    stored_splits = _read_distinct_values(writer, stored_sources, "split")
    if has_split_name or is_directory(location) or splits != {DEFAULT_SPLIT}:
        return None
    if stored_splits == splits or _has_split_values(location):
        return None
    if len(stored_splits) == 1:
        return stored_splits.pop()
    raise SourceConflictError(
        f"{source.name} specifies no split, but the stored labels that it would replace are in the "
        f"splits {', '.join(sorted(stored_splits))}. The store is unchanged. Give each sample a "
        "`split` value, or pass --split NAME to put all of them in one split."
    )


def _has_split_values(location: str) -> bool:
    iterate_entries = open_source(location, stored_split=UNSPECIFIED_SPLIT).read_entries
    try:
        return any(
            sample_entry.split not in (None, UNSPECIFIED_SPLIT)
            for sample_entry in iterate_entries()
        )
    except AmbiguousSplitError:
        return True


def require_label_columns(
    writer: StoreWriter, source: SourceEntry, location: str, predecessors: list[SourceEntry]
) -> None:
    """Raise if the manifest at `location` lacks the column of a label kind of `predecessors`.

    A `source` that replaces another source may have other label kinds, or no labels.
    """
    label_kinds = _read_distinct_values(writer, [source], "kind")
    previous_versions = [entry for entry in predecessors if entry.name == source.name]
    compared_sources = previous_versions if label_kinds else predecessors
    lost_kinds = _read_distinct_values(writer, compared_sources, "kind") - label_kinds
    if not lost_kinds:
        return
    columns = list_columns(location)
    missing_columns = sorted({COLUMN_BY_KIND[kind] for kind in lost_kinds}.difference(columns))
    if not missing_columns or (not previous_versions and set(columns) <= set(MANIFEST_COLUMNS)):
        return
    replace_hint = f"ingest with --replace {shlex.quote(source.name)}"
    raise SourceConflictError(
        f"{source.name} has the columns {', '.join(f'`{name}`' for name in columns)}, but no "
        f"{' or '.join(f'`{name}`' for name in missing_columns)}, so it would erase stored labels. "
        f"The store is unchanged. Name the columns as in `{','.join(MANIFEST_COLUMNS)}`; or, to "
        f"erase those labels, {replace_hint if previous_versions else 'delete the other columns'}."
    )


def _read_distinct_values(writer: StoreWriter, sources: list[SourceEntry], column: str) -> set[str]:
    tables = map(writer.read_samples, sources)
    return {value for table in tables for value in pc.unique(table[column]).to_pylist()}
