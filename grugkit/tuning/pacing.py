"""How many examples each step of `tune` takes, and when its time is up."""

from collections.abc import Iterator, Sequence

from ..evidence.rows import BASELINE
from ..evidence.run import Run
from ..evidence.verdict import FEWEST_GROUPS
from ..examples.sameness import Example
from ..examples.splits import HOLDOUT, TUNING
from .clock import Clock
from .evaluator import Evaluator
from .racing import FIRST_ROUND, shuffled_groups

FIRST_PASS = 36  # tuning groups. Without a budget there is no other pass.
GROWTH = 2.25  # of the groups, in each further pass
HELD_OUT_GROUPS = 200  # without a budget
VERDICT_SHARE = 0.4  # the most of a budget that is kept back
SAFETY_FACTOR = 1.3  # on the forecast of the verdict's time
FITTED_GROUPS = 150  # that `calibrate` learns from, without a budget
FITTING_SHARE = 0.25  # the most of a budget that it takes


class TimeIsUp(Exception):
    """Stops the generations that are under way. Those that have finished are stored."""


def within_reach(examples: Sequence[Example], seed: int, clock: Clock) -> list[Example]:
    """The examples that a search may come to score."""
    if clock.has_budget:
        return list(examples)
    tuning, held_out = _groups_of(examples, seed)
    return examples_of(tuning[:FIRST_PASS] + held_out[:HELD_OUT_GROUPS])


class Pace:
    """Measures the speed of a search, sizes its passes and its verdict by that, and stops it in time."""

    def __init__(self, run: Run, evaluator: Evaluator, clock: Clock) -> None:
        self.run = run
        self.evaluator = evaluator
        self.clock = clock
        self.tuning, self.held_out = _groups_of(run.examples, run.options.seed)
        self.began = clock.spent
        self.stage = ""  # for the progress bar
        self.planned = 2 * min(len(self.held_out), HELD_OUT_GROUPS)  # generations, for the progress bar
        self.is_judging = False

    def pass_sizes(self) -> Iterator[int]:
        if self.clock.has_budget:  # so that a small one reaches every stage
            yield FIRST_ROUND
        groups = FIRST_PASS
        yield groups
        while self.clock.has_budget:
            groups = int(groups * GROWTH)
            yield groups
            if groups >= len(self.tuning):
                return

    def choose_what_to_fit_on(self) -> None:
        """Choose the examples that `calibrate` learns from. Call it once, so that all its rows come from one fit."""
        groups = FITTED_GROUPS
        if self.clock.has_budget and self.evaluator.generated:
            per_second = len(self.evaluator.generated) / max(self.clock.spent - self.began, 1)
            affordable = FITTING_SHARE * self.clock.seconds * per_second / 2  # it takes as long as two generations
            groups = max(int(affordable), FIRST_ROUND)
        self.evaluator.to_fit_on = examples_of(self.tuning[:groups])
        self.planned += len(self.evaluator.to_fit_on)

    def on_work(self) -> None:
        """Update the bar, and stop the search if time is up. Its first round and the verdict are never stopped."""
        done = len(self.evaluator.generated) + len(self.evaluator.reused)
        self.clock.tell(self.stage, min(done / self.planned, 0.99))
        if self.run.rows and not self.is_judging and self.clock.left < self._seconds_for_the_verdict():
            raise TimeIsUp

    def _seconds_for_the_verdict(self) -> float:
        most = VERDICT_SHARE * self.clock.seconds
        if not self.clock.has_budget or not self.held_out:
            return 0
        if not self.evaluator.generated:
            return most
        seconds_each = (self.clock.spent - self.began) / len(self.evaluator.generated)
        return min(SAFETY_FACTOR * seconds_each * 2 * sum(map(len, self.held_out)), most)

    def judge_in_time(self) -> list[Example]:
        """Generate what the verdict needs, for as many held-out groups as there is time. No score decides how many."""
        self.stage = "Verdict"
        self.is_judging = True
        pair = {number: self.run.settings[number] for number in (BASELINE, self.run.best)}
        start = self.clock.spent
        done = 0
        size = max(FEWEST_GROUPS, FIRST_ROUND) if self.clock.has_budget else HELD_OUT_GROUPS
        while size > 0 and done < len(self.held_out):
            new_before = len(self.evaluator.generated)
            examples = examples_of(self.held_out[done : done + size])
            self.evaluator.evaluate_held_out(self.run, examples, pair)
            done += size
            if not self.clock.has_budget:
                break
            if len(self.evaluator.generated) - new_before >= len(examples):  # stored ones tell nothing of the speed
                size = min(int(self.clock.left / (self.clock.spent - start) * size), 4 * size)
            elif self.clock.left <= 0:
                break
            start = self.clock.spent
        return examples_of(self.held_out[:done])


def _groups_of(examples: Sequence[Example], seed: int) -> tuple[list[list[Example]], list[list[Example]]]:
    """The tuning groups and the held-out ones, each in the order in which they are scored."""
    groups = list(shuffled_groups(examples, seed).values())
    tuning = [group for group in groups if group[0].split == TUNING]
    held_out = [group for group in groups if group[0].split == HOLDOUT]
    return tuning, held_out


def examples_of(groups: Sequence[list[Example]]) -> list[Example]:
    return [example for group in groups for example in group]
