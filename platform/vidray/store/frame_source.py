"""The interface through which models read the JPEG frames that they select."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

from vidray.schema import JpegFrames, View
from vidray.store.reader import Store

MAX_PREFETCHED_FRAMES = 256


class FrameSource(Protocol):
    """Reads frames by clip id. `Store` implements it."""

    def frames(self, clip: str, view: View, positions: Sequence[int] | None = None) -> JpegFrames:
        """Return all frames of `view` of `clip`, or those at `positions`, in that order."""

    def frame_count(self, clip: str, view: View) -> int: ...


@dataclass(frozen=True)
class PrefetchedFrameSource:
    """A `store` with the clips of at most `MAX_PREFETCHED_FRAMES` frames preloaded.

    Whole clips are preloaded, because frame indices are unknown before a model step.
    """

    store: Store
    prefetched_frames: dict[str, JpegFrames] = field(default_factory=dict)

    @classmethod
    def from_store(cls, store: Store, clip_ids: Sequence[str]) -> Self:
        """Preload the `fps` view of `clip_ids` with at most `MAX_PREFETCHED_FRAMES` frames."""
        prefetched_frames = {}
        for clip_id in set(clip_ids):
            if (frame_count := store.frame_count(clip_id, "fps")) <= MAX_PREFETCHED_FRAMES:
                frames = store.frames(clip_id, "fps")
                prefetched_frames[clip_id] = frames.select_frames(range(frame_count))
        return cls(store, prefetched_frames)

    def frames(self, clip: str, view: View, positions: Sequence[int] | None = None) -> JpegFrames:
        if view == "fps" and clip in self.prefetched_frames:
            return self.prefetched_frames[clip].select_frames(positions)
        return self.store.frames(clip, view, positions)

    def frame_count(self, clip: str, view: View) -> int:
        return self.store.frame_count(clip, view)
