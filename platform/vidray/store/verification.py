"""Finding corruption in a store's catalog and shards, and restoring the catalog from backups."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, permutations

import pyarrow as pa
import pyarrow.compute as pc

from vidray.datasets.columns import SAMPLE_SCHEMA
from vidray.errors import StoreError
from vidray.runtime.progress import show_progress
from vidray.store import merge
from vidray.store.files import StoreFiles
from vidray.store.lock import acquire_write_lock
from vidray.store.manifest import (
    BACKUP_SUFFIX,
    MANIFEST_BACKUP_FILE,
    MANIFEST_FILE,
    NewerFormatError,
    read_store_manifest,
)
from vidray.store.reader import Store
from vidray.store.shards import ClipAddress, ShardReader, get_shard_file, list_addresses
from vidray.store.tables import (
    CLIP_SCHEMA,
    MEMBER_SCHEMA,
    STORED_SAMPLE_SCHEMA,
    RowDigest,
    select_rows,
)

VERIFICATION_THREAD_COUNT = 4
"""Each verification thread holds all frames of one clip in memory."""


@dataclass(frozen=True)
class Corruption:
    """One corrupt file or clip."""

    file: str
    """The file's path relative to the store's root."""
    clip: str | None
    """The clip's id, or None if the whole file is corrupt."""
    reason: str


def find_unreadable_clips(store: Store) -> pa.Table:
    """Return the clip rows of `store` that are marked corrupt or in missing or truncated shards."""

    def is_shard_unreadable(shard_name: str) -> bool:
        try:
            ShardReader(store.files, shard_name)  # Reads only the Arrow file's footer.
        except StoreError:
            return True
        return False

    clips, shard_names = store.clips(), store.shards()
    with ThreadPoolExecutor(store.files.read_thread_count) as pool:
        unreadable_shards = pa.array(
            compress(shard_names, pool.map(is_shard_unreadable, shard_names)), pa.string()
        )
    marked_ids = pa.array(store.manifest.corrupt_clips, pa.string())
    return clips.filter(
        pc.or_(pc.is_in(clips["shard"], unreadable_shards), pc.is_in(clips["id"], marked_ids))
    )


def find_corrupt_clips(store: Store) -> list[Corruption]:
    """Read every frame of every live clip of `store`, and compare it with its checksum."""

    def verify_shard(shard_name: str) -> tuple[int, list[Corruption]]:
        addresses = list_addresses(select_rows(store.clips(), "shard", pa.array([shard_name])))
        return len(addresses), _verify_clips(store.files, shard_name, addresses)

    corruption_records: list[Corruption] = []
    pool = ThreadPoolExecutor(VERIFICATION_THREAD_COUNT)
    try:
        with show_progress("Verifying", len(store.clips())) as progress_callback:
            for clip_count, shard_corruption in pool.map(verify_shard, store.shards()):
                corruption_records += shard_corruption
                progress_callback(clip_count)
    finally:
        pool.shutdown(cancel_futures=True)
    return corruption_records


def _verify_clips(
    files: StoreFiles, shard_name: str, addresses: list[ClipAddress]
) -> list[Corruption]:
    file_name = get_shard_file(shard_name)
    try:
        shard_reader = ShardReader(files, shard_name)
    except StoreError as error:
        return [Corruption(file_name, address.id, describe_cause(error)) for address in addresses]
    corruption_records = []
    for address in addresses:
        try:
            shard_reader.read_all_frames(address)
        except StoreError as error:
            corruption_records.append(Corruption(file_name, address.id, describe_cause(error)))
    return corruption_records


def describe_cause(error: StoreError) -> str:
    """Return the cause of the read failure `error`, without the error hint in its message."""
    if isinstance(error.__cause__, FileNotFoundError):
        return "the file is missing"
    return str(error.__cause__ or error)


