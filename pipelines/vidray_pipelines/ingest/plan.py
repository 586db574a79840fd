"""Determining which of a source's clips need decoding, and partitioning them into tasks.

Rows stream through a temporary file. Only each clip's name, hashes and size stay in memory.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from vidray.datasets.columns import SOURCE_SCHEMA
from vidray.runtime.progress import show_progress
from vidray.storage.atomic_writes import create_write_error
from vidray.storage.locations import get_scheme, redact_credentials
from vidray.store.tables import (
    KEY_TYPE,
    MEMBER_SCHEMA,
    STORED_SAMPLE_SCHEMA,
    compute_key,
    compute_pending_mask,
    look_up_values,
    replace_column,
    select_non_null_rows,
)
from vidray_pipelines.ingest.origins import FileState, is_web_url, read_file_state

LOCATION_COLUMNS = ["clip", "uri", "start", "end", "offset", "size", "problem"]
SPOOL_SCHEMA = pa.schema([*map(SOURCE_SCHEMA.field, LOCATION_COLUMNS), ("place", KEY_TYPE)])
TASK_SCHEMA = pa.schema([*SPOOL_SCHEMA, ("stamp", KEY_TYPE), ("existing_content_hash", KEY_TYPE)])
"""`existing_content_hash` is the content hash of the stored clip with the same name, or null."""

BATCH_ROWS = 32_768
STAT_THREAD_COUNT = 32
# `estimate_work_bytes` adds `CLIP_OVERHEAD_BYTES` to each clip's size in bytes.
CLIP_OVERHEAD_BYTES = 128 * 2**10
MIN_TASK_BYTES = 4 * 2**20
MAX_TASK_BYTES = 512 * 2**20


@contextmanager
def open_ingest_plan() -> Iterator["IngestPlan"]:
    """Yield an empty plan, whose spool file is deleted after the block."""
    with tempfile.TemporaryDirectory(prefix="vidray-ingest-") as directory:
        yield IngestPlan(f"{directory}/rows.arrow")


class IngestPlan:
    """Call `spool_samples`, `collect_file_metadata`, `match_known_clips`, then `build_tasks`."""

    def __init__(self, spool_path: str) -> None:
        self._spool_path = spool_path
        self._location_hashes: list[NDArray[np.uint64]] = [np.empty(0, np.uint64)]
        self.members = MEMBER_SCHEMA.empty_table()
        self.has_urls = False
        self.example_local_paths: list[str] = []

    def spool_samples(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
        """Write the clip locations in `batches` to the spool file, and yield the labelled rows."""
        with (
            pa.ipc.new_stream(self._spool_path, SPOOL_SCHEMA) as spool_writer,
            show_progress("Reading the source", None) as progress_callback,
        ):
            for batch in batches:
                for rows in map(pa.table, pa.table(batch).to_batches(BATCH_ROWS)):
                    rows = replace_column(rows, "clip", rows["clip"].fill_null(""))
                    columns = (rows[column_name].to_pylist() for column_name in LOCATION_COLUMNS)
                    location_hashes = np.fromiter(map(compute_key, *columns), np.uint64, len(rows))
                    self._location_hashes.append(location_hashes)
                    rows = rows.append_column("place", pa.array(location_hashes))
                    try:
                        spool_writer.write_table(rows.select(SPOOL_SCHEMA.names).cast(SPOOL_SCHEMA))
                    except OSError as error:
                        raise create_write_error(self._spool_path, error) from error
                    samples = select_non_null_rows(rows, "id")
                    yield samples.select(STORED_SAMPLE_SCHEMA.names).cast(STORED_SAMPLE_SCHEMA)
                    progress_callback(len(rows))

    def collect_file_metadata(self) -> None:
        """Fill `members`, reading the size and modification time of each distinct clip once."""
        _, first_indices = np.unique(np.concatenate(self._location_hashes), return_index=True)
        self._spool_indices = np.sort(first_indices)
        self._location_hashes.clear()
        member_tables, size_arrays = [MEMBER_SCHEMA.empty_table()], [np.empty(0, np.int64)]
        with show_progress("Reading file metadata", len(first_indices)) as progress_callback:
            for clips in self._read_spool_rows(self._spool_indices):
                file_states = self._read_file_states(clips)
                file_state_hashes = [
                    compute_key(location_hash, file_state.size, file_state.modified_ns)
                    for location_hash, file_state in zip(
                        clips["place"].to_pylist(), file_states, strict=True
                    )
                ]
                reasons = [file_state.reason for file_state in file_states]
                columns = [
                    clips["clip"],
                    clips["place"],
                    file_state_hashes,
                    [None] * len(clips),
                    reasons,
                ]
                member_tables.append(pa.table(columns, schema=MEMBER_SCHEMA))
                file_sizes = pa.array([file_state.size for file_state in file_states], pa.int64())
                size_arrays.append(pc.coalesce(clips["size"], file_sizes).to_numpy())
                progress_callback(len(clips))
        self.members = pa.concat_tables(member_tables)
        self._clip_sizes = np.concatenate(size_arrays)

    def _read_file_states(self, clips: pa.RecordBatch) -> list[FileState]:
        rows = list(zip(clips["uri"].to_pylist(), clips["problem"].to_pylist(), strict=True))
        valid_uris = {uri for uri, reason in rows if uri and not reason}
        urls = set(filter(is_web_url, valid_uris))
        self.has_urls |= bool(urls)
        object_uris = list(filter(get_scheme, valid_uris - urls))
        file_states = dict.fromkeys(urls, FileState())
        with ThreadPoolExecutor(STAT_THREAD_COUNT) as pool:
            file_states |= zip(object_uris, pool.map(read_file_state, object_uris), strict=True)
        local_paths = valid_uris - file_states.keys()
        file_states |= {path: read_file_state(path) for path in local_paths}
        existing_paths = filter(os.path.isfile, local_paths)
        self.example_local_paths += islice(existing_paths, 3 - len(self.example_local_paths))
        return [
            file_states[uri]
            if uri and not reason
            else FileState(reason=redact_credentials(reason or "no file named"))
            for uri, reason in rows
        ]

    def match_known_clips(self, known_clips: pa.Table, reject_salt: int | None) -> None:
        """Copy `content` and `reason` of `known_clips` to pending `members` with an equal `stamp`.

        If `reject_salt` is None, rejections are not copied, so those clips are retried.
        """
        if len(known_clips) == 0:
            return
        content_hashes = look_up_values(self._get_pending_hashes(), known_clips, "stamp", "content")
        self._fill_nulls("content", content_hashes)
        if reject_salt is not None:
            salt = pa.scalar(reject_salt, KEY_TYPE)
            salted_hashes = pc.bit_wise_xor(self._get_pending_hashes(), salt)
            reasons = look_up_values(salted_hashes, known_clips, "stamp", "reason")
            state_hashes = pc.if_else(pc.is_valid(reasons), salted_hashes, self.members["stamp"])
            self.members = replace_column(self.members, "stamp", state_hashes)
            self._fill_nulls("reason", reasons)

    def _fill_nulls(self, column: str, values: pa.ChunkedArray) -> None:
        filled_values = pc.coalesce(self.members[column], values)
        self.members = replace_column(self.members, column, filled_values)

    def _get_pending_hashes(self) -> pa.ChunkedArray:
        return pc.if_else(compute_pending_mask(self.members), self.members["stamp"], None)

    def find_pending_indices(self) -> NDArray[np.intp]:
        """Return the indices in `members` of the clips that a worker must process."""
        return np.flatnonzero(compute_pending_mask(self.members).to_numpy())

    def estimate_work_bytes(self) -> NDArray[np.int64]:
        """Return each pending clip's estimated cost: its size plus `CLIP_OVERHEAD_BYTES`."""
        return self._clip_sizes[self.find_pending_indices()] + CLIP_OVERHEAD_BYTES

    def build_tasks(self, stored_members: pa.Table, worker_count: int) -> Iterator[pa.RecordBatch]:
        """Yield the pending clips as one `TASK_SCHEMA` batch per task, sized for `worker_count`."""
        pending_indices = self.find_pending_indices()
        existing_hashes = look_up_values(self.members["clip"], stored_members, "clip", "content")
        hash_columns = (
            self.members["stamp"].take(pending_indices),
            existing_hashes.take(pending_indices),
        )
        row_buffer, row_offset = SPOOL_SCHEMA.empty_table(), 0
        batches = self._read_spool_rows(self._spool_indices[pending_indices])
        for clip_count in compute_task_lengths(self.estimate_work_bytes(), worker_count):
            while len(row_buffer) < clip_count:
                row_buffer = pa.concat_tables([row_buffer, pa.table(next(batches))])
            task_hashes = [column.slice(row_offset, clip_count) for column in hash_columns]
            task_table = pa.table(
                [*row_buffer.slice(0, clip_count).columns, *task_hashes], schema=TASK_SCHEMA
            )
            yield task_table.combine_chunks().to_batches()[0]
            row_buffer, row_offset = row_buffer.slice(clip_count), row_offset + clip_count

    def _read_spool_rows(self, sorted_indices: NDArray[np.intp]) -> Iterator[pa.RecordBatch]:
        row_offset = 0
        with pa.OSFile(self._spool_path) as file:
            for batch in pa.ipc.open_stream(file):
                start_index, end_index = sorted_indices.searchsorted(
                    [row_offset, row_offset + len(batch)]
                )
                if end_index > start_index:
                    yield batch.take(sorted_indices[start_index:end_index] - row_offset)
                row_offset += len(batch)


def compute_task_lengths(work_bytes: NDArray[np.int64], worker_count: int) -> Iterator[int]:
    """Yield each task's clip count, given the cost of each clip in `work_bytes`.

    Later tasks are smaller, so that the `worker_count` workers finish together.
    """
    cumulative_bytes = np.cumsum(work_bytes)
    # Each task writes one shard. `max_clip_count` targets 2,000 shards, and its bounds of 64 and
    # 1,024 clips limit both the number of small files and the work that a crash discards.
    max_clip_count = int(np.clip(len(work_bytes) // 2000, 64, 1024))
    start_index, assigned_bytes = 0, 0
    while start_index < len(work_bytes):
        task_bytes = (cumulative_bytes[-1] - assigned_bytes) // (2 * worker_count)
        min_bytes = min(MIN_TASK_BYTES, cumulative_bytes[-1] // (2 * worker_count))
        end_bytes = assigned_bytes + np.clip(task_bytes, min_bytes, MAX_TASK_BYTES)
        end_index = np.searchsorted(cumulative_bytes, end_bytes, side="right")
        clip_count = int(np.clip(end_index - start_index, 1, max_clip_count))
        yield clip_count
        start_index += clip_count
        assigned_bytes = cumulative_bytes[start_index - 1]
