"""What a sweep returns."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd

from .common.fingerprints import fingerprint
from .common.markup import TextFrame, write_sheet
from .display import views
from .evidence import comparing
from .evidence.run import BASELINE, Run
from .evidence.verdict import Verdict
from .examples.splits import HOLDOUT, TUNING
from .export import live as serving
from .export import writing as exporting
from .serving.parameters import PARAMETERS, Setting
from .space import Plan, key, resolve
from .tuning.bench import Bench
from .tuning.store import DEFAULT_PATH, Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Choice: TypeAlias = Mapping[str, Any] | pd.Series | int


class Results:
    """A finished sweep. A setting may be given as a dict, a row of `table`, or a number from its `setting` column."""

    def __init__(self, run: Run, bench: Bench | None = None, number: int | None = None) -> None:
        self._run, self._bench = run, bench
        self.number = number  # of this run in its store

    @classmethod
    def open(cls, store: str | os.PathLike = DEFAULT_PATH, run: int | str | None = None) -> "Results":
        """A finished sweep from a store, without its model: the latest, or the one with this number or name."""
        number, record = Store(store, create=False).run(run)
        return cls(Run.from_record(record), number=number)

    @property
    def table(self) -> pd.DataFrame:
        """A row per setting on the tuning examples, best first."""
        return self._run.table.copy()

    @property
    def outputs(self) -> pd.DataFrame:
        """A row per generation."""
        rows = self._run.frame
        return TextFrame(pd.concat([rows.iloc[:, :3], self._run.parameters(rows["setting"]), rows.iloc[:, 3:]], axis=1))

    @property
    def best(self) -> Setting:
        """The top setting on the tuning examples, whatever the verdict."""
        return dict(self._run.settings[self._run.best])

    @property
    def baseline(self) -> Setting:
        return dict(self._run.settings[BASELINE])

    @property
    def origins(self) -> dict[str, str]:
        """Where each of the baseline's values came from."""
        return {name: self._run.resolver.origins[name] for name in self.baseline}

    @property
    def verdict(self) -> Verdict:
        return comparing.verdict_on(self._run, self._run.best)

    @property
    def notes(self) -> list[str]:
        """What the sweep warned about, and how its generations came about."""
        return views.notes(self._run)

    @property
    def work(self) -> dict[str, Any]:
        """Counts of generations made by the `tree`, made by plain `generate` (with `reasons`), and `reused`."""
        return dict(self._run.work)

    def confirm(self, setting: Choice) -> Verdict:
        """The held-out verdict on a setting that you picked. It need not have been in the space."""
        run = self._run
        chosen = self.setting(setting)
        plan = Plan(list(run.settings))
        number = plan.add(chosen)
        if number not in run.tried_before:
            bench = self._live("confirming another setting")
            bench.model.check_settings([run.settings[BASELINE], chosen], [])
            split = HOLDOUT if run.options["holdout"] else TUNING
            todo = {n: plan.settings[n] for n in (BASELINE, number) if run.generations(split, n).empty}
            rows = bench.measure(run.side(split), todo, "Confirming", as_served=split == HOLDOUT) if todo else []
            judges = [] if number == BASELINE else [case.key for case in run.side(HOLDOUT)]
            tried = bench.store.note_judged(judges, fingerprint(bench.prefix, run.description["profile"], chosen))
            run.settings[:] = plan.settings
            run.add(rows)
            run.tried_before[number] = tried
            work = bench.engine.work
            run.work = {**vars(work), "reasons": dict(work.reasons), "reused": bench.reused}
            self.number = bench.store.save_run(run.to_record(), run.options["name"], self.number)
        return comparing.verdict_on(run, number)

    def against(self, other: "Results") -> Verdict:
        """This run's best setting against the other's, paired on the examples that both held out."""
        if not isinstance(other, Results):
            raise TypeError(f"against takes the Results of another sweep, got a {type(other).__name__}")
        return comparing.between(self._run, other._run, self._bench.metrics if self._bench else None)

    def cheapest(self, margin: float) -> Setting:
        """The setting of lowest `cost` whose tuning score is within `margin` of the best, in the metric's units."""
        if not margin >= 0:
            raise ValueError(f"margin is how much of the score you would give up, so 0 or more, got {margin!r}")
        table, scale = self._run.table, self._run.scales[0]
        scores = scale.sign * table[scale.name]
        near = table[(scores >= scores.iloc[0] - margin - 1e-12) & (table["examples"] == table["examples"].max())]
        return dict(self._run.settings[near.loc[near["cost"].idxmin(), "setting"]])

    def latency(self, setting: Choice | None = None, *, requests: int = 8) -> pd.DataFrame:
        """Seconds a request, measured now through the handler, for the baseline and the winner (or `setting`)."""
        rival = {"winner": self.best} if setting is None else {"chosen": self.setting(setting)}
        return serving.latency(
            self._run, self._live("measuring latency").model, {"baseline": self.baseline, **rival}, requests
        )

    def compare(self, setting: Choice | None = None, n: int | None = None) -> pd.DataFrame:
        """Tuning outputs of the baseline and the winner (or `setting`) side by side, biggest gains and losses first."""
        number = self._run.best if setting is None else Plan(self._run.settings).find(self.setting(setting))
        if number is None or self._run.generations(TUNING, number).empty:
            raise ValueError("that setting did not run on the tuning examples; pick a row of results.table")
        return comparing.side_by_side(self._run, number, "winner" if setting is None else "chosen").iloc[:n]

    def plot(
        self, kind: str = "ranking", *, metric: str | None = None, x: str | None = None, y: str | None = None
    ) -> "Figure":
        """A figure: "ranking", "effects", "heatmap" (of the parameters `x` and `y`) or "cost"."""
        from .display import plots

        return plots.draw(self._run, kind, metric, x, y)

    def save(self, path: str | os.PathLike, what: str = "table") -> Path:
        """Write the "table" or the "outputs" as .csv or .xlsx, safe to open in a spreadsheet."""
        if what not in ("table", "outputs"):
            raise ValueError(f"what must be 'table' or 'outputs', got {what!r}")
        return write_sheet(getattr(self, what), path)

    def report(self, path: str | os.PathLike, *, examples: int = 10) -> Path:
        """One self-contained HTML page. It quotes this many tuning examples; 0 leaves your data out."""
        from .display import report

        return report.write(self._run, self.verdict, Path(path), examples)

    def export(
        self,
        folder: str | os.PathLike,
        *,
        setting: Choice | None = None,
        generation_config: bool = False,
        checks: int = 0,
        overwrite: bool = False,
    ) -> Path:
        """Write a handler whose defaults are the setting that the verdict supports, or else `setting`.

        `checks` saves that many of your inputs with their replies, for `grugkit check`. `overwrite` allows replacing
        files that grugkit did not write.
        """
        run, verdict = self._run, self.verdict
        chosen = self.best if verdict.outcome in ("better", "unconfirmed") else self.baseline
        if setting is not None:
            chosen = self.setting(setting)
        if "original" in run.description and key(chosen) not in run.description["original"]["requests"]:
            self._live("exporting a setting that the sweep did not try").model.check_settings([chosen], [])
        needs_model = checks or run.description["model"]["name"] is None
        model = self._live("saving checks, or a model that was in memory,").model if needs_model else None
        return exporting.export(
            run, Path(folder), chosen, setting is not None, model, generation_config, checks, overwrite
        )

    def setting(self, choice: Choice) -> Setting:
        """The complete setting for a row of `table`, its number, or some parameters laid over the baseline."""
        known = self._run.settings
        if isinstance(choice, pd.Series) and "setting" in choice:
            choice = int(choice["setting"])
        if isinstance(choice, int | np.integer):
            if not 0 <= int(choice) < len(known):
                raise ValueError(f"there is no setting number {choice}; they run from 0 to {len(known) - 1}")
            return dict(known[int(choice)])
        if isinstance(choice, pd.Series):
            choice = choice[choice.index.isin(PARAMETERS)].dropna().to_dict()
        return resolve(choice, self._run.resolver)

    def _live(self, purpose: str) -> Bench:
        if self._bench is None:
            raise RuntimeError(
                f"{purpose} needs the model, and these results were reopened without it; "
                "run the same sweep again, which reuses everything stored"
            )
        return self._bench

    def __repr__(self) -> str:
        return views.as_text(self._run, self.verdict)

    def _repr_html_(self) -> str:
        return views.as_html(self._run, self.verdict)
