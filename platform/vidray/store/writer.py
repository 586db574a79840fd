"""Locking a store, publishing a new catalog atomically, and deleting unreferenced files."""

import logging
import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_hexdigest

from vidray.errors import StoreError
from vidray.schema import FrameSettings
from vidray.storage.atomic_writes import generate_unique_name
from vidray.store import merge
from vidray.store.files import StoreFiles
from vidray.store.journal import JOURNAL_DIRECTORY, Journal, get_journaled_shard_file
from vidray.store.lock import LOCK_DIRECTORY, acquire_write_lock
from vidray.store.manifest import (
    BACKUP_SUFFIX,
    CATALOG_DIRECTORY,
    MANIFEST_BACKUP_FILE,
    MANIFEST_FILE,
    Manifest,
    SourceEntry,
    match_source_names,
    read_store_manifest,
    validate_writer_features,
    write_store_manifest,
)
from vidray.store.reader import Store
from vidray.store.shards import SHARD_DIRECTORY, get_shard_file
from vidray.store.tables import MEMBER_SCHEMA, STORED_SAMPLE_SCHEMA, compute_key, select_rows
from vidray.store.verification import build_catalog_error_hint, find_corrupt_tables

logger = logging.getLogger(__name__)


@contextmanager
def open_writer(
    location: str | os.PathLike[str],
    settings: FrameSettings | None = None,
    *,
    replaced_sources: Collection[str] = (),
    removed_sources: Collection[str] = (),
) -> Iterator["StoreWriter"]:
    """Lock the store at `location`, creating it if absent. `settings` must match an existing store.

    The tables that the caller discards may be corrupt: the samples of `replaced_sources`, and the
    samples and members of `removed_sources`. Both are queries for `match_source_names`.
    """
    files = StoreFiles.from_location(location)
    _validate_store_directory(files)
    with acquire_write_lock(files) as check_lock:
        manifest = read_store_manifest(files)
        if manifest is None:
            manifest = Manifest(settings or FrameSettings())
            write_store_manifest(files, manifest)
        validate_writer_features(files, manifest)
        if settings not in (None, manifest.settings):
            raise StoreError(
                f"The store {files} was created with {manifest.settings}, not {settings}. "
                "Omit the frame settings, or ingest into a new store."
            )
        writer = StoreWriter(files, manifest, check_lock)
        writer.verify_catalog(replaced_sources, removed_sources)
        writer.delete_unreferenced_files()
        yield writer


def open_existing_writer(
    location: str | os.PathLike[str], *, removed_sources: Collection[str] = ()
) -> AbstractContextManager["StoreWriter"]:
    """Lock the store at `location`, which must have at least one commit."""
    Store.open(location)
    return open_writer(location, removed_sources=removed_sources)


def read_frame_settings(location: str | os.PathLike[str]) -> FrameSettings:
    """Return the `FrameSettings` of the store at `location`, or the defaults if there is none."""
    manifest = read_store_manifest(StoreFiles.from_location(location))
    return manifest.settings if manifest else FrameSettings()


def _validate_store_directory(files: StoreFiles) -> None:
    """Raise if `files` is non-empty and not a store, as when SOURCE and STORE are swapped."""
    error_hint = "Name a new or empty directory for the store."
    if files.is_local and Path(files.root).is_file():
        raise StoreError(f"{files} is a file. {error_hint}")
    entry_names = files.list_files("", recursive=False)
    if MANIFEST_FILE in entry_names:
        return
    if files.has_file(MANIFEST_BACKUP_FILE):
        raise files.create_corruption_error(MANIFEST_FILE, "it is missing")
    allowed_prefixes = ".", MANIFEST_FILE, LOCK_DIRECTORY, "lost+found"
    if not all(entry_name.startswith(allowed_prefixes) for entry_name in entry_names):
        raise StoreError(f"{files} contains other files and is not a store. {error_hint}")


