"""VIOLETv2's frame sampling: a few square crops from each clip's `count` view."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from vidray.store.frame_source import FrameSource

CENTER_OFFSET = (0.5, 0.5)


@dataclass(frozen=True)
class CroppedFrames:
    """uint8 `pixels` [clips, frames, size, size, 3] and their times `seconds` [clips, frames]."""

    pixels: np.ndarray
    seconds: np.ndarray
    row_indices: list[int]
    """Each requested clip id's row in `pixels`. Outside training, duplicate ids share one row."""


def compute_uniform_indices(stored_count: int, frame_count: int) -> list[int]:
    """Return `frame_count` evenly spaced indices that span `range(stored_count)`.

    If `frame_count` is 1, return the middle index.
    """
    if frame_count == 1:
        return [stored_count // 2]
    return np.linspace(0, stored_count - 1, frame_count).round().astype(int).tolist()


def compute_strided_indices(stored_count: int, frame_count: int) -> list[list[int]]:
    """Return `frame_count` strided indices per offset below `ceil(stored_count / frame_count)`."""
    stride = math.ceil(stored_count / frame_count)
    index_span, last_index = (frame_count - 1) * stride, stored_count - 1
    samplings = (
        np.linspace(i, min(i + index_span, last_index), frame_count) for i in range(stride)
    )
    return [indices.round().astype(int).tolist() for indices in samplings]


def crop_clips(
    frame_source: FrameSource,
    clip_ids: Sequence[str],
    frame_count: int,
    size: int,
    seed: int | None,
) -> CroppedFrames:
    """Center-crop `frame_count` uniform frames of each of `clip_ids` to `size` pixels.

    With `seed`, draw a random strided sampling and crop offset per clip instead.
    """
    rng = np.random.default_rng(seed)
    row_clip_ids = list(dict.fromkeys(clip_ids) if seed is None else clip_ids)
    pixels, frame_seconds = [], []
    for clip_id in row_clip_ids:
        stored_count = frame_source.frame_count(clip_id, "count")
        frame_indices, crop_offset = (
            compute_uniform_indices(stored_count, frame_count),
            CENTER_OFFSET,
        )
        if seed is not None:
            samplings = compute_strided_indices(stored_count, frame_count)
            frame_indices, crop_offset = (
                samplings[rng.integers(len(samplings))],
                (rng.random(), rng.random()),
            )
        frames = frame_source.frames(clip_id, "count", frame_indices)
        pixels.append([crop_jpeg(jpeg, size, crop_offset) for jpeg in frames.jpegs])
        frame_seconds.append(frames.seconds)
    row_indices = map(row_clip_ids.index, clip_ids) if seed is None else range(len(clip_ids))
    return CroppedFrames(np.array(pixels), np.array(frame_seconds), list(row_indices))


def crop_samplings(
    frame_source: FrameSource, clip_id: str, frame_count: int, size: int, is_strided: bool
) -> np.ndarray:
    """Return center crops [samplings, frame_count, size, size, 3] of the clip `clip_id`.

    `is_strided` selects all strided samplings instead of the single uniform one.
    """
    stored_count = frame_source.frame_count(clip_id, "count")
    samplings = [compute_uniform_indices(stored_count, frame_count)]
    if is_strided:
        samplings = compute_strided_indices(stored_count, frame_count)
    frame_sets = (frame_source.frames(clip_id, "count", indices) for indices in samplings)
    return np.array([[crop_jpeg(jpeg, size) for jpeg in frames.jpegs] for frames in frame_sets])


def crop_jpeg(jpeg: bytes, size: int, offset: tuple[float, float] = CENTER_OFFSET) -> np.ndarray:
    """Resize the largest square of `jpeg` to [size, size, 3].

    `offset` is the square's (x, y) position, as fractions of the margins.
    """
    image = Image.open(io.BytesIO(jpeg))
    image.draft("RGB", (size, size))
    short_side = min(image.size)
    left = round((image.width - short_side) * offset[0])
    top = round((image.height - short_side) * offset[1])
    crop_box = (left, top, left + short_side, top + short_side)
    return np.asarray(
        image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR, crop_box)
    )
