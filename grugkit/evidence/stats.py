"""95% intervals that hold for small samples and for scores that are 0 or 1."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

Interval = tuple[float, float]
DRAWS = 2000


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
    centre, error = map(float, _guarded(values, values.sum(), (values**2).sum(), len(values), scale))
    reach = (critical or _student(len(values))) * error
    return centre - reach, centre + reach


def _guarded(
    values: np.ndarray, total: Any, squares: Any, count: Any, scale: float = 1.0, largest: Any = None
) -> tuple[Any, Any]:
    """The mean and its standard error with the added pair, for `count` numbers like each column of `values`."""
    largest, added = np.abs(values).max(axis=0) if largest is None else largest, 1 + (values == 0).mean(axis=0)
    size, squares = count + added, squares + added * np.where(largest > 0, largest, scale) ** 2
    return total / size, np.sqrt((squares - total**2 / size) / (size - 1) / size)


def luckiest(differences: ArrayLike) -> float:
    """The multiple of the standard error that the luckiest of several settings stays within, 95 times in 100.

    `differences` is [units, settings], each against the baseline. Drawing for whole units keeps the likeness between
    settings, so near copies cost almost nothing. Flipping signs is exact where wins and losses are alike. Many small
    wins with a rare large loss would fool it, so the multiple is at least what resampling shows of such false gains.
    """
    values = np.asarray(differences, dtype=float)
    if (size := len(values)) < 2:
        return math.inf
    rng, centred, flipped, resampled = np.random.default_rng(0), values - values.mean(axis=0), [], []
    top = np.argsort(-np.abs(values), axis=0)[:12]  # a resample all but surely holds one of these
    for _ in range(DRAWS // 200):
        signs, counts = rng.choice([-1.0, 1.0], (200, size)), rng.multinomial(size, [1 / size] * size, 200) * 1.0
        flipped.append(np.divide(*_guarded(values, signs @ values, (values**2).sum(axis=0), size)))
        seen = ((counts[:, top] > 0) * np.take_along_axis(np.abs(values), top, axis=0)).max(axis=1)
        resampled.append(np.divide(*_guarded(values, counts @ centred, counts @ centred**2, size, largest=seen)))
    either_way = np.quantile(np.abs(np.vstack(flipped)).max(axis=1), 0.95, method="higher") + 1e-9
    return float(max(_student(size), either_way, np.quantile(np.vstack(resampled).max(axis=1), 0.975)))


def units_to_settle(differences: ArrayLike, critical: float | None = None) -> int:
    """About how many units would show a true gain of the size seen, four times out of five."""
    values = np.asarray(differences, dtype=float)
    needed = (((critical or stats.norm.ppf(0.975)) + stats.norm.ppf(0.8)) * values.std(ddof=1) / values.mean()) ** 2
    return _rounded_up(max(needed, 1.5 * len(values)))


def units_for_margin(differences: ArrayLike, margin: float, scale: float = 1.0) -> int | None:
    """Likewise for showing that a loss is smaller than `margin`. None if the loss that was seen is not."""
    values, multiple = np.asarray(differences, dtype=float), stats.norm.ppf([0.975, 0.8]).sum()
    times = np.geomspace(1.5, 1e7, 1000)
    centres, errors = _guarded(values, times * values.sum(), times * (values**2).sum(), times * len(values), scale)
    enough = times[centres - multiple * errors > -margin]
    return _rounded_up(enough[0] * len(values)) if len(enough) and values.mean() > -margin else None


def _rounded_up(number: float) -> int:
    step = 10 ** max(int(math.log10(number)) - 1, 0)
    return int(math.ceil(number / step) * step)
