"""Racing: measure in rounds, and go on with as few settings as are likely to hold one that is about the best."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from ..serving.parameters import Setting
from ..space import prompt_of

FIRST_ROUND = 16
GROWTH = 1.5
ENDINGS = 1000
CAUTION = 2.0  # times the noise that was seen, since early leads are mostly luck
UNSEEN = 0.5  # standard deviations: a difference of each setting's own, so that two which tied so far may yet part
READING = 4  # beams that cost as much as one more prompt
TOLERANCE = 0.1  # the expected loss that a round accepts, in standard errors of a full sweep's score


def race(
    units: Sequence[str],
    settings: Mapping[int, Setting],
    keep: int,
    measure: Callable[[Sequence[str], list[int]], pd.DataFrame],
    barred: Callable[[], Collection[int]] = tuple,
) -> list[int]:
    """The settings that last, `keep` always among them.

    `measure(units, settings)` returns their scores, higher being better, with a row per unit and a column per setting.
    A `barred` setting cannot win as things stand, so nothing is dropped in its favour.
    """
    alive, scores, seen = list(settings), pd.DataFrame(), 0
    while seen < len(units):
        upto = max(FIRST_ROUND, int(seen * GROWTH))
        upto = (
            len(units) if seen and len(units) - upto < (upto - seen) / 2 else upto
        )  # too few for a round of their own
        scores = pd.concat([scores, measure(units[seen:upto], alive)])[alive]
        seen = upto
        if seen < len(units):
            running, may_win = [settings[number] for number in alive], ~np.isin(alive, list(barred()))
            lasting = _contenders(scores.to_numpy(), len(units), running, may_win, alive.index(keep))
            alive = [number for number, lasts in zip(alive, lasting, strict=True) if lasts]
    return alive


def _contenders(scores: np.ndarray, total: int, settings: list[Setting], may_win: np.ndarray, keep: int) -> np.ndarray:
    """Take the leader, and then whichever adds most to the expected best score for its cost, until little is lost.

    Near copies rise and fall together in the imagined endings, so one of them stands for all.
    """
    seen, spread, means = len(scores), scores.std(), scores.mean(axis=0)
    if not spread or not may_win.any():
        return np.ones(len(means), bool)
    rng, tolerance = np.random.default_rng(0), TOLERANCE * spread / np.sqrt(total)
    noise = rng.standard_normal((ENDINGS, seen)) @ (scores - means)
    noise += UNSEEN * spread * rng.standard_normal(noise.shape)
    endings = means + CAUTION * noise * np.sqrt((1 / seen - 1 / total) / seen)  # [endings, settings]
    lasting = np.isin(np.arange(len(means)), [keep, int(np.where(may_win, means, -np.inf).argmax())])
    beams = np.array([setting["num_beams"] for setting in settings])
    prompts = np.array([repr(prompt_of(setting)) for setting in settings])
    while True:
        best = endings[:, lasting & may_win].max(axis=1)
        gains = np.maximum(endings - best[:, None], 0)
        if gains[:, may_win].max(axis=1).mean() <= tolerance:
            return lasting | (~may_win & (gains.mean(axis=0) > tolerance))
        costs = beams + READING * ~np.isin(prompts, prompts[lasting])
        lasting[(may_win * gains.mean(axis=0) / costs).argmax()] = True
