"""Lists an MP4's packets from its sample table, so that only decoded packets are read."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import takewhile
from typing import BinaryIO

import numpy as np
from av.video.stream import VideoStream

from vidray.frames.packets import PacketList
from vidray.frames.sampling import Indices

# The packets of `_SUPPORTED_CODECS` are decoded exactly as stored, and need no side data.
_SUPPORTED_CODECS = ("h264", "hevc", "av1", "vp9")
_MAX_BOXES = 1000


@dataclass(frozen=True)
class _Box:
    """The byte range of an MP4 box's payload."""

    file: BinaryIO
    start: int
    end: int

    def find_children(self, box_type: bytes) -> Iterator["_Box"]:
        offset = self.start
        for _ in range(_MAX_BOXES):
            self.file.seek(offset)
            box_size, fourcc, large_size = struct.unpack(
                ">I4sQ", self.file.read(16).ljust(16, b"\0")
            )
            box_size, header_size = (large_size, 16) if box_size == 1 else (box_size, 8)
            if not header_size <= box_size <= self.end - offset:
                return
            if fourcc == box_type:
                yield _Box(self.file, offset + header_size, offset + box_size)
            offset += box_size

    def find_box(self, *path: bytes) -> "_Box | None":
        child = next(self.find_children(path[0]), None)
        return child.find_box(*path[1:]) if child and path[1:] else child

    def read_integers(self, max_count: int) -> Indices:
        self.file.seek(self.start)
        payload = self.file.read(min(4 * max_count, self.end - self.start))
        return np.frombuffer(payload, ">i4", len(payload) // 4).astype(np.int64)


def list_indexed_packets(file: BinaryIO, stream: VideoStream) -> PacketList | None:
    """List the packets of `stream` from the MP4 index. Return None if demuxing could differ."""
    entries, time_base = stream.index_entries, stream.time_base
    is_mp4 = stream.container.format.name.startswith("mov")
    if not (is_mp4 and entries and time_base and stream.codec.canonical_name in _SUPPORTED_CODECS):
        return None
    demuxer_offset = file.tell()
    sample_arrays = _read_samples(file, stream.index, len(entries))
    file.seek(demuxer_offset)
    if sample_arrays is None:
        return None

    durations, pts_offsets, keyframes = sample_arrays
    dts = entries[0].timestamp + durations.cumsum() - durations
    # FFmpeg corrects out-of-range timestamps, which then differ from the table's.
    if dts[-1] != entries[len(entries) - 1].timestamp:
        return None
    timestamps, discard_mask = dts + pts_offsets, np.zeros(len(entries), np.bool_)
    display_order = np.argsort(timestamps, kind="stable")
    # An edit list with one entry discards frames only at the start and the end of the track.
    for positions in (display_order, display_order[::-1]):
        discard_mask[list(takewhile(lambda i: entries[i].is_discard, map(int, positions)))] = True
    has_reordered_times = bool((np.diff(timestamps) < 0).any())
    # Unless `has_reordered_times`, frames may be matched to packets by count, so FFmpeg must drop
    # the frames in `discard_mask`.
    if discard_mask.all() or (discard_mask.any() and not has_reordered_times):
        return None
    return PacketList(
        time_base=Fraction(time_base),
        timestamps=timestamps,
        durations=durations,
        discard_mask=discard_mask,
        first_keyframe=0,
        keyframes=keyframes,
        config_positions=[0],
        has_reordered_times=has_reordered_times,
        is_complete=True,
        index_entries=entries,
    )


def _read_samples(
    file: BinaryIO, track_index: int, sample_count: int
) -> tuple[Indices, ...] | None:
    """Return the durations, PTS-minus-DTS offsets and keyframe positions of `track_index`.

    PyAV's index entries lack durations and offsets, and each takes a microsecond to access.
    """
    if not (sample_table := _find_sample_table(file, track_index)):
        return None
    stts, ctts, stss, stsz = map(sample_table.find_box, (b"stts", b"ctts", b"stss", b"stsz"))
    # Without `stss`, FFmpeg finds keyframes by parsing the packets.
    if not (stts and stss and stsz and stsz.read_integers(3 + sample_count)[2:].all()):
        return None
    durations = _decode_run_lengths(stts, sample_count)
    pts_offsets = (
        _decode_run_lengths(ctts, sample_count) if ctts else np.zeros(sample_count, np.int64)
    )
    if durations is None or pts_offsets is None or durations.min() <= 0:
        return None
    keyframes = stss.read_integers(2 + sample_count)[2:] - 1
    is_valid = keyframes[:1].tolist() == [0] and (np.diff(keyframes, append=sample_count) > 0).all()
    return (durations, pts_offsets, keyframes) if is_valid else None


def _find_sample_table(file: BinaryIO, track_index: int) -> _Box | None:
    """Return the `stbl` of `track_index` if unfragmented, with one `stsd` entry and one edit."""
    file.seek(0, io.SEEK_END)
    moov = _Box(file, 0, file.tell()).find_box(b"moov")
    tracks = list(moov.find_children(b"trak")) if moov and not moov.find_box(b"mvex") else []
    stbl = (
        tracks[track_index].find_box(b"mdia", b"minf", b"stbl")
        if track_index < len(tracks)
        else None
    )
    stsd = stbl.find_box(b"stsd") if stbl else None
    if not (stsd and stsd.read_integers(2)[1:].tolist() == [1]):
        return None
    edit_list = tracks[track_index].find_box(b"edts", b"elst")
    # `edit_list` begins with its version, its edit count, and the first edit's duration and
    # start time, which is -1 for an empty edit.
    match edit_list.read_integers(4).tolist() if edit_list else None:
        case None | [_, 1, *_] | [0, 2, _, -1]:
            return stbl
    return None


def _decode_run_lengths(box: _Box, value_count: int) -> Indices | None:
    """Expand the (run length, value) pairs in `box` to `value_count` values; None if invalid."""
    run_entries = box.read_integers(2 + 2 * value_count)[2:]
    lengths, values = run_entries[::2], run_entries[1::2]
    is_valid = len(lengths) == len(values) and (lengths >= 0).all() and lengths.sum() == value_count
    return values.repeat(lengths) if is_valid else None
