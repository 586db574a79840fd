"""Reads sampled frames from a video or image. Ingest, training and serving all use this module."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import get_args

import av
import numpy as np

from vidray.errors import DecodeError, VidrayError
from vidray.frames.container import MediaSource, open_file
from vidray.frames.decord_decoder import DecordDecoder
from vidray.frames.image_decoder import ImageDecoder, open_image
from vidray.frames.limits import MAX_ARRAY_BYTES, MAX_JPEG_BYTES
from vidray.frames.render import Pixels, Renderer, compute_output_size
from vidray.frames.sampling import FrameSampler, Seconds, Trim
from vidray.frames.selective_decoder import SelectiveDecoder
from vidray.runtime.limits import MAX_WORKERS, validate_integer
from vidray.schema import FrameSettings, JpegFrames, View

DECODERS = {"pyav": SelectiveDecoder, "decord": DecordDecoder}


@dataclass(frozen=True)
class Frames:
    """The result of `read_frames`."""

    pixels: Pixels  # [N, H, W, 3]: RGB, in display orientation, with square pixels.
    seconds: Seconds  # [N]: presentation times, relative to the file's first displayed frame.


@dataclass(frozen=True)
class DecodedClip:
    """The distinct frames of all views of a clip, sorted by timestamp."""

    jpegs: list[bytes]
    seconds: list[float]  # Relative to the file's first displayed frame, even in a trimmed clip.
    views: dict[View, list[int]]  # For each view, one index into `jpegs` per slot.
    duration: float  # In seconds, after trimming; 0 for a still image.
    width: int
    height: int
    is_image: bool

    def get_view(self, name: View) -> JpegFrames:
        """Return the frames of the view `name`, one per slot."""
        if (indices := self.views.get(name)) is None:
            raise VidrayError(f"The view {name!r} was not decoded, only {list(self.views)}.")
        jpegs = [bytes(self.jpegs[i]) for i in indices]
        return JpegFrames(jpegs, [self.seconds[i] for i in indices])


def read_frames(
    source: MediaSource,
    *,
    fps: float | None = None,
    count: int | None = None,
    short_side: int | None = None,
    exact: bool = False,
    start: float | None = None,
    end: float | None = None,
    threads: int = 1,
) -> Frames:
    """Return one frame from each time slot of a video, pixel-identical to a full decode.

    `source` is a local path or a seekable binary file; an image is a clip of one frame. The time
    from `start` to `end` seconds has `fps` slots per second (1 by default), or `count` equal slots,
    in which frames may repeat. `exact` selects the frame at each slot's midpoint instead of the one
    with the lowest decode cost. `short_side` downscales the shorter side to that many pixels, and
    never upscales. `threads` is the number of codec threads, which affects only the speed.

    An unreadable `source` raises `DecodeError` with the message "cause: detail", and an invalid
    argument raises `VidrayError`.
    """
    sampler = FrameSampler(1.0 if fps is None and count is None else fps, count, exact)
    if short_side is not None:
        validate_integer("short_side", short_side, 1)
    validate_integer("threads", threads, 1, MAX_WORKERS)
    trim = Trim(start, end)
    with _open_clip(source, trim, "pyav", threads) as clip:
        indices = sampler.select_frames(clip.timeline, *trim.resolve_bounds(clip.timeline.duration))
        width, height = compute_output_size(clip.size, clip.pixel_aspect, short_side)
        if (array_bytes := len(indices) * height * width * 3) > MAX_ARRAY_BYTES:
            raise VidrayError(
                f"{len(indices):,} frames of {width}x{height} need {array_bytes / 2**30:.0f} GiB. "
                "Lower fps or count, or set short_side."
            )
        renderer = Renderer((width, height))
        unique_indices, start_slots, slot_counts = np.unique(
            indices, return_index=True, return_counts=True
        )
        pixels: Pixels | None = None
        frames = clip.decode_frames(unique_indices.tolist())
        for slot, slot_count, (index, frame) in zip(start_slots, slot_counts, frames, strict=True):
            rgb_pixels = renderer.render_rgb(frame)
            if pixels is None:  # The shape of `pixels` depends on the first frame's orientation.
                pixels = np.empty((len(indices), *rgb_pixels.shape), np.uint8)
            pixels[slot : slot + slot_count] = rgb_pixels
            indices[slot : slot + slot_count] = index
        assert pixels is not None
        return Frames(pixels, clip.timeline.seconds[indices])


def read_jpegs(
    source: MediaSource,
    settings: FrameSettings,
    *,
    views: Sequence[View] = ("count", "fps"),
    start: float | None = None,
    end: float | None = None,
    decoder: str = "pyav",
    on_progress: Callable[[int, int], None] | None = None,
) -> DecodedClip:
    """Decode a clip once for all `views`. A view's frames do not depend on the other views.

    `on_progress` receives the decoded and total frame counts. The other arguments and the errors
    are those of `read_frames`.
    """
    if not views or not set(views) <= set(get_args(View)):
        raise VidrayError(f"views must be one or more of {get_args(View)}, got {views!r}.")
    samplers = {view: FrameSampler(**{view: getattr(settings, view)}) for view in views}
    validate_integer("short_side", settings.short_side, 1)
    validate_integer("quality", settings.quality, 1, 100)
    trim = Trim(start, end)
    with _open_clip(source, trim, decoder, thread_count=1) as clip:
        start, end = trim.resolve_bounds(clip.timeline.duration)
        view_indices = {
            view: sampler.select_frames(clip.timeline, start, end).tolist()
            for view, sampler in samplers.items()
        }
        indices = sorted(set().union(*view_indices.values()))
        renderer = Renderer(compute_output_size(clip.size, clip.pixel_aspect, settings.short_side))
        jpegs: dict[int, bytes] = {}
        jpeg_indices: dict[int, int] = {}
        total_bytes = 0
        for target_index, (index, frame) in zip(indices, clip.decode_frames(indices), strict=True):
            if index not in jpegs:
                jpegs[index] = renderer.render_jpeg(frame, settings.quality)
                total_bytes += len(jpegs[index])
            if total_bytes > MAX_JPEG_BYTES:
                raise DecodeError(
                    f"too long: its frames exceed {MAX_JPEG_BYTES / 2**30:g} GiB; lower fps, "
                    "short_side or quality, or read it in parts, with start and end"
                )
            jpeg_indices[target_index] = len(jpegs) - 1
            if on_progress:
                on_progress(len(jpeg_indices), len(indices))
        width, height = renderer.display_size
        return DecodedClip(
            jpegs=list(jpegs.values()),
            seconds=clip.timeline.seconds[list(jpegs)].tolist(),
            views={view: [jpeg_indices[i] for i in view_indices[view]] for view in samplers},
            duration=end - start,
            width=width,
            height=height,
            is_image=clip.is_image,
        )


@contextmanager
def _open_clip(
    source: MediaSource, trim: Trim, decoder_name: str, thread_count: int
) -> Iterator[ImageDecoder | SelectiveDecoder]:
    if decoder_name not in DECODERS:
        raise VidrayError(f"Unknown decoder {decoder_name!r}. Choose from {', '.join(DECODERS)}.")
    with open_file(source) as file, ExitStack() as exit_stack:
        try:
            yield open_image(file) or DECODERS[decoder_name](file, trim, thread_count, exit_stack)
        except av.FFmpegError as error:
            raise DecodeError(f"damaged video: {error.strerror}") from error
        except OSError as error:
            raise DecodeError(f"cannot read file: {error}") from error
