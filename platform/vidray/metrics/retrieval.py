"""Recall and median rank. Tied ranks are scored by their expectation under random tie-breaking."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vidray.errors import VidrayError


class Ranks(NamedTuple):
    """For each query, the number of candidates that score higher than and equal to the target."""

    above: NDArray[np.int64]
    tied: NDArray[np.int64]


def rank_of(scores: NDArray[Any], truth: ArrayLike) -> Ranks:
    """Rank the candidate `truth[query]` among `scores[query, candidate]`; higher is better."""
    if np.isnan(scores).any():
        raise VidrayError("Some retrieval scores are NaN: the model has diverged or overflowed.")
    target_scores = np.take_along_axis(scores, np.asarray(truth, dtype=np.int64)[:, None], axis=1)
    return Ranks((scores > target_scores).sum(axis=1), (scores == target_scores).sum(axis=1) - 1)


def compute_expected_recall(above: ArrayLike, tied: ArrayLike, k: int) -> NDArray[np.float64]:
    """Return each target's probability of a top-`k` rank, given its `above` and `tied` counts."""
    return np.clip((k - np.asarray(above)) / (np.asarray(tied) + 1), 0.0, 1.0)


def score_ranks(above: ArrayLike, tied: ArrayLike) -> dict[str, float]:
    """Return `r1`, `r5`, `r10` and `median_rank` from the `Ranks` fields `above` and `tied`."""
    if not np.size(above):
        raise VidrayError("There are no queries to score.")
    scores = {
        f"r{k}": 100 * float(compute_expected_recall(above, tied, k).mean()) for k in (1, 5, 10)
    }
    return scores | {"median_rank": float(np.median(1 + np.asarray(above) + np.asarray(tied) / 2))}
