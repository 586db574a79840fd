"""Selectors, which select k frames of a clip from their similarity scores."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

NO_VIDEO = "none"
"""The selector name of the text-only baseline, which skips retrieval and uses a grey frame."""
MAX_SELECTED_FRAMES = 64
MMR_RELEVANCE_WEIGHT = 0.7
QUANTILE_TEMPERATURE = 0.01


@dataclass(frozen=True)
class SelectionConfig:
    """A key of `SELECTORS`, with the frame count `k` and the options of training."""

    selector: str
    k: int
    annealing_factor: float = 0.0
    """Top-k suppresses frames within `annealing_factor * (frames // 2k)` of a selected frame."""
    seed: int | None = None
    """If set, `uniform` samples a random frame of each segment instead of its midpoint."""


Selector = Callable[[np.ndarray, np.ndarray, SelectionConfig], np.ndarray]
"""(scores [n], unit vectors [n, width], config with k < n) -> k distinct frame indices."""


def select_uniform(scores: np.ndarray, vectors: np.ndarray, config: SelectionConfig) -> np.ndarray:
    """Select one frame from each of `config.k` equal segments, regardless of `scores`."""
    frame_count, k = len(scores), config.k
    if config.seed is None:
        return (2 * np.arange(k) + 1) * frame_count // (2 * k)
    segment_bounds = np.arange(k + 1) * frame_count // k
    return np.random.default_rng(config.seed).integers(segment_bounds[:-1], segment_bounds[1:])


def select_top_k(scores: np.ndarray, vectors: np.ndarray, config: SelectionConfig) -> np.ndarray:
    """Select the `config.k` highest `scores`.

    If `config.annealing_factor` is positive, each selection suppresses the frames within
    `window_radius` of it.
    """
    window_radius = round(len(scores) // (2 * config.k) * config.annealing_factor)
    is_suppressed = np.zeros(len(scores), bool)
    selected_indices: list[int] = []
    skipped_indices: list[int] = []
    for index in np.argsort(-scores, kind="stable").tolist():
        if is_suppressed[index]:
            skipped_indices.append(index)
            continue
        selected_indices.append(index)
        if len(selected_indices) == config.k:
            break
        is_suppressed[max(0, index - window_radius) : index + window_radius + 1] = True
    return np.array((selected_indices + skipped_indices)[: config.k])


def select_marginal_relevance(
    scores: np.ndarray, vectors: np.ndarray, config: SelectionConfig
) -> np.ndarray:
    """Greedily select frames with high `scores` whose `vectors` differ from those selected."""
    if np.ptp(scores) == 0:
        return select_uniform(scores, vectors, config)
    # Text-image cosines have a smaller range than image-image ones, so both are scaled to [0, 1].
    relevance_scores = (scores - scores.min()) / np.ptp(scores)
    selected_indices = [int(scores.argmax())]
    max_similarity = vectors @ vectors[selected_indices[0]]
    distance_range = max(1 - float(max_similarity.min()), 1e-6)
    while len(selected_indices) < config.k:
        diversity_scores = (1 - MMR_RELEVANCE_WEIGHT) * (1 - max_similarity) / distance_range
        mmr_scores = MMR_RELEVANCE_WEIGHT * relevance_scores + diversity_scores
        mmr_scores[selected_indices] = -np.inf
        selected_indices.append(int(mmr_scores.argmax()))
        max_similarity = np.maximum(max_similarity, vectors @ vectors[selected_indices[-1]])
    return np.array(selected_indices)


def select_quantiles(
    scores: np.ndarray, vectors: np.ndarray, config: SelectionConfig
) -> np.ndarray:
    """Select `config.k` frames at evenly spaced quantiles of a distribution over time.

    The distribution is `softmax(scores / QUANTILE_TEMPERATURE)`.
    """
    weights = np.exp((scores.astype(np.float64) - scores.max()) / QUANTILE_TEMPERATURE)
    quantile_levels = (np.arange(config.k) + 0.5) / config.k * weights.sum()
    quantile_indices = np.searchsorted(weights.cumsum(), quantile_levels, side="right")
    # Several quantiles can map to one frame, so the highest-scoring frames fill the remainder.
    candidate_indices = [*quantile_indices, *np.argsort(-scores, kind="stable")[: config.k]]
    return np.array(list(dict.fromkeys(map(int, candidate_indices)))[: config.k])


SELECTORS: dict[str, Selector] = {
    "uniform": select_uniform,
    "topk": select_top_k,
    "mmr": select_marginal_relevance,
    "quantile": select_quantiles,
}


def select_frame_indices(
    scores: np.ndarray, vectors: np.ndarray, config: SelectionConfig
) -> np.ndarray:
    """Return the sorted indices of `config.k` selected frames, or all if there are fewer."""
    if len(scores) <= config.k:
        return np.arange(len(scores))
    return np.sort(SELECTORS[config.selector](scores, vectors, config))
