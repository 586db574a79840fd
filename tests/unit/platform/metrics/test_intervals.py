import numpy as np
import pytest
from scipy import stats

from vidray.metrics.intervals import estimate_mean, estimate_mean_and_gain


def test_gain_interval_matches_paired_t_test_for_independent_samples():
    scores, baseline_scores = np.random.default_rng(0).random((2, 200)) < [[0.5], [0.4]]
    scores, baseline_scores = scores.astype(float), baseline_scores.astype(float)
    _, gain = estimate_mean_and_gain(scores, baseline_scores, [str(i) for i in range(200)])
    expected_interval = stats.ttest_rel(scores, baseline_scores).confidence_interval()
    assert (gain.low, gain.high) == pytest.approx(
        (100 * expected_interval.low, 100 * expected_interval.high)
    )


def test_interval_is_unchanged_by_duplicate_questions():
    scores, clip_ids = [1, 0, 0, 1, 1, 0, 1, 1] * 5, [str(i) for i in range(40)]
    assert vars(estimate_mean(scores * 7, clip_ids * 7)) == pytest.approx(
        vars(estimate_mean(scores, clip_ids))
    )


def test_interval_spans_full_range_for_one_clip():
    assert f"{estimate_mean([1, 0], ['a', 'a']):.0f}" == "50 (0 to 100)"


def test_interval_has_nonzero_width_at_zero_variance():
    clip_ids = list("abcdefghij")
    binomial_interval = stats.binomtest(10, 10).proportion_ci()
    assert estimate_mean([1] * 10, clip_ids).low == pytest.approx(100 * binomial_interval.low)
    assert f"{estimate_mean([0] * 10, clip_ids):.0f}" == "0 (0 to 31)"
    baseline = [0, 1] * 5
    assert f"{estimate_mean_and_gain([0, 1] * 5, baseline, clip_ids)[1]:.0f}" == "0 (-31 to 31)"
    assert f"{estimate_mean_and_gain(baseline, baseline, clip_ids)[1]:.0f}" == "0 (0 to 0)"
