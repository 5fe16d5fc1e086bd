"""The verdict: whether a setting beats the baseline on a set of examples, with a 95% confidence interval."""

import functools
import math
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import pandas as pd

from ..common import markup
from . import stats
from .scores import MetricSpec, gain_interval, gain_of, score_of

FEWEST_GROUPS = 10  # for any verdict but "unclear"
ROUNDING = 1e-12  # a mean this close to 0 is 0
WIDTH = 120  # characters
LABEL_WIDTH = 11


class Line(NamedTuple):
    """One labelled line of a verdict."""

    label: str
    text: str
    score: float | None = None

    @property
    def score_text(self) -> str:
        return "" if self.score is None else f"{self.score:.3f}"


@dataclass(frozen=True, repr=False)
class Verdict:
    """Whether a setting beats the baseline. Print it to read the answer.

    `outcome` is one of:

    - "better": the 95% confidence interval of the gain lies above 0;
    - "unclear": there is a gain that could be luck, or there are too few examples;
    - "keep": there is no gain;
    - "unconfirmed": nothing was held out, so the gain was not tested.

    A positive `gain` is good, also for a metric on which lower is better. It is NaN if nothing was compared.
    """

    outcome: str
    metric: str
    gain: float = 0.0
    interval: tuple[float, float] = (math.nan, math.nan)
    units: int = 0  # the independent examples, or groups, that were compared
    score: float = math.nan
    baseline_score: float = math.nan
    changes: dict[str, float] = field(default_factory=dict)  # from the baseline, in other metrics and new_tokens
    needed: int | None = None  # about how many held-out groups would settle an unclear outcome
    tried_before: int = 0  # other settings that these held-out rows have judged
    worse: bool = False  # the interval lies below 0
    no_worse: bool = False  # it lies above minus the margin, or the outputs are the same
    margin: float = 0.0
    meets: bool | None = None  # whether the setting meets the requirements on the examples that judged it
    required: bool = False  # the setting is exported whatever the outcome, since the baseline breaks a requirement
    cost: float = math.nan  # a request's decoded tokens and prompt tokens, less a cached prefix
    baseline_cost: float = math.nan
    prompt_tokens: float = math.nan
    baseline_prompt_tokens: float = math.nan
    decoded_tokens: float = math.nan  # in all its beams and candidates
    baseline_decoded_tokens: float = math.nan
    # After `tune`
    floor: float = math.nan  # the best score without a model
    floor_name: str | None = None  # the baseline that got it
    above_floor: bool | None = None
    parts: dict[str, float] = field(default_factory=dict)  # each label's recall, or each JSON field's score
    wholly_right: float = math.nan  # the share of JSON records
    never_written: list[str] = field(default_factory=list)  # labels that the examples have
    # In words
    advice: str = ""  # follows the headline
    lines: tuple[Line, ...] = ()

    @property
    def headline(self) -> str:
        if self.above_floor is False:
            return "No better than no model"
        if self.required and self.outcome != "better":
            return "Required"
        if self.margin and self.outcome != "better":
            return self.on_loss
        return self.outcome.capitalize()

    @property
    def on_loss(self) -> str:
        """The headline for the question whether the tested setting is no worse."""
        if self.no_worse:
            return "No worse"
        if self.worse:
            return "Worse"
        return "Not shown to be no worse"

    @property
    def explanation(self) -> str:
        """All that follows the headline, on one line."""
        sentences = [self.advice]
        for line in self.lines:
            text = line.text if line.score is None else f"{line.text}, scoring {line.score_text}"
            if line.label != "note":
                text = f"{line.label.capitalize()}: {text}"
            sentences.append(text if text.endswith(".") else f"{text}.")
        return " ".join(sentences)

    @property
    def sentence(self) -> str:
        """The whole verdict on one line, as for a log."""
        return f"{self.headline}: {self.explanation}"

    def as_text(self, headline: str | None = None, width: int = WIDTH) -> str:
        fill = functools.partial(textwrap.fill, width=width, break_on_hyphens=False, break_long_words=False)
        rows = [fill(f"{headline or self.headline}: {self.advice}")]
        widest = max((len(line.text) for line in self.lines if line.score is not None), default=0)
        for line in self.lines:
            start = f"  {line.label:<{LABEL_WIDTH - 1}} "
            if line.score is None:
                rows.append(fill(line.text, initial_indent=start, subsequent_indent=" " * len(start)))
            else:
                rows.append(f"{start}{line.text:<{widest}}    {line.score_text}")
        return "\n".join(rows)

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        lines = [(line.label, line.text, line.score_text) for line in self.lines]
        return markup.paragraph(self.advice, lead=f"{self.headline}:") + markup.labelled_lines(lines)

    def with_lines(self, *lines: Line) -> "Verdict":
        """This verdict with further lines. Those without a text are left out."""
        return replace(self, lines=(*self.lines, *(line for line in lines if line.text)))

    def with_notes(self, *notes: str) -> "Verdict":
        return self.with_lines(*(Line("note", note) for note in notes))

    def to_dict(self) -> dict[str, Any]:
        """The fields and the sentence as JSON data. A number that is not finite becomes None."""
        fields = {"outcome": self.outcome, "sentence": self.sentence, **asdict(self)}
        del fields["advice"], fields["lines"]
        fields["interval"] = [_finite(end) for end in self.interval]
        return {name: _finite(value) for name, value in fields.items()}


