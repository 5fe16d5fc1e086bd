"""Racing: measure in rounds, and stop measuring settings that are clearly behind."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

FIRST_ROUND = 16
GROWTH = 1.5
BEHIND = 1.5  # standard errors of the paired difference from the leader


def race(
    units: Sequence[str],
    settings: Sequence[int],
    keep: int,
    measure: Callable[[Sequence[str], list[int]], pd.DataFrame],
) -> list[int]:
    """The settings that last, `keep` always among them.

    `measure(units, settings)` returns their scores, higher being better, with a row per unit and a column per setting.
    """
    alive, scores, seen = list(settings), pd.DataFrame(), 0
    while seen < len(units):
        upto = max(FIRST_ROUND, int(seen * GROWTH))
        scores = pd.concat([scores, measure(units[seen:upto], alive)])[alive]
        seen = upto
        if seen < len(units):
            behind = _clearly_behind(scores.to_numpy())
            alive = [number for number, out in zip(alive, behind, strict=True) if number == keep or not out]
    return alive


def _clearly_behind(scores: np.ndarray) -> np.ndarray:
    gaps = scores[:, [scores.mean(axis=0).argmax()]] - scores
    return gaps.mean(axis=0) > BEHIND * gaps.std(axis=0, ddof=1) / np.sqrt(len(gaps))
