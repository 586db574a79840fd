"""95% confidence intervals for a mean score, and for its paired difference from a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


@dataclass(frozen=True)
class Estimate:
    """A mean and the bounds of its confidence interval, in per cent."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def estimate_mean(scores: ArrayLike, groups: Sequence[str], *, min_score: float = 0.0) -> Estimate:
    """Estimate the mean of `scores`, which range from `min_score` to 1.

    The scores of one clip are correlated, so the standard error is cluster-robust: it treats
    `groups` as the independent units. With one group, the interval is the full range.
    """
    values = np.asarray(scores, float)
    residual_sums = np.bincount(np.unique(groups, return_inverse=True)[1], values - values.mean())
    group_count, margin = len(residual_sums), np.inf
    if group_count > 1:
        sum_variance = group_count / (group_count - 1) * (residual_sums**2).sum()
        margin = stats.t.ppf(0.975, group_count - 1) * (np.sqrt(sum_variance) / len(values))
    offsets = np.array([0, -margin, margin])
    if group_count > 1 and np.allclose(residual_sums, 0):
        # The sample variance is 0, but `unobserved_fraction` of all groups could have any score.
        unobserved_fraction = 1 - 0.025 ** (1 / group_count)
        offsets = unobserved_fraction * (np.array([values.mean(), min_score, 1]) - values.mean())
    return Estimate(*(100 * np.clip(values.mean() + offsets, min_score, 1)).tolist())


def estimate_mean_and_gain(
    scores: ArrayLike, baseline: ArrayLike, groups: Sequence[str]
) -> tuple[Estimate, Estimate]:
    """Estimate the mean of `scores` and the mean of `scores - baseline`.

    The gain's interval has zero width only if `scores is baseline`; scores can be equal by chance.
    """
    gain = estimate_mean(np.subtract(scores, baseline), groups, min_score=-1)
    return estimate_mean(scores, groups), Estimate(0.0, 0.0, 0.0) if scores is baseline else gain
