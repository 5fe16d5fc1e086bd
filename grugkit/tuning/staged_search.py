"""Going through the stages of `tune`, on more examples each time, for as long as there is time.

A setting ranks by the examples that it has run on first, so the run has a fair winner wherever time runs out.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence

from tqdm import tqdm

from ..common.messages import count, stream
from ..evidence.gains import TuningGains
from ..evidence.rows import BASELINE
from ..evidence.run import Run
from ..evidence.verdict import FEWEST_UNITS
from ..examples.sameness import Example
from ..examples.splits import HOLDOUT, TUNING
from ..serving.core import Setting
from ..space import FORMS, resolve
from .evaluator import Evaluator
from .racing import FIRST_ROUND, race_settings, shuffled_units
from .stages import Stage

FIRST_PASS = 36  # tuning units. Without a budget there is no other pass.
GROWTH = 2.25  # of the units, in each further pass
HELD_OUT_UNITS = 200  # without a budget
VERDICT_SHARE = 0.4  # the most of a budget that is kept back
CAUTION = 1.3  # on the forecast of the verdict's time


class TimeIsUp(Exception):
    """Stops the generations that are under way. Those that have finished are stored."""


class Clock:
    """The budget, and the bar that shows the stage and the time left."""

    def __init__(self, minutes: float | None, show: bool) -> None:
        self.start = time.monotonic()
        self.seconds = math.inf if minutes is None else 60 * minutes
        self.show = show
        self.bar = tqdm(disable=True)

    @property
    def left(self) -> float:
        return self.start + self.seconds - time.monotonic()

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        layout = "{desc}: {percentage:3.0f}%|{bar:10}|{postfix}"
        with tqdm(total=1, bar_format=layout, disable=not self.show, file=stream(), mininterval=0.5, miniters=0) as bar:
            self.bar = bar
            yield
            self.tell("Done", 1)

    def tell(self, stage: str, share: float) -> None:
        """`share` is about how much of the work is done, which counts only without a budget."""
        if self.bar.disable:
            return
        spent = time.monotonic() - self.start
        if share < 1 and self.seconds < math.inf:
            share = min(spent / self.seconds, 0.99)
        left = tqdm.format_interval(spent / share - spent) if share else "?"
        self.bar.set_description_str(stage, refresh=stage != self.bar.desc)
        self.bar.set_postfix_str(f"{tqdm.format_interval(spent)} so far, about {left} left", refresh=False)
        self.bar.update(max(share - self.bar.n, 0))


class StagedSearch:
    def __init__(self, run: Run, evaluator: Evaluator, clock: Clock) -> None:
        self.run = run
        self.evaluator = evaluator
        self.clock = clock
        self.tuning = list(shuffled_units(run.examples_in(TUNING), run.options.seed).values())
        self.held_out = list(shuffled_units(run.examples_in(HOLDOUT), run.options.seed).values())
        self.has_budget = clock.seconds < math.inf
        self.began = time.monotonic()
        self.stage = "Prompt"
        self.planned = 2 * min(len(self.held_out), HELD_OUT_UNITS)  # generations, for the bar
        self.is_judging = False

    def search(self, stages: Sequence[Stage]) -> None:
        """Leaves the run with a winner, and with only the examples that there was time for."""
        run = self.run
        self.planned += min(len(self.tuning), FIRST_PASS) * (1 + sum(len(stage.changes) for stage in stages))
        given = len(run.examples)
        self.evaluator.on_work = self._on_work
        with self.clock.shown():
            with contextlib.suppress(TimeIsUp):
                for number, units in enumerate(self._pass_sizes()):
                    self._one_pass(stages, units, is_wide=number > 0)
            ran = {row["id"] for row in run.rows}
            run.examples = [example for example in _examples(self.tuning) if example.id in ran]
            run.drop_settings_without_rows()
            self._sum_up()
            run.examples += self._judged_in_time()
        self.evaluator.on_work = lambda: None
        if len(run.examples) < given:
            run.notes.append(
                f"It scored {len(run.examples):,} of {count(given, 'example')}, though nearest shots come from all the "
                f"tuning ones. {'More minutes' if self.has_budget else 'A budget in minutes='} would score more."
            )

    def _pass_sizes(self) -> Iterator[int]:
        units = FIRST_PASS
        yield units
        while self.has_budget:
            units = int(units * GROWTH)
            yield units
            if units >= len(self.tuning):
                return

    def _one_pass(self, stages: Sequence[Stage], units: int, is_wide: bool) -> None:
        run = self.run
        run.examples = _examples(self.tuning[:units])
        if is_wide:
            self._race("more examples", self._leaders(3))
        for stage in stages:
            changes = stage.changes + stage.wider * is_wide
            starts = [run.settings[number] for number in self._leaders(stage.leaders)]
            settings = [start | change for start in starts for change in changes]
            numbers = [run.include(resolve(each, run.resolver)) for each in settings if _is_worth_it(each)]
            if numbers or not run.rows:
                self._race(stage.name, numbers)

    def _leaders(self, most: int) -> list[int]:
        if not self.run.rows:
            return [BASELINE]
        return self.run.table["setting"].tolist()[:most]

    def _race(self, name: str, numbers: list[int]) -> None:
        run = self.run
        self.stage = name.capitalize()
        self._on_work()
        run.stages.append({"name": name, "before": self._leaders(1)[0]})
        try:
            race_settings(run, self.evaluator, numbers, self.stage)
        finally:
            run.stages[-1]["leader"] = self._leaders(1)[0]

    def _sum_up(self) -> None:
        """Each stage's gain over the leader before it. A later pass is listed only where it changed the leader."""
        gain = TuningGains(self.run, self.run.metrics[0])
        stages: list[dict] = []
        for stage in self.run.stages:
            is_first = stage["name"] not in {"more examples", *(each["name"] for each in stages)}
            if is_first or stage["leader"] != stage["before"]:
                stages.append(stage | {"gain": gain(stage["leader"], over=stage["before"])})
        self.run.stages = stages

    def _on_work(self) -> None:
        """The first round of the search, and the first examples of the verdict, run whatever the time."""
        done = len(self.evaluator.generated) + len(self.evaluator.reused)
        self.clock.tell(self.stage, min(done / self.planned, 0.99))
        if self.run.rows and not self.is_judging and self.clock.left < self._seconds_for_the_verdict():
            raise TimeIsUp

    def _seconds_for_the_verdict(self) -> float:
        most = VERDICT_SHARE * self.clock.seconds
        if not self.has_budget or not self.held_out:
            return 0
        if not self.evaluator.generated:
            return most
        seconds_each = (time.monotonic() - self.began) / len(self.evaluator.generated)
        return min(CAUTION * seconds_each * 2 * sum(map(len, self.held_out)), most)

    def _judged_in_time(self) -> list[Example]:
        """Generate what the verdict needs, for as many held-out units as there is time. No score decides how many."""
        self.stage = "Verdict"
        self.is_judging = True
        pair = {number: self.run.settings[number] for number in (BASELINE, self.run.best)}
        start = time.monotonic()
        done = 0
        size = max(FEWEST_UNITS, FIRST_ROUND) if self.has_budget else HELD_OUT_UNITS
        while size > 0 and done < len(self.held_out):
            new_before = len(self.evaluator.generated)
            examples = _examples(self.held_out[done : done + size])
            self.evaluator.evaluate_held_out(self.run, examples, pair)
            done += size
            if not self.has_budget:
                break
            if len(self.evaluator.generated) - new_before >= len(examples):  # stored ones tell nothing of the speed
                size = min(int(self.clock.left / (time.monotonic() - start) * size), 4 * size)
            elif self.clock.left <= 0:
                break
            start = time.monotonic()
        return _examples(self.held_out[:done])


def _is_worth_it(setting: Setting) -> bool:
    """Beams under a form would leave the tree, and take longer than all else."""
    return setting["num_beams"] == 1 or not any(setting.get(name) for name in FORMS)


def _examples(units: Sequence[list[Example]]) -> list[Example]:
    return [example for unit in units for example in unit]
