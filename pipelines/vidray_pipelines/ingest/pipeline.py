"""The steps of an ingest: read the source, decode the clips that are not stored, and commit."""

import dataclasses
import logging
import os

import pyarrow as pa
import pyarrow.compute as pc

from vidray.datasets import Source, open_source
from vidray.datasets.files import is_directory
from vidray.datasets.splits import parse_split_option
from vidray.datasets.tables import TABLE_SUFFIXES, get_table_format
from vidray.errors import DatasetError, VidrayError
from vidray.frames.limits import DECODE_TIMEOUT_SECONDS
from vidray.runtime.limits import validate_frame_settings
from vidray.schema import FrameSettings
from vidray.storage.locations import (
    redact_credentials,
    resolve_location,
    strip_connection_options,
)
from vidray.store.files import StoreFiles
from vidray.store.manifest import SourceEntry, read_store_manifest
from vidray.store.merge import select_unmoved_clips
from vidray.store.removal import NameArguments, normalize_names
from vidray.store.staging import commit_source, keep_other_splits, stage_source
from vidray.store.tables import exclude_rows, select_rows
from vidray.store.verification import find_unreadable_clips
from vidray.store.writer import StoreWriter, open_writer, read_frame_settings
from vidray_pipelines.cluster.paths import require_shared_directory
from vidray_pipelines.ingest.decoding import DecodingOptions, decode_pending_clips
from vidray_pipelines.ingest.options import DownloadPolicy
from vidray_pipelines.ingest.plan import open_ingest_plan
from vidray_pipelines.ingest.replacement import (
    ReplacementPolicy,
    SourceConflictError,
    find_inherited_split,
    require_label_columns,
)
from vidray_pipelines.ingest.report import IngestReport, build_report, list_rejects
from vidray_pipelines.ingest.retention import ClipRetention

logger = logging.getLogger(__name__)


def ingest(
    source: str | os.PathLike[str],
    store: str | os.PathLike[str],
    *,
    dataset: str | None = None,
    annotations: str | os.PathLike[str] | None = None,
    split: str | None = None,
    replace: NameArguments | None = (),
    add: bool = False,
    prune: bool = False,
    settings: FrameSettings | None = None,
    decoder: str = "pyav",
    timeout_seconds: float = DECODE_TIMEOUT_SECONDS,
    downloads: DownloadPolicy | None = None,
    retry_rejects: bool = False,
) -> IngestReport:
    """Decode `source` (a directory, manifest or benchmark) into `store`, skipping stored clips.

    A source whose labels conflict with stored ones raises `DatasetError`, unless `replace` names
    the stored sources or `add` keeps both. Only `prune` removes clips that it no longer lists.

    `settings` default to the store's own. A decoder that makes no progress for `timeout_seconds` is
    stopped. Rejects are retried if their files or the options change, or with `retry_rejects`.
    """
    decoding_options = DecodingOptions(decoder, timeout_seconds, downloads or DownloadPolicy())
    if settings is not None and settings != read_frame_settings(store):
        validate_frame_settings(settings)
    location = resolve_location(os.fspath(source))
    annotations = os.fspath(annotations or "") or None
    stored_split = None if dataset else _read_stored_split(store, location)
    opened_source = open_source(
        location, dataset=dataset, annotations=annotations, split=split, stored_split=stored_split
    )
    raw_options = {
        "dataset": dataset,
        "annotations": annotations and redact_credentials(resolve_location(annotations)),
        "split": parse_split_option(split) if split else stored_split,
    }
    source_options = {option_name: value for option_name, value in raw_options.items() if value}
    require_shared_directory(store, "The store")
    replace_queries = normalize_names(replace)
    with open_writer(store, settings, replaced_sources=replace_queries) as writer:
        replacement_policy = ReplacementPolicy(writer, opened_source.name, replace_queries, add)
        ingest_run = _IngestRun(
            opened_source, location, source_options, writer, decoding_options, replacement_policy
        )
        try:
            entry, members, processed_count = ingest_run.prepare_entry(retry_rejects)
            return ingest_run.commit_entry(entry, members, processed_count, prune)
        except SourceConflictError:
            ingest_run.discard_staged_files()
            raise


def _read_stored_split(store: str | os.PathLike[str], location: str) -> str | None:
    """Return the `split` with which the source at `location` was last ingested, if any."""
    manifest = read_store_manifest(StoreFiles.from_location(store))
    entry = manifest.find_source(strip_connection_options(location)) if manifest else None
    return entry.options.get("split") if entry else None


