"""Racing, or successive elimination: evaluate in rounds, and drop the settings that are unlikely to be the best."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from ..common.fingerprints import unit_interval
from ..common.messages import count
from ..evidence.rows import BASELINE
from ..evidence.run import Run
from ..examples.sameness import Example
from ..examples.splits import TUNING
from ..serving.handler import Setting
from ..space import prompt_of
from .evaluator import Evaluator

FIRST_ROUND = 16  # groups
GROWTH = 1.5  # of the groups seen, in each further round
BOOTSTRAP_SAMPLES = 1000
NOISE_FACTOR = 2.0  # times the noise that was seen, since early leads are mostly luck
OWN_NOISE = 0.5  # standard deviations, drawn for each setting alone, so that two which tied so far may yet differ
PROMPT_COST = 4  # the beams that cost as much as one more prompt
TOLERANCE = 0.1  # the expected loss that a round accepts, in standard errors of a full sweep's score


def shuffled_groups(examples: Sequence[Example], seed: int) -> dict[str, list[Example]]:
    """The examples of each group, in the order in which a race takes them."""
    by_group = defaultdict(list)
    for example in sorted(examples, key=lambda example: unit_interval("race", seed, example.key)):
        by_group[example.group].append(example)
    return by_group


def race_settings(run: Run, evaluator: Evaluator, numbers: Sequence[int], label: str) -> None:
    """Add these settings' rows to the run. The baseline, or the best setting so far, runs to the end beside them."""
    by_group = shuffled_groups(run.examples_in(TUNING), run.options.seed)
    keep = run.best if run.rows else BASELINE

    def measure(groups: Sequence[str], alive: list[int]) -> pd.DataFrame:
        examples = [example for group in groups for example in by_group[group]]
        done = {(row["id"], row["setting"]) for row in run.rows}
        lacking = defaultdict(list)  # the examples, by the settings that have not run on them
        for example in examples:
            lacking[tuple(number for number in alive if (example.id, number) not in done)].append(example)
        lacking.pop((), None)
        rows = []
        for missing, own in lacking.items():
            heading = f"{label}, {count(len(missing), 'setting')} in the race"
            rows += evaluator.evaluate(run, own, {number: run.settings[number] for number in missing}, heading)
        run.add(rows)
        return run.generations.score_matrix(
            run.metrics[0],
            run.generations.frame[run.generations.frame["id"].isin([example.id for example in examples])],
        )

    def barred() -> list[int]:
        if not run.requirements:
            return []
        return run.table.loc[~run.table["meets"], "setting"].tolist()

    settings = {number: run.settings[number] for number in (keep, *numbers)}
    if run.metrics[0].corpus:  # it has no score for one example, by which to drop a setting
        groups = list(by_group)
        for start in range(0, len(groups), FIRST_ROUND):
            measure(groups[start : start + FIRST_ROUND], list(settings))
        return
    while True:  # a leader may break a requirement late, and then those that were dropped for it get their turn
        rows_before = len(run.rows)
        race(list(by_group), settings, keep, measure, barred)
        if not run.requirements or len(run.rows) == rows_before:
            return


def race(
    groups: Sequence[str],
    settings: Mapping[int, Setting],
    keep: int,
    measure: Callable[[Sequence[str], list[int]], pd.DataFrame],
    barred: Callable[[], Collection[int]] = tuple,
) -> list[int]:
    """The settings that last, `keep` always among them.

    `measure(groups, settings)` returns their scores as [groups, settings], with higher being better.
    A `barred` setting cannot win as things stand, so nothing is dropped in its favour.
    """
    alive = list(settings)
    scores = pd.DataFrame()
    seen = 0
    while seen < len(groups):
        end = max(FIRST_ROUND, int(seen * GROWTH))
        if seen and len(groups) - end < (end - seen) / 2:  # the rest are too few for a round of their own
            end = len(groups)
        scores = pd.concat([scores, measure(groups[seen:end], alive)])[alive]
        seen = end
        if seen < len(groups):
            running = [settings[number] for number in alive]
            may_win = ~np.isin(alive, list(barred()))
            kept = _survivors(scores.to_numpy(), len(groups), running, may_win, alive.index(keep))
            alive = [number for number, is_kept in zip(alive, kept, strict=True) if is_kept]
    return alive


def _survivors(scores: np.ndarray, total: int, settings: list[Setting], may_win: np.ndarray, keep: int) -> np.ndarray:
    """Keep the leader, and then whichever adds most to the expected best score for its cost, until little is lost.

    It draws bootstrap samples of the final scores. Near copies rise and fall together in them, so one stands for all.
    """
    seen = len(scores)  # [groups, settings]
    deviation = scores.std()
    means = scores.mean(axis=0)
    if not deviation or not may_win.any():
        return np.ones(len(means), bool)
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((BOOTSTRAP_SAMPLES, seen)) @ (scores - means)
    noise += OWN_NOISE * deviation * rng.standard_normal(noise.shape)
    final = means + NOISE_FACTOR * noise * np.sqrt((1 / seen - 1 / total) / seen)  # [samples, settings]

    tolerance = TOLERANCE * deviation / np.sqrt(total)
    widths = np.array([setting["num_beams"] * setting.get("candidates", 1) for setting in settings])
    prompts = np.array([repr(prompt_of(setting)) for setting in settings])
    leader = int(np.where(may_win, means, -np.inf).argmax())
    kept = np.zeros(len(means), bool)
    kept[[keep, leader]] = True
    while True:
        best_kept = final[:, kept & may_win].max(axis=1)
        gains = np.maximum(final - best_kept[:, None], 0)
        expected_loss = gains[:, may_win].max(axis=1).mean()
        if expected_loss <= tolerance:
            return kept | (~may_win & (gains.mean(axis=0) > tolerance))
        costs = widths + PROMPT_COST * ~np.isin(prompts, prompts[kept])
        gain_per_cost = may_win * gains.mean(axis=0) / costs
        kept[gain_per_cost.argmax()] = True
