"""Sidecar tables: data about the clips of a shard, stored apart from its immutable frames.

A sidecar table is `ROOT/NAME/SHARD.arrow`, and has a `clip` column with the store's clip ids.
This module moves and deletes rows independently of the other columns.
"""

import posixpath
from collections import defaultdict
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from vidray.errors import StoreError
from vidray.store.files import StoreFiles
from vidray.store.reader import Store
from vidray.store.shards import ShardReader
from vidray.store.tables import exclude_rows, look_up_values, select_rows

VECTOR_ROOT = "vectors"
"""The root directory of derived sidecar tables, which are recomputed if unreadable."""
SIDECAR_ROOT = "sidecars"
"""The root directory of non-derived sidecar tables, for which a read failure is an error."""


def list_sidecar_directories(files: StoreFiles, root_directory: str) -> list[str]:
    file_infos = files.list_files(root_directory, recursive=False)
    return sorted(
        entry_path for entry_path, file_info in file_infos.items() if not file_info.is_file
    )


def read_sidecar_table(files: StoreFiles, file_name: str) -> pa.Table:
    """Read and validate the sidecar table `file_name`, without mmap since it may be replaced."""
    table = files.read_unmapped_table(file_name)
    with files.translate_read_errors(file_name):
        table.validate(full=True)
        if table.schema.field("clip").type != pa.string():
            raise ValueError("the clip column is not of type string")
    return table


def copy_sidecar_rows(files: StoreFiles, old_clips: pa.Table, new_clips: pa.Table) -> None:
    """Write the sidecar tables of the new shards of `new_clips`, from those of `old_clips`.

    A new shard gets a table only if each of its clips is in `old_clips`, in a shard with a table.
    """
    old_shards = look_up_values(new_clips["id"], old_clips, "id", "shard").to_pylist()
    clips_by_new_shard: dict[str, dict[str | None, list[str]]] = defaultdict(dict)
    new_rows = new_clips.select(["id", "shard"]).to_pylist()
    for row, old_shard in zip(new_rows, old_shards, strict=True):
        clips_by_new_shard[row["shard"]].setdefault(old_shard, []).append(row["id"])
    for root_directory in (VECTOR_ROOT, SIDECAR_ROOT):
        for directory in list_sidecar_directories(files, root_directory):
            for shard, clips_by_old_shard in clips_by_new_shard.items():
                table = _gather_sidecar_rows(
                    files, directory, clips_by_old_shard, root_directory == VECTOR_ROOT
                )
                if table is not None:
                    files.write_table(f"{directory}/{shard}.arrow", table)


def _gather_sidecar_rows(
    files: StoreFiles, directory: str, clips_by_shard: dict[str | None, list[str]], is_derived: bool
) -> pa.Table | None:
    sidecar_tables = []
    for shard_name, clip_ids in clips_by_shard.items():
        file_name = f"{directory}/{shard_name}.arrow"
        if shard_name is None or not files.has_file(file_name):
            return None
        try:
            sidecar_tables.append(
                select_rows(read_sidecar_table(files, file_name), "clip", pa.array(clip_ids))
            )
        except StoreError:
            if is_derived:
                return None
            raise
    return pa.concat_tables(sidecar_tables, promote_options="default")


def copy_repaired_sidecars(store: Store, new_clips: pa.Table, corrupt_clips: pa.Table) -> None:
    """Copy the sidecar rows of the `corrupt_clips` that were decoded again with equal checksums."""
    if len(corrupt_clips) == 0:
        return
    checksums = look_up_values(corrupt_clips["id"], new_clips, "id", "checksum")
    repaired_clips = corrupt_clips.filter(pc.equal(corrupt_clips["checksum"], checksums))
    for shard_name in pc.unique(repaired_clips["shard"]).to_pylist():
        with suppress(StoreError):
            # Reads of format 1 are not verified, so its vectors may be those of corrupt frames.
            if not ShardReader(store.files, shard_name).has_checksums:
                repaired_clips = exclude_rows(repaired_clips, "shard", pa.array([shard_name]))
    moved_clips = exclude_rows(new_clips, "shard", pc.unique(store.clips()["shard"]))
    new_shards = select_rows(moved_clips, "id", repaired_clips["id"])["shard"]
    copy_sidecar_rows(store.files, repaired_clips, select_rows(moved_clips, "shard", new_shards))


def delete_orphaned_sidecars(store: Store) -> None:
    """Delete the complete and partial sidecar tables of the shards of `store` with no live clip."""
    live_shards = set(store.shards())
    for root_directory in (VECTOR_ROOT, SIDECAR_ROOT):
        for file_name in store.files.list_files(root_directory):
            shard_name, separator, _ = posixpath.basename(file_name).partition(".arrow")
            if separator and shard_name not in live_shards:
                store.files.delete_file(file_name)
