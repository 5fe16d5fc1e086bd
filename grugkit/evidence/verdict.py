"""What a set of examples says about a candidate, against a baseline."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import pandas as pd

from ..common.markup import paragraph
from ..common.messages import count
from . import stats
from .scores import MetricSpec, gain_interval, gain_of, score_of

FEWEST_UNITS = 10  # for any verdict but "unclear"
ROUNDING = 1e-12  # a mean this close to 0 is 0


@dataclass(frozen=True, repr=False)
class Verdict:
    """Whether a candidate beats the baseline. Print it to read the answer as a sentence.

    `outcome` is one of:

    - "better": the 95% interval of the gain lies above 0;
    - "unclear": there is a gain that could be luck, or there are too few examples;
    - "keep": there is no gain;
    - "unconfirmed": nothing was held out, so the gain was not tested.

    A positive `gain` is good, also for a metric on which lower is better. It is NaN if nothing was compared.
    """

    outcome: str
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
    explanation: str = ""  # all of this in words
    cost: float = math.nan  # the tokens that a request decodes, in all its beams and candidates
    baseline_cost: float = math.nan
    prompt_tokens: float = math.nan
    baseline_prompt_tokens: float = math.nan
    floor: float = math.nan  # after `tune`, the score of no model: the answer of the nearest tuning example

    @property
    def headline(self) -> str:
        if self.required and self.outcome != "better":
            return "Required"
        if self.margin and self.outcome != "better":
            return self.on_loss
        return self.outcome.capitalize()

    @property
    def on_loss(self) -> str:
        """The headline for the question whether the candidate is no worse."""
        if self.no_worse:
            return "No worse"
        if self.worse:
            return "Worse"
        return "Not shown to be no worse"

    @property
    def sentence(self) -> str:
        return f"{self.headline}: {self.explanation}"

    def __repr__(self) -> str:
        return self.sentence

    def _repr_html_(self) -> str:
        return paragraph(self.explanation, lead=f"{self.headline}:")

    def explained(self, *sentences: str) -> "Verdict":
        """This verdict with these sentences as its explanation. Empty ones are left out."""
        return replace(self, explanation=" ".join(sentence for sentence in sentences if sentence))

    def to_dict(self) -> dict[str, Any]:
        """The fields and the sentence as JSON data. A number that is not finite becomes None."""
        fields = {"outcome": self.outcome, "sentence": self.sentence, **asdict(self)}
        del fields["explanation"]
        fields["interval"] = [_finite(end) for end in self.interval]
        return {name: _finite(value) for name, value in fields.items()}


class Design(NamedTuple):
    """How two settings are compared."""

    examples: str | None = "held-out"  # what they are called. None if they also chose the candidate, uncorrected.
    critical_value: float | None = None  # for a simultaneous interval
    margin: float = 0.0  # the loss that still counts as "no worse"
    identical: bool = False  # whether the two gave the same outputs throughout
    is_rerun: bool = False  # the examples chose the candidate, but these outputs did not, so they can show a loss


class Parties(NamedTuple):
    """What the explanation calls the two settings and a unit, and what it advises after each outcome."""

    candidate: str
    baseline: str = "the baseline"
    unit: str = "example"
    if_better: str = ""
    if_unclear: str = ""
    if_keep: str = "Stay with the baseline."
    differences: str = ""  # a sentence on the values in which they differ


HELD_OUT = Design()


def judge(
    candidate: pd.DataFrame,
    baseline: pd.DataFrame,
    metrics: Sequence[MetricSpec],
    parties: Parties,
    design: Design = HELD_OUT,
) -> Verdict:
    """Compare two tables with a row per unit, and a column for each metric and count of tokens. The first decides."""
    verdict = find_facts(candidate, baseline, metrics, design)
    return verdict.explained(explain(verdict, metrics[0], parties, design))


def find_facts(
    candidate: pd.DataFrame, baseline: pd.DataFrame, metrics: Sequence[MetricSpec], design: Design
) -> Verdict:
    """A verdict that has no explanation yet."""
    metric = metrics[0]
    if candidate.empty:
        return Verdict("unclear", metric.name, gain=math.nan, needed=FEWEST_UNITS)
    baseline = baseline.loc[candidate.index]
    score, baseline_score, gain, gains = gain_of(metric, candidate, baseline)
    if abs(gain) <= ROUNDING:
        gain = 0.0
    largest_win = metric.largest_win(baseline[metric.name])
    is_tested = design.examples is not None or (design.is_rerun and gain <= 0)
    if design.identical:
        low = high = 0.0
    elif is_tested:
        low, high = gain_interval(metric, candidate, baseline, design.critical_value)
    else:
        low = high = math.nan
    enough = len(gains) >= FEWEST_UNITS
    no_worse = design.identical or (enough and low > -design.margin)

    needed = None
    if design.identical:
        outcome = "keep"
    elif design.examples is None:
        outcome = "keep" if is_tested else "unconfirmed"
    elif not enough:
        outcome = "unclear"
        needed = FEWEST_UNITS
    elif low > 0:
        outcome = "better"
    elif gain > 0:
        outcome = "unclear"
        needed = stats.units_to_settle(gains, design.critical_value)
    else:
        outcome = "keep"
    if design.margin and not no_worse and design.examples is not None:
        needed = stats.units_for_margin(gains, design.margin, largest_win)
        if needed:
            needed = max(needed, FEWEST_UNITS)

    others = [*metrics[1:], MetricSpec("new_tokens")]
    return Verdict(
        outcome=outcome,
        metric=metric.name,
        gain=gain,
        interval=(low, high),
        units=len(gains),
        score=score,
        baseline_score=baseline_score,
        changes={other.name: _change(other, candidate, baseline) for other in others},
        needed=needed,
        worse=bool(enough and high < 0),
        no_worse=bool(no_worse),
        margin=design.margin,
        cost=float(candidate["cost"].mean()),
        baseline_cost=float(baseline["cost"].mean()),
        prompt_tokens=float(candidate["prompt_tokens"].mean()),
        baseline_prompt_tokens=float(baseline["prompt_tokens"].mean()),
    )


def _change(metric: MetricSpec, candidate: pd.DataFrame, baseline: pd.DataFrame) -> float:
    if metric.corpus:
        return score_of(metric, candidate) - score_of(metric, baseline)
    return float((candidate[metric.name] - baseline[metric.name]).mean())


def explain(verdict: Verdict, metric: MetricSpec, parties: Parties, design: Design) -> str:
    """A verdict's facts, in words that follow the headline."""
    if not verdict.units:
        text = f"no {parties.unit} fell on the held-out side, and a verdict takes {FEWEST_UNITS}. Add examples."
        return f"{text} {parties.if_unclear}".strip()
    unit = f"{design.examples} {parties.unit}".strip()
    if design.examples is None:
        unit = f"tuning {parties.unit}"
    facts = (
        f"on {count(verdict.units, unit)}, {parties.candidate} scored {verdict.score:.3f} {metric.label} against "
        f"{verdict.baseline_score:.3f} for {parties.baseline}, a gain of {verdict.gain:+.3f}"
    )
    if math.isfinite(verdict.interval[0]) and not design.identical:
        facts += f" ({interval_in_words(verdict, simultaneous=bool(design.critical_value))})"
    changes = [f"{name} {change:+.3f}" for name, change in verdict.changes.items() if name != "new_tokens"]
    changes.append(f"new tokens {verdict.changes['new_tokens']:+.1f}")
    sentences = [
        f"{facts}. Also changed: {', '.join(changes)}.",
        _on_cost(verdict),
        parties.differences,
        _advice(verdict, parties, design, unit),
    ]
    return " ".join(" ".join(sentences).split())


