"""Computing the clips, sample ids and fingerprint of a new catalog."""

from collections.abc import Callable
from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vidray.schema import FrameSettings
from vidray.store.manifest import SourceEntry
from vidray.store.tables import (
    CLIP_SCHEMA,
    MEMBER_SCHEMA,
    RowDigest,
    compute_key,
    look_up_values,
    replace_column,
    resolve_clip_ids,
    select_non_null_rows,
    select_rows,
    update_rows,
)

TableReader = Callable[[str], pa.Table]
"""Reads a catalog table by its file name."""
SourceMembers = list[tuple[SourceEntry, pa.Table]]
"""Sources in the store's order, each with its table of members."""


def select_live_clips(
    stored_clips: pa.Table, outcomes: pa.Table, sources: SourceMembers
) -> pa.Table:
    """Return one row per content hash that `sources` reference. Stored clips keep their ids."""
    candidate_clips = pa.concat_tables([stored_clips, outcomes.select(CLIP_SCHEMA.names)])
    members = pa.concat_tables([MEMBER_SCHEMA.empty_table(), *(table for _, table in sources)])
    written_hashes = pc.if_else(
        pc.is_valid(candidate_clips["shard"]), candidate_clips["content"], None
    )
    is_live = np.zeros(len(candidate_clips), bool)
    is_live[pc.index_in(members["content"].drop_null(), written_hashes)] = True
    # The sort is stable, so a stored clip precedes a new clip with the same id, and keeps the id.
    sorted_indices = pc.sort_indices(candidate_clips["id"]).to_numpy()
    clips = candidate_clips.take(sorted_indices[is_live[sorted_indices]])
    if len(clips) < 2:
        return clips

    clip_ids = clips["id"]
    is_duplicate = pa.array(np.append(False, pc.equal(clip_ids[1:], clip_ids[:-1])))
    duplicate_rows = clips.filter(is_duplicate).select(["id", "content"]).to_pylist()
    if not duplicate_rows:
        return clips
    new_ids = pa.array([f"{clip['id']}~{clip['content']:016x}" for clip in duplicate_rows])
    unique_ids = pc.replace_with_mask(clip_ids, is_duplicate, new_ids)
    return replace_column(clips, "id", unique_ids).sort_by("id")


def replace_corrupt_clips(clips: pa.Table, corrupt_clips: pa.Table, outcomes: pa.Table) -> pa.Table:
    """Return `clips`, with `corrupt_clips` replaced by their rows in `outcomes`, if any."""
    decoded_clips = select_non_null_rows(outcomes, "shard")
    updated_clips = select_rows(decoded_clips, "content", corrupt_clips["content"])
    updated_columns = [name for name in CLIP_SCHEMA.names if name != "id"]
    return update_rows(clips, updated_clips, "content", updated_columns)


def select_unmoved_clips(old_clips: pa.Table, new_clips: pa.Table) -> pa.Table:
    """Return the rows of `old_clips` that `new_clips` has in the same shard."""
    if len(old_clips) == 0:
        return old_clips
    new_shards = look_up_values(old_clips["id"], new_clips, "id", "shard")
    return old_clips.filter(pc.equal(old_clips["shard"], new_shards))


def compute_fingerprint(
    read_table: TableReader, settings: FrameSettings, clips: pa.Table, sources: SourceMembers
) -> str:
    """Hash `settings`, `clips` and the samples of `sources`, not locations, mtimes or sharding."""
    label_digests = []
    for source, members in sources:
        if samples := read_table(source.samples_file):
            clip_ids = pa.table({"id": resolve_clip_ids(samples, members, clips)})
            ids_digest = RowDigest().add_rows(clip_ids).to_hex()
            label_digests.append((source.id_prefix, source.samples_digest, ids_digest))
    frames_digest = RowDigest().add_rows(clips.select(["id", "duration", "checksum"])).to_hex()
    return f"{compute_key(asdict(settings), frames_digest, label_digests):016x}"
