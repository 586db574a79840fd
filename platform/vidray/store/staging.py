"""Adding a source to a store: stage its samples, then commit them with its members and clips."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import count

import pyarrow as pa
import pyarrow.compute as pc

from vidray.datasets.columns import SAMPLE_SCHEMA
from vidray.store import merge
from vidray.store.manifest import SourceEntry
from vidray.store.sidecars import copy_repaired_sidecars
from vidray.store.tables import (
    STORED_SAMPLE_SCHEMA,
    RowDigest,
    add_id_prefix,
    look_up_values,
    replace_column,
    serialize_rows,
)
from vidray.store.writer import StoreWriter


def stage_source(
    writer: StoreWriter, source_name: str, location: str, samples: Iterable[pa.Table]
) -> SourceEntry:
    """Write `samples`, of `STORED_SAMPLE_SCHEMA`, and return the entry for `commit_source`."""
    source = writer.manifest.find_source(source_name) or SourceEntry(
        source_name, location, "", "", "", ""
    )
    return restage_source(writer, replace(source, location=location), samples)


def restage_source(
    writer: StoreWriter, source: SourceEntry, samples: Iterable[pa.Table]
) -> SourceEntry:
    """Write `samples`, and return `source` with a new `samples_file` and `members_file`."""
    samples_file, members_file = writer.generate_table_name(), writer.generate_table_name()
    samples_digest = RowDigest()
    with writer.files.open_table_writer(samples_file, STORED_SAMPLE_SCHEMA) as table_writer:
        for table in samples:
            table_writer.write_table(table)
            samples_digest.add_rows(table.select(SAMPLE_SCHEMA.names))
    return replace(
        source,
        members_file=members_file,
        samples_file=samples_file,
        samples_digest=samples_digest.to_hex(),
    )


def append_stored_samples(
    writer: StoreWriter, source: SourceEntry, members: pa.Table, stored_samples: pa.Table
) -> SourceEntry:
    """Restage `source` with `stored_samples` appended, linked to the `members` of the same name."""
    location_hashes = look_up_values(stored_samples["clip"], members, "clip", "place")
    linked_samples = replace_column(stored_samples, "place", location_hashes)
    return restage_source(writer, source, [writer.read_samples(source), linked_samples])


def keep_other_splits(
    writer: StoreWriter, source: SourceEntry, members: pa.Table
) -> tuple[SourceEntry, pa.Table]:
    """Extend `source` and `members` with the benchmark splits that only the stored version has."""
    if (stored_source := writer.manifest.find_source(source.name)) is None:
        return source, members
    samples = writer.read_samples(source)
    stored_samples = writer.read_samples(stored_source)
    splits, stored_splits = (
        serialize_rows(table.select(["benchmark", "split"])) for table in (samples, stored_samples)
    )
    is_replaced = pc.or_(
        pc.is_in(stored_splits, splits), pc.is_in(stored_samples["id"], samples["id"])
    )
    retained_samples = stored_samples.filter(pc.invert(is_replaced))
    if len(retained_samples) == 0:
        return source, members
    stored_members = writer.read_members(source.name)
    is_retained_member = pc.and_not(
        pc.is_in(stored_members["clip"], retained_samples["clip"]),
        pc.is_in(stored_members["clip"], members["clip"]),
    )
    members = pa.concat_tables([members, stored_members.filter(is_retained_member)])
    return append_stored_samples(writer, source, members, retained_samples), members


def commit_source(
    writer: StoreWriter,
    source: SourceEntry,
    members: pa.Table,
    outcomes: pa.Table,
    replaced_names: Collection[str] = (),
    corrupt_clips: pa.Table | None = None,
) -> None:
    """Publish a staged `source`, which replaces its stored version and `replaced_names`.

    Frames in `outcomes` supersede those of `corrupt_clips`, which are rows of the clip table.
    """
    if len(outcomes) == 0 and not replaced_names and _is_unchanged(writer, source, members):
        writer.delete_unreferenced_files()
        return
    sources = _merge_sources(writer, source, members, {source.name, *replaced_names})
    clips = writer.store.clips()
    if corrupt_clips is not None:
        clips = merge.replace_corrupt_clips(clips, corrupt_clips, outcomes)
    clips = merge.select_live_clips(clips, outcomes, sources)
    if corrupt_clips is not None:
        copy_repaired_sidecars(writer.store, clips, corrupt_clips)
    journal = writer.get_journal(source.name)
    writer.publish_catalog(sources, clips, committed_journal=journal.directory)


def _is_unchanged(writer: StoreWriter, source: SourceEntry, members: pa.Table) -> bool:
    stored_source = writer.manifest.find_source(source.name)
    return (
        stored_source is not None
        and (stored_source.location, stored_source.options) == (source.location, source.options)
        and stored_source.samples_digest == source.samples_digest
        and writer.read_members(source.name).equals(members)
        and writer.read_samples(stored_source)["place"].equals(writer.read_samples(source)["place"])
    )


def _merge_sources(
    writer: StoreWriter, source: SourceEntry, members: pa.Table, superseded_names: set[str]
) -> merge.SourceMembers:
    """Return the stored sources, with `source` replacing those in `superseded_names`.

    `source` takes the index and `id_prefix` of the first source that it replaces.
    """
    sources = writer.read_sources(excluded_names=superseded_names)
    insertion_index = len(sources)
    for index, stored_source in enumerate(writer.manifest.sources):
        if stored_source.name in superseded_names:
            insertion_index, source = index, replace(source, id_prefix=stored_source.id_prefix)
            break
    used_id_columns = [
        add_id_prefix(source_entry.id_prefix, writer.read_samples(source_entry)["id"])
        for source_entry, _ in sources
    ]
    # If the sample ids collide with those of another source, try the prefixes `2:`, `3:`, ...
    sample_ids, id_prefix, prefix_counter = (
        writer.read_samples(source)["id"],
        source.id_prefix,
        count(2),
    )
    while any(
        pc.any(pc.is_in(add_id_prefix(id_prefix, sample_ids), used_ids)).as_py()
        for used_ids in used_id_columns
    ):
        id_prefix = f"{next(prefix_counter)}:"
    sources.insert(insertion_index, (replace(source, id_prefix=id_prefix), members))
    return sources
