"""95% intervals that hold for small samples and for scores that are 0 or 1."""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

Interval = tuple[float, float]


@functools.cache
def _wilson(wins: int, size: int) -> Interval:
    low, high = stats.binomtest(wins, size).proportion_ci(method="wilson")
    return float(low), float(high)


@functools.cache
def _student(size: int) -> float:
    return float(stats.t.ppf(0.975, size - 1))


def mean_interval(scores: ArrayLike, bounded: bool = False) -> Interval:
    """Wilson's interval for 0/1 scores, else Student's. `bounded` says that scores lie between 0 and 1."""
    values = np.asarray(scores, dtype=float)
    size, mean = len(values), float(values.mean())
    if ((values == 0) | (values == 1)).all():
        return _wilson(int(values.sum()), size)
    reach = _student(size) * float(values.std(ddof=1)) / math.sqrt(size) if size > 1 else math.inf
    return (max(mean - reach, 0.0), min(mean + reach, 1.0)) if bounded else (mean - reach, mean + reach)


def paired_interval(differences: ArrayLike, scale: float = 1.0) -> Interval:
    """Student's interval for a mean difference, after adding one win and one loss of the largest size seen.

    Two settings often differ on a few examples only. The plain interval then takes "no loss was seen" for "there are
    no losses". The added pair counts in full when all examples tie, which for 0/1 scores is Bonett and Price's
    adjustment, and half when none do. `scale` is the size of a win when there was no difference at all.
    """
    values = np.asarray(differences, dtype=float)
    if len(values) < 2:
        return -math.inf, math.inf
    largest, added = float(np.abs(values).max()) or scale, 1 + float((values == 0).mean())
    size = len(values) + added
    centre = float(values.sum()) / size
    variance = (float(((values - centre) ** 2).sum()) + added * (largest**2 + centre**2)) / (size - 1)
    reach = _student(len(values)) * math.sqrt(variance / size)
    return centre - reach, centre + reach


def units_to_settle(differences: ArrayLike) -> int:
    """About how many units would show a true gain of the size seen, four times out of five."""
    values = np.asarray(differences, dtype=float)
    needed = (stats.norm.ppf([0.975, 0.8]).sum() * values.std(ddof=1) / values.mean()) ** 2
    needed = max(needed, 1.5 * len(values))
    step = 10 ** max(int(math.log10(needed)) - 1, 0)
    return int(math.ceil(needed / step) * step)
