"""What the held-out examples say about a candidate, against the baseline."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import pandas as pd

from ..common.markup import paragraph
from ..common.messages import count
from . import stats

FEWEST_UNITS = 10
NOISE = 1e-12  # a mean this close to 0 is rounding


class Scale(NamedTuple):
    """A metric as a finished run knows it."""

    name: str
    lower_is_better: bool = False
    kind: str = "built-in"

    @property
    def sign(self) -> int:
        return -1 if self.lower_is_better else 1

    def size(self, scores: Any) -> float:
        """How large a win could be, where none was seen."""
        return 1.0 if self.kind == "built-in" else float(abs(scores).max()) or 1.0

    @property
    def label(self) -> str:
        remarks = ["mean of examples"] * (self.kind == "evaluate") + ["lower is better"] * self.lower_is_better
        return f"{self.name} ({', '.join(remarks)})" if remarks else self.name


@dataclass(frozen=True, repr=False)
class Verdict:
    """`outcome` is "better", "unclear", "keep" or "unconfirmed". A positive `gain` is good for every metric."""

    outcome: str
    sentence: str
    metric: str
    gain: float = 0.0
    interval: tuple[float, float] = (math.nan, math.nan)
    units: int = 0  # the examples, or groups, that were compared
    score: float = math.nan
    baseline_score: float = math.nan
    changes: dict[str, float] = field(default_factory=dict)  # candidate less baseline: other metrics, new_tokens
    needed: int | None = None  # about how many held-out units would settle an unclear outcome
    tried_before: int = 0  # other candidates that these held-out rows have judged
    worse: bool = False  # the interval lies below 0
    no_worse: bool = False  # it lies above minus the margin, or the outputs are the same
    margin: float = 0.0
    meets: bool | None = None  # whether the candidate meets the sweep's bounds on the examples that judged it
    required: bool = False  # the candidate is exported whatever the outcome, since the baseline breaks a bound

    def __str__(self) -> str:
        return self.sentence

    __repr__ = __str__

    def _repr_html_(self) -> str:
        head, _, rest = self.sentence.partition(": ")
        return paragraph(rest, lead=head + ":")

    def adding(self, *sentences: str) -> "Verdict":
        return replace(self, sentence=" ".join([self.sentence, *sentences]))

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready: a number that is not finite becomes None."""

        def finite(value: Any) -> Any:
            return None if isinstance(value, float) and not math.isfinite(value) else value

        return {
            **{name: finite(value) for name, value in asdict(self).items()},
            "interval": [*map(finite, self.interval)],
        }


class Parties(NamedTuple):
    """How a verdict speaks of the two sides."""

    candidate: str
    baseline: str = "the baseline"
    unit: str = "example"
    if_better: str = ""
    if_unclear: str = ""
    if_keep: str = "Stay with the baseline."


class Trial(NamedTuple):
    """On what terms the two sides meet."""

    side: str | None = "held-out"  # what its examples are called. None if they chose the candidate, uncorrected.
    critical: float | None = None  # for a simultaneous interval
    margin: float = 0.0
    identical: bool = False  # whether the two gave the same outputs throughout


HELD_OUT = Trial()


def judge(
    candidate: pd.DataFrame, baseline: pd.DataFrame, scales: Sequence[Scale], parties: Parties, trial: Trial = HELD_OUT
) -> Verdict:
    """Compare two tables with a row per unit and a column per metric, and `new_tokens`. The first scale decides."""
    scale = scales[0]
    if candidate.empty:
        text = (
            f"Unclear: no {parties.unit} fell on the held-out side, and a verdict takes {FEWEST_UNITS}. Add examples."
        )
        return Verdict("unclear", f"{text} {parties.if_unclear}".strip(), scale.name, needed=FEWEST_UNITS)
    baseline = baseline.loc[candidate.index]
    ours, theirs = candidate[scale.name].to_numpy(), baseline[scale.name].to_numpy()
    differences = scale.sign * (ours - theirs)
    gain = float(differences.mean()) if abs(differences.mean()) > NOISE else 0.0
    size = scale.size(theirs)
    interval, units, needed = stats.paired_interval(differences, size, trial.critical), len(differences), None

    side = f"{'tuning' if trial.side is None else trial.side} {parties.unit}".strip()
    facts = (
        f"on {count(units, side)}, {parties.candidate} scored {ours.mean():.3f} {scale.label} against "
        f"{theirs.mean():.3f} for {parties.baseline}, a gain of {gain:+.3f}"
    )
    if trial.identical:
        outcome, interval, advice = "keep", (0.0, 0.0), "The outputs are the same on every shared example."
    elif trial.side is None:
        outcome, advice = "unconfirmed", "Nothing was held out, so part of any gain is luck."
        interval = (math.nan, math.nan)
    elif units < FEWEST_UNITS:
        outcome, needed = "unclear", FEWEST_UNITS
        advice = f"A verdict takes at least {count(FEWEST_UNITS, side)}; add examples. {parties.if_unclear}"
    elif interval[0] > 0:
        outcome, advice = "better", parties.if_better
    elif gain > 0:
        outcome, needed = "unclear", stats.units_to_settle(differences, trial.critical)
        advice = f"That could be luck; about {count(needed, side)} would settle it. {parties.if_unclear}"
    else:
        outcome, advice = "keep", "That is worse, beyond luck. " * (interval[1] < 0) + parties.if_keep
    if math.isfinite(interval[0]) and not trial.identical:
        facts += f" (95% {'simultaneous ' * bool(trial.critical)}interval {interval[0]:+.3f} to {interval[1]:+.3f})"

    enough = units >= FEWEST_UNITS
    worse, no_worse = enough and interval[1] < 0, trial.identical or (enough and interval[0] > -trial.margin)
    if trial.margin and no_worse:
        advice = (
            f"{advice * (outcome == 'better' or trial.identical)} It is no worse, within a margin of {trial.margin:g}."
        )
    elif trial.margin and trial.side is not None:
        needed = stats.units_for_margin(differences, trial.margin, size)
        needed = needed and max(needed, FEWEST_UNITS)
        advice = f"{advice * worse} It is not shown to be within a margin of {trial.margin:g}: " + (
            f"about {count(needed, side)} would do." if needed else "the loss that was seen is larger."
        )

    others = [other.name for other in scales[1:]]
    changes = {name: float((candidate[name] - baseline[name]).mean()) for name in [*others, "new_tokens"]}
    listed = [f"{name} {changes[name]:+.3f}" for name in others] + [f"new tokens {changes['new_tokens']:+.1f}"]
    sentence = " ".join(f"{outcome.capitalize()}: {facts}. Also changed: {', '.join(listed)}. {advice}".split())
    scores = float(ours.mean()), float(theirs.mean())
    verdict = Verdict(outcome, sentence, scale.name, gain, interval, units, *scores, changes, needed)
    return replace(verdict, worse=bool(worse), no_worse=bool(no_worse), margin=trial.margin)
