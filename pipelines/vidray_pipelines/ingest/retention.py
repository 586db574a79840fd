"""Keeping stored clips whose files are missing, corrupt or no longer listed.

The store may hold the only copy of a clip, so an ingest removes clips only with `prune`.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vidray.errors import StoreError
from vidray.store.manifest import SourceEntry
from vidray.store.shards import ClipAddress, ShardReader
from vidray.store.staging import append_stored_samples
from vidray.store.tables import (
    CLIP_SCHEMA,
    MEMBER_SCHEMA,
    exclude_rows,
    look_up_values,
    replace_column,
    select_non_null_rows,
    select_rows,
    update_rows,
)
from vidray.store.writer import StoreWriter

COMPARED_FRAME_COUNT = 8
MEMBER_STATE_COLUMNS = ("stamp", "content", "reason")


class ClipRetention:
    """Compares the members of the source `source_name` with the stored members."""

    def __init__(
        self, writer: StoreWriter, source_name: str, replaced_names: Collection[str]
    ) -> None:
        self._writer = writer
        self._source_name = source_name
        self._stored_members = select_non_null_rows(writer.read_all_members(source_name), "content")
        self.predecessor_members = self._read_written_members(replaced_names)
        """The written members of the stored version of `source_name` and of `replaced_names`."""
        self.restored_rejects = MEMBER_SCHEMA.empty_table()
        """The members that `restore_rejects` has restored, each with its reason for rejection."""

    def restore_rejects(self, members: pa.Table, *, from_any_source: bool = False) -> pa.Table:
        """Return `members` with each reject's `MEMBER_STATE_COLUMNS` restored, if it is stored.

        Use `from_any_source` only for missing files. A file that exists but cannot be decoded
        may be a different video from the one that another source stored from that location.
        """
        rejects = select_non_null_rows(members, "reason")
        if len(rejects) == 0:
            return members
        previous_state = self._find_previous_state(rejects, from_any_source)
        restored_members = select_non_null_rows(previous_state, "content")
        rejects = select_rows(rejects, "place", restored_members["place"])
        self.restored_rejects = pa.concat_tables([self.restored_rejects, rejects])
        return update_rows(members, restored_members, "place", MEMBER_STATE_COLUMNS)

    def reject_truncated_copies(self, members: pa.Table, outcomes: pa.Table) -> pa.Table:
        """Reject each changed file in `members` that decodes to a prefix of its stored frames.

        Formats that declare no length, such as MPEG-TS, decode without error when truncated.
        """
        previous_hashes = self._find_previous_state(members, from_any_source=True)["content"]
        is_changed = pc.not_equal(previous_hashes, members["content"]).fill_null(False)
        if not pc.any(is_changed).as_py():
            return members
        decoded_clips = select_non_null_rows(outcomes, "shard").select(CLIP_SCHEMA.names)
        clips = pa.concat_tables([self._writer.store.clips(), decoded_clips])
        changed_members = members.filter(is_changed)
        old_clips, new_clips = (
            clips.take(pc.index_in(content_hashes, clips["content"])).to_pylist()
            for content_hashes in (previous_hashes.filter(is_changed), changed_members["content"])
        )
        rejects = [
            member | {"content": None, "reason": _describe_truncation(old_clip, new_clip)}
            for member, old_clip, new_clip in zip(
                changed_members.to_pylist(), old_clips, new_clips, strict=True
            )
            if new_clip["duration"] < old_clip["duration"]
            and self._has_same_leading_frames(old_clip, new_clip)
        ]
        rejected_members = pa.Table.from_pylist(rejects, MEMBER_SCHEMA)
        return update_rows(members, rejected_members, "place", MEMBER_STATE_COLUMNS)

    def find_unlisted_members(self, members: pa.Table, replaced_names: Collection[str]) -> pa.Table:
        """Return the stored members whose names are not among `members`."""
        stored_rows = exclude_rows(
            self._read_written_members(replaced_names), "clip", members["clip"]
        )
        return stored_rows.take(pc.index_in(pc.unique(stored_rows["place"]), stored_rows["place"]))

    def keep_embedded_labels(
        self, source: SourceEntry, members: pa.Table, unlisted_members: pa.Table
    ) -> SourceEntry:
        """Add to `source` the stored samples of its restored and unlisted clips.

        In an archive, labels are stored with the video, so a missing archive would drop both.
        """
        if (stored_source := self._writer.manifest.find_source(self._source_name)) is None:
            return source
        samples = self._writer.read_samples(source)
        clip_names = pa.concat_tables([self.restored_rejects, unlisted_members])["clip"]
        retained_samples = select_rows(self._writer.read_samples(stored_source), "clip", clip_names)
        retained_samples = exclude_rows(
            exclude_rows(retained_samples, "clip", samples["clip"]), "id", samples["id"]
        )
        return (
            append_stored_samples(self._writer, source, members, retained_samples)
            if len(retained_samples)
            else source
        )

    def _read_written_members(self, replaced_names: Collection[str]) -> pa.Table:
        member_tables = [
            self._writer.read_members(source_name)
            for source_name in (self._source_name, *replaced_names)
        ]
        return select_non_null_rows(pa.concat_tables(member_tables), "content")

    def _find_previous_state(self, members: pa.Table, from_any_source: bool) -> pa.Table:
        """Return `members` as stored for the same location hash, or else the same `clip` name.

        With `from_any_source`, other sources are the last fallback, if their content hashes agree.
        """
        members = replace_column(members, "content", pa.nulls(len(members), pa.uint64()))
        if from_any_source:
            stored_rows = exclude_rows(
                self._stored_members, "place", self.predecessor_members["place"]
            )
            stored_rows = select_rows(stored_rows, "place", members["place"])
            first_hashes = look_up_values(stored_rows["place"], stored_rows, "place", "content")
            ambiguous_locations = stored_rows["place"].filter(
                pc.not_equal(stored_rows["content"], first_hashes)
            )
            stored_rows = exclude_rows(stored_rows, "place", ambiguous_locations)
            members = update_rows(members, stored_rows, "place", MEMBER_STATE_COLUMNS)
        members = update_rows(members, self.predecessor_members, "clip", MEMBER_STATE_COLUMNS)
        return update_rows(members, self.predecessor_members, "place", MEMBER_STATE_COLUMNS)

    def _has_same_leading_frames(self, old_clip: dict[str, Any], new_clip: dict[str, Any]) -> bool:
        # Skip the last `fps` frame: its interval is truncated, so another frame may be selected.
        last_index = max(0, new_clip["fps_frames"] - 2)
        frame_indices = np.unique(
            np.linspace(0, last_index, COMPARED_FRAME_COUNT, dtype=int)
        ).tolist()
        new_jpegs = self._read_jpegs(new_clip, frame_indices)
        try:
            return self._read_jpegs(old_clip, frame_indices) == new_jpegs
        except StoreError:
            # The frames of `old_clip` are corrupt, so the shorter `new_clip` is preferable.
            return False

    def _read_jpegs(self, clip_row: dict[str, Any], frame_indices: list[int]) -> Sequence[bytes]:
        reader = ShardReader(self._writer.files, clip_row["shard"])
        return reader.read_frames(ClipAddress.from_row(clip_row), "fps", frame_indices).jpegs


def _describe_truncation(old_clip: dict[str, Any], new_clip: dict[str, Any]) -> str:
    return (
        f"file ends early: it has only the first {new_clip['duration']:.1f} s of the stored "
        f"{old_clip['duration']:.1f} s; to store it, first run `vidray remove STORE --clip ID`"
    )
