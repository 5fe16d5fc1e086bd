"""Several runs at once: those that a store holds, and the best of some against the first."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from .common.markup import TextFrame
from .display import views
from .evidence import across, choosing, comparing
from .evidence.choosing import Choice
from .evidence.run import BASELINE, Run
from .evidence.verdict import Verdict
from .export import writing
from .results import Results
from .serving.parameters import Setting
from .tuning.store import DEFAULT_PATH, Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LISTED = ("number", "name", "finished", "model", "metric", "settings", "examples", "best", "score", "outcome", "gain")


class Comparison:
    """Runs on the examples that they share. The first run's baseline is what the winner must beat."""

    def __init__(self, runs: Mapping[str, Results]) -> None:
        first = next(iter(runs.values()))
        self._results = dict(runs)
        self._run, self._origins = across.merged(
            {name: results._run for name, results in runs.items()}, first._bench.scorer if first._bench else None
        )

    @property
    def table(self) -> pd.DataFrame:
        """Each run's winner and baseline on the shared tuning examples, best first."""
        return self._run.table.copy()

    @property
    def best(self) -> Setting:
        """The top setting on the tuning examples, with its run's name under "run"."""
        return dict(self._run.settings[self._run.best])

    @property
    def verdict(self) -> Verdict:
        return comparing.verdict_on(self._run, self._run.best)

    def plot(self, kind: str = "ranking", *, metric: str | None = None) -> "Figure":
        from .display import plots

        return plots.draw(self._run, kind, metric)

    def export(
        self,
        folder: str | os.PathLike,
        *,
        setting: Choice | None = None,
        generation_config: bool = False,
        checks: int = 0,
        overwrite: bool = False,
        target: str | None = None,
    ) -> Path:
        """As `Results.export`, for the model and the setting that the verdict supports, or else a row of `table`."""
        if isinstance(setting, Mapping) and setting not in self._run.settings:
            raise ValueError("setting must be `best`, a row of `table` or a number from its `setting` column")
        chosen = setting if setting is None or isinstance(setting, Mapping) else choosing.setting(self._run, setting)
        decision = writing.Decision.of(self._run, None if chosen is None else dict(chosen))
        name, number = self._origins[self._run.settings.index(decision.setting)]
        own, options = self._results[name], (generation_config, checks, overwrite, target)
        return writing.export(own._run, own._backend, Path(folder), own.setting(number), decision, *options)

    def __repr__(self) -> str:
        return views.as_text(self._run, self.verdict)

    def _repr_html_(self) -> str:
        return views.as_html(self._run, self.verdict)


def compare(runs: Mapping[str, Results]) -> Comparison:
    """Models, checkpoints or dtypes, each swept by itself, as one table with one verdict. Today's run comes first."""
    if not (isinstance(runs, Mapping) and all(isinstance(results, Results) for results in runs.values())):
        raise TypeError("compare takes a dict of names and Results, such as {'today': results, 'new': other}")
    if len(runs) < 2:
        raise ValueError(f"compare needs two runs or more, got {len(runs)}")
    return Comparison({str(name): results for name, results in runs.items()})


def runs(store: str | os.PathLike = DEFAULT_PATH) -> pd.DataFrame:
    """A row for each finished sweep in a store, oldest first. `score` is its best setting's, on the tuning side."""
    opened = Store(store, create=False)
    lines = [_line(Run.from_record(*opened.run(number)), when) for number, _, when in reversed(opened.runs())]
    return TextFrame(lines, columns=LISTED)


def _line(run: Run, finished: str) -> tuple[Any, ...]:
    verdict, metric = comparing.verdict_on(run, run.best), run.scales[0].name
    about = run.number, run.options["name"], pd.Timestamp(finished, tz="UTC"), run.model_label, metric
    best = run.label(run.best) + " (baseline)" * (run.best == BASELINE)
    return *about, len(run.table), len(run.examples), best, run.table[metric][0], verdict.outcome, verdict.gain
