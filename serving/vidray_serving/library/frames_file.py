"""A safetensors file with one upload's frames, in both views, and its vectors."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import numpy as np
import pyarrow as pa
import safetensors.numpy
import simplejpeg
from safetensors import SafetensorError, safe_open
from xxhash import xxh3_64, xxh3_64_intdigest

from vidray.schema import JpegFrames, View
from vidray.store.vectors import ClipVectors
from vidray_serving.errors import CorruptFramesError

if TYPE_CHECKING:
    from vidray.frames.decode import DecodedClip

TABLE_NAMES = ("offsets", "seconds", *get_args(View))
"""The small tensors, which are read and verified when the file is opened."""
CHECKED_TABLE_NAMES = (*TABLE_NAMES, "jpeg_checksums", "duration")
NORM_TOLERANCE = 0.01

logger = logging.getLogger(__name__)


def serialize_frames(decoded_clip: "DecodedClip", vectors: np.ndarray) -> bytes:
    """Serialize `decoded_clip` and `vectors`, whose shape is [frames of the `fps` view, width].

    JPEG i is `jpegs[offsets[i]:offsets[i + 1]]`, and each view is an array of such indices.
    """
    jpegs = pa.array(decoded_clip.jpegs, pa.large_binary())
    offsets = np.frombuffer(jpegs.buffers()[1], np.int64, len(jpegs) + 1)
    jpeg_bytes = np.frombuffer(jpegs.buffers()[2], np.uint8, offsets[-1])
    jpeg_checksums = [
        xxh3_64_intdigest(jpeg_bytes[start_offset:end_offset].data)
        for start_offset, end_offset in pairwise(offsets)
    ]
    tables: dict[str, np.ndarray] = {
        "offsets": offsets,
        "seconds": np.array(decoded_clip.seconds),
        "jpeg_checksums": np.array(jpeg_checksums, np.uint64),
        "duration": np.array([decoded_clip.duration]),
    }
    for view, frame_indices in decoded_clip.views.items():
        tables[view] = np.array(frame_indices)
    checksums = {
        "tables": _compute_checksum(tables),
        "vectors": _compute_checksum({"vectors": vectors}),
    }
    return safetensors.numpy.save(tables | {"jpegs": jpeg_bytes, "vectors": vectors}, checksums)


class FramesFile:
    """A frame source for one clip, which reads and verifies only the requested frames.

    A read that finds corruption deletes the file, so that the upload is indexed again, and raises
    `CorruptFramesError`. A file of version 0.2.0 has no checksums, so its values are validated.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._delete_if_corrupt():
            self._file = safe_open(path, "numpy")
            self._checksums = self._file.metadata()
            table_names = CHECKED_TABLE_NAMES if self._checksums else TABLE_NAMES
            if set(self._file.keys()) != {*table_names, "jpegs", "vectors"}:
                raise ValueError("it has unexpected tensors")
            self._tables = {
                table_name: self._file.get_tensor(table_name) for table_name in table_names
            }
            if not self._checksums:
                self._validate_tables()
            elif _compute_checksum(self._tables) != self._checksums["tables"]:
                raise ValueError("the checksum of its tables does not match")
        self._seconds = self._tables["seconds"]

    def frames(self, clip: str, view: View, positions: Sequence[int] | None = None) -> JpegFrames:
        frame_indices = (
            self._tables[view] if positions is None else self._tables[view][list(positions)]
        )
        with self._delete_if_corrupt():
            return JpegFrames(
                list(map(self._read_jpeg, frame_indices)), self._seconds[frame_indices].tolist()
            )

    def frame_count(self, clip: str, view: View) -> int:
        return len(self._tables[view])

    def read_vectors(self, clip_id: str) -> ClipVectors:
        frame_seconds = self._seconds[self._tables["fps"]]
        with self._delete_if_corrupt():
            vectors = self._file.get_tensor("vectors")
            if not self._checksums:
                norms = np.linalg.norm(vectors.astype(np.float32), axis=1)
                if len(norms) != len(frame_seconds) or not np.allclose(
                    norms, 1, atol=NORM_TOLERANCE
                ):
                    raise ValueError("it does not have one unit vector per frame")
            elif _compute_checksum({"vectors": vectors}) != self._checksums["vectors"]:
                raise ValueError("the checksum of its vectors does not match")
        return ClipVectors(clip_id, frame_seconds, vectors)

    def verify_outcome(self, frame_count: int | None, duration: float | None) -> None:
        """Raise `CorruptFramesError` unless the file has this `frame_count` and `duration`."""
        with self._delete_if_corrupt():
            if frame_count != len(self._tables["fps"]) or (
                self._checksums and duration != self._tables["duration"][0]
            ):
                raise ValueError(f"it does not have {frame_count=} and {duration=}")

    def read_unverified_jpegs(self) -> Iterator[bytes]:
        """Yield every JPEG without verification, to compute the keys of its cached features."""
        with self._delete_if_corrupt():
            yield from map(self._slice_jpeg, range(len(self._seconds)))

    def _slice_jpeg(self, frame_index: int) -> bytes:
        start_offset, end_offset = self._tables["offsets"][frame_index : frame_index + 2].tolist()
        return self._file.get_slice("jpegs")[start_offset:end_offset].tobytes()

    def _read_jpeg(self, frame_index: int) -> bytes:
        jpeg = self._slice_jpeg(frame_index)
        if not self._checksums:
            # The smallest scale still decodes all entropy-coded data.
            simplejpeg.decode_jpeg(jpeg, "gray", min_height=1, min_width=1, strict=True)
        elif xxh3_64_intdigest(jpeg) != self._tables["jpeg_checksums"][frame_index]:
            raise ValueError(f"the checksum of frame {frame_index} does not match")
        return jpeg

    def _validate_tables(self) -> None:
        offsets, frame_seconds, *views = (self._tables[name] for name in TABLE_NAMES)
        [byte_count] = self._file.get_slice("jpegs").get_shape()
        if not (
            offsets.shape == (len(frame_seconds) + 1,)
            and (offsets[0], offsets[-1]) == (0, byte_count)
            and (offsets[1:] > offsets[:-1]).all()
            and np.isfinite(frame_seconds).all()
            and (frame_seconds[1:] >= frame_seconds[:-1]).all()
            and all(view.dtype == np.int64 and (view[1:] >= view[:-1]).all() for view in views)
            and all(view[0] >= 0 and view[-1] < len(frame_seconds) for view in views)
        ):
            raise ValueError("its tables are inconsistent")

    @contextmanager
    def _delete_if_corrupt(self) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
            if not self._path.parent.is_dir():
                raise FileNotFoundError(f"{self._path.parent} has been deleted") from error
            if not isinstance(error, FileNotFoundError):
                logger.warning("%s is corrupt, and will be rebuilt: %r", self._path, error)
                with suppress(OSError):
                    self._path.unlink()
            raise CorruptFramesError(
                f"The library's file {self._path.parent.name}/{self._path.name} was corrupt, so "
                "the video is being indexed again. Retry when it is ready."
            ) from error


def _compute_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    """Return the XXH3-64 of the names, dtypes, shapes and values of `arrays`."""
    hasher = xxh3_64()
    for name, array in sorted(arrays.items()):
        hasher.update(f"{name} {array.dtype.str} {array.shape}".encode())
        hasher.update(array.tobytes())
    return hasher.hexdigest()
