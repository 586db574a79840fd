"""Similarity search over frame vectors, within one clip or across clips.

Only search imports FAISS, so that frame selection works on a host without it.
"""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from vidray.errors import StoreError
from vidray.retrieval.selectors import SelectionConfig, select_frame_indices
from vidray.store.vectors import ClipVectors

if TYPE_CHECKING:
    from vidray.retrieval.faiss_index import CandidateIndex


@dataclass(frozen=True)
class RelevanceScores:
    """The timestamp and the query similarity of every frame of a clip, each [frames]."""

    seconds: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True)
class RetrievedFrames(ClipVectors):
    """Selected frames, with their vectors so that torch can recompute scores with gradients."""

    frame_indices: np.ndarray
    relevance: RelevanceScores


@dataclass(frozen=True)
class Hit:
    """A clip's best-matching frame in a search."""

    clip: str
    seconds: float
    score: float


class FrameIndex(Protocol):
    """The frame vectors of many clips. Query vectors are float32 [width]."""

    def retrieve_frames(
        self, clips: Sequence[str], queries: np.ndarray, selections: Sequence[SelectionConfig]
    ) -> list[RetrievedFrames]:
        """Select frames of `clips[i]` for `queries[i]`, as `selections[i]` specifies."""

    def search_clips(self, query: np.ndarray, top: int) -> list[Hit]:
        """Return the best frame of each of the `top` best clips for `query`, best first."""

    def compute_clip_scores(self, clips: Sequence[str], queries: np.ndarray) -> np.ndarray:
        """Return the maximum frame score for `queries` in `clips`, as [queries, clips]."""


def select_top_hits(hits: Iterable[Hit], top: int) -> list[Hit]:
    """Return the best hit of the `top` best clips in `hits`. Ties sort by `clip`, `seconds`."""
    hits_by_clip: dict[str, Hit] = {}
    for hit in sorted(hits, key=lambda hit: (-hit.score, hit.clip, hit.seconds)):
        hits_by_clip.setdefault(hit.clip, hit)
    return list(hits_by_clip.values())[:top]


class FaissIndex:
    """A thread-safe in-memory `FrameIndex`.

    Selection within a clip is exact. Search is approximate if the frame count exceeds
    `MAX_EXACT_FRAMES` when a CPU index is rebuilt.
    """

    def __init__(self, clips: Iterable[ClipVectors]) -> None:
        self._clips: dict[str, ClipVectors] = {}
        # Built lazily by the first `search_clips` call, because training never searches.
        self._candidate_index: CandidateIndex | None = None
        self._lock = threading.Lock()
        self._rebuild_lock = threading.Lock()
        for clip_vectors in clips:
            self.add_clip(clip_vectors)

    def __contains__(self, clip_id: str) -> bool:
        return clip_id in self._clips

    def add_clip(self, clip_vectors: ClipVectors) -> None:
        """Add `clip_vectors`, replacing any clip with the same id."""
        # Copy, since an array view would keep the entire source file's buffer in memory.
        clip_vectors = replace(clip_vectors, vectors=clip_vectors.vectors.copy())
        with self._lock:
            self._clips[clip_vectors.clip] = clip_vectors
            if self._candidate_index:
                self._candidate_index.add_clips({clip_vectors.clip: clip_vectors.vectors})

    def remove_clip(self, clip_id: str) -> None:
        """Remove `clip_id`, or raise `KeyError` if it is not in the index."""
        with self._lock:
            del self._clips[clip_id]
            if self._candidate_index:
                self._candidate_index.remove_clip(clip_id)

    def rebuild_search_index(self) -> None:
        """Rebuild `_candidate_index` unless `is_optimal()` is true, without blocking queries."""
        from vidray.retrieval.faiss_index import CandidateIndex

        if not self._rebuild_lock.acquire(blocking=False):
            return
        try:
            with self._lock:
                if self._candidate_index and self._candidate_index.is_optimal():
                    return
                vectors_by_clip = self._get_vectors_by_clip()
            candidate_index = (
                CandidateIndex.build_optimized(vectors_by_clip) if vectors_by_clip else None
            )
            with self._lock:
                if candidate_index:
                    candidate_index.apply_changes(vectors_by_clip, self._get_vectors_by_clip())
                self._candidate_index = candidate_index
        finally:
            self._rebuild_lock.release()

    def retrieve_frames(
        self, clips: Sequence[str], queries: np.ndarray, selections: Sequence[SelectionConfig]
    ) -> list[RetrievedFrames]:
        retrieved_frames = []
        for clip_id, query_vector, selection in zip(clips, queries, selections, strict=True):
            seconds, vectors = self._get_frame_arrays(clip_id)
            relevance = RelevanceScores(seconds, _compute_frame_scores(vectors, query_vector))
            frame_indices = select_frame_indices(relevance.scores, vectors, selection)
            retrieved_frames.append(
                RetrievedFrames(
                    clip_id,
                    seconds[frame_indices],
                    vectors[frame_indices],
                    frame_indices,
                    relevance,
                )
            )
        return retrieved_frames

    def search_clips(self, query: np.ndarray, top: int) -> list[Hit]:
        from vidray.retrieval.faiss_index import CandidateIndex

        hits = []
        with self._lock:
            if not self._clips:
                return []
            if not self._candidate_index:
                self._candidate_index = CandidateIndex.build_exact(self._get_vectors_by_clip())
            for clip_id, frame_indices in self._candidate_index.find_candidates(query, top):
                clip_vectors = self._clips[clip_id]
                scores = _compute_frame_scores(
                    clip_vectors.vectors[frame_indices].astype(np.float32), query
                )
                seconds = clip_vectors.seconds[frame_indices[scores.argmax()]]
                hits.append(Hit(clip_id, float(seconds), float(scores.max())))
        return select_top_hits(hits, top)

    def compute_clip_scores(self, clips: Sequence[str], queries: np.ndarray) -> np.ndarray:
        score_columns = [
            (queries @ self._get_frame_arrays(clip_id)[1].T).max(axis=1) for clip_id in clips
        ]
        return np.stack(score_columns, axis=1)

    def _get_frame_arrays(self, clip_id: str) -> tuple[np.ndarray, np.ndarray]:
        if (clip_vectors := self._clips.get(clip_id)) is None:
            raise StoreError(f"The index has no clip {clip_id!r}.")
        return clip_vectors.seconds, clip_vectors.vectors.astype(np.float32)

    def _get_vectors_by_clip(self) -> dict[str, np.ndarray]:
        return {clip_id: clip_vectors.vectors for clip_id, clip_vectors in self._clips.items()}


def _compute_frame_scores(frame_vectors: np.ndarray, query_vector: np.ndarray) -> np.ndarray:
    # Unlike a BLAS product, `einsum` gives identical frames bit-identical scores.
    return np.einsum("nd,d->n", frame_vectors, query_vector)
