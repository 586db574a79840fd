"""Reads still images as clips of one frame, and animated WebP and AVIF images as videos."""

import io
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import count
from typing import BinaryIO

import numpy as np
from av.video.frame import VideoFrame
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from vidray.errors import DecodeError
from vidray.frames.container import read_header
from vidray.frames.limits import MAX_PIXELS, check_pixels
from vidray.frames.motion_jpeg import is_motion_jpeg
from vidray.frames.sampling import Seconds, Timeline
from vidray.frames.truncation import create_truncation_error

_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_IMAGE_SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8|BM|II[*+]\0|MM\0[*+]"
    rb"|....ftyp(avi[fs]|mif1.{4,20}avif)",
    re.DOTALL,
)
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_DEFAULT_DURATION_MS = 100  # The browsers' default for a frame that declares no duration.
# The bits of NewSubfileType for a reduced-resolution copy and for a transparency mask.
_TIFF_AUXILIARY_BITS = 0b101
_PILLOW_READ_ERRORS = (OSError, EOFError, SyntaxError, struct.error)
_PILLOW_DATA_ERRORS = (ValueError, LookupError, RuntimeError, ZeroDivisionError)


class ImageDecoder:
    """Decodes the open Pillow `image`."""

    pixel_aspect = Fraction(1)

    def __init__(self, image: Image.Image) -> None:
        self._image = image
        self.is_image = image.format not in ("WEBP", "AVIF") or getattr(image, "n_frames", 1) == 1
        frame_boundaries = np.zeros(2) if self.is_image else self._read_frame_boundaries()
        start_seconds, duration = frame_boundaries[:-1], float(frame_boundaries[-1])
        self.timeline = Timeline(start_seconds, np.arange(len(start_seconds)), duration)
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS
        # Pillow already applies the orientation to a TIFF's size.
        self.size = image.size[::-1] if is_transposed and image.format != "TIFF" else image.size

    def _read_frame_boundaries(self) -> Seconds:
        """Return the start time of each frame and the end time of the last frame, in seconds."""
        boundaries_ms = [0]
        for frame in ImageSequence.Iterator(self._image):
            frame.load()
            if frame.format == "AVIF":
                # AVIF frame durations are rounded to milliseconds, so their sum would drift.
                boundaries_ms[-1] = frame.info["timestamp"]
            boundaries_ms.append(
                boundaries_ms[-1] + (frame.info.get("duration") or _DEFAULT_DURATION_MS)
            )
        return np.array(boundaries_ms) / 1000

    def decode_frames(self, indices: Sequence[int]) -> Iterator[tuple[int, VideoFrame]]:
        """Yield each of the ascending timeline `indices` with its frame."""
        for index in indices:
            with _translate_image_errors():
                self._image.seek(index)
                image = self._image
                image.load()
                # `exif_transpose` would copy the image even if its orientation is 1.
                if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                    image = ImageOps.exif_transpose(image)
                pixels = np.asarray(_convert_to_rgb(image))
            yield index, VideoFrame.from_ndarray(pixels, format="rgb24")


def open_image(file: BinaryIO) -> ImageDecoder | None:
    """Return a decoder for `file`, or None if it requires the video decoder."""
    if not _IMAGE_SIGNATURES.match(read_header(file)):
        return None
    file.seek(0)
    with _translate_image_errors():
        image = Image.open(file, formats=_IMAGE_FORMATS)
        check_pixels(*image.size)
        if image.format in ("GIF", "PNG") and getattr(image, "is_animated", False):
            return None
        if image.format == "JPEG" and is_motion_jpeg(file, image):
            return None
        if isinstance(image, TiffImageFile) and image.is_animated:
            _require_single_page(image)
            image = Image.open(file, formats=_IMAGE_FORMATS)
        return ImageDecoder(image)


def _require_single_page(image: TiffImageFile) -> None:
    """Raise `DecodeError` unless all later pages of `image` are masks or thumbnails of page 0."""
    for index in count(1):
        try:
            # Pillow parses an image's tags before it rejects the pixel format of a mask.
            with suppress(SyntaxError, TypeError):
                image.seek(index)
        except EOFError:
            return
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _TIFF_AUXILIARY_BITS:
            raise DecodeError(
                "unsupported format: the TIFF has several pages and no frame rate; "
                "save each page as an image, or convert the pages to a video"
            )


@contextmanager
def _translate_image_errors() -> Iterator[None]:
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise DecodeError(f"too many pixels: the limit is {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise DecodeError("damaged image: its header cannot be read") from error
    except (*_PILLOW_READ_ERRORS, *_PILLOW_DATA_ERRORS) as error:
        if "truncated" in str(error).lower():
            raise create_truncation_error("part of the image is missing") from error
        raise DecodeError(f"damaged image: {error}") from error


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's conversion clips integer and float modes at 255 instead of scaling them.
        gray_levels = np.asarray(image) * (255.0 if image.mode == "F" else 255 / 65535)
        image = Image.fromarray(gray_levels.clip(0, 255).round().astype(np.uint8))
    if image.mode == "CMYK" and (icc_profile := image.info.get("icc_profile")):
        # CMYK is device-dependent. If `icc_profile` is invalid, `convert` below approximates it.
        with suppress(ImageCms.PyCMSError):
            profiles = io.BytesIO(icc_profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
    if image.has_transparency_data:
        # Most transparent images are designed for a white background.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
