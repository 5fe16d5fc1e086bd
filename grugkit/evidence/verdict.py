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


def judge(
    candidate: pd.DataFrame, baseline: pd.DataFrame, scales: Sequence[Scale], parties: Parties, held_out: bool = True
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
    size = 1.0 if scale.kind == "built-in" else float(abs(theirs).max()) or 1.0
    interval, units, needed = stats.paired_interval(differences, size), len(differences), None

    side = f"{'held-out' if held_out else 'tuning'} {parties.unit}"
    facts = (
        f"on {count(units, side)}, {parties.candidate} scored {ours.mean():.3f} {scale.label} against "
        f"{theirs.mean():.3f} for {parties.baseline}, a gain of {gain:+.3f}"
    )
    facts += f" (95% interval {interval[0]:+.3f} to {interval[1]:+.3f})." if held_out and units > 1 else "."
    if not held_out:
        outcome, advice = "unconfirmed", "Nothing was held out, so part of any gain is luck."
        interval = (math.nan, math.nan)
    elif units < FEWEST_UNITS:
        outcome, needed = "unclear", FEWEST_UNITS
        advice = f"A verdict takes at least {count(FEWEST_UNITS, side)}; add examples. {parties.if_unclear}"
    elif interval[0] > 0:
        outcome, advice = "better", parties.if_better
    elif gain > 0:
        outcome, needed = "unclear", stats.units_to_settle(differences)
        advice = f"That could be luck; about {count(needed, side)} would settle it. {parties.if_unclear}"
    else:
        outcome, advice = "keep", f"Stay with {parties.baseline}."

    others = [other.name for other in scales[1:]]
    changes = {name: float((candidate[name] - baseline[name]).mean()) for name in [*others, "new_tokens"]}
    listed = [f"{name} {changes[name]:+.3f}" for name in others] + [f"new tokens {changes['new_tokens']:+.1f}"]
    sentence = " ".join(f"{outcome.capitalize()}: {facts} Also changed: {', '.join(listed)}. {advice}".split())
    return Verdict(
        outcome, sentence, scale.name, gain, interval, units, float(ours.mean()), float(theirs.mean()), changes, needed
    )
