"""Shards: immutable Arrow files of JPEG frames, with one record batch per clip."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from vidray.errors import StoreError
from vidray.schema import JpegFrames, View
from vidray.store.files import StoreFiles
from vidray.store.tables import compute_key

if TYPE_CHECKING:
    from vidray.frames.decode import DecodedClip

SHARD_DIRECTORY = "shards"
VIEWS: tuple[View, ...] = get_args(View)
SHARD_SCHEMA = pa.schema(
    [
        ("clip", pa.string()),
        ("seconds", pa.list_(pa.float64())),
        # Each view lists indices into `jpegs`, so a frame in both `VIEWS` is stored once.
        *((view, pa.list_(pa.int32())) for view in VIEWS),
        ("sizes", pa.list_(pa.int64())),
        # The XXH3 hash of each JPEG, then that of the header columns. Absent in format 1.
        ("checksums", pa.list_(pa.uint64())),
        # `jpegs` is the last column, so its file offset can be computed from the batch's end.
        ("jpegs", pa.list_(pa.large_binary())),
    ]
)
HEADER_COLUMNS = SHARD_SCHEMA.names[:-1]
IPC_ALIGNMENT = 8
# In a bucket, byte ranges separated by at most `MAX_SKIPPED_BYTES` are read in one request.
MAX_SKIPPED_BYTES = 64 * 1024


def get_shard_file(shard_name: str) -> str:
    """Return the file name, relative to the store's root, of the shard `shard_name`."""
    return f"{SHARD_DIRECTORY}/{shard_name}.arrow"


class ClipAddress(NamedTuple):
    """The columns of the clip table that locate and identify a clip's frames."""

    id: str
    shard: str
    batch: int
    offset: int
    checksum: int

    @classmethod
    def from_row(cls, clip_row: dict[str, Any]) -> "ClipAddress":
        return cls(*(clip_row[column] for column in cls._fields))


class StoredFrames(NamedTuple):
    """A clip's distinct `jpegs`, their timestamps `seconds`, and `views` as indices into both."""

    jpegs: list[bytes]
    seconds: list[float]
    views: dict[View, list[int]]


def list_addresses(clips: pa.Table) -> list[ClipAddress]:
    """Return the address of each row of `clips`, in file order."""
    sort_keys = [("shard", "ascending"), ("batch", "ascending")]
    address_rows = clips.select(ClipAddress._fields).sort_by(sort_keys)
    return [ClipAddress(**row) for row in address_rows.to_pylist()]


def _compute_clip_checksum(frames: StoredFrames) -> int:
    """Return the clip table's `checksum` of `frames`. It must stay stable for fingerprints."""
    jpeg_hash = hashlib.sha256()
    for jpeg in frames.jpegs:
        jpeg_hash.update(jpeg)
    return compute_key(jpeg_hash.digest(), frames.seconds, [frames.views[view] for view in VIEWS])


def _compute_header_checksum(columns: Sequence[NDArray[Any]], clip_checksum: int) -> int:
    """Hash `columns` with the seed `clip_checksum`, so another clip's header fails verification."""
    return xxh3_64_intdigest(b"".join([column.data for column in columns]), clip_checksum)


class ShardWriter:
    """Writes the shard `shard_name` to `stream`."""

    def __init__(self, shard_name: str, stream: pa.NativeFile) -> None:
        self._name = shard_name
        self._stream = stream
        self._writer = pa.ipc.new_file(stream, SHARD_SCHEMA)
        self._clip_count = 0

    def add_clip(
        self, clip_id: str, content_hash: int, decoded_clip: "DecodedClip"
    ) -> dict[str, Any]:
        """Append the frames of `decoded_clip`, and return the clip table's row for `clip_id`."""
        jpegs = pa.array(decoded_clip.jpegs, pa.large_binary())
        jpeg_sizes = pc.binary_length(jpegs).to_numpy()
        view_indices = [decoded_clip.views[view] for view in VIEWS]
        nested_jpegs = pa.ListArray.from_arrays([0, len(jpegs)], jpegs)
        frames = StoredFrames(decoded_clip.jpegs, list(decoded_clip.seconds), decoded_clip.views)
        checksum = _compute_clip_checksum(frames)
        header_columns: list[NDArray[Any]] = [
            np.array(decoded_clip.seconds, np.float64),
            *(np.array(view, np.int32) for view in view_indices),
            jpeg_sizes,
            np.array([xxh3_64_intdigest(jpeg) for jpeg in decoded_clip.jpegs], np.uint64),
        ]
        header_columns[-1] = np.append(
            header_columns[-1], np.uint64(_compute_header_checksum(header_columns, checksum))
        )
        columns = [[clip_id], *([column] for column in header_columns), nested_jpegs]
        self._writer.write_batch(pa.record_batch(columns, schema=SHARD_SCHEMA))
        self._clip_count += 1

        byte_count = int(jpeg_sizes.sum())
        return {
            "id": clip_id,
            "duration": decoded_clip.duration,
            "width": decoded_clip.width,
            "height": decoded_clip.height,
            "is_image": decoded_clip.is_image,
            **{f"{view}_frames": len(decoded_clip.views[view]) for view in VIEWS},
            "shard": self._name,
            "batch": self._clip_count - 1,
            "offset": self._stream.tell() - byte_count - (-byte_count % IPC_ALIGNMENT),
            "content": content_hash,
            "checksum": checksum,
        }

    def close(self) -> None:
        self._writer.close()


