"""The frame selectors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vidray.retrieval.selectors import SELECTORS, SelectionConfig, select_frame_indices


def normalize_vectors(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def run_selector(selector, scores, k, vectors=None, **options):
    scores = np.array(scores, np.float32)
    vectors = np.eye(len(scores), dtype=np.float32) if vectors is None else vectors
    return select_frame_indices(scores, vectors, SelectionConfig(selector, k, **options)).tolist()


@pytest.mark.parametrize("selector", SELECTORS)
@settings(max_examples=40)
@given(
    image_indices=st.lists(st.integers(0, 4), min_size=1, max_size=40),
    k=st.integers(1, 12),
    annealing_factor=st.floats(0, 1),
    seed=st.none() | st.integers(0, 99),
)
def test_selector_returns_distinct_sorted_indices(
    selector, image_indices, k, annealing_factor, seed
):
    """`image_indices` has at most 5 distinct values, so repeats and constant scores are common."""
    image_vectors = normalize_vectors(np.random.default_rng(0).normal(size=(6, 8)))
    scores = (image_vectors @ image_vectors[5])[image_indices]
    with np.errstate(all="raise", under="ignore"):
        selected_indices = run_selector(
            selector,
            scores,
            k,
            image_vectors[image_indices],
            annealing_factor=annealing_factor,
            seed=seed,
        )
    assert selected_indices == sorted(set(selected_indices))
    assert len(selected_indices) == min(k, len(image_indices))
    assert set(selected_indices) <= set(range(len(image_indices)))


@settings(max_examples=40)
@given(st.permutations(range(20)), st.integers(1, 19))
def test_topk_selects_highest_scores(scores, k):
    assert sorted(scores[i] for i in run_selector("topk", scores, k)) == list(range(20 - k, 20))


def test_topk_spacing_decreases_with_annealing_factor():
    scores = -abs(np.arange(24) - 10.1)
    assert run_selector("topk", scores, 3, annealing_factor=1.0) == [5, 10, 15]
    assert run_selector("topk", scores, 3, annealing_factor=0.5) == [7, 10, 13]
    assert run_selector("topk", scores, 3, annealing_factor=0.0) == [9, 10, 11]


def test_uniform_selects_midpoints_unless_seeded():
    assert run_selector("uniform", range(15), 5) == [1, 4, 7, 10, 13]
    sampled_indices = np.array(
        [run_selector("uniform", range(15), 5, seed=seed) for seed in range(50)]
    )
    assert (sampled_indices // 3 == np.arange(5)).all()
    assert set(sampled_indices.ravel()) == set(range(15))


@pytest.mark.parametrize("selector", ["mmr", "quantile"])
def test_selector_is_uniform_for_constant_scores(selector):
    assert run_selector(selector, [0.2] * 15, 5) == run_selector("uniform", [0.2] * 15, 5)


def test_mmr_prefers_distinct_scene_to_duplicates():
    scene_indices = [0] * 5 + [1] * 5 + [2] * 5
    scores, vectors = (
        np.array([0.30, 0.10, 0.29])[scene_indices],
        np.eye(3, dtype=np.float32)[scene_indices],
    )
    assert {scene_indices[i] for i in run_selector("topk", scores, 2, vectors)} == {0}
    assert {scene_indices[i] for i in run_selector("mmr", scores, 2, vectors)} == {0, 2}


def test_quantile_selects_evenly_from_equal_peaks():
    scores = np.full(100, 0.1)
    scores[10:20] = scores[70:80] = 0.3
    assert run_selector("quantile", scores, 4) == [12, 17, 72, 77]
