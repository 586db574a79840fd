"""The FAISS frame index, compared with NumPy."""

import threading

import faiss
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.search import compute_recall, generate_clustered_vectors
from vidray.retrieval import faiss_index
from vidray.retrieval.frame_index import FaissIndex
from vidray.retrieval.live_index import LiveIndex
from vidray.retrieval.selectors import SelectionConfig
from vidray.store.vectors import ClipVectors


@settings(max_examples=40)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=8), st.integers(1, 10), st.integers(0, 99))
def test_index_matches_brute_force(frame_counts, top_k, seed):
    rng = np.random.default_rng(seed)
    # A clip's frames are similar, so that one clip occupies the top ranks.
    vectors_by_clip = {
        f"clip{i}": (rng.normal(size=8) + 0.1 * rng.normal(size=(frame_count, 8))).astype(
            np.float32
        )
        for i, frame_count in enumerate(frame_counts)
    }
    index = FaissIndex(
        ClipVectors(clip_id, np.arange(len(vectors)) / 2, vectors)
        for clip_id, vectors in vectors_by_clip.items()
    )
    query_vector = rng.normal(size=8).astype(np.float32)
    scores_by_clip = {
        clip_id: vectors @ query_vector for clip_id, vectors in vectors_by_clip.items()
    }

    expected_clip_ids = sorted(scores_by_clip, key=lambda clip_id: -scores_by_clip[clip_id].max())[
        :top_k
    ]
    hits = [(hit.clip, hit.seconds) for hit in index.search_clips(query_vector, top_k)]
    assert hits == [
        (clip_id, scores_by_clip[clip_id].argmax() / 2) for clip_id in expected_clip_ids
    ]
    np.testing.assert_allclose(
        index.compute_clip_scores(list(vectors_by_clip), query_vector[None])[0],
        [frame_scores.max() for frame_scores in scores_by_clip.values()],
        atol=1e-5,
    )
    for clip_id, frame_scores in scores_by_clip.items():
        [retrieved_frames] = index.retrieve_frames(
            [clip_id], query_vector[None], [SelectionConfig("topk", 3)]
        )
        assert set(retrieved_frames.frame_indices) == set((-frame_scores).argsort()[:3])
        np.testing.assert_array_equal(
            retrieved_frames.vectors, vectors_by_clip[clip_id][retrieved_frames.frame_indices]
        )


def rank_clips(clips, query_vector, top_k):
    max_scores = {
        clip_vectors.clip: (clip_vectors.vectors.astype(np.float32) @ query_vector).max()
        for clip_vectors in clips
    }
    return sorted(max_scores, key=lambda clip_id: -max_scores[clip_id])[:top_k]


def search_clip_ids(index, query_vector, top_k):
    return [hit.clip for hit in index.search_clips(query_vector, top_k)]


@settings(max_examples=40)
@given(st.lists(st.sampled_from([*range(6), "refit"]), max_size=20))
def test_search_reflects_added_and_removed_clips(operations):
    clips, [query_vector] = generate_clustered_vectors(60, 10, 1, width=8)
    index, added_clip_indices = FaissIndex([]), set()
    for operation in operations:
        if operation == "refit":
            index.rebuild_search_index()
        else:
            index.remove_clip(
                clips[operation].clip
            ) if operation in added_clip_indices else index.add_clip(clips[operation])
            added_clip_indices ^= {operation}
        assert search_clip_ids(index, query_vector, 3) == rank_clips(
            [clips[i] for i in added_clip_indices], query_vector, 3
        )


@pytest.mark.parametrize("frames_per_clip", [10, 1000])
def test_large_index_is_approximate_with_high_recall(monkeypatch, caplog, frames_per_clip):
    caplog.set_level("INFO", "vidray")
    monkeypatch.setattr(faiss_index, "MAX_EXACT_FRAMES", 10_000)
    clips, query_vectors = generate_clustered_vectors(30_000, frames_per_clip, 20, width=64)
    index = FaissIndex(clips[:5])
    index.rebuild_search_index()
    assert "approximate" not in caplog.text
    for clip_vectors in clips[5:-1]:
        index.add_clip(clip_vectors)
    index.rebuild_search_index()
    assert "approximate" in caplog.text
    index.add_clip(clips[-1])
    assert (
        compute_recall(
            clips,
            query_vectors,
            [index.search_clips(query_vector, 10) for query_vector in query_vectors],
        )
        >= 0.95
    )
    assert search_clip_ids(index, clips[-1].vectors[0].astype(np.float32), 1) == [clips[-1].clip]
    top_clip_id, second_clip_id = rank_clips(clips, query_vectors[0], 2)
    index.remove_clip(top_clip_id)
    assert search_clip_ids(index, query_vectors[0], 1) == [second_clip_id]


def test_rebuild_neither_blocks_nor_loses_concurrent_changes(monkeypatch):
    clips, [query_vector] = generate_clustered_vectors(60, 10, 1, width=8)
    index, build_index = FaissIndex(clips[:3]), faiss_index.CandidateIndex.build_optimized

    def modify_index():
        index.remove_clip(clips[0].clip)
        index.add_clip(clips[3])

    def build_modified_index(vectors):
        thread = threading.Thread(target=modify_index)
        thread.start()
        thread.join(10)
        assert not thread.is_alive()
        return build_index(vectors)

    monkeypatch.setattr(faiss_index.CandidateIndex, "build_optimized", build_modified_index)
    index.rebuild_search_index()
    assert search_clip_ids(index, query_vector, 9) == rank_clips(clips[1:4], query_vector, 9)


def test_gpu_index_limits_search_depth(monkeypatch):
    """faiss-gpu returns at most 2,048 results. A flat CPU index replaces it here."""
    search_depths = []

    class FakeGpuIndex(faiss.IndexFlatIP):
        def __init__(self, resources, width, options):
            super().__init__(width)

        def search(self, queries, depth):
            search_depths.append(depth)
            return super().search(queries, depth)

    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 1)
    monkeypatch.setattr(faiss, "GpuIndexFlatIP", FakeGpuIndex, raising=False)
    for name in ("GpuIndexFlatConfig", "StandardGpuResources"):
        monkeypatch.setattr(faiss, name, type(name, (), {}), raising=False)
    clips, _ = generate_clustered_vectors(9000, 3000, 1, width=64)
    index, query_vector = FaissIndex(clips), clips[0].vectors.astype(np.float32).mean(axis=0)
    index.rebuild_search_index()
    assert search_clip_ids(index, query_vector, 3) == rank_clips(clips, query_vector, 3)
    assert search_depths == [2048]


def test_live_index_recovers_from_missed_notifications():
    class DictVectorSource(dict):
        list_clip_ids = dict.keys
        read_clip_vectors = dict.get

    (static_clip, deleted_clip, queried_clip, added_clip), [query_vector] = (
        generate_clustered_vectors(40, 10, 1, width=8)
    )
    vector_source = DictVectorSource({deleted_clip.clip: deleted_clip})
    index = LiveIndex([static_clip], vector_source)
    vector_source.clear()
    vector_source.update({queried_clip.clip: queried_clip, added_clip.clip: added_clip})
    [retrieved_frames] = index.retrieve_frames(
        [queried_clip.clip], query_vector[None], [SelectionConfig("topk", 10)]
    )
    np.testing.assert_array_equal(retrieved_frames.vectors, queried_clip.vectors)
    index.sync_all_clips()
    assert search_clip_ids(index, query_vector, 9) == rank_clips(
        [static_clip, queried_clip, added_clip], query_vector, 9
    )