def _on_cost(verdict: Verdict) -> str:
    text = f"A request decodes {verdict.cost:,.0f} tokens against {verdict.baseline_cost:,.0f}"
    if verdict.baseline_cost:
        text += f" ({verdict.cost / verdict.baseline_cost:.1f}× the cost)"
    if abs(verdict.prompt_tokens - verdict.baseline_prompt_tokens) >= 1:
        text += f", and reads {verdict.prompt_tokens:,.0f} against {verdict.baseline_prompt_tokens:,.0f}"
    return f"{text}."


def interval_in_words(verdict: Verdict, simultaneous: bool) -> str:
    low, high = verdict.interval
    kind = "simultaneous interval" if simultaneous else "interval"
    return f"95% {kind} {low:+.3f} to {high:+.3f}"


def _advice(verdict: Verdict, parties: Parties, design: Design, unit: str) -> str:
    if not design.margin or (design.examples is None and not verdict.no_worse):
        return _advice_on_outcome(verdict, parties, design, unit)
    if verdict.no_worse:
        advice = f"It is no worse, within a margin of {design.margin:g}."
    elif verdict.needed:
        advice = (
            f"It is not shown to be within a margin of {design.margin:g}: about {count(verdict.needed, unit)} would do."
        )
    else:
        advice = f"It is not shown to be within a margin of {design.margin:g}: the loss that was seen is larger."
    if design.identical or verdict.outcome == "better" or (verdict.worse and not verdict.no_worse):
        return f"{_advice_on_outcome(verdict, parties, design, unit)} {advice}"
    return advice


def _advice_on_outcome(verdict: Verdict, parties: Parties, design: Design, unit: str) -> str:
    if design.identical:
        return "The outputs are the same on every shared example."
    if verdict.outcome == "unconfirmed":
        return "Nothing was held out, so part of any gain is luck."
    if verdict.units < FEWEST_UNITS and verdict.outcome == "unclear":
        return f"A verdict takes at least {count(FEWEST_UNITS, unit)}; add examples. {parties.if_unclear}"
    if verdict.outcome == "better":
        return parties.if_better
    if verdict.outcome == "unclear":
        return f"That could be luck; about {count(verdict.needed or 0, unit)} would settle it. {parties.if_unclear}"
    if verdict.worse:
        return f"That is worse, beyond luck. {parties.if_keep}"
    return parties.if_keep


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
