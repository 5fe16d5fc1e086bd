"""Comparing several runs, and listing those in a store."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from .common.markup import TextFrame
from .display import views
from .evidence import between_runs, run_verdict
from .evidence.records import from_record
from .evidence.run import Run, SettingLike
from .export import writing
from .results import Ranking, Results
from .tuning.store import DEFAULT_PATH, Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LISTED = ("number", "name", "finished", "model", "metric", "settings", "examples", "best", "score", "outcome", "gain")


class Comparison(Ranking):
    """Each run's winner and baseline, on the examples that the runs share. The first's baseline is the one to beat."""

    def __init__(self, runs: Mapping[str, Results]) -> None:
        first = next(iter(runs.values()))
        self._results = dict(runs)
        self._run, self._origins = between_runs.compare(
            {name: each._run for name, each in runs.items()}, first._rescore
        )

    def plot(self, kind: str = "ranking", *, metric: str | None = None) -> "Figure":
        """A figure, as `Results.plot` draws it."""
        from .display import plots

        return plots.draw(self._run, kind, metric)

    def export(
        self,
        folder: str | os.PathLike,
        *,
        setting: SettingLike | None = None,
        handler: str = "plain",
        generation_config: bool = False,
        checks: int = 0,
        overwrite: bool = False,
        target: str | None = None,
        with_examples: bool = False,
    ) -> Path:
        """As `Results.export`, for the model and the setting that the verdict supports, or else a row of `table`."""
        if isinstance(setting, Mapping) and self._run.number_of(dict(setting)) is None:
            raise ValueError("setting must be `best`, a row of `table` or a number from its `setting` column")
        chosen = None
        if isinstance(setting, Mapping):
            chosen = dict(setting)
        elif setting is not None:
            chosen = self._run.setting(setting)
        decision = writing.Decision.of(self._run, chosen)
        name, number = self._origins[self._run.include(decision.setting)]
        results = self._results[name]
        options = writing.ExportOptions(handler, generation_config, checks, overwrite, target, with_examples)
        return writing.export(results._run, results._backend, Path(folder), results.setting(number), decision, options)


def compare(runs: Mapping[str, Results]) -> Comparison:
    """Put sweeps of several models, checkpoints or dtypes into one table with one verdict.

        comparison = gk.compare({"today": results, "fine-tuned": other_results})

    Put what you serve today first: its baseline is what the winner has to beat. Only the examples that all the runs
    share are used, and nothing is generated.
    """
    if not (isinstance(runs, Mapping) and all(isinstance(results, Results) for results in runs.values())):
        raise TypeError("compare takes a dict of names and Results, such as {'today': results, 'new': other}")
    if len(runs) < 2:
        raise ValueError(f"compare needs two runs or more, got {len(runs)}")
    return Comparison({str(name): results for name, results in runs.items()})


def runs(store: str | os.PathLike = DEFAULT_PATH) -> pd.DataFrame:
    """A row for each finished sweep in a store, oldest first. `score` is its best setting's, on the tuning split."""
    opened = Store(store, create=False)
    rows = [_row(from_record(*opened.run(number))) for number, _, _ in reversed(opened.runs())]
    return TextFrame(rows, columns=LISTED)


def _row(run: Run) -> dict[str, Any]:
    verdict = run_verdict.verdict_on(run, run.best)
    return {
        "number": run.number,
        "name": run.options.name,
        "finished": pd.Timestamp(str(run.finished), tz="UTC"),
        "model": run.model_label,
        "metric": verdict.metric,
        "settings": len(run.table),
        "examples": len(run.examples),
        "best": views.setting_label(run, run.best),
        "score": run.table[verdict.metric][0],
        "outcome": verdict.outcome,
        "gain": verdict.gain,
    }
