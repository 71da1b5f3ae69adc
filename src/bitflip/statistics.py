"""Confidence intervals."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtr, betaincinv, stdtrit

Shares = NDArray[np.float64]


def exact_interval(hits: ArrayLike, trials: ArrayLike, tail: float) -> tuple[Shares, Shares]:
    """Clopper and Pearson's bounds. The true share is beyond each with at most chance `tail`.

    >>> [round(float(bound), 4) for bound in exact_interval(0, 100, 0.05)]
    [0.0, 0.0295]
    """
    k, n = np.asarray(hits, np.float64), np.asarray(trials, np.float64)
    low = np.where(k > 0, betaincinv(np.maximum(k, 1), n - k + 1, tail), 0.0)
    high = np.where(k < n, betaincinv(k + 1, np.maximum(n - k, 1), 1 - tail), 1.0)
    return low, high


def mean_interval(values: Shares, tail: float) -> tuple[float, float, float]:
    """The mean and Student's bounds on it. One value has no bounds, and none has no mean."""
    if len(values) < 2:
        return (float(values[0]) if len(values) else np.nan), -np.inf, np.inf
    mean = float(values[0] + (values - values[0]).mean())  # Exact where all are equal.
    reach = float(stdtrit(len(values) - 1, 1 - tail) * values.std(ddof=1) / np.sqrt(len(values)))
    return mean, mean - reach, mean + reach


def median_interval(values: Sequence[float], tail: float) -> tuple[float, float] | None:
    """From order statistics, which assume nothing of the distribution. Too few values have none.

    >>> median_interval(range(1, 11), 0.025), median_interval(range(5), 0.025)
    ((2, 9), None)
    """
    ordered = sorted(values)
    rank = int((bdtr(np.arange(len(ordered)), len(ordered), 0.5) <= tail).sum())
    return (ordered[rank - 1], ordered[-rank]) if rank else None


def stratified_share(
    hits: ArrayLike, trials: ArrayLike, sizes: ArrayLike, tail: float
) -> tuple[float, float, float]:
    """The share of hits in a population that was sampled by strata, and its two bounds.

    Each stratum has exact bounds, which narrow as it is used up. They are joined by the method of
    Zou and Donner, so a stratum with no hits yet still widens the interval.
    """
    k, n, size = (np.asarray(numbers, np.float64) for numbers in (hits, trials, sizes))
    total = max(float(size.sum()), 1.0)
    estimate = float(k / np.maximum(n, 1) @ size) / total
    weights = np.sqrt(size * np.maximum(size - n, 0)) / total
    return estimate, *joined_interval(estimate, k, n, weights, tail)


def joined_interval(
    estimate: float, hits: Shares, trials: Shares, weights: Shares, tail: float
) -> tuple[float, float]:
    """Around a weighted sum of the shares of hits, from each share's exact bounds."""
    share = hits / np.maximum(trials, 1)
    low, high = exact_interval(hits, trials, tail)
    below, above = (float(np.linalg.norm(weights * gap)) for gap in (share - low, high - share))
    return max(estimate - below, 0.0), min(estimate + above, 1.0)
