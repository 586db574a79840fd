"""Detects files that are shorter than the size or duration in their header."""

import io
import re
from typing import BinaryIO

from av.format import Flags
from av.video.stream import VideoStream

from vidray.errors import DecodeError
from vidray.frames.container import open_container, read_header

_MATROSKA_SIGNATURE, _MATROSKA_SEGMENT_ID = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_ASF_SIGNATURE = b"\x30\x26\xb2\x75"
_ASF_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_AVI_UNKNOWN_LENGTH = 2**30
_AVI_INDEX_ENTRY = re.compile(rb"\d\d(dc|db|wb)")
_GIF_TRAILER = b"\x3b"
# Headers round the duration, and only some formats include the codec delay in it.
_TOLERANCE_SECONDS = 1.0


def create_truncation_error(detail: str) -> DecodeError:
    """Return the `DecodeError` for a truncated file, with `detail` and an error hint."""
    return DecodeError(f"file ends early: {detail}; copy or download it again")


def check_file_size(file: BinaryIO, stream: VideoStream) -> None:
    """Raise `DecodeError` if `file` has fewer bytes than its header or index declares."""
    header, tail, file_size = _read_header_and_tail(file)
    if header.startswith(b"GIF8") and not tail.rstrip(b"\0\r\n ").endswith(_GIF_TRAILER):
        raise create_truncation_error("the GIF has no trailer byte")
    declared_size = _parse_declared_size(header)
    if len(index_entries := stream.index_entries):
        last_entry = index_entries[len(index_entries) - 1]
        declared_size = max(declared_size, last_entry.pos + last_entry.size)
    if file_size < declared_size:
        raise create_truncation_error(f"it has {file_size:,} of at least {declared_size:,} bytes")


def _read_header_and_tail(file: BinaryIO) -> tuple[bytes, bytes, int]:
    """Return the first 4 KiB, last 64 bytes and size of `file`, and restore its offset."""
    demuxer_offset = file.tell()
    header = read_header(file)
    file.seek(0, io.SEEK_END)
    file_size = file.tell()
    file.seek(max(0, file_size - 64))
    tail = file.read(64)
    file.seek(demuxer_offset)
    return header, tail, file_size


def _parse_declared_size(header: bytes) -> int:
    """Return the file size in `header`, or 0 if it has none, as in a live recording."""
    if header.startswith(b"RIFF"):
        declared_size = int.from_bytes(header[4:8], "little")
        return 0 if declared_size == 0xFFFFFFFF else declared_size
    if header.startswith(_ASF_SIGNATURE) and (offset := header.find(_ASF_PROPERTIES_GUID)) >= 0:
        return int.from_bytes(header[offset + 40 : offset + 48], "little")
    offset = header.find(_MATROSKA_SEGMENT_ID, 0, 256)
    if header.startswith(_MATROSKA_SIGNATURE) and offset >= 0:
        # An EBML integer's leading zeros encode its width, and all ones mean an unknown size.
        offset += len(_MATROSKA_SEGMENT_ID)
        byte_width = 9 - int.from_bytes(header[offset : offset + 1]).bit_length()
        value_mask = (1 << 7 * byte_width) - 1
        declared_size = int.from_bytes(header[offset : offset + byte_width]) & value_mask
        return 0 if declared_size == value_mask else offset + byte_width + declared_size
    return 0


def read_declared_duration(file: BinaryIO, stream: VideoStream) -> float | None:
    """Return the declared duration of `stream` in seconds, or None if FFmpeg only estimates it."""
    container = stream.container
    if container.format.flags & (Flags.ts_discont | Flags.no_timestamps).value:  # type: ignore[operator]
        return None
    if container.format.name == "avi":
        # An AVI that ends with its index is complete, even if its last frames are empty.
        _, tail, _ = _read_header_and_tail(file)
        if stream.frames == _AVI_UNKNOWN_LENGTH or _AVI_INDEX_ENTRY.match(tail[-16:]):
            return None
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    duration_microseconds = getattr(container, "duration", None)
    return duration_microseconds / 1e6 if duration_microseconds else None


def check_end_time(file: BinaryIO, declared_seconds: float | None, end_seconds: float) -> None:
    """Raise `DecodeError` if all streams of `file` end before `declared_seconds`."""
    if declared_seconds is None or end_seconds >= declared_seconds - _TOLERANCE_SECONDS:
        return
    # An audio or subtitle stream may be longer than the video stream.
    with open_container(file) as container:
        for packet in container.demux():
            if packet.pts is not None:
                packet_end_seconds = (packet.pts + (packet.duration or 0)) * packet.time_base
                if packet_end_seconds >= declared_seconds - _TOLERANCE_SECONDS:
                    return
    raise create_truncation_error(f"it stops at {end_seconds:.1f} s of {declared_seconds:.1f} s")
