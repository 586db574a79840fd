"""The catalog's table schemas, the hash keys that link them, and table operations.

Keys are 64-bit hashes, so that millions of clips are joined in little memory. The key columns are:
- `place`, the location hash, computed from the clip's name in its source and its file's location.
- `stamp`, the file state hash, computed from `place` and the file's size and modification time.
- `content`, the content hash, computed from the clip's name and its file's bytes.
"""

import hashlib
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from vidray.datasets.columns import SAMPLE_SCHEMA

KEY_TYPE = pa.uint64()

CLIP_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("duration", pa.float64()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("is_image", pa.bool_()),
        # The frame count of each view.
        ("count_frames", pa.int32()),
        ("fps_frames", pa.int32()),
        ("shard", pa.string()),
        # The index of the clip's record batch in the shard, and the offset of its first JPEG byte.
        ("batch", pa.int32()),
        ("offset", pa.int64()),
        ("content", KEY_TYPE),
        # The hash of the stored frames, their timestamps and the views.
        ("checksum", KEY_TYPE),
    ]
)
"""The live clips, sorted by id."""

MEMBER_SCHEMA = pa.schema(
    [
        ("clip", pa.string()),
        ("place", KEY_TYPE),
        ("stamp", KEY_TYPE),
        ("content", KEY_TYPE),
        ("reason", pa.string()),
    ]
)
"""One row per clip of a source: `content` if it was written, otherwise the rejection `reason`."""

OUTCOME_SCHEMA = pa.schema([*CLIP_SCHEMA, ("stamp", KEY_TYPE), ("reason", pa.string())])
"""A worker's result for a clip. `shard` is null if it was rejected or is already stored."""

STORED_SAMPLE_SCHEMA = pa.schema([*SAMPLE_SCHEMA, ("place", KEY_TYPE)])


def compute_key(*key_parts: object) -> int:
    """Return a 64-bit hash of the `ascii` representation of `key_parts`."""
    return int.from_bytes(hashlib.blake2b(ascii(key_parts).encode(), digest_size=8).digest())


def look_up_values(
    keys: pa.ChunkedArray, table: pa.Table, key_column: str, column: str
) -> pa.ChunkedArray:
    """Return `column` of the first row of `table` whose `key_column` equals each of `keys`.

    The result is null for a key that no row has.
    """
    return table[column].take(pc.index_in(keys, table[key_column], skip_nulls=True))


def resolve_clip_ids(samples: pa.Table, members: pa.Table, clips: pa.Table) -> pa.ChunkedArray:
    """Return the id in `clips` for each row of `samples`, or null where the clip was rejected."""
    content_hashes = look_up_values(samples["place"], members, "place", "content")
    return look_up_values(content_hashes, clips, "content", "id")


def compute_pending_mask(members: pa.Table) -> pa.ChunkedArray:
    """Return whether each row of `members` is neither written nor rejected."""
    return pc.and_(pc.is_null(members["content"]), pc.is_null(members["reason"]))


def add_id_prefix(prefix: str, ids: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(prefix, ids, "") if prefix else ids


def replace_column(table: pa.Table, column_name: str, values: pa.ChunkedArray) -> pa.Table:
    return table.set_column(table.schema.get_field_index(column_name), column_name, values)


def update_rows(
    table: pa.Table, updates: pa.Table, key_column: str, columns: Sequence[str]
) -> pa.Table:
    """Return `table` with `columns` from the first row of `updates` with an equal `key_column`."""
    if len(updates) == 0:
        return table
    update_indices = pc.index_in(table[key_column], updates[key_column], skip_nulls=True)
    for column in columns:
        new_values = pc.if_else(
            pc.is_valid(update_indices), updates[column].take(update_indices), table[column]
        )
        table = replace_column(table, column, new_values)
    return table


def select_rows(table: pa.Table, column: str, values: pa.ChunkedArray | pa.Array) -> pa.Table:
    """Return the rows of `table` whose `column` is among `values`. Null matches nothing."""
    return table.filter(pc.is_in(table[column], values, skip_nulls=True))


def select_non_null_rows(table: pa.Table, column: str) -> pa.Table:
    """Return the rows whose `column` is not null; without nulls, `table` is not copied."""
    return table.filter(pc.is_valid(table[column])) if table[column].null_count else table


def exclude_rows(table: pa.Table, column: str, values: pa.ChunkedArray | pa.Array) -> pa.Table:
    """Return the rows of `table` whose `column` is not among `values`. Null matches nothing."""
    is_excluded = pc.is_in(table[column], values, skip_nulls=True)
    return table.filter(pc.invert(is_excluded)) if pc.any(is_excluded).as_py() else table


class RowDigest:
    """An incremental hash of table rows that is independent of batch boundaries."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add_rows(self, rows: pa.Table) -> "RowDigest":
        for batch in rows.to_batches(max_chunksize=65_536):
            serialized_rows = serialize_rows(batch)
            serialized_batch = pc.binary_join(
                pa.ListArray.from_arrays([0, len(serialized_rows)], serialized_rows), ""
            )[0]
            self._hash.update(serialized_batch.as_buffer())
        return self

    def to_hex(self) -> str:
        return self._hash.hexdigest()[:32]


def serialize_rows(rows: pa.RecordBatch | pa.Table) -> pa.Array:
    """Return each of `rows` as one string, with ASCII separator characters between the fields."""
    string_columns = [
        pc.binary_join(column, "\x1d") if pa.types.is_list(column.type) else column.cast("string")
        for column in rows.columns
    ]
    return pc.binary_join_element_wise(*string_columns, "\x1e", "\x1f", null_handling="replace")
