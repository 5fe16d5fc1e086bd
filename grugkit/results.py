"""What a sweep returns."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from .backends.backend import Backend
from .common.markup import TextFrame, write_sheet
from .display import views
from .evidence import between_runs, ranking, run_verdict, side_by_side
from .evidence.records import from_record
from .evidence.rows import BASELINE
from .evidence.run import Run, SettingLike
from .evidence.verdict import Verdict
from .export import live, writing
from .serving.handler import Setting
from .tuning import rescoring
from .tuning.confirming import confirm, save
from .tuning.evaluator import Evaluator
from .tuning.store import DEFAULT_PATH, Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .display.browser import Browser
    from .model import Model


class Ranking:
    """What one sweep and a comparison of several have in common: ranked settings, and a verdict on the best."""

    _run: Run

    @property
    def table(self) -> pd.DataFrame:
        """A row per setting, best first: its parameters, and its scores on the tuning examples with 95% intervals."""
        return self._run.table.copy()

    @property
    def best(self) -> Setting:
        """The top setting on the tuning examples, whatever the verdict. In a comparison, "run" names its run."""
        return dict(self._run.settings[self._run.best])

    @property
    def verdict(self) -> Verdict:
        """Whether the best setting beats the baseline beyond luck."""
        return run_verdict.verdict_on(self._run, self._run.best)

    def __repr__(self) -> str:
        return views.as_text(self._run, self.verdict)

    def _repr_html_(self) -> str:
        return views.as_html(self._run, self.verdict)


class Results(Ranking):
    """A finished sweep. Print it, or show it in a notebook, to see the ranking and the verdict.

    Read it with `table`, `outputs`, `verdict`, `compare`, `browse` and `plot`, and ship it with `export`. Wherever a
    method takes a setting, give a dict of parameters, a row of `table`, or a number from its `setting` column.
    """

    def __init__(self, run: Run, store: Store, evaluator: Evaluator | None = None) -> None:
        self._run = run
        self._store = store
        self._evaluator = evaluator  # None if the run was reopened without its model
        self._metrics: Any = evaluator and evaluator.scorer.metrics  # as `rescore` takes them, if they are known
        self._browsers: weakref.WeakSet[Browser] = weakref.WeakSet()

    @property
    def number(self) -> int | None:
        """This run's number in its store, by which `Results.open` finds it."""
        return self._run.number

    @classmethod
    def open(cls, store: str | os.PathLike = DEFAULT_PATH, run: int | str | None = None) -> "Results":
        """A finished sweep from a store, without its model: the latest, or the one with this number or name."""
        if isinstance(store, int):
            raise TypeError(
                f"the first argument is the store's path; to open run {store}, use Results.open(run={store})"
            )
        opened = Store(store, create=False)
        return cls(from_record(*opened.run(run)), opened)

    @property
    def outputs(self) -> pd.DataFrame:
        """A row per generation: the example's id, the setting, the output, how it ended, and its scores."""
        return self._run.outputs()

    @property
    def examples(self) -> pd.DataFrame:
        """A row per example, with its columns and its `split`. Merge it with `outputs` on `id`."""
        table = TextFrame([example.columns for example in self._run.examples]).rename(columns={"split": "own_split"})
        table.insert(1, "split", [example.split for example in self._run.examples])
        return table

    @property
    def baseline(self) -> Setting:
        """The setting that is served today, which the winner has to beat."""
        return dict(self._run.settings[BASELINE])

    @property
    def origins(self) -> dict[str, str]:
        """Where each of the baseline's values came from."""
        return self._run.origins

    @property
    def notes(self) -> list[str]:
        """What the sweep warned about, and how its generations came about."""
        return views.notes(self._run)

    @property
    def work(self) -> dict[str, Any]:
        """Counts of generations made by the `tree`, made by plain `generate` (with `reasons`), and `reused`."""
        return dict(self._run.work)

    def confirm(self, setting: SettingLike, *, on: "Model | None" = None) -> Verdict:
        """Test a setting that you picked against the baseline, on the held-out examples.

        The setting need not have been in the space. With `on`, a model from `gk.connect`, both run on that server,
        and its verdict replaces the earlier one.
        """
        chosen = self.setting(setting)
        if on is not None:
            if not hasattr(on, "backend"):
                raise TypeError(f"on= takes a model from gk.connect, got a {type(on).__name__}")
            confirm(self._run, self._live("confirming on a server"), chosen, server=on.backend)
        elif self._run.number_of(chosen) not in self._run.tries.earlier:
            self._confirm_here(chosen)
        for browser in self._browsers:
            browser.refresh()
        return run_verdict.verdict_on(self._run, self._run.include(chosen))

    def _confirm_here(self, setting: Setting) -> None:
        run = self._run
        number = run.number_of(setting)
        if self._evaluator is None and number is not None and not run.generations.of(run.verdict_split, number).empty:
            rescoring.count_stored_try(run, self._store, number)
            save(run, self._store)
        elif self._evaluator is None and number == run.best:
            raise RuntimeError(f"the winner has not run on the held-out examples. {run_verdict.CONFIRM}")
        else:
            confirm(run, self._live("confirming another setting"), setting)

    def rescore(self, metric: Any = None, model: "Model | None" = None) -> "Results":
        """New results from the same generations under other metrics, which are given as to `gk.sweep`.

            by_bleu = gk.Results.open().rescore("corpus_bleu")

        If another setting now wins, it has yet to run on the held-out examples. That takes the run's model: the one
        that it was swept with if that is still open, or else `model`. Without one, the verdict is "unclear" until
        you call `rescore(model=model)`, where `metric=None` stands for the run's own metrics.
        """
        if metric is None:
            metric = self._metrics
        backend = None
        if model is not None:
            if not hasattr(model, "backend"):
                raise TypeError(f"model must come from gk.load, gk.load_handler or gk.connect, got {model!r:.80}")
            backend = rescoring.backend_for(self._run, model.backend)
        elif self._evaluator and not self._evaluator.backend.is_closed:
            backend = self._evaluator.backend
        progress = self._evaluator.progress if self._evaluator else True
        run, evaluator = rescoring.rescore(self._run, metric, self._store, backend, progress)
        results = Results(run, self._store, evaluator)
        results._metrics = metric
        if run.number == self.number:  # it completes this run
            self._run = run
            self._evaluator = evaluator
        return results

    def against(self, other: "Results", margin: float = 0.0) -> Verdict:
        """This run's best setting against the other's, paired on the examples that both held out.

        `margin` is the loss that `no_worse` accepts, in the metric's units.
        """
        if not isinstance(other, Results):
            raise TypeError(f"against takes the Results of another sweep, got a {type(other).__name__}")
        return between_runs.against(self._run, other._run, self._rescore, margin)

    def cheapest(self, margin: float) -> Setting:
        """The setting of lowest `cost` whose tuning score is within `margin` of the best, in the metric's units."""
        return self.setting(ranking.cheapest(self._run, margin))

    def latency(self, setting: SettingLike | None = None, *, requests: int = 8) -> pd.DataFrame:
        """Seconds a request, measured now through the handler, for the baseline and the winner (or `setting`)."""
        settings = {"baseline": self.baseline}
        if setting is None:
            settings["winner"] = self.best
        else:
            settings["chosen"] = self.setting(setting)
        return live.latency(self._run, self._backend("measuring latency"), settings, requests)

    def compare(
        self,
        setting: SettingLike | None = None,
        n: int | None = None,
        *,
        columns: str | Sequence[str] = (),
        metric: str | None = None,
    ) -> pd.DataFrame:
        """Tuning outputs of the baseline and the winner (or `setting`) side by side, biggest gains and losses first.

        `n` limits the rows, of which half are gains and half losses. `columns` adds columns of your examples. The
        scores are the first metric's, unless you name another.
        """
        name = "winner" if setting is None else "chosen"
        if isinstance(columns, str):
            columns = [columns]
        return side_by_side.side_by_side(self._run, self._number(setting), self._run.metric(metric), name, n, columns)

    def browse(self, setting: SettingLike | None = None, *, metric: str | None = None) -> "Browser":
        """A notebook widget for reading two settings' outputs: at first the baseline's and the winner's."""
        from .display.browser import Browser

        number = self._number(setting)
        if setting is None and number == BASELINE and len(self._run.table) > 1:
            number = int(self._run.table["setting"].iloc[1])  # the runner-up
        browser = Browser(self._run, BASELINE, number, self._run.metric(metric))
        self._browsers.add(browser)
        return browser

    def slices(
        self, by: str, *, setting: SettingLike | None = None, side: str | None = None, metric: str | None = None
    ) -> pd.DataFrame:
        """The winner's gain for each value of a column, or by "input_length". Held-out, unless `side="tuning"`."""
        return side_by_side.slices(self._run, by, self._number(setting), side, self._run.metric(metric))

    def plot(
        self,
        kind: str = "ranking",
        *,
        metric: str | None = None,
        x: str | None = None,
        y: str | None = None,
        setting: SettingLike | None = None,
        side: str | None = None,
    ) -> "Figure":
        """A matplotlib figure of one of these kinds, by the first metric unless you name another:

        - "ranking": each setting's score, with its interval;
        - "verdict": the gain on each held-out example, for the winner or `setting`;
        - "effects": what each parameter does when the others stay the same;
        - "heatmap": the scores over two parameters, `x` and `y`;
        - "slices": the gain for each value of the column `x`, as `slices` gives it;
        - "cost": the score against the tokens that a request reads and decodes;
        - "confusion": which labels the winner or `setting` mistakes for which;
        - "coverage": under `calibrate`, the score against the share of the inputs that is answered, the surest first.
        """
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

        verdict = run_verdict.verdict_on(self._run, self._run.best, private=bool(examples))
        return report.write(self._run, verdict, Path(path), examples)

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
        """Write `handler.py`, its config and its requirements, which serve the tuned setting, and `TUNING.md`.

        Args:
            folder: Where to write them. It may be your model's own folder.
            setting: What to serve. None follows the verdict: the winner if it is better, or else the baseline.
            handler: "plain" holds the features that this profile and setting need. "full" holds all, for callers
                who switch features on by request.
            generation_config: Also write `generation_config.json`.
            checks: Save this many of your inputs with their replies, for `grugkit check` to replay.
            overwrite: Allow replacing files that grugkit did not write.
            target: "handler", "vllm", "llama.cpp" or "ollama". None takes the sweep's.
            with_examples: Allow the export to hold rows of your data that grugkit picked, as shots or as their pool.
        """
        decision = writing.Decision.of(self._run, None if setting is None else self.setting(setting))
        options = writing.ExportOptions(handler, generation_config, checks, overwrite, target, with_examples)
        return writing.export(self._run, self._backend, Path(folder), decision.setting, decision, options)

    def setting(self, choice: SettingLike) -> Setting:
        """The complete setting for a row of `table`, its number, or some parameters laid over the baseline."""
        return self._run.setting(choice)

    def _number(self, choice: SettingLike | None) -> int:
        number = self._run.best if choice is None else self._run.number_of(self.setting(choice))
        if number is None:
            raise ValueError("that setting did not run on the tuning examples; pick a row of results.table")
        return number

    def _live(self, purpose: str) -> Evaluator:
        if self._evaluator is None:
            raise RuntimeError(
                f"{purpose} needs the model, and these results were reopened without it; "
                "run the same sweep again, which reuses everything stored"
            )
        return self._evaluator

    def _backend(self, purpose: str) -> Backend:
        return self._live(purpose).backend

    @property
    def _rescore(self) -> between_runs.Rescore | None:
        return self._evaluator.scorer if self._evaluator else None