def find_corrupt_tables(store: Store) -> list[Corruption]:
    """Verify the checksums, schemas, sample digests and fingerprint of the catalog of `store`."""
    manifest = store.manifest
    schemas_by_file = {manifest.clips_file: CLIP_SCHEMA}
    for source in manifest.sources:
        schemas_by_file |= {
            source.members_file: MEMBER_SCHEMA,
            source.samples_file: STORED_SAMPLE_SCHEMA,
        }
    digests_by_file = {source.samples_file: source.samples_digest for source in manifest.sources}
    corruption_records = []
    for file_name, schema in schemas_by_file.items():
        try:
            table = store.read_table(file_name)
            with store.files.translate_read_errors(file_name):
                table.validate(full=True)
                if list(table.select(schema.names).schema) != list(schema):
                    raise ValueError("unexpected columns")
                if (
                    file_name in digests_by_file
                    and _compute_samples_digest(table) != digests_by_file[file_name]
                ):
                    raise ValueError("digest mismatch")
        except StoreError as error:
            corruption_records.append(Corruption(file_name, None, describe_cause(error)))
    if corruption_records:
        return corruption_records
    sources = [(source, store.read_table(source.members_file)) for source in manifest.sources]
    fingerprint = merge.compute_fingerprint(
        store.read_table, store.settings, store.clips(), sources
    )
    if fingerprint != store.fingerprint:
        return [Corruption(manifest.clips_file, None, "the catalog does not match its fingerprint")]
    return []


def build_catalog_error_hint(store: Store, corruption_records: list[Corruption]) -> str:
    """Return the error hint for `corruption_records` of catalog tables with no intact backup."""
    corrupt_files = {record.file for record in corruption_records}
    sources = [
        source
        for source in store.manifest.sources
        if corrupt_files & {source.samples_file, source.members_file}
    ]
    error_hint = (
        "The catalog has no intact backup. Restore the corrupt files from a copy of the store"
    )
    if corrupt_files <= {source.samples_file for source in sources}:
        options = " ".join(f"--replace {shlex.quote(source.name)}" for source in sources)
        return (
            f"{error_hint}, or ingest the labels again with {options}. "
            "That discards the stored labels "
            "and keeps the clips, even if their videos are gone."
        )
    if store.manifest.clips_file in corrupt_files:
        return f"{error_hint}, or ingest the sources into a new store."
    options = " ".join(f"--source {shlex.quote(source.name)}" for source in sources)
    return (
        f"{error_hint}. If you still have the videos, you can instead run `vidray remove "
        f"{shlex.quote(str(store.files))} {options}`, which removes their clips, and ingest again."
    )


def _compute_samples_digest(samples: pa.Table) -> str:
    return RowDigest().add_rows(samples.select(SAMPLE_SCHEMA.names)).to_hex()


def restore_catalog(files: StoreFiles) -> list[Corruption]:
    """Restore the manifest and tables of `files` from intact backups; list the restored files."""
    if not files.has_file(MANIFEST_BACKUP_FILE):
        return []
    with acquire_write_lock(files):
        repaired_corruption = _restore_manifest(files)
        manifest = read_store_manifest(files)
        for file_name, checksum in manifest.checksums.items() if manifest else ():
            for target_file, source_file in permutations([file_name, file_name + BACKUP_SUFFIX]):
                try:
                    files.read_buffer(target_file, checksum)
                except StoreError as error:
                    if (content := _read_intact_buffer(files, source_file, checksum)) is not None:
                        files.write_buffer(target_file, content)
                        repaired_corruption.append(
                            Corruption(target_file, None, describe_cause(error))
                        )
    return repaired_corruption


def _read_intact_buffer(files: StoreFiles, file_name: str, checksum: str) -> pa.Buffer | None:
    with suppress(StoreError):
        return files.read_buffer(file_name, checksum)
    return None


def _restore_manifest(files: StoreFiles) -> list[Corruption]:
    try:
        if read_store_manifest(files) is not None:
            return []
        reason = "the file is missing"
    except NewerFormatError:
        raise
    except StoreError as error:
        reason = describe_cause(error)
    manifest = read_store_manifest(files, MANIFEST_BACKUP_FILE)
    # A backup from an interrupted commit references tables that the next writer has deleted.
    if manifest is None or not all(map(files.has_file, manifest.list_catalog_files())):
        return []
    files.write_buffer(MANIFEST_FILE, files.read_buffer(MANIFEST_BACKUP_FILE))
    return [Corruption(MANIFEST_FILE, None, reason)]
