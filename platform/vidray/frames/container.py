"""Opens a file for FFmpeg so that FFmpeg cannot access any other file or URL."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import av
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from vidray.errors import DecodeError, VidrayError
from vidray.frames.limits import MAX_PIXELS, check_pixels
from vidray.frames.motion_jpeg import has_motion_jpeg_signature

MediaSource = str | os.PathLike[str] | BinaryIO

# Self-contained formats only: no playlists, concat scripts or numbered image sequences. Audio
# formats are allowed so that an audio file fails with "no video stream", not "not a video".
_ALLOWED_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,live_flv,asf,ogg,gif,apng,mxf,nut,rm,dv,ivf,wtv,dhav,swf,"
    "yuv4mpegpipe,h261,h263,h264,hevc,vvc,m4v,mpegvideo,vc1,obu,av1,mjpeg,mpjpeg,dnxhd,"
    "mp3,aac,ac3,flac,wav,aiff"
)
DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS)}
_CONTAINER_OPTIONS = {"format_whitelist": _ALLOWED_FORMATS, "protocol_whitelist": "none"}
_IMAGE_FLAGS = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
_PLAYLIST_SIGNATURES = (b"#extm3u", b"ffconcat", b"<mpd", b"[playlist]", b"<asx")


@contextmanager
def open_file(source: MediaSource) -> Iterator[BinaryIO]:
    """Yield `source` as a seekable file. If it is a file object, it is not closed afterwards."""
    if not isinstance(source, str | os.PathLike):
        try:
            if isinstance(source, io.TextIOBase):
                raise io.UnsupportedOperation("binary mode is required")
            source.seek(0)
        except (AttributeError, OSError, ValueError) as error:
            raise VidrayError(
                f"source must be a path or a seekable binary file, got {type(source).__name__}."
            ) from error
        yield source
        return
    path = Path(source)
    try:
        # Opening a named pipe would block indefinitely.
        if not stat.S_ISREG(path.stat().st_mode):
            raise DecodeError(f"not a file: {path} is a directory, pipe or device")
        file = path.open("rb")
    except (FileNotFoundError, NotADirectoryError, ValueError):
        hint = " (URLs are not opened; download it first)" if "://" in str(source) else ""
        raise DecodeError(f"file not found: {source}{hint}") from None
    except OSError as error:
        raise DecodeError(f"cannot read file: {path}: {error.strerror}") from error
    with file:
        yield file


def read_header(file: BinaryIO) -> bytes:
    """Return the first 4 KiB of `file`, which identify its format."""
    file.seek(0)
    return file.read(4096)


class _UnnamedFile:
    """Wraps `file` without `name`, from which FFmpeg would infer a protocol, pattern or format."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.read = file.read
        self.tell = file.tell

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            # A corrupt header can give any `offset`. FFmpeg expects -1, not an exception.
            return -1


def open_container(file: BinaryIO, should_probe: bool = False) -> InputContainer:
    """Open `file` from offset 0, detecting its format from its content only.

    Probing decodes a frame of each stream, which is a tenth of the decode time of a short clip.
    MP4 and AVI can be demuxed without it, so they are probed only if `should_probe` is set.
    """
    header = read_header(file)
    should_probe = should_probe or not (header[4:8] == b"ftyp" or header[8:12] == b"AVI ")
    file.seek(0)
    try:
        return av.open(
            _UnnamedFile(file),
            "r",
            # FFmpeg's probe misdetects many Motion JPEG streams as a single image.
            format="mjpeg" if has_motion_jpeg_signature(header) else None,
            options=DECODER_OPTIONS if should_probe else {"codec_whitelist": "none"},
            container_options=_CONTAINER_OPTIONS,
            metadata_errors="replace",
        )
    except av.FFmpegError as error:
        raise DecodeError(_diagnose_open_failure(header)) from error


def _diagnose_open_failure(header: bytes) -> str:
    if not header:
        return "empty file: its size is 0 bytes"
    if header[4:8] == b"ftyp":
        return "file ends early: its MP4 index is missing or corrupt; copy or download it again"
    header_text = header.lower().lstrip(b"\xef\xbb\xbf \t\r\n")
    if any(signature in header_text for signature in _PLAYLIST_SIGNATURES):
        return "not a video: it is a playlist, and the files that it lists are never opened"
    if header_text.startswith((b"<!doctype", b"<html", b"<?xml")):
        return "not a video: it is a web page, perhaps the error page of a failed download"
    return "not a video: its content is in no known video or image format"


def select_video_stream(container: InputContainer) -> VideoStream:
    """Return the default video stream of `container`, and make it discard all other streams."""
    if container.metadata.get("major_brand") in ("heic", "heix", "mif1"):
        # FFmpeg would return a single tile instead of the full image.
        raise DecodeError("unsupported format: HEIF photographs are not read; convert it to JPEG")
    video_streams = container.streams.video
    candidates = [stream for stream in video_streams if not stream.disposition & _IMAGE_FLAGS]
    if not candidates:
        content = "only cover art or audio" if video_streams else "no images"
        raise DecodeError(f"no video stream: the file contains {content}")
    # In an image sequence, the first default stream is a cover image with one frame.
    selected_stream = max(
        candidates,
        key=lambda stream: (bool(stream.disposition & Disposition.default), stream.frames != 1),
    )
    if selected_stream.codec_context is None:
        raise DecodeError("unsupported format: FFmpeg has no decoder for the video's codec")
    check_pixels(selected_stream.width, selected_stream.height)
    for stream in container.streams:
        if stream is not selected_stream:
            stream.discard = Discard.all
    return selected_stream
