"""95% confidence intervals that hold for small samples and for scores that are 0 or 1."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

Interval = tuple[float, float]
DRAWS = 2000
DRAWS_AT_ONCE = 200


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
    size = len(values)
    if ((values == 0) | (values == 1)).all():
        return _wilson(int(values.sum()), size)
    mean = float(values.mean())
    half_width = math.inf
    if size > 1:
        half_width = _student(size) * float(values.std(ddof=1)) / math.sqrt(size)
    if bounded:
        return max(mean - half_width, 0.0), min(mean + half_width, 1.0)
    return mean - half_width, mean + half_width


def paired_interval(differences: ArrayLike, scale: float = 1.0, critical: float | None = None) -> Interval:
    """Student's interval for a mean difference, after adding one win and one loss of the largest size seen.

    Two settings often differ on a few examples only. The plain interval then takes "no loss was seen" for "there are
    no losses". The added pair counts in full when all examples tie, which for 0/1 scores is Bonett and Price's
    adjustment, and half when none do. `scale` is the size of a win when there was no difference at all. `critical`
    replaces Student's multiple of the standard error.
    """
    values = np.asarray(differences, dtype=float)
    if len(values) < 2:
        return -math.inf, math.inf
    mean, error = _adjusted(values, values.sum(), (values**2).sum(), len(values), scale)
    half_width = (critical or _student(len(values))) * error
    return float(mean - half_width), float(mean + half_width)


def _adjusted(
    values: np.ndarray, total: Any, squares: Any, count: Any, scale: float = 1.0, largest: Any = None
) -> tuple[Any, Any]:
    """The mean and its standard error after adding the win and the loss that `paired_interval` describes.

    They are those of `count` numbers with this `total` and sum of `squares`, which tie as often as `values` do.
    """
    if largest is None:
        largest = np.abs(values).max(axis=0)
    added = 1 + (values == 0).mean(axis=0)
    size = count + added
    squares = squares + added * np.where(largest > 0, largest, scale) ** 2
    variance = (squares - total**2 / size) / (size - 1)
    return total / size, np.sqrt(variance / size)


def max_t_critical_value(differences: ArrayLike) -> float:
    """The multiple of the standard error that the largest error of several settings stays within, 95 times in 100.

    `differences` is [groups, settings], each against the baseline. Drawing for whole groups keeps the likeness between
    settings, so near copies cost almost nothing. Flipping signs is exact where wins and losses are alike. Many small
    wins with a rare large loss would fool it, so the multiple is at least what resampling shows of such false gains.
    """
    values = np.asarray(differences, dtype=float)
    size = len(values)
    if size < 2:
        return math.inf
    rng = np.random.default_rng(0)
    centred = values - values.mean(axis=0)
    top = np.argsort(-np.abs(values), axis=0)[:12]  # a resample all but surely holds one of these
    top_sizes = np.take_along_axis(np.abs(values), top, axis=0)
    flipped = []  # t statistics, [draws, settings]
    resampled = []
    for _ in range(DRAWS // DRAWS_AT_ONCE):
        signs = rng.choice([-1.0, 1.0], (DRAWS_AT_ONCE, size))
        mean, error = _adjusted(values, signs @ values, (values**2).sum(axis=0), size)
        flipped.append(mean / error)

        counts = rng.multinomial(size, [1 / size] * size, DRAWS_AT_ONCE).astype(float)
        largest_drawn = ((counts[:, top] > 0) * top_sizes).max(axis=1)
        mean, error = _adjusted(values, counts @ centred, counts @ centred**2, size, largest=largest_drawn)
        resampled.append(mean / error)
    by_flipping = np.quantile(np.abs(np.vstack(flipped)).max(axis=1), 0.95, method="higher") + 1e-9
    by_resampling = np.quantile(np.vstack(resampled).max(axis=1), 0.975)
    return float(max(_student(size), by_flipping, by_resampling))


def groups_to_settle(differences: ArrayLike, critical: float | None = None) -> int:
    """About how many groups would show a true gain of the size seen, four times out of five."""
    values = np.asarray(differences, dtype=float)
    multiple = (critical or stats.norm.ppf(0.975)) + stats.norm.ppf(0.8)
    needed = (multiple * values.std(ddof=1) / values.mean()) ** 2
    return _rounded_up(max(needed, 1.5 * len(values)))


def groups_for_margin(differences: ArrayLike, margin: float, scale: float = 1.0) -> int | None:
    """About how many groups would show that a loss is under `margin`. None if the loss that was seen is not."""
    values = np.asarray(differences, dtype=float)
    multiple = stats.norm.ppf(0.975) + stats.norm.ppf(0.8)
    times = np.geomspace(1.5, 1e7, 1000)  # as many groups as now
    means, errors = _adjusted(values, times * values.sum(), times * (values**2).sum(), times * len(values), scale)
    enough = times[means - multiple * errors > -margin]
    if not len(enough) or values.mean() <= -margin:
        return None
    return _rounded_up(enough[0] * len(values))


def _rounded_up(number: float) -> int:
    """Round up to two significant digits."""
    step = 10 ** max(int(math.log10(number)) - 1, 0)
    return int(math.ceil(number / step) * step)