class ShardReader:
    """Reads a clip's header columns, then only the byte ranges of the requested frames."""

    def __init__(self, files: StoreFiles, shard_name: str) -> None:
        self._files = files
        self._name = get_shard_file(shard_name)
        with files.translate_read_errors(self._name):
            self._file = files.open(self._name)
            self._reader = self._open_columns(len(HEADER_COLUMNS))
            self.has_checksums: bool = self._reader.schema.names[-1] != "jpegs"
            """False for a shard of format 1."""
            if not self.has_checksums:
                self._reader = self._open_columns(len(HEADER_COLUMNS) - 1)
            schema = self._reader.schema
            if list(schema) != list(SHARD_SCHEMA)[: len(schema)]:
                raise ValueError("unexpected columns")
        self.clip_count: int = self._reader.num_record_batches
        """The number of clips in the file, whether live or not."""

    def read_frames(
        self, address: ClipAddress, view: View, positions: Sequence[int] | None = None
    ) -> JpegFrames:
        """Return the frames of `view` at `positions`, or all of them if that is None."""
        with self._files.translate_read_errors(self._name):
            header = self._read_header(address)
            frame_indices: Sequence[int] = header[view].data
            if positions is not None:
                if len(positions) and not 0 <= min(positions) <= max(positions) < len(
                    frame_indices
                ):
                    raise StoreError(
                        f"The {view} view has {len(frame_indices)} frames, "
                        f"so positions={list(map(int, positions))} is out of range."
                    )
                frame_indices = [frame_indices[position] for position in positions]
            jpegs = self._read_jpegs(address, header, sorted(set(frame_indices)))
            seconds = header["seconds"].data
            return JpegFrames(
                [jpegs[i] for i in frame_indices], [seconds[i] for i in frame_indices]
            )

    def read_all_frames(self, address: ClipAddress) -> StoredFrames:
        """Read all frames at `address`. Unlike `read_frames`, verify format 1 shards too."""
        with self._files.translate_read_errors(self._name):
            header = self._read_header(address)
            jpegs = self._read_jpegs(address, header, list(range(len(header["sizes"]))))
            views = {view: header[view].tolist() for view in VIEWS}
            frames = StoredFrames(list(jpegs.values()), header["seconds"].tolist(), views)
            if not self.has_checksums and _compute_clip_checksum(frames) != address.checksum:
                raise ValueError("checksum mismatch")
        return frames

    def _open_columns(self, column_count: int) -> pa.RecordBatchFileReader:
        field_indices = list(range(column_count))
        read_options = pa.ipc.IpcReadOptions(included_fields=field_indices, use_threads=False)
        return pa.ipc.open_file(self._file, options=read_options)

    def _read_header(self, address: ClipAddress) -> dict[str, NDArray[Any]]:
        record_batch = self._reader.get_batch(address.batch)
        # Without validation, corrupted lengths would make NumPy read outside the buffers.
        record_batch.validate()
        header = {
            HEADER_COLUMNS[column_index]: record_batch.column(column_index).values.to_numpy()
            for column_index in range(1, record_batch.num_columns)
        }
        if self.has_checksums:
            *columns, checksums = header.values()
            actual_checksum = _compute_header_checksum([*columns, checksums[:-1]], address.checksum)
            if actual_checksum != int(checksums[-1]):
                raise ValueError("checksum mismatch in the clip's header")
        return header

    def _read_jpegs(
        self, address: ClipAddress, header: dict[str, NDArray[Any]], frame_indices: list[int]
    ) -> dict[int, bytes]:
        # Indexing a memoryview is several times as fast as indexing a NumPy array.
        byte_offsets = np.concatenate(([address.offset], header["sizes"])).cumsum().data
        if byte_offsets[-1] > self._file.size():
            raise ValueError("the frames end beyond the file")
        jpegs = self._read_byte_ranges(frame_indices, byte_offsets)
        if self.has_checksums:
            checksums = header["checksums"].data
            for frame_index, jpeg in jpegs.items():
                if xxh3_64_intdigest(jpeg) != checksums[frame_index]:
                    raise ValueError(
                        f"checksum mismatch in the frame at {header['seconds'][frame_index]:g} s"
                    )
        return jpegs

    def _read_byte_ranges(
        self, frame_indices: list[int], byte_offsets: Sequence[int]
    ) -> dict[int, bytes]:
        if self._files.is_local:
            return {
                i: self._file.read_at(byte_offsets[i + 1] - byte_offsets[i], byte_offsets[i])
                for i in frame_indices
            }
        request_groups = [[frame_index] for frame_index in frame_indices[:1]]
        for previous_index, frame_index in pairwise(frame_indices):
            if byte_offsets[frame_index] - byte_offsets[previous_index + 1] > MAX_SKIPPED_BYTES:
                request_groups.append([])
            request_groups[-1].append(frame_index)
        jpegs = {}
        for request_group in request_groups:
            offset = byte_offsets[request_group[0]]
            content = self._file.read_at(byte_offsets[request_group[-1] + 1] - offset, offset)
            for i in request_group:
                jpegs[i] = content[byte_offsets[i] - offset : byte_offsets[i + 1] - offset]
        return jpegs
