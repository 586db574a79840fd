"""A FAISS index over the frames of all clips, which returns candidates for exact scoring.

Above `MAX_EXACT_FRAMES`, a CPU index scans 4-bit product quantization codes. Unlike inverted lists
or a graph, a scan does not assume a query distribution, and CLIP's text vectors are distributed
differently from its image vectors.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, Self

import faiss
import numpy as np

MAX_EXACT_FRAMES = 100_000
QUANTIZER_TRAINING_FRAMES = 4096
FRAMES_PER_ADD = 16_384
INITIAL_SEARCH_DEPTH = 2048
GPU_MAX_DEPTH = 2048
RESCORED_FRAMES_PER_CLIP = 64
MIN_RESCORED_CLIPS = 160
MAX_REMOVED_FRACTION = 0.2

logger = logging.getLogger(__name__)

VectorsByClip = Mapping[str, np.ndarray]
"""The vectors [frames, width] by clip id."""


def has_gpu_support() -> bool:
    """Return whether the installed FAISS is faiss-gpu."""
    return hasattr(faiss, "GpuIndexFlatIP")


class CandidateIndex:
    """A FAISS index with one slot (a range of ids) per clip. Removal marks the slot inactive."""

    def __init__(self, index: Any, vectors_by_clip: VectorsByClip, index_type: str) -> None:
        self._index = index
        self.index_type = index_type
        self._clip_ids: list[str] = []
        self._offsets = np.zeros(1, np.int64)
        self._is_active = np.zeros(0, bool)
        self._slots_by_clip: dict[str, int] = {}
        self.add_clips(vectors_by_clip)
        logger.info("Built the %s search index of %d frames", index_type, index.ntotal)

    @classmethod
    def build_exact(cls, vectors_by_clip: VectorsByClip) -> Self:
        """Build an exact CPU index of `vectors_by_clip`."""
        # Vectors are stored in float16, so this quantization is lossless.
        index = faiss.index_factory(
            _get_vector_width(vectors_by_clip), "SQfp16", faiss.METRIC_INNER_PRODUCT
        )
        return cls(index, vectors_by_clip, "exact")

    @classmethod
    def build_optimized(cls, vectors_by_clip: VectorsByClip) -> Self:
        """Build the fastest index for the size of `vectors_by_clip`. This can take seconds."""
        vector_width = _get_vector_width(vectors_by_clip)
        if faiss.get_num_gpus():
            gpu_config = faiss.GpuIndexFlatConfig()
            gpu_config.useFloat16 = True
            gpu_index = faiss.GpuIndexFlatIP(faiss.StandardGpuResources(), vector_width, gpu_config)
            return cls(gpu_index, vectors_by_clip, "gpu")
        frame_count = sum(map(len, vectors_by_clip.values()))
        if frame_count <= MAX_EXACT_FRAMES:
            return cls.build_exact(vectors_by_clip)
        # The rotation distributes CLIP's few high-variance dimensions over all subquantizers.
        factory_string = f"RR{vector_width},PQ{vector_width // 2}x4fs"
        index = faiss.index_factory(vector_width, factory_string, faiss.METRIC_INNER_PRODUCT)
        stride = max(1, frame_count // QUANTIZER_TRAINING_FRAMES)
        index.train(
            np.concatenate([batch[::stride].copy() for batch in _iterate_batches(vectors_by_clip)])
        )
        return cls(index, vectors_by_clip, "approximate")

    def is_optimal(self) -> bool:
        """Return whether a rebuild is unnecessary.

        A rebuild is necessary if it would change `index_type`, or if more than
        `MAX_REMOVED_FRACTION` of the frames belong to removed clips.
        """
        frame_count = np.diff(self._offsets)[self._is_active].sum()
        if frame_count < (1 - MAX_REMOVED_FRACTION) * self._index.ntotal:
            return False
        is_exact_optimal = frame_count <= MAX_EXACT_FRAMES and not faiss.get_num_gpus()
        return self.index_type != "exact" or is_exact_optimal

    def add_clips(self, vectors_by_clip: VectorsByClip) -> None:
        """Add the clips in `vectors_by_clip`, replacing those with the same ids."""
        for batch in _iterate_batches(vectors_by_clip):
            self._index.add(batch)
        frame_counts = np.array([len(vectors) for vectors in vectors_by_clip.values()], np.int64)
        self._offsets = np.concatenate([self._offsets, self._offsets[-1] + frame_counts.cumsum()])
        self._is_active = np.concatenate([self._is_active, np.ones(len(vectors_by_clip), bool)])
        for clip_id in vectors_by_clip:
            self.remove_clip(clip_id)
            self._slots_by_clip[clip_id] = len(self._clip_ids)
            self._clip_ids.append(clip_id)

    def remove_clip(self, clip_id: str) -> None:
        """Exclude `clip_id` from search results, if it is in the index."""
        if clip_id in self._slots_by_clip:
            self._is_active[self._slots_by_clip.pop(clip_id)] = False

    def apply_changes(
        self, previous_vectors: VectorsByClip, current_vectors: VectorsByClip
    ) -> None:
        """Apply the changes from `previous_vectors` to `current_vectors`."""
        for clip_id in previous_vectors.keys() - current_vectors.keys():
            self.remove_clip(clip_id)
        changed_clips = {
            clip_id: vectors
            for clip_id, vectors in current_vectors.items()
            if previous_vectors.get(clip_id) is not vectors
        }
        self.add_clips(changed_clips)

    def find_candidates(
        self, query_vector: np.ndarray, top_k: int
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the id and sorted best frame indices of each clip that may rank in the `top_k`."""
        min_clip_count = 2 * top_k if self.index_type == "approximate" else top_k
        frame_count = self._index.ntotal
        max_depth = min(frame_count, GPU_MAX_DEPTH) if self.index_type == "gpu" else frame_count
        search_depth = min(max(INITIAL_SEARCH_DEPTH, 32 * top_k), max_depth)
        # One clip can occupy all top ranks, so increase `search_depth` until at least
        # `min_clip_count` clips match.
        while True:
            frame_ids, slots = self._search_frames(query_vector, search_depth)
            _, first_indices = np.unique(slots, return_index=True)
            if len(first_indices) >= min(min_clip_count, len(self._slots_by_clip)):
                break
            if search_depth == max_depth:
                yield from self._iterate_all_frames()
                return
            search_depth = min(8 * search_depth, max_depth)
        for slot in slots[np.sort(first_indices)[: max(MIN_RESCORED_CLIPS, 4 * top_k)]]:
            best_frame_ids = frame_ids[slots == slot][:RESCORED_FRAMES_PER_CLIP]
            yield self._clip_ids[slot], np.sort(best_frame_ids) - self._offsets[slot]

    def _search_frames(
        self, query_vector: np.ndarray, search_depth: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return ids and slots of the active frames in the top `search_depth`, best first."""
        [scores], [frame_ids] = self._index.search(query_vector[None], search_depth)
        frame_ids = frame_ids[np.lexsort((frame_ids, -scores))]
        slots = np.searchsorted(self._offsets, frame_ids, side="right") - 1
        is_valid = (frame_ids >= 0) & self._is_active[slots]
        return frame_ids[is_valid], slots[is_valid]

    def _iterate_all_frames(self) -> Iterator[tuple[str, np.ndarray]]:
        for clip_id, slot in self._slots_by_clip.items():
            yield clip_id, np.arange(self._offsets[slot + 1] - self._offsets[slot])


def _get_vector_width(vectors_by_clip: VectorsByClip) -> int:
    return next(iter(vectors_by_clip.values())).shape[1]


def _iterate_batches(vectors_by_clip: VectorsByClip) -> Iterator[np.ndarray]:
    """Yield the vectors of `vectors_by_clip` in order, in float32 batches to limit memory.

    Each batch but the last has at least `FRAMES_PER_ADD` frames.
    """
    pending_vectors: list[np.ndarray] = []
    frame_count = 0
    for vectors in vectors_by_clip.values():
        pending_vectors.append(vectors)
        frame_count += len(vectors)
        if frame_count >= FRAMES_PER_ADD:
            yield np.concatenate(pending_vectors, dtype=np.float32)
            pending_vectors, frame_count = [], 0
    if pending_vectors:
        yield np.concatenate(pending_vectors, dtype=np.float32)