class StoreWriter:
    """The holder of a store's write lock. Readers see no change before `publish_catalog`."""

    def __init__(
        self, files: StoreFiles, manifest: Manifest, check_lock: Callable[[], None]
    ) -> None:
        self.files = files
        self.manifest = manifest
        self.store = Store(files, manifest)
        """The snapshot of the latest commit."""
        self._check_lock = check_lock
        self._corrupt_samples_files: set[str] = set()

    def verify_catalog(
        self, replaced_sources: Collection[str], removed_sources: Collection[str]
    ) -> None:
        """Raise for a corrupt catalog of format 1, to which a commit would add valid checksums.

        Afterwards, `read_table` returns the corrupt samples of `replaced_sources` as empty.
        """
        manifest = self.manifest
        if not manifest.clips_file or (manifest.checksums and not replaced_sources):
            return
        corruption = find_corrupt_tables(self.store)
        discarded_files = {source.samples_file for source in self._match_sources(replaced_sources)}
        self._corrupt_samples_files = discarded_files & {record.file for record in corruption}
        for source in self._match_sources(removed_sources):
            discarded_files |= {source.samples_file, source.members_file}
        for record in corruption:
            # In format 2, each read compares the table with its checksum instead.
            if not manifest.checksums and record.file not in discarded_files:
                raise StoreError(
                    f"The file {record.file} of the store {self.files} is corrupt ({record.reason})"
                    f". The store is unchanged. {build_catalog_error_hint(self.store, corruption)}"
                )

    def _match_sources(self, source_queries: Collection[str]) -> list[SourceEntry]:
        stored_names = self.store.list_source_names()
        matching_names = {
            source_name
            for query in source_queries
            for source_name in match_source_names(stored_names, query)
        }
        return [source for source in self.manifest.sources if source.name in matching_names]

    def read_table(self, file_name: str) -> pa.Table:
        if file_name in self._corrupt_samples_files:
            return STORED_SAMPLE_SCHEMA.empty_table()
        return self.store.read_table(file_name)

    def read_samples(self, source: SourceEntry) -> pa.Table:
        return self.read_table(source.samples_file)

    def read_sources(self, excluded_names: Collection[str] = ()) -> merge.SourceMembers:
        return [
            (source, self.read_table(source.members_file))
            for source in self.manifest.sources
            if source.name not in excluded_names
        ]

    def read_members(self, source_name: str) -> pa.Table:
        """Return the members of `source_name`, or an empty table if it is not stored."""
        source = self.manifest.find_source(source_name)
        return self.read_table(source.members_file) if source else MEMBER_SCHEMA.empty_table()

    def read_all_members(self, first_source_name: str) -> pa.Table:
        """Return the members of all sources, beginning with those of `first_source_name`."""
        other_members = [members for _, members in self.read_sources([first_source_name])]
        return pa.concat_tables([self.read_members(first_source_name), *other_members])

    def generate_table_name(self) -> str:
        """Return an unused catalog file name. The file is deleted unless a commit references it."""
        return f"{CATALOG_DIRECTORY}/{generate_unique_name()}.arrow"

    def get_journal(self, source_name: str) -> Journal:
        """Return the journal shared by all attempts to ingest `source_name` until one commits."""
        source = self.manifest.find_source(source_name)
        journal_key = compute_key(source_name, source and source.samples_file)
        return Journal(self.files, f"{JOURNAL_DIRECTORY}/{journal_key:016x}")

    def read_outcomes(self, source_name: str) -> pa.Table:
        """Return the journal rows of `source_name`, except those referencing removed frames."""
        outcomes = self.get_journal(source_name).read_outcomes()
        is_self_contained = pc.or_(pc.is_valid(outcomes["shard"]), pc.is_null(outcomes["content"]))
        if pc.all(is_self_contained, min_count=0).as_py():
            return outcomes
        is_stored = pc.is_in(outcomes["content"], self.store.clips()["content"])
        return outcomes.filter(pc.or_(is_self_contained, is_stored))

    def publish_catalog(
        self,
        sources: merge.SourceMembers,
        clips: pa.Table,
        *,
        committed_journal: str = "",
        corrupt_ids: Collection[str] | None = None,
    ) -> None:
        """Commit `sources` and `clips`. Files that become unreferenced are retired, not deleted.

        If `corrupt_ids` is None, clips that remain in the same shard remain marked as corrupt.
        """
        if corrupt_ids is None:
            marked_ids = pa.array(self.manifest.corrupt_clips, pa.string())
            marked_clips = select_rows(self.store.clips(), "id", marked_ids)
            corrupt_ids = merge.select_unmoved_clips(marked_clips, clips)["id"].to_pylist()
        settings = self.manifest.settings
        manifest = replace(
            self.manifest,
            fingerprint=merge.compute_fingerprint(self.read_table, settings, clips, sources),
            clips_file=self.generate_table_name(),
            sources=[source for source, _ in sources],
            spent_journal=committed_journal,
            corrupt_clips=sorted(corrupt_ids),
        )
        self.files.write_table(manifest.clips_file, clips)
        for source, members in sources:
            if source.members_file not in self.manifest.list_catalog_files():
                self.files.write_table(source.members_file, members)
        checksums = {
            file_name: self.manifest.checksums.get(file_name) or self._back_up_table(file_name)
            for file_name in sorted(manifest.list_catalog_files())
        }
        previous_files = _list_referenced_files(self.manifest, self.store.clips())
        retired_files = sorted(previous_files - _list_referenced_files(manifest, clips))
        retirement_times = self.manifest.retired | dict.fromkeys(retired_files, time.time())
        self._write_manifest(replace(manifest, checksums=checksums, retired=retirement_times))
        logger.info("Committed %d clips of %d sources to %s", len(clips), len(sources), self.files)

    def delete_retired_files(self) -> None:
        """Delete the uncommitted journals, and `manifest.retired`, which only old snapshots use."""
        self._check_exclusive_access()
        self.files.delete_directory(JOURNAL_DIRECTORY)
        if self.manifest.retired:
            manifest = replace(self.manifest, compaction_count=self.manifest.compaction_count + 1)
            self._write_manifest(replace(manifest, retired={}))
        else:
            self.delete_unreferenced_files()

    def delete_unreferenced_files(self) -> None:
        """Delete the tables and shards that neither the manifest nor a journal references."""
        existing_files = {
            *self.files.list_files(CATALOG_DIRECTORY),
            *self.files.list_files(SHARD_DIRECTORY),
        }
        # Check the lock after listing, so that `existing_files` has no file of a later lock holder.
        self._check_exclusive_access()
        if self.manifest.spent_journal:
            self.files.delete_directory(self.manifest.spent_journal)
        for file_name in existing_files.difference(
            _list_referenced_files(self.manifest, self.store.clips()),
            self.manifest.retired,
            map(get_journaled_shard_file, self.files.list_files(JOURNAL_DIRECTORY)),
            [
                MANIFEST_BACKUP_FILE,
                *(file_name + BACKUP_SUFFIX for file_name in self.manifest.checksums),
            ],
        ):
            logger.debug("Deleting the unreferenced file %s", file_name)
            self.files.delete_file(file_name)

    def _back_up_table(self, file_name: str) -> str:
        """Write a backup of the catalog table `file_name`, and return the table's checksum."""
        content = self.files.read_buffer(file_name)
        self.files.write_buffer(file_name + BACKUP_SUFFIX, content)
        return xxh3_64_hexdigest(content)

    def _write_manifest(self, manifest: Manifest) -> None:
        self._check_exclusive_access()
        write_store_manifest(self.files, manifest)
        self.manifest, self.store = manifest, Store(self.files, manifest)
        self.delete_unreferenced_files()

    def _check_exclusive_access(self) -> None:
        self._check_lock()
        if read_store_manifest(self.files) != self.manifest:
            raise StoreError(f"Another ingest has changed {self.files}. Run this command again.")


def _list_referenced_files(manifest: Manifest, clips: pa.Table) -> set[str]:
    shard_names = pc.unique(clips["shard"]).to_pylist()
    return manifest.list_catalog_files() | set(map(get_shard_file, shard_names))
