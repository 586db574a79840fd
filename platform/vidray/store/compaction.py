"""`compact`: delete the data that a store's catalog no longer references."""

import os
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vidray.errors import StoreError
from vidray.frames.decode import DecodedClip
from vidray.runtime.progress import show_progress
from vidray.storage.atomic_writes import generate_unique_name
from vidray.store.files import StoreFiles
from vidray.store.reader import Store
from vidray.store.shards import ClipAddress, ShardReader, ShardWriter, get_shard_file
from vidray.store.sidecars import copy_sidecar_rows, delete_orphaned_sidecars
from vidray.store.tables import CLIP_SCHEMA, select_rows, update_rows
from vidray.store.writer import StoreWriter, open_existing_writer

SHARDS_PER_COMMIT = 32
"""Bounds the temporary disk usage, because rewritten shards are deleted after each commit."""


@dataclass(frozen=True)
class CompactionReport:
    """The number of rewritten shards, and the store's size in bytes before and after compaction."""

    store: str
    rewritten_shards: int
    bytes_before: int
    bytes_after: int


def compact_store(store: str | os.PathLike[str]) -> CompactionReport:
    """Delete retired files of `store`, and rewrite shards that have removed clips or format 1.

    Live clips keep their ids, frames and vectors, and the store keeps its fingerprint.
    """
    with open_existing_writer(store) as writer:
        bytes_before = _measure_store_bytes(writer.files)
        if not writer.manifest.checksums:
            writer.publish_catalog(writer.read_sources(), writer.store.clips())
        _delete_unused_files(writer)
        shard_names = _find_shards_to_rewrite(writer.store)
        with show_progress("Compacting", len(shard_names)) as progress_callback:
            for start_index in range(0, len(shard_names), SHARDS_PER_COMMIT):
                shard_group = shard_names[start_index : start_index + SHARDS_PER_COMMIT]
                _rewrite_shards(writer, shard_group)
                _delete_unused_files(writer)
                progress_callback(len(shard_group))
        bytes_after = _measure_store_bytes(writer.files)
        return CompactionReport(str(writer.files), len(shard_names), bytes_before, bytes_after)


def _measure_store_bytes(files: StoreFiles) -> int:
    return sum(file_info.size for file_info in files.list_files("").values())


def _delete_unused_files(writer: StoreWriter) -> None:
    writer.delete_retired_files()
    delete_orphaned_sidecars(writer.store)


def _find_shards_to_rewrite(store: Store) -> list[str]:
    shard_names = []
    for shard_usage in pc.value_counts(store.clips()["shard"]).to_pylist():
        shard_reader = ShardReader(store.files, shard_usage["values"])
        if shard_reader.clip_count > shard_usage["counts"] or not shard_reader.has_checksums:
            shard_names.append(shard_usage["values"])
    return shard_names


def _rewrite_shards(writer: StoreWriter, shard_names: list[str]) -> None:
    clips = writer.store.clips()
    old_clips = select_rows(clips, "shard", pa.array(shard_names))
    clip_rows = []
    for shard_name in shard_names:
        clip_rows += _copy_clips(
            writer.files, select_rows(old_clips, "shard", pa.array([shard_name]))
        )
    new_clips = pa.Table.from_pylist(clip_rows, CLIP_SCHEMA)
    copy_sidecar_rows(writer.files, old_clips, new_clips)
    clips = update_rows(clips, new_clips, "id", ("shard", "batch", "offset"))
    writer.publish_catalog(writer.read_sources(), clips)


def read_stored_clip(
    shard_reader: ShardReader, address: ClipAddress, clip_row: dict[str, Any]
) -> DecodedClip:
    """Return the verified frames at `address`, with the properties of the catalog's `clip_row`."""
    clip_properties = {key: clip_row[key] for key in ("duration", "width", "height", "is_image")}
    return DecodedClip(*shard_reader.read_all_frames(address), **clip_properties)


def _copy_clips(files: StoreFiles, clips: pa.Table) -> list[dict[str, Any]]:
    """Copy `clips`, all of one shard, to a new shard, and return their new catalog rows."""
    shard_reader, shard_name = ShardReader(files, clips["shard"][0].as_py()), generate_unique_name()
    new_rows = []
    with files.open_output_stream(get_shard_file(shard_name)) as stream:
        shard_writer = ShardWriter(shard_name, stream)
        for clip_row in clips.sort_by("batch").to_pylist():
            try:
                decoded_clip = read_stored_clip(
                    shard_reader, ClipAddress.from_row(clip_row), clip_row
                )
            except StoreError as error:
                raise StoreError(
                    f"Cannot copy the clip {clip_row['id']!r}, so compaction is incomplete. {error}"
                ) from error
            new_rows.append(
                shard_writer.add_clip(clip_row["id"], clip_row["content"], decoded_clip)
            )
        shard_writer.close()
    return new_rows
