"""Distinguishes a Motion JPEG stream from a still image, which may also contain several JPEGs."""

import io
import re
from typing import BinaryIO

from PIL import Image, JpegImagePlugin

_JPEG_START_MARKER = b"\xff\xd8\xff"
SCAN_BLOCK_BYTES = 2**18
_MULTIPART_HEADER = re.compile(
    rb"[\t\r\n -~]*?content-type: *image/jpe?g[\t\r\n -~]*\xff\xd8\xff", re.IGNORECASE
)
_APPENDED_MEDIA_XMP = re.compile(rb"hdrgm|HDRGainMap|Container:Directory|MotionPhoto|MicroVideo")
_APPENDED_MP4 = re.compile(rb"\xff\xd9.{0,256}?\0\0\0.ftyp", re.DOTALL)
_SAMSUNG_TRAILER = b"SEFT"


def has_motion_jpeg_signature(header: bytes) -> bool:
    """Return whether `header` starts with a JPEG, directly or after multipart headers."""
    return header.startswith(_JPEG_START_MARKER) or bool(_MULTIPART_HEADER.match(header))


def is_motion_jpeg(file: BinaryIO, first_image: Image.Image) -> bool:
    """Return whether the JPEG `first_image`, just opened from `file`, is followed by a frame.

    The next JPEG is a frame if it has the same size and mode and the same presence of EXIF data,
    and the file does not declare appended media, such as a gain map or a motion photo's video.
    """
    if "mp" in first_image.info or _APPENDED_MEDIA_XMP.search(first_image.info.get("xmp", b"")):
        return False
    # Pillow has read the header segments of `first_image`, which include any EXIF thumbnail.
    scan_offset = file.tell()
    if (next_offset := _find_jpeg_start(file)) is None:
        return False
    file.seek(next_offset)
    try:
        # Unlike `Image.open`, `JpegImageFile` parses from the current offset of `file`.
        next_image = JpegImagePlugin.JpegImageFile(file)
    except (SyntaxError, OSError):
        return False
    if len({(x.size, x.mode, "exif" in x.info) for x in (first_image, next_image)}) > 1:
        return False
    file.seek(-len(_SAMSUNG_TRAILER), io.SEEK_END)
    if file.read(len(_SAMSUNG_TRAILER)) == _SAMSUNG_TRAILER:
        return False
    file.seek(scan_offset)
    return not _APPENDED_MP4.search(file.read(next_offset - scan_offset))


def _find_jpeg_start(file: BinaryIO) -> int | None:
    """Return the offset of the next start-of-image marker in `file`. Scan data has none."""
    overlap_bytes = b""
    while block := file.read(SCAN_BLOCK_BYTES):
        search_buffer = overlap_bytes + block
        if (index := search_buffer.find(_JPEG_START_MARKER)) >= 0:
            return file.tell() - len(search_buffer) + index
        overlap_bytes = search_buffer[1 - len(_JPEG_START_MARKER) :]
    return None