class Design(NamedTuple):
    """How two settings are compared."""

    examples: str | None = "held-out"  # what they are called. None if they also chose the tested setting, uncorrected.
    critical_value: float | None = None  # for a simultaneous interval
    margin: float = 0.0  # the loss that still counts as "no worse": a test of non-inferiority
    identical: bool = False  # whether the two gave the same outputs throughout
    is_rerun: bool = False  # the examples chose the tested setting, but these outputs did not, so they can show a loss


def measure(tested: pd.DataFrame, baseline: pd.DataFrame, metrics: Sequence[MetricSpec], design: Design) -> Verdict:
    """Compute a verdict's figures, without its words."""
    metric = metrics[0]
    if tested.empty:
        return Verdict("unclear", metric.name, gain=math.nan, needed=FEWEST_GROUPS)
    baseline = baseline.loc[tested.index]
    score, baseline_score, gain, gains = gain_of(metric, tested, baseline)
    if abs(gain) <= ROUNDING:
        gain = 0.0
    largest_win = metric.largest_win(baseline[metric.name])
    is_tested = design.examples is not None or (design.is_rerun and gain <= 0)
    if design.identical:
        low = high = 0.0
    elif is_tested:
        low, high = gain_interval(metric, tested, baseline, design.critical_value)
    else:
        low = high = math.nan
    enough = len(gains) >= FEWEST_GROUPS
    no_worse = design.identical or (enough and low > -design.margin)

    needed = None
    if design.identical:
        outcome = "keep"
    elif design.examples is None:
        outcome = "keep" if is_tested else "unconfirmed"
    elif not enough:
        outcome = "unclear"
        needed = FEWEST_GROUPS
    elif low > 0:
        outcome = "better"
    elif gain > 0:
        outcome = "unclear"
        needed = stats.groups_to_settle(gains, design.critical_value)
    else:
        outcome = "keep"
    if design.margin and not no_worse and design.examples is not None:
        needed = stats.groups_for_margin(gains, design.margin, largest_win)
        if needed:
            needed = max(needed, FEWEST_GROUPS)

    others = [*metrics[1:], MetricSpec("new_tokens")]
    return Verdict(
        outcome=outcome,
        metric=metric.name,
        gain=gain,
        interval=(low, high),
        units=len(gains),
        score=score,
        baseline_score=baseline_score,
        changes={other.name: _change(other, tested, baseline) for other in others},
        needed=needed,
        worse=bool(enough and high < 0),
        no_worse=bool(no_worse),
        margin=design.margin,
        cost=float(tested["cost"].mean()),
        baseline_cost=float(baseline["cost"].mean()),
        prompt_tokens=float(tested["prompt_tokens"].mean()),
        baseline_prompt_tokens=float(baseline["prompt_tokens"].mean()),
        decoded_tokens=float(tested["decoded_tokens"].mean()),
        baseline_decoded_tokens=float(baseline["decoded_tokens"].mean()),
    )


def _change(metric: MetricSpec, tested: pd.DataFrame, baseline: pd.DataFrame) -> float:
    if metric.corpus:
        return score_of(metric, tested) - score_of(metric, baseline)
    return float((tested[metric.name] - baseline[metric.name]).mean())


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