@dataclasses.dataclass
class _IngestRun:
    source: Source
    location: str
    options: dict[str, str]
    writer: StoreWriter
    decoding_options: DecodingOptions
    replacement: ReplacementPolicy

    def __post_init__(self) -> None:
        self.corrupt_clips = find_unreadable_clips(self.writer.store)
        replaced_names = self.replacement.requested_names
        self.retention = ClipRetention(self.writer, self.source.name, replaced_names)

    def prepare_entry(self, retry_rejects: bool) -> tuple[SourceEntry, pa.Table, int]:
        """Return the staged entry, its members, and the number of clips that workers processed.

        With `retry_rejects`, previously rejected clips are processed again.
        """
        writer, source_name, reject_salt = (
            self.writer,
            self.source.name,
            self.decoding_options.reject_salt,
        )
        with open_ingest_plan() as plan:
            samples = plan.spool_samples(self.source.batches())
            entry = stage_source(writer, source_name, redact_credentials(self.location), samples)
            entry = dataclasses.replace(entry, options=self.options)
            plan.collect_file_metadata()
            if inherited_split := self._check_predecessors(entry, plan.members):
                self.source = open_source(self.location, stored_split=inherited_split)
                self.options |= {"split": inherited_split}
                return self.prepare_entry(retry_rejects)
            plan.members = self.retention.restore_rejects(plan.members, from_any_source=True)
            corrupt_hashes = self.corrupt_clips["content"]
            stored_members = exclude_rows(
                writer.read_all_members(source_name), "content", corrupt_hashes
            )
            outcomes = writer.read_outcomes(source_name)
            for known_clips in (outcomes, stored_members):
                plan.match_known_clips(known_clips, None if retry_rejects else reject_salt)
            pending_count = len(plan.find_pending_indices())
            logger.info("%d of %d clips are pending", pending_count, len(plan.members))
            if pending_count:
                # Check for source conflicts before decoding, which may take hours.
                self.replacement.list_replaced_names(entry, plan.members, outcomes)
                decode_pending_clips(
                    writer, source_name, plan, stored_members, self.decoding_options
                )
                plan.match_known_clips(writer.read_outcomes(source_name), reject_salt)
        if missing_count := len(plan.find_pending_indices()):
            raise VidrayError(
                f"The workers' results for {missing_count} clips are not in {writer.files}. "
                "On a cluster, the store must be on storage that every node shares."
            )
        return entry, plan.members, pending_count

    def commit_entry(
        self, entry: SourceEntry, members: pa.Table, processed_count: int, prune: bool
    ) -> IngestReport:
        writer, retention = self.writer, self.retention
        outcomes = writer.read_outcomes(entry.name)
        samples = writer.read_samples(entry)
        members = retention.reject_truncated_copies(members, outcomes)
        decoding_report = build_report(members, samples, processed_count, str(writer.files))
        members = retention.restore_rejects(members)
        report = build_report(members, samples, processed_count, str(writer.files))
        if self.source.is_dataset:
            entry, members = keep_other_splits(writer, entry, members)
        # A mistyped directory or a failing disk must not replace an intact stored source.
        decoded_count = members["reason"].null_count - (report.clips - decoding_report.clips)
        if decoding_report.mostly_failed and decoded_count < len(retention.predecessor_members):
            message = decoding_report.describe_failure()
            raise DatasetError(f"{message} The store keeps its earlier version of {entry.name}.")
        replaced_names = self.replacement.list_replaced_names(entry, members, outcomes)
        unlisted_members = retention.find_unlisted_members(members, replaced_names)
        unlisted_members = unlisted_members.slice(0, 0 if prune else None)
        members = pa.concat_tables([members, unlisted_members])
        if self._has_embedded_labels():
            entry = retention.keep_embedded_labels(entry, members, unlisted_members)
        entry = dataclasses.replace(entry, replaces=sorted({*entry.replaces, *replaced_names}))

        previous_ids = writer.store.clips()["id"]
        commit_source(writer, entry, members, outcomes, replaced_names, self.corrupt_clips)
        clips = writer.store.clips()
        previously_corrupt_count = len(select_rows(self.corrupt_clips, "content", clips["content"]))
        corrupt_ids = select_unmoved_clips(self.corrupt_clips, clips)["id"].to_pylist()
        return dataclasses.replace(
            report,
            removed=pc.index_in(previous_ids, clips["id"]).null_count,
            replaced=replaced_names,
            absent_files=self.source.absent_files,
            ignored_files=dict(self.source.ignored_files.most_common()),
            kept=list_rejects(retention.restored_rejects),
            unlisted=len(unlisted_members),
            repaired=previously_corrupt_count - len(corrupt_ids),
            corrupt=corrupt_ids,
        )

    def discard_staged_files(self) -> None:
        """Delete this run's files, except decoded frames, from which the next run resumes."""
        journal = self.writer.get_journal(self.source.name)
        outcomes = journal.read_outcomes()
        if outcomes["shard"].null_count == len(outcomes):
            self.writer.files.delete_directory(journal.directory)
        self.writer.delete_unreferenced_files()

    def _check_predecessors(self, entry: SourceEntry, members: pa.Table) -> str | None:
        """Return the split that `entry` inherits. Raise if it omits a stored label column."""
        if self.source.is_dataset:
            return None
        predecessors = self.replacement.list_predecessors(entry, members)
        if not self._has_embedded_labels():
            require_label_columns(self.writer, entry, self.location, predecessors)
        if "split" in self.options:
            return None
        return find_inherited_split(self.writer, entry, self.location, predecessors)

    def _has_embedded_labels(self) -> bool:
        """Return whether labels are in the same archives as their clips, not in a separate file."""
        if self.source.is_dataset:
            return False
        return is_directory(self.location) or get_table_format(self.location) not in TABLE_SUFFIXES
