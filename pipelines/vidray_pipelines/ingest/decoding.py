"""Decoding the pending clips of a plan on an `Executor`: local threads, or Ray tasks."""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import pyarrow as pa

from vidray.errors import DecodeError, VidrayError
from vidray.frames.decode import DECODERS
from vidray.frames.isolated_decoder import IsolatedDecoder
from vidray.runtime.limits import MAX_TIMEOUT_SECONDS, validate_positive_number
from vidray.runtime.progress import show_progress
from vidray.schema import FrameSettings
from vidray.storage.locations import redact_credentials
from vidray.store.journal import ClipOutcome, Journal
from vidray.store.tables import compute_key
from vidray.store.writer import StoreWriter
from vidray_pipelines.cluster import connection
from vidray_pipelines.cluster.executor import BatchWorker
from vidray_pipelines.cluster.executor_selection import count_available_cores, select_cpu_executor
from vidray_pipelines.cluster.paths import require_readable_path
from vidray_pipelines.ingest.hosts import HostLimiter, Limiter, SharedHostLimiter
from vidray_pipelines.ingest.options import DownloadPolicy
from vidray_pipelines.ingest.origins import FetchResult, Origin, create_read_error, fetch_origins
from vidray_pipelines.ingest.plan import TASK_SCHEMA, IngestPlan

logger = logging.getLogger(__name__)

MAX_LOCAL_BYTES = 2**30
"""The `work_size` limit for local decoding. Below it, starting Ray adds at least 10% run time."""


class TaskResult(NamedTuple):
    clip_count: int
    rejected_count: int


@dataclass(frozen=True)
class DecodingOptions:
    """The options that `ingest` and `verify_store` share."""

    decoder: str
    timeout_seconds: float
    downloads: DownloadPolicy

    def __post_init__(self) -> None:
        if self.decoder not in DECODERS:
            raise VidrayError(
                f"Unknown decoder {self.decoder!r}. Choose from {', '.join(DECODERS)}."
            )
        if self.decoder == "decord" and find_spec("decord") is None:
            raise VidrayError("decord is not installed. Run: pip install 'vidray[decord]'")
        validate_positive_number("timeout_seconds", self.timeout_seconds, MAX_TIMEOUT_SECONDS)

    @property
    def reject_salt(self) -> int:
        """XORed into a rejected clip's file state hash, so that changed options cause a retry."""
        return compute_key(
            self.decoder,
            float(self.timeout_seconds),
            self.downloads.allow_private,
            self.downloads.max_bytes,
            float(self.downloads.timeout_seconds),
            self.downloads.retries,
        )


@dataclass
class IngestWorker(BatchWorker[int, TaskResult]):
    """Fetches and decodes the clips of the task at index `batch` of `tasks_file` into shards."""

    journal: Journal
    tasks_file: str
    """A table with one record batch per task. It is in the store, so every node can read it."""
    settings: FrameSettings
    options: DecodingOptions
    limiter: Limiter | None
    """The per-host download limiter, or None if no task has a URL."""
    create_decoder: Callable[[], IsolatedDecoder]

    def __post_init__(self) -> None:
        self._decoder = self.create_decoder()

    def process_batch(self, batch: int, emit_result: Callable[[TaskResult], None]) -> None:
        files, download_policy = self.journal.files, self.options.downloads
        with files.translate_read_errors(self.tasks_file), files.open(self.tasks_file) as file:
            task_rows = pa.ipc.open_file(file).get_batch(batch).to_pylist()
        rows_by_origin = defaultdict(list)
        for row in task_rows:
            rows_by_origin[Origin(row["uri"], row["offset"], row["size"])].append(row)
        limiter = self.limiter or HostLimiter(download_policy)
        fetch_results = fetch_origins(
            list(rows_by_origin), download_policy, limiter, self._decoder.cancel_event
        )
        with closing(fetch_results):
            rejected_count = self.journal.record_outcomes(
                self._process_clip(row, fetch_result)
                for fetch_result in fetch_results
                for row in rows_by_origin[fetch_result.origin]
            )
        emit_result(TaskResult(len(task_rows), rejected_count))

    def cancel_batch(self) -> None:
        self._decoder.cancel_event.set()

    def close(self) -> None:
        self._decoder.close()

    def _process_clip(self, row: dict[str, Any], fetch_result: FetchResult) -> ClipOutcome:
        options, clip_name, file_state_hash = self.options, row["clip"], row["stamp"]
        reason = fetch_result.reason
        if reason is None:
            content_hash = compute_key(clip_name, fetch_result.digest, row["start"], row["end"])
            if content_hash == row["existing_content_hash"]:
                return ClipOutcome(clip_name, file_state_hash, content_hash)
            try:
                decoded_clip = self._decoder.decode_clip(
                    fetch_result.path,
                    self.settings,
                    options.timeout_seconds,
                    start=row["start"],
                    end=row["end"],
                    decoder=options.decoder,
                )
                return ClipOutcome(clip_name, file_state_hash, content_hash, decoded_clip)
            except DecodeError as error:
                reason = str(error).replace(fetch_result.path, fetch_result.origin.uri)
            except FileNotFoundError as error:
                reason = str(create_read_error(fetch_result.origin.uri, error))
        salted_hash = file_state_hash ^ options.reject_salt
        return ClipOutcome(clip_name, salted_hash, reason=redact_credentials(reason))


def decode_pending_clips(
    writer: StoreWriter,
    source_name: str,
    plan: IngestPlan,
    members: pa.Table,
    options: DecodingOptions,
) -> None:
    """Write the pending clips of `plan` to the journal of `source_name`.

    A clip whose name and bytes equal those of one of the stored `members` is not decoded again.
    """
    work_bytes, tasks_file = plan.estimate_work_bytes(), writer.generate_table_name()
    # A node without access to the videos would reject its clips as missing.
    for path in plan.example_local_paths:
        require_readable_path(path, "The video")
    with show_progress("Decoding", len(work_bytes)) as progress_callback:
        task_count = rejected_count = 0
        with writer.files.open_table_writer(tasks_file, TASK_SCHEMA) as task_writer:
            for task_batch in plan.build_tasks(members, count_available_cores()):
                task_writer.write_batch(task_batch)
                task_count += 1

        def report_progress(task_result: TaskResult) -> None:
            nonlocal rejected_count
            rejected_count += task_result.rejected_count
            progress_note = f"{rejected_count} rejected" if rejected_count else ""
            progress_callback(task_result.clip_count, progress_note)

        # Ray cannot accelerate a job that has at most one task per local core.
        work_size = int(work_bytes.sum()) if task_count > connection.count_local_cores() else 0
        executor = select_cpu_executor(work_size, MAX_LOCAL_BYTES)
        logger.info("Running %d decoding tasks on %s", task_count, type(executor).__name__)
        limiter: Limiter | None = None
        if plan.has_urls:
            limiter = (HostLimiter if executor.is_local else SharedHostLimiter)(options.downloads)
        create_decoder = IsolatedDecoder if executor.is_local else get_process_decoder
        journal, settings = writer.get_journal(source_name), writer.manifest.settings
        create_worker = partial(
            IngestWorker, journal, tasks_file, settings, options, limiter, create_decoder
        )
        executor.map_batches(create_worker, range(task_count), report_progress)


@cache
def get_process_decoder() -> IsolatedDecoder:
    """Return the decoder that all tasks of a Ray worker process share. It exits with the worker."""
    return IsolatedDecoder()
