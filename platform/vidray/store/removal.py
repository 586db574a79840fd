"""`remove`: delete sources or clips from a store's catalog."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from vidray.errors import StoreError
from vidray.runtime.terminal import escape_control_characters
from vidray.store import merge
from vidray.store.manifest import resolve_source_name
from vidray.store.staging import restage_source
from vidray.store.tables import OUTCOME_SCHEMA, exclude_rows, select_rows
from vidray.store.writer import StoreWriter, open_existing_writer

NameArguments = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""A source name, clip id or path, or a sequence of them."""


@dataclass(frozen=True)
class RemovalReport:
    """The result of `remove_from_store`."""

    store: str
    sources: list[str]
    """The names of the removed sources."""
    clips: int
    """The number of removed clips."""


def normalize_names(names: NameArguments | None) -> list[str]:
    """Return `names` as a list of distinct strings."""
    if isinstance(names, str | os.PathLike):
        return [os.fspath(names)]
    return list(dict.fromkeys(os.fspath(name) for name in names or ()))


def remove_from_store(
    store: str | os.PathLike[str], *, source: NameArguments = (), clip: NameArguments = ()
) -> RemovalReport:
    """Remove each `source` with its unshared clips, and each `clip` with its samples.

    The unreferenced files are kept for open readers until `compact_store` deletes them.
    """
    source_queries, clip_ids = normalize_names(source), normalize_names(clip)
    if not source_queries and not clip_ids:
        raise StoreError(
            "Specify what to remove with --source SOURCE or --clip ID. "
            "`vidray inspect STORE` lists the sources."
        )
    with open_existing_writer(store, removed_sources=source_queries) as writer:
        source_names = sorted(
            {resolve_source_name(writer.manifest, source_query) for source_query in source_queries}
        )
        old_clips = writer.store.clips()
        sources = writer.read_sources(excluded_names=source_names)
        if clip_ids:
            sources = _remove_clips(writer, sources, _resolve_clip_ids(writer, clip_ids))
        clips = merge.select_live_clips(old_clips, OUTCOME_SCHEMA.empty_table(), sources)
        writer.publish_catalog(sources, clips)
        return RemovalReport(str(writer.files), source_names, len(old_clips) - len(clips))


def _resolve_clip_ids(writer: StoreWriter, id_queries: list[str]) -> pa.Array:
    """Resolve `id_queries`, which may contain escaped control characters, to stored clip ids."""
    stored_ids = pa.chunked_array(
        [*writer.store.clips()["id"].chunks, *writer.store.rejects()["id"].chunks], pa.string()
    )
    # A byte that is not UTF-8 is stored as its escape sequence.
    id_queries = [
        os.fsencode(id_query).decode(errors="backslashreplace") for id_query in id_queries
    ]
    escapable_ids = set(
        stored_ids.filter(pc.match_substring_regex(stored_ids, "[^ -~]|\\\\")).to_pylist()
    )
    resolved_ids = []
    for id_query in id_queries:
        matching_ids = []
        if "\\" in id_query and id_query not in escapable_ids:
            matching_ids = [
                clip_id
                for clip_id in escapable_ids
                if escape_control_characters(clip_id) == id_query
            ]
        resolved_ids.append(matching_ids[0] if len(matching_ids) == 1 else id_query)
    return pa.array(resolved_ids)


def _remove_clips(
    writer: StoreWriter, sources: merge.SourceMembers, clip_ids: pa.Array
) -> merge.SourceMembers:
    """Return `sources` without the members and samples of the stored or rejected `clip_ids`."""
    stored_clips = select_rows(writer.store.clips(), "id", clip_ids)
    unstored_ids = clip_ids.filter(pc.invert(pc.is_in(clip_ids, stored_clips["id"])))
    unknown_ids = set(unstored_ids.to_pylist())
    remaining_sources: merge.SourceMembers = []
    for source, members in sources:
        rejects = select_rows(members.filter(pc.is_null(members["content"])), "clip", unstored_ids)
        unknown_ids -= set(rejects["clip"].to_pylist())
        stored_members = select_rows(members, "content", stored_clips["content"])
        if len(location_hashes := pa.concat_tables([stored_members, rejects])["place"]):
            samples = exclude_rows(writer.read_samples(source), "place", location_hashes)
            source = restage_source(writer, source, [samples])
            members = exclude_rows(members, "place", location_hashes)
        remaining_sources.append((source, members))
    if unknown_ids:
        writer.delete_unreferenced_files()
        raise StoreError(
            f"The store {writer.files} has no clip {', '.join(map(repr, sorted(unknown_ids)))}. "
            "Nothing was removed. Give each id as `vidray search` or `Store.clips()` shows it."
        )
    return remaining_sources
