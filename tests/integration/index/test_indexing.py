"""`index`, the actor pool and `search`."""

import numpy as np
import pytest
import ray

import vidray
from support.models import create_tiny_clip_model
from support.stores import make_store
from support.videos import write_video
from vidray.errors import StoreError
from vidray.models.encoders import load_encoder
from vidray.retrieval.frame_index import FaissIndex
from vidray.retrieval.selectors import SelectionConfig
from vidray_pipelines.index.build import ensure_index, index
from vidray_pipelines.index.pool import open_index_pool


def test_search_ranks_clips_by_maximum_frame_score(solid_color_store, clip_directory):
    encoder = load_encoder(clip_directory)
    [query_vector] = encoder.embed_texts(["a red screen"])
    max_scores = {
        clip_id: (
            encoder.embed_images(solid_color_store.frames(clip_id, "fps").jpegs) @ query_vector
        ).max()
        for clip_id in solid_color_store.clips()["id"].to_pylist()
    }
    hits = vidray.search(solid_color_store.location, "a red screen", top=5, model=clip_directory)
    hit_scores = [hit.score for hit in hits]
    assert len({hit.clip for hit in hits}) == 5
    assert hit_scores == pytest.approx(sorted(max_scores.values(), reverse=True)[:5], abs=1e-3)
    assert hit_scores == pytest.approx([max_scores[hit.clip] for hit in hits], abs=1e-3)


def test_pool_matches_local_index_after_actor_restart(cluster, solid_color_store, clip_directory):
    stored_vectors = ensure_index(solid_color_store, clip_directory)
    local_index = FaissIndex(stored_vectors.read_vectors())
    clip_ids = solid_color_store.clips()["id"].to_pylist()[::-1]
    query_vectors = np.random.default_rng(0).normal(size=(len(clip_ids), 16)).astype(np.float32)
    selections = [SelectionConfig("mmr", 3)] * len(clip_ids)

    def retrieve_frame_indices(frame_index):
        retrieved_frames = frame_index.retrieve_frames(clip_ids, query_vectors, selections)
        return [
            (clip_frames.clip, clip_frames.frame_indices.tolist())
            for clip_frames in retrieved_frames
        ]

    with open_index_pool(stored_vectors, actor_count=2) as index_pool:
        hits_per_actor = ray.get(
            [
                actor.call_method.remote("search_clips", query_vectors[0], 99)
                for actor in index_pool.actors
            ]
        )
        assert all(hits_per_actor)
        assert sorted(hit.clip for hits in hits_per_actor for hit in hits) == sorted(clip_ids)
        ray.kill(index_pool.actors[0], no_restart=False)
        assert index_pool.search_clips(query_vectors[0], 7) == local_index.search_clips(
            query_vectors[0], 7
        )
        np.testing.assert_array_equal(
            index_pool.compute_clip_scores(clip_ids, query_vectors),
            local_index.compute_clip_scores(clip_ids, query_vectors),
        )
        assert retrieve_frame_indices(index_pool) == retrieve_frame_indices(local_index)


def test_index_embeds_only_new_and_changed_clips(
    cluster, local_execution, clip_directory, tmp_path
):
    def write_clips(**durations_seconds):
        return {
            clip_id: write_video(tmp_path / f"{clip_id}.mp4", [(9, 40 * seconds, 9)] * seconds)
            for clip_id, seconds in durations_seconds.items()
        }

    store_location = make_store(tmp_path / "store", write_clips(a=2, b=3)).location
    assert index(store_location, model=clip_directory).embedded == 5
    assert index(store_location, model=clip_directory).embedded == 0

    store = make_store(store_location, write_clips(a=2, b=4, c=1), clips_per_shard=1)
    with pytest.raises(StoreError, match="not indexed yet"):
        vidray.search(store_location, "green", model=clip_directory)
    report = index(store_location, model=clip_directory, workers=1)
    assert (report.frames, report.embedded) == (7, 5)
    clip_vectors = ensure_index(store, clip_directory).read_vectors()
    assert {entry.clip: len(entry.seconds) for entry in clip_vectors} == {"a": 2, "b": 4, "c": 1}


def test_search_and_index_reject_vectors_of_another_encoder(solid_color_store, tmp_path):
    unindexed_encoder = create_tiny_clip_model(tmp_path / "encoder", seed=1)
    with pytest.raises(StoreError, match="made by another encoder"):
        vidray.search(solid_color_store.location, "red", model=unindexed_encoder)
    with pytest.raises(StoreError, match="made by another encoder"):
        ensure_index(solid_color_store, unindexed_encoder)
