"""95% confidence intervals for a score of summed statistics, by the bootstrap, as in Koehn (2004)."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from .stats import Interval

Score = Callable[[np.ndarray], float]  # of the sums
DRAWS = 1000
PAIRED_DRAWS = 2000
FEWEST_DIFFERENCES = 30  # groups on which two settings differ. With fewer, a bootstrap's interval is too narrow.


def interval(score: Score, statistics: np.ndarray) -> Interval:
    """The interval of one setting's score. `statistics` is [groups, statistics]."""
    if len(statistics) < 2:
        return -math.inf, math.inf
    return _middle([score(counts @ statistics) for counts in _resamples(len(statistics), DRAWS)])


def paired_interval(score: Score, tested: np.ndarray, baseline: np.ndarray) -> Interval:
    """The interval of the tested setting's score less the baseline's. Each draw takes the same groups of both."""
    draws = _resamples(len(tested), PAIRED_DRAWS)
    return _middle([score(counts @ tested) - score(counts @ baseline) for counts in draws])


def shares(score: Score, tested: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """Each group's part in that difference, on the scale of one example's gain: their mean is the difference.

    A part is the mean of what its new output adds to the baseline's score and what its old one takes from the other's.
    """
    ours = tested.sum(axis=0)
    theirs = baseline.sum(axis=0)
    difference = score(ours) - score(theirs)
    differs = (tested != baseline).any(axis=1)
    parts = np.zeros(len(tested))
    for group in np.flatnonzero(differs):
        change = tested[group] - baseline[group]
        parts[group] = (difference + score(theirs + change) - score(ours - change)) / 2
    if differs.any():  # a score is not quite linear
        parts[differs] += (difference - parts.sum()) / differs.sum()
    return parts * len(parts)


def _resamples(groups: int, draws: int) -> Iterator[np.ndarray]:
    """For each draw, how often it takes each group."""
    rng = np.random.default_rng(0)
    for _ in range(draws):
        yield np.bincount(rng.integers(groups, size=groups), minlength=groups).astype(float)


def _middle(values: list[float]) -> Interval:
    low, high = np.quantile(values, [0.025, 0.975])
    return float(low), float(high)
