"""Limits on the decoder's input, so that a single file cannot exhaust a worker's resources."""

from vidray.errors import DecodeError

MAX_PIXELS = 8192 * 8192  # The limit per frame, which allows 8K video and 50-megapixel images.
MAX_SECONDS = 6 * 3600  # The maximum duration of a clip after trimming.
MAX_SLOTS = 1_000_000
MAX_JPEG_BYTES = 2**30  # The total size of one clip's JPEGs.
MAX_ARRAY_BYTES = 16 * 2**30  # The size of the array that `read_frames` returns.
DECODE_TIMEOUT_SECONDS = 60.0  # The default `timeout_seconds` for a decoder without progress.


def check_pixels(width: int, height: int) -> None:
    """Raise `DecodeError` if a frame of `width` x `height` exceeds `MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        raise DecodeError(
            f"too many pixels: a frame is {width}x{height}, and the limit is {MAX_PIXELS:,} pixels"
        )


def check_duration(seconds: float) -> None:
    """Raise `DecodeError` if the clip duration `seconds` exceeds `MAX_SECONDS`."""
    if seconds > MAX_SECONDS:
        raise DecodeError(
            f"too long: the limit is {MAX_SECONDS // 3600} hours; read it in parts, "
            "with start and end"
        )
