"""Converts decoded frames to display orientation, square pixels and SDR colors."""

from fractions import Fraction

import numpy as np
import simplejpeg
from av.sidedata.sidedata import SideDataContainer
from av.video.frame import VideoFrame
from av.video.plane import VideoPlane
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from numpy.typing import NDArray

from vidray.errors import DecodeError
from vidray.frames.hdr import HDR_TRANSFERS, apply_tone_mapping
from vidray.frames.limits import check_pixels

Pixels = NDArray[np.uint8]


def compute_output_size(
    size: tuple[int, int], pixel_aspect: Fraction, short_side: int | None
) -> tuple[int, int]:
    """Return `size` corrected for `pixel_aspect`, and downscaled to `short_side` if larger."""
    if not min(size):
        raise DecodeError("damaged video: the frame width or height is 0")
    width, height = size
    if pixel_aspect != 1:
        width = _round_to_even(float(width * pixel_aspect))
    check_pixels(width, height)
    if short_side is None or short_side >= min(width, height):
        return width, height
    if width == height:
        return short_side, short_side
    scaled_length = max(width, height) * short_side / min(width, height)
    long_side = max(short_side, _round_to_even(scaled_length))
    return (long_side, short_side) if width > height else (short_side, long_side)


def _round_to_even(length: float) -> int:
    """Round `length` to an even number, which allows the faster 4:2:0 chroma subsampling."""
    return max(2, 2 * round(length / 2))


class Renderer:
    """Renders the frames of one clip at `size`, the width and height before rotation."""

    def __init__(self, size: tuple[int, int]) -> None:
        self._width, self._height = size
        self._has_even_size = self._width % 2 == self._height % 2 == 0
        # A format change reinitializes a reformatter, so `_scaler` and `_converter` are separate.
        self._scaler = VideoReformatter()
        self._converter = VideoReformatter()
        # Frames are transposed if `_is_transposed`, then sliced by `_axis_steps`, each 1 or -1.
        self._is_transposed = False
        self._axis_steps: tuple[int, ...] = ()

    @property
    def display_size(self) -> tuple[int, int]:
        """The width and height after rotation, valid once a frame has been rendered."""
        return (self._height, self._width) if self._is_transposed else (self._width, self._height)

    def render_rgb(self, frame: VideoFrame) -> Pixels:
        """Return `frame` as an [H, W, 3] RGB array, which may be a non-contiguous view."""
        self._read_orientation(frame)
        frame = self._convert_to_sdr(frame)
        if self._has_even_size and frame.format.name in ("yuv420p", "yuvj420p"):
            # Resizing the planes and then converting them is faster than both in one step.
            frame = self._scaler.reformat(frame, self._width, self._height, threads=1)
        frame = self._converter.reformat(frame, self._width, self._height, "rgb24", threads=1)
        return self._apply_orientation(_get_plane_pixels(frame.planes[0], channel_count=3))

    def render_jpeg(self, frame: VideoFrame, quality: int) -> bytes:
        """Encode `frame` as a JPEG with a `quality` from 1 to 100."""
        self._read_orientation(frame)
        # JPEG has no color space tags: it is always BT.601 at full range.
        frame = self._converter.reformat(
            self._convert_to_sdr(frame),
            self._width,
            self._height,
            "yuv420p" if self._has_even_size else "yuv444p",
            dst_colorspace=Colorspace.ITU601,
            dst_color_range=ColorRange.JPEG,
            threads=1,
        )
        planes = [_get_plane_pixels(plane)[..., 0] for plane in frame.planes]
        y, u, v = (np.ascontiguousarray(self._apply_orientation(plane)) for plane in planes)
        return simplejpeg.encode_jpeg_yuv_planes(y, u, v, quality=quality, fastdct=False)

    def _read_orientation(self, frame: VideoFrame) -> None:
        """Set `_is_transposed` and `_axis_steps` if `frame` is the clip's first frame."""
        if self._axis_steps:
            return
        # `frame.side_data` would create a reference cycle, which delays freeing the frame.
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
        # `matrix` maps the point (x, y) to `(a * x + c * y, b * x + d * y)`.
        a, b, _, c, d = [0] * 5 if matrix is None else np.frombuffer(matrix, np.int32, 5).tolist()
        self._is_transposed = abs(b) > abs(a)
        axis_scales = (b, c) if self._is_transposed else (d, a)
        self._axis_steps = tuple(-1 if scale < 0 else 1 for scale in axis_scales)

    def _apply_orientation(self, pixels: Pixels) -> Pixels:
        pixels = pixels.swapaxes(0, 1) if self._is_transposed else pixels
        return pixels[:: self._axis_steps[0], :: self._axis_steps[1]]

    def _convert_to_sdr(self, frame: VideoFrame) -> VideoFrame:
        if frame.color_trc not in HDR_TRANSFERS:
            return frame
        # Tone mapping has a high cost per pixel, so downscale first.
        hdr_frame = self._scaler.reformat(frame, self._width, self._height, "gbrp16le", threads=1)
        hdr_pixels = hdr_frame.to_ndarray().astype(np.uint16, copy=False)
        sdr_pixels = apply_tone_mapping(hdr_pixels, frame.color_trc, frame.color_primaries)
        return VideoFrame.from_ndarray(sdr_pixels, format="rgb24")


def _get_plane_pixels(plane: VideoPlane, channel_count: int = 1) -> Pixels:
    rows = np.frombuffer(plane, np.uint8).reshape(plane.height, abs(plane.line_size))  # type: ignore[call-overload]
    rows = rows[::-1] if plane.line_size < 0 else rows
    return rows[:, : plane.width * channel_count].reshape(plane.height, plane.width, channel_count)
