"""`Store`: read access to a snapshot of a store's catalog and frames."""

import os
import shlex
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vidray.datasets.columns import SAMPLE_SCHEMA
from vidray.errors import StoreError
from vidray.schema import JpegFrames, SampleKind, View
from vidray.store.files import MissingFileError, StoreFiles
from vidray.store.manifest import (
    MANIFEST_BACKUP_FILE,
    MANIFEST_FILE,
    Manifest,
    SourceEntry,
    read_store_manifest,
)
from vidray.store.shards import ClipAddress, ShardReader, get_shard_file, list_addresses
from vidray.store.tables import (
    CLIP_SCHEMA,
    add_id_prefix,
    replace_column,
    resolve_clip_ids,
    select_non_null_rows,
)

MAX_OPEN_SHARDS = 128
MAX_UNPICKLED_STORES = 4
REJECT_SCHEMA = pa.schema([("id", pa.string()), ("reason", pa.string()), ("source", pa.string())])


class Store:
    """A snapshot of a store at the time it was opened. Tables load lazily and are not pickled."""

    def __init__(self, files: StoreFiles, manifest: Manifest) -> None:
        self.files = files
        self.manifest = manifest
        self._open_shard = lru_cache(MAX_OPEN_SHARDS)(partial(ShardReader, files))
        self._corrupt_clips = frozenset(manifest.corrupt_clips)
        self._newer_snapshot: Store | None = None
        self.location = files.location
        self.settings = manifest.settings
        self.fingerprint = manifest.fingerprint

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> "Store":
        """Open the latest commit of the store at `location`, a local path or storage URI."""
        files = StoreFiles.from_location(location)
        manifest = read_store_manifest(files)
        ingest_command = f"`vidray ingest SOURCE {shlex.quote(str(files))}`"
        if manifest is None and files.has_file(MANIFEST_BACKUP_FILE):
            raise files.create_corruption_error(MANIFEST_FILE, "it is missing")
        if manifest is None:
            raise StoreError(f"There is no store at {files}. Create one with {ingest_command}.")
        if not manifest.clips_file:
            raise StoreError(
                f"The first ingest into {files} has not finished. "
                f"Wait for it, or resume it with {ingest_command}."
            )
        return cls(files, manifest)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_store, (self.files, replace(self.manifest, retired={}))

    def __repr__(self) -> str:
        return f"Store({str(self.files)!r})"

    def list_source_names(self) -> list[str]:
        """Return the names of the ingested sources, oldest first."""
        return [source.name for source in self.manifest.sources]

    def clips(self) -> pa.Table:
        """Return the live clips, of `CLIP_SCHEMA`, sorted by id."""
        return self._clips

    def count_total_frames(self, view: View) -> int:
        return pc.sum(self._clips[f"{view}_frames"], min_count=0).as_py()

    def durations(self) -> dict[str, float]:
        """Return each clip's duration in seconds, by id."""
        clips = self._clips
        return dict(zip(clips["id"].to_pylist(), clips["duration"].to_pylist(), strict=True))

    def samples(
        self, kind: SampleKind | None = None, split: str | None = None, benchmark: str | None = None
    ) -> pa.Table:
        """Return the samples whose clips were written, by source and then in source order.

        Each of `kind`, `split` and `benchmark` that is not None filters by that column.
        """
        column_filters = {"kind": kind, "split": split, "benchmark": benchmark}
        sample_tables = [SAMPLE_SCHEMA.empty_table()]
        for source in self.manifest.sources:
            samples = self._read_source_samples(source)
            is_selected = pc.is_valid(samples["clip"])
            for column, filter_value in column_filters.items():
                if filter_value is not None:
                    is_selected = pc.and_(is_selected, pc.equal(samples[column], filter_value))
            # Avoid filtering if possible: it copies the memory-mapped table.
            sample_tables.append(
                samples if pc.all(is_selected).as_py() else samples.filter(is_selected)
            )
        return pa.concat_tables(sample_tables)

    def rejects(self) -> pa.Table:
        """Return the `id`, `reason` and `source` of each rejected clip."""
        reject_tables = [REJECT_SCHEMA.empty_table()]
        for source in self.manifest.sources:
            members = select_non_null_rows(self.read_table(source.members_file), "reason")
            columns = [members["clip"], members["reason"], pa.repeat(source.name, len(members))]
            reject_tables.append(pa.table(columns, schema=REJECT_SCHEMA))
        return pa.concat_tables(reject_tables)

    def count_rejected_samples(self) -> int:
        """Count the samples that are omitted because their clips were rejected."""
        return sum(
            self._read_source_samples(source)["clip"].null_count for source in self.manifest.sources
        )

    def frames(self, clip: str, view: View, positions: Sequence[int] | None = None) -> JpegFrames:
        """Return all frames of `view` of `clip`, or those at `positions`, in that order."""
        row_index = self._get_row_index(clip)
        address_values = [column[row_index].as_py() for column in self._address_columns]
        return self._read_frames(ClipAddress(clip, *address_values), view, positions)

    def frame_count(self, clip: str, view: View) -> int:
        return self._clips[f"{view}_frames"][self._get_row_index(clip)].as_py()

    def is_image(self, clip: str) -> bool:
        return self._clips["is_image"][self._get_row_index(clip)].as_py()

    def shards(self) -> list[str]:
        """Return the names of the shards with live clips. A name is never reused."""
        return sorted(pc.unique(self._clips["shard"]).to_pylist())

    def read_shard(self, name: str, view: View) -> Iterator[tuple[str, JpegFrames]]:
        """Yield the id and the `view` of each live clip in the shard `name`."""
        for address in list_addresses(self._clips.filter(pc.equal(self._clips["shard"], name))):
            yield address.id, self._read_frames(address, view, None)

    def read_table(self, file_name: str) -> pa.Table:
        """Read the catalog table `file_name`, verifying its checksum if the manifest has one."""
        try:
            return self.files.read_table(file_name, self.manifest.checksums.get(file_name))
        except MissingFileError as error:
            if self._find_newer_snapshot() is None:
                raise
            raise self._create_compaction_error(file_name) from error

    def _read_frames(
        self, address: ClipAddress, view: View, positions: Sequence[int] | None
    ) -> JpegFrames:
        try:
            if address.id in self._corrupt_clips:
                raise self.files.create_corruption_error(
                    get_shard_file(address.shard), "found by an earlier `vidray verify --repair`"
                )
            return self._open_shard(address.shard).read_frames(address, view, positions)
        except StoreError as error:
            newer_snapshot = (
                self._find_newer_snapshot() if isinstance(error, MissingFileError) else None
            )
            if newer_snapshot is None:
                raise StoreError(f"Cannot read the clip {address.id!r}. {error}") from error
        row_index = newer_snapshot._find_row_index(address.id)
        if (
            row_index is None
            or newer_snapshot._clips["checksum"][row_index].as_py() != address.checksum
        ):
            raise self._create_compaction_error(f"the clip {address.id!r}")
        return newer_snapshot.frames(address.id, view, positions)

    def _find_newer_snapshot(self) -> "Store | None":
        """Return a newer snapshot if the store has been compacted since this one was opened."""
        if self._newer_snapshot is None:
            manifest = read_store_manifest(self.files)
            if manifest and manifest.compaction_count != self.manifest.compaction_count:
                self._newer_snapshot = Store(self.files, manifest)
        return self._newer_snapshot

    def _create_compaction_error(self, deleted_item: str) -> StoreError:
        return StoreError(
            f"`vidray compact` has deleted {deleted_item} from {self.files} since this process "
            "opened the store. Open the store again, or run the command again."
        )

    @cached_property
    def _clips(self) -> pa.Table:
        if not self.manifest.clips_file:
            return CLIP_SCHEMA.empty_table()
        try:
            return self.read_table(self.manifest.clips_file)
        except StoreError:
            newer_snapshot = self._find_newer_snapshot()
            if newer_snapshot is None or newer_snapshot.fingerprint != self.fingerprint:
                raise
            return newer_snapshot.clips()

    @cached_property
    def _address_columns(self) -> list[pa.ChunkedArray]:
        return [self._clips[column_name] for column_name in ClipAddress._fields[1:]]

    def _get_row_index(self, clip_id: str) -> int:
        if (row_index := self._find_row_index(clip_id)) is None:
            raise StoreError(f"The store {self.files} has no clip {clip_id!r}.")
        return row_index

    def _find_row_index(self, clip_id: str) -> int | None:
        # Binary search on the memory-mapped column avoids a dictionary of all ids per worker.
        sorted_ids = self._clips["id"]
        row_index = bisect_left(sorted_ids, clip_id, key=lambda id_scalar: id_scalar.as_py())
        return (
            row_index
            if row_index < len(sorted_ids) and sorted_ids[row_index].as_py() == clip_id
            else None
        )

    def _read_source_samples(self, source: SourceEntry) -> pa.Table:
        """Return the samples of `source` with the store's ids; `clip` is null if rejected."""
        samples = self.read_table(source.samples_file)
        members = self.read_table(source.members_file)
        samples = replace_column(samples, "clip", resolve_clip_ids(samples, members, self._clips))
        samples = replace_column(samples, "id", add_id_prefix(source.id_prefix, samples["id"]))
        return samples.select(SAMPLE_SCHEMA.names)


_unpickled_stores: dict[tuple[object, ...], Store] = {}


def _unpickle_store(files: StoreFiles, manifest: Manifest) -> Store:
    """Return a cached `Store` for `files` and `manifest`, so a worker's tasks share its tables."""
    cache_key = files.location, manifest.fingerprint, manifest.clips_file, repr(manifest.sources)
    store = _unpickled_stores.setdefault(cache_key, Store(files, manifest))
    for stale_key in list(_unpickled_stores)[:-MAX_UNPICKLED_STORES]:
        _unpickled_stores.pop(stale_key, None)
    return store
