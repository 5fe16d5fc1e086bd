"""What a sweep returns."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from .backends.protocol import Backend
from .common.markup import write_sheet
from .display import views
from .evidence import across, choosing, comparing, pairs
from .evidence.choosing import Choice
from .evidence.run import BASELINE, Run
from .evidence.verdict import Verdict
from .export import live, writing
from .serving.parameters import Setting
from .tuning.bench import Bench
from .tuning.confirming import confirm, confirm_on
from .tuning.store import DEFAULT_PATH, Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .display.browser import Browser
    from .model import Model


class Results:
    """A finished sweep. A setting may be given as a dict, a row of `table`, or a number from its `setting` column."""

    def __init__(self, run: Run, bench: Bench | None = None, number: int | None = None) -> None:
        self._run, self._bench = run, bench
        run.number = number or run.number

    @property
    def number(self) -> int | None:
        """Of this run in its store."""
        return self._run.number

    @classmethod
    def open(cls, store: str | os.PathLike = DEFAULT_PATH, run: int | str | None = None) -> "Results":
        """A finished sweep from a store, without its model: the latest, or the one with this number or name."""
        return cls(Run.from_record(*Store(store, create=False).run(run)))

    @property
    def table(self) -> pd.DataFrame:
        """A row per setting on the tuning examples, best first."""
        return self._run.table.copy()

    @property
    def outputs(self) -> pd.DataFrame:
        """A row per generation."""
        return self._run.outputs()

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
        return self._run.origins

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

    def confirm(self, setting: Choice, *, on: "Model | None" = None) -> Verdict:
        """The held-out verdict on a setting that you picked. It need not have been in the space.

        With `on`, it and the baseline run on that model, such as the real server, and that verdict then stands.
        """
        chosen = self.setting(setting)
        if on is not None:
            if not hasattr(on, "backend"):
                raise TypeError(f"on= takes a model from gk.connect, got a {type(on).__name__}")
            confirm_on(self._run, self._live("confirming on a server"), on.backend, chosen)
        elif self._run.number_of(chosen) not in self._run.tried_before:
            confirm(self._run, self._live("confirming another setting"), chosen)
        return comparing.verdict_on(self._run, self._run.include(chosen))

    def against(self, other: "Results", margin: float = 0.0) -> Verdict:
        """This run's best setting against the other's, paired on the examples that both held out.

        `margin` is the loss that `no_worse` accepts, in the metric's units.
        """
        if not isinstance(other, Results):
            raise TypeError(f"against takes the Results of another sweep, got a {type(other).__name__}")
        return across.between(self._run, other._run, self._bench.scorer if self._bench else None, margin)

    def cheapest(self, margin: float) -> Setting:
        """The setting of lowest `cost` whose tuning score is within `margin` of the best, in the metric's units."""
        return choosing.cheapest(self._run, margin)

    def latency(self, setting: Choice | None = None, *, requests: int = 8) -> pd.DataFrame:
        """Seconds a request, measured now through the handler, for the baseline and the winner (or `setting`)."""
        rival = {"winner": self.best} if setting is None else {"chosen": self.setting(setting)}
        return live.latency(
            self._run, self._backend("measuring latency"), {"baseline": self.baseline, **rival}, requests
        )

    def compare(
        self, setting: Choice | None = None, n: int | None = None, *, columns: str | Sequence[str] = ()
    ) -> pd.DataFrame:
        """Tuning outputs of the baseline and the winner (or `setting`) side by side, biggest gains and losses first.

        `columns` adds those of your examples.
        """
        name, columns = "winner" if setting is None else "chosen", [columns] if isinstance(columns, str) else columns
        return pairs.side_by_side(self._run, self._number(setting), name, n, columns)

    def browse(self, setting: Choice | None = None) -> "Browser":
        """A notebook widget for reading two settings' outputs: at first the baseline's and the winner's."""
        from .display.browser import Browser

        runner_up = self._run.table["setting"].iloc[:2].iloc[-1]
        number = runner_up if setting is None and self._run.best == BASELINE else self._number(setting)
        return Browser(self._run, BASELINE, int(number))

    def slices(self, by: str, *, setting: Choice | None = None, side: str | None = None) -> pd.DataFrame:
        """The winner's gain for each value of a column, or by "input_length". Held-out, unless `side="tuning"`."""
        return pairs.slices(self._run, by, self._number(setting), side)

    def plot(
        self,
        kind: str = "ranking",
        *,
        metric: str | None = None,
        x: str | None = None,
        y: str | None = None,
        setting: Choice | None = None,
        side: str | None = None,
    ) -> "Figure":
        """A figure: "ranking", "verdict", "effects", "heatmap" (of `x` and `y`), "slices" (by `x`) or "cost"."""
        from .display import plots

        number = None if setting is None else self._number(setting)
        return plots.draw(self._run, kind, metric, x=x, y=y, setting=number, side=side)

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
        target: str | None = None,
    ) -> Path:
        """Write a handler whose defaults are the setting that the verdict supports, or else `setting`.

        `checks` saves that many of your inputs with their replies, for `grugkit check`. `overwrite` allows replacing
        files that grugkit did not write.

        `target` is the sweep's, unless you name "handler", "vllm", "llama.cpp" or "ollama".
        """
        decision = writing.Decision.of(self._run, None if setting is None else self.setting(setting))
        options = generation_config, checks, overwrite, target
        return writing.export(self._run, self._backend, Path(folder), decision.setting, decision, *options)

    def setting(self, choice: Choice) -> Setting:
        """The complete setting for a row of `table`, its number, or some parameters laid over the baseline."""
        return choosing.setting(self._run, choice)

    def _number(self, choice: Choice | None) -> int:
        number = self._run.best if choice is None else self._run.number_of(self.setting(choice))
        if number is None:
            raise ValueError("that setting did not run on the tuning examples; pick a row of results.table")
        return number

    def _live(self, purpose: str) -> Bench:
        if self._bench is None:
            raise RuntimeError(
                f"{purpose} needs the model, and these results were reopened without it; "
                "run the same sweep again, which reuses everything stored"
            )
        return self._bench

    def _backend(self, purpose: str) -> Backend:
        return self._live(purpose).backend

    def __repr__(self) -> str:
        return views.as_text(self._run, self.verdict)

    def _repr_html_(self) -> str:
        return views.as_html(self._run, self.verdict)
