"""An index that stays synchronized with clips that are added to and deleted from storage."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from vidray.retrieval.frame_index import FaissIndex, FrameIndex, RetrievedFrames
from vidray.retrieval.selectors import SelectionConfig
from vidray.store.vectors import ClipVectors


class MutableVectorSource(Protocol):
    """A source of vectors whose clips can be added and deleted. A clip id is never reused."""

    def list_clip_ids(self) -> Iterable[str]:
        """Return the ids of the clips that currently have vectors."""

    def read_clip_vectors(self, clip: str) -> ClipVectors | None:
        """Return the vectors of `clip`, or None if it has none."""


class LiveFrameIndex(FrameIndex, Protocol):
    """A `FrameIndex` that can be synchronized with its vector source."""

    def sync_clip(self, clip: str) -> None:
        """Add or remove `clip`, so that the index matches the vector source."""

    def sync_all_clips(self) -> None:
        """Synchronize all clips, and rebuild the search index if it is no longer optimal."""


class LiveIndex(FaissIndex):
    """An index that mirrors `vector_source`. Sync calls may be repeated, reordered or lost."""

    def __init__(
        self,
        static_clips: Iterable[ClipVectors],
        vector_source: MutableVectorSource,
        is_owned: Callable[[str], bool] = lambda clip_id: True,
    ) -> None:
        super().__init__(static_clips)
        self._vector_source = vector_source
        self._is_owned = is_owned
        self._synced_clip_ids: set[str] = set()
        self._sync_lock = threading.Lock()
        self._sync_changed_clips()

    def sync_clip(self, clip: str) -> None:
        with self._sync_lock:
            clip_vectors = self._vector_source.read_clip_vectors(clip)
            if clip_vectors and clip not in self._synced_clip_ids:
                self.add_clip(clip_vectors)
                self._synced_clip_ids.add(clip)
            elif not clip_vectors and clip in self._synced_clip_ids:
                self.remove_clip(clip)
                self._synced_clip_ids.remove(clip)

    def sync_all_clips(self) -> None:
        self._sync_changed_clips()
        self.rebuild_search_index()

    def retrieve_frames(
        self, clips: Sequence[str], queries: np.ndarray, selections: Sequence[SelectionConfig]
    ) -> list[RetrievedFrames]:
        for clip_id in clips:
            if clip_id not in self:
                self.sync_clip(clip_id)
        return super().retrieve_frames(clips, queries, selections)

    def _sync_changed_clips(self) -> None:
        stored_clip_ids = set(filter(self._is_owned, self._vector_source.list_clip_ids()))
        for clip_id in stored_clip_ids ^ self._synced_clip_ids:
            self.sync_clip(clip_id)
