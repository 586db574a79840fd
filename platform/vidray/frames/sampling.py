"""Divides a clip into time slots and selects one displayed frame per slot."""

import math
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from vidray.errors import DecodeError, VidrayError
from vidray.frames.limits import MAX_SLOTS, check_duration
from vidray.runtime.limits import validate_integer

Indices = NDArray[np.int64]
Seconds = NDArray[np.float64]

# This tolerance is far below a frame's duration and far above a slot boundary's rounding error.
_TOLERANCE_SECONDS = 1e-7


@dataclass(frozen=True)
class Timeline:
    """The frames of a clip in display order."""

    seconds: Seconds  # Presentation times, from 0. Each frame is displayed until the next.
    decode_costs: Indices  # The number of packets between each frame and its entry keyframe.
    duration: float  # The end time of the last frame in seconds; 0 for a still image.


@dataclass(frozen=True)
class Trim:
    """The time range to read, in seconds from the file's first frame. None is unbounded."""

    start: float | None = None
    end: float | None = None

    def __post_init__(self) -> None:
        if self.start is not None and not (_is_finite_number(self.start) and self.start >= 0):
            raise DecodeError(f"bad trim: start must be 0 or more seconds, got {self.start!r}")
        if self.end is not None and not (
            _is_finite_number(self.end) and self.end > (self.start or 0)
        ):
            raise DecodeError(
                f"bad trim: end must be after start ({self.start or 0} s), got {self.end!r}"
            )

    def resolve_bounds(self, duration: float) -> tuple[float, float]:
        """Return `start` and `end`. Annotations often exceed `duration`, so `end` is clamped."""
        start_seconds = float(self.start or 0)
        if start_seconds and start_seconds >= duration:
            raise DecodeError(
                f"bad trim: start is {start_seconds:g} s, but the clip lasts {duration:g} s"
            )
        end_seconds = duration if self.end is None else min(float(self.end), duration)
        check_duration(end_seconds - start_seconds)
        return start_seconds, end_seconds


@dataclass(frozen=True)
class FrameSampler:
    """Selects frames from `count` equal slots, or from slots of 1/`fps` seconds."""

    fps: float | None = None
    count: int | None = None
    is_exact: bool = False  # Select the frame at a slot's midpoint, ignoring `decode_costs`.

    def __post_init__(self) -> None:
        if (self.fps is None) == (self.count is None):
            raise VidrayError(f"Pass either fps or count, got fps={self.fps}, count={self.count}.")
        if self.count is not None:
            validate_integer("count", self.count, 1, MAX_SLOTS)
        elif not (self.fps is not None and _is_finite_number(self.fps) and self.fps > 0):
            raise VidrayError(f"fps must be a number above 0, got {self.fps!r}.")

    def compute_boundaries(self, start_seconds: float, end_seconds: float) -> Seconds:
        """Return the [slot_count + 1] slot boundaries from `start_seconds` to `end_seconds`."""
        if self.fps is None:
            assert self.count is not None
            return np.linspace(start_seconds, end_seconds, self.count + 1)
        fps = float(self.fps)
        slot_count = (end_seconds - start_seconds + _TOLERANCE_SECONDS) * fps
        if slot_count > MAX_SLOTS:
            raise VidrayError(f"fps={fps:g} selects more than {MAX_SLOTS:,} frames. Lower it.")
        # Rounding drops a last slot that is shorter than half of 1/`fps`.
        return np.minimum(
            start_seconds + np.arange(max(1, math.floor(slot_count + 0.5)) + 1) / fps, end_seconds
        )

    def select_frames(
        self, timeline: Timeline, start_seconds: float, end_seconds: float
    ) -> Indices:
        """Return one index into `timeline` per slot from `start_seconds` to `end_seconds`."""
        boundaries = self.compute_boundaries(start_seconds, end_seconds)
        midpoints = (boundaries[:-1] + boundaries[1:]) / 2
        indices = np.searchsorted(timeline.seconds, midpoints + _TOLERANCE_SECONDS, "right") - 1
        if self.is_exact:
            return indices
        # Only frames that start within a slot are candidates, so that adjacent slots differ
        # where possible. A slot without candidates uses the frame displayed at its midpoint.
        start_indices = np.searchsorted(timeline.seconds, boundaries - _TOLERANCE_SECONDS).tolist()
        for slot, (start_index, stop_index) in enumerate(pairwise(start_indices)):
            if start_index < stop_index:
                indices[slot] = start_index + timeline.decode_costs[start_index:stop_index].argmin()
        return indices


def _is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
