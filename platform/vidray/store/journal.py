"""The journal of finished but uncommitted shards, from which an interrupted ingest resumes.

A worker writes a shard's journal entry before it publishes the shard, so every shard has one.
"""

import posixpath
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from vidray.storage.atomic_writes import generate_unique_name
from vidray.store.files import StoreFiles
from vidray.store.shards import SHARD_DIRECTORY, ShardWriter, get_shard_file
from vidray.store.tables import OUTCOME_SCHEMA

if TYPE_CHECKING:
    from vidray.frames.decode import DecodedClip

JOURNAL_DIRECTORY = "journal"
MAX_SHARD_BYTES = 256 * 2**20


@dataclass
class ClipOutcome:
    """A clip's result: a `decoded_clip`, a stored clip's `content_hash`, or a reject `reason`."""

    clip_name: str
    file_state_hash: int
    content_hash: int | None = None
    decoded_clip: "DecodedClip | None" = None
    reason: str | None = None


@dataclass(frozen=True)
class Journal:
    """The journal entries in `directory`: one table of `OUTCOME_SCHEMA` per shard."""

    files: StoreFiles
    directory: str

    def record_outcomes(self, outcomes: Iterable[ClipOutcome]) -> int:
        """Stream `outcomes` into shards and journal entries, and return the rejected clip count."""
        outcome_iterator = iter(outcomes)
        entry_rows: list[dict[str, Any]] = []
        for first_outcome in outcome_iterator:
            entry_rows += self._write_shard(chain([first_outcome], outcome_iterator))
        return sum(row["reason"] is not None for row in entry_rows)

    def _write_shard(self, outcomes: Iterator[ClipOutcome]) -> list[dict[str, Any]]:
        shard_name, entry_rows = generate_unique_name(), []
        with self.files.open_output_stream(get_shard_file(shard_name)) as stream:
            shard_writer = ShardWriter(shard_name, stream)
            for outcome in outcomes:
                content_hash, reason = outcome.content_hash, outcome.reason
                row = {"stamp": outcome.file_state_hash, "content": content_hash, "reason": reason}
                if outcome.decoded_clip is not None and content_hash is not None:
                    row |= shard_writer.add_clip(
                        outcome.clip_name, content_hash, outcome.decoded_clip
                    )
                    # Free the frames before the next clip is decoded, to bound peak memory.
                    outcome.decoded_clip = None
                entry_rows.append(row)
                if stream.tell() >= MAX_SHARD_BYTES:
                    break
            shard_writer.close()
            journal_entry = pa.Table.from_pylist(entry_rows, OUTCOME_SCHEMA)
            self.files.write_table(f"{self.directory}/{shard_name}.arrow", journal_entry)
        return entry_rows

    def read_outcomes(self) -> pa.Table:
        """Return the rows of every journal entry whose shard was published."""
        shard_files = self.files.list_files(SHARD_DIRECTORY)
        entry_files = sorted(self.files.list_files(self.directory))
        published_entries = [
            entry_file
            for entry_file in entry_files
            if get_journaled_shard_file(entry_file) in shard_files
        ]
        with ThreadPoolExecutor(self.files.read_thread_count) as pool:
            entry_tables = list(pool.map(self.files.read_unmapped_table, published_entries))
        return pa.concat_tables([OUTCOME_SCHEMA.empty_table(), *entry_tables])


def get_journaled_shard_file(entry_file: str) -> str:
    """Return the name of the shard file that `entry_file` describes."""
    return f"{SHARD_DIRECTORY}/{posixpath.basename(entry_file)}"
