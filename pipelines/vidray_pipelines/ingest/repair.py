"""`verify`: check every byte of a store that is in use, and decode corrupt clips again."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import pyarrow as pa

from vidray.datasets import Source, open_source
from vidray.datasets.manifest import locate_clips
from vidray.datasets.splits import DEFAULT_SPLIT
from vidray.datasets.tables import TABLE_SUFFIXES, get_table_format
from vidray.errors import DatasetError
from vidray.frames.limits import DECODE_TIMEOUT_SECONDS
from vidray.storage.locations import redact_credentials, strip_connection_options
from vidray.store import Store, merge
from vidray.store.compaction import read_stored_clip
from vidray.store.files import StoreFiles
from vidray.store.journal import ClipOutcome
from vidray.store.manifest import SourceEntry
from vidray.store.shards import ClipAddress, ShardReader
from vidray.store.sidecars import copy_repaired_sidecars
from vidray.store.tables import MEMBER_SCHEMA, exclude_rows, select_rows
from vidray.store.vectors import find_corrupt_vector_files
from vidray.store.verification import (
    Corruption,
    find_corrupt_clips,
    find_corrupt_tables,
    restore_catalog,
)
from vidray.store.writer import StoreWriter, open_existing_writer
from vidray_pipelines.cluster.paths import require_shared_directory
from vidray_pipelines.ingest.decoding import DecodingOptions, decode_pending_clips
from vidray_pipelines.ingest.options import DownloadPolicy
from vidray_pipelines.ingest.plan import open_ingest_plan

logger = logging.getLogger(__name__)

REPAIR_JOURNAL_NAME = "verify --repair"


@dataclass(frozen=True)
class VerificationReport:
    """The result of `verify_store`."""

    store: str
    clips: int
    """The number of clips that were read."""
    corrupt: list[Corruption]
    """The corrupt files and clips that were not repaired."""
    repaired: list[Corruption] = field(default_factory=list)
    """Clips decoded again, catalog files restored, and vector files deleted for reindexing."""


def verify_store(
    store: str | os.PathLike[str],
    *,
    repair: bool = False,
    decoder: str = "pyav",
    timeout_seconds: float = DECODE_TIMEOUT_SECONDS,
    downloads: DownloadPolicy | None = None,
) -> VerificationReport:
    """Compare the catalog, frames and vectors of `store` with their checksums.

    With `repair`, restore catalog files from their backups, decode the corrupt clips again from
    their sources, and delete corrupt vector files. `decoder`, `timeout_seconds` and `downloads`
    have the same meaning as in `ingest`.
    """
    options = DecodingOptions(decoder, timeout_seconds, downloads or DownloadPolicy())
    repaired_corruption = restore_catalog(StoreFiles.from_location(store)) if repair else []
    snapshot = Store.open(store)
    store_name = str(snapshot.files)
    if corruption_records := find_corrupt_tables(snapshot):
        return VerificationReport(store_name, 0, corruption_records, repaired_corruption)
    if not repair:
        corruption_records = find_corrupt_clips(snapshot) + find_corrupt_vector_files(snapshot)
        return VerificationReport(store_name, len(snapshot.clips()), corruption_records)

    require_shared_directory(store, "The store")
    with open_existing_writer(store) as writer:
        for vector_corruption in find_corrupt_vector_files(writer.store):
            writer.files.delete_file(vector_corruption.file)
            repaired_corruption.append(vector_corruption)
        corruption_records = find_corrupt_clips(writer.store)
        if corruption_records or writer.manifest.corrupt_clips:
            _repair_clips(writer, options, [record.clip for record in corruption_records])
        remaining_ids = set(writer.manifest.corrupt_clips)
        repaired_corruption += [
            record for record in corruption_records if record.clip not in remaining_ids
        ]
        corruption_records = [
            record for record in corruption_records if record.clip in remaining_ids
        ]
        return VerificationReport(
            store_name, len(writer.store.clips()), corruption_records, repaired_corruption
        )


def _repair_clips(
    writer: StoreWriter, options: DecodingOptions, clip_ids: list[str | None]
) -> None:
    """Decode `clip_ids` again, and mark as corrupt those whose original file is unavailable."""
    corrupt_clips = select_rows(writer.store.clips(), "id", pa.array(clip_ids, pa.string()))
    sources, journal = writer.read_sources(), writer.get_journal(REPAIR_JOURNAL_NAME)
    journal.record_outcomes(_copy_intact_duplicates(writer, corrupt_clips))
    outcomes = journal.read_outcomes()
    for read_batches, (source, members) in product((_read_source, _locate_clips), sources):
        pending_clips = exclude_rows(corrupt_clips, "content", outcomes["content"])
        clip_names = select_rows(members, "content", pending_clips["content"])["clip"]
        if len(clip_names):
            batches = (
                select_rows(batch, "clip", clip_names) for batch in read_batches(source, clip_names)
            )
            _decode_clips(writer, source.name, batches, options)
            outcomes = journal.read_outcomes()
    clips = merge.replace_corrupt_clips(writer.store.clips(), corrupt_clips, outcomes)
    copy_repaired_sidecars(writer.store, clips, corrupt_clips)
    remaining_ids = merge.select_unmoved_clips(corrupt_clips, clips)["id"].to_pylist()
    writer.publish_catalog(
        sources, clips, committed_journal=journal.directory, corrupt_ids=remaining_ids
    )


def _copy_intact_duplicates(writer: StoreWriter, corrupt_clips: pa.Table) -> Iterator[ClipOutcome]:
    """Yield each of `corrupt_clips` whose frames the store has intact under another id."""
    intact_clips = exclude_rows(writer.store.clips(), "id", corrupt_clips["id"])
    duplicate_clips = select_rows(intact_clips, "checksum", corrupt_clips["checksum"])
    duplicate_rows = {row["checksum"]: row for row in duplicate_clips.to_pylist()}
    for row in select_rows(corrupt_clips, "checksum", duplicate_clips["checksum"]).to_pylist():
        address = ClipAddress.from_row(duplicate_rows[row["checksum"]])
        decoded_clip = read_stored_clip(ShardReader(writer.files, address.shard), address, row)
        yield ClipOutcome(row["id"], 0, row["content"], decoded_clip)


def _read_source(source: SourceEntry, clip_names: pa.ChunkedArray) -> Iterator[pa.RecordBatch]:
    # Format 1 records no `dataset`. It is `source.name` if that name is not the source's location.
    dataset = None if source.name == strip_connection_options(source.location) else source.name
    yield from open_source(
        source.location,
        dataset=source.options.get("dataset", dataset),
        annotations=source.options.get("annotations"),
        # Labels are not read, so `stored_split` is set to prevent an `AmbiguousSplitError`.
        stored_split=source.options.get("split", DEFAULT_SPLIT),
    ).batches()


def _locate_clips(source: SourceEntry, clip_names: pa.ChunkedArray) -> Iterator[pa.RecordBatch]:
    """Locate the files of `clip_names`, for a manifest that is missing or no longer lists them."""
    is_benchmark = source.name != strip_connection_options(source.location)
    if not is_benchmark and get_table_format(source.location) in TABLE_SUFFIXES:
        read_entries = partial(locate_clips, source.location, clip_names.to_pylist())
        yield from Source(source.name, read_entries).batches()


def _decode_clips(
    writer: StoreWriter,
    source_name: str,
    batches: Iterator[pa.RecordBatch],
    options: DecodingOptions,
) -> None:
    """Decode the clips in `batches`, of `source_name`, into the journal `REPAIR_JOURNAL_NAME`."""
    with open_ingest_plan() as plan:
        try:
            deque(plan.spool_samples(batches), maxlen=0)
        except DatasetError as error:
            logger.warning(
                "Cannot read the source %s: %s", source_name, redact_credentials(str(error))
            )
            return
        plan.collect_file_metadata()
        if len(plan.find_pending_indices()):
            stored_members = MEMBER_SCHEMA.empty_table()
            decode_pending_clips(writer, REPAIR_JOURNAL_NAME, plan, stored_members, options)
