"""A verdict in words: what to do, and then a labelled line for each figure."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from ..common.messages import count
from .rows import slowest_cost
from .scores import MetricSpec
from .verdict import FEWEST_GROUPS, Design, Line, Verdict, measure

HELD_OUT = Design()


class Wording(NamedTuple):
    """What a verdict calls the two settings and one observation, and what it advises after each outcome."""

    tested: str
    baseline: str = "as served"
    noun: str = "example"
    roles: tuple[str, str] = ("winner", "baseline")  # the labels of their lines
    if_better: str = "the gain is beyond luck."
    if_unclear: str = ""
    if_keep: str = "Stay with the baseline."
    differences: str = ""  # the values in which they differ


def judge(
    tested: pd.DataFrame,
    baseline: pd.DataFrame,
    metrics: Sequence[MetricSpec],
    wording: Wording,
    design: Design = HELD_OUT,
) -> Verdict:
    """Compare two tables with a row per group, and a column for each metric and count of tokens. The first decides."""
    return explained(measure(tested, baseline, metrics, design), metrics[0], wording, design)


def explained(verdict: Verdict, metric: MetricSpec, wording: Wording, design: Design) -> Verdict:
    if not verdict.units:
        text = f"no {wording.noun} fell on the held-out split, and a verdict takes {FEWEST_GROUPS}. Add examples."
        return replace(verdict, advice=f"{text} {wording.if_unclear}".strip())
    noun = f"{design.examples} {wording.noun}".strip()
    if design.examples is None:
        noun = f"tuning {wording.noun}"
    gain = f"{verdict.gain:+.3f} {metric.label}"
    if math.isfinite(verdict.interval[0]) and not design.identical:
        gain += f" ({interval_in_words(verdict, simultaneous=bool(design.critical_value))})"
    others = [f"{name} {change:+.3f}" for name, change in verdict.changes.items() if name != "new_tokens"]
    return replace(verdict, advice=_advice(verdict, wording, design, noun).strip()).with_lines(
        Line(wording.roles[0], wording.tested, verdict.score),
        Line(wording.roles[1], wording.baseline, verdict.baseline_score),
        no_model_line(verdict),
        Line("gain", f"{gain} on {count(verdict.units, noun)}"),
        Line("also", ", ".join(others)),
        Line("cost", _on_cost(verdict)),
        Line("sets", wording.differences),
    )


def no_model_line(verdict: Verdict) -> Line:
    return Line("no model", verdict.floor_name or "", verdict.floor)


def _on_cost(verdict: Verdict) -> str:
    if math.isnan(verdict.prompt_tokens + verdict.baseline_prompt_tokens):
        return f"{verdict.decoded_tokens:,.0f} tokens decoded, against {verdict.baseline_decoded_tokens:,.0f}"
    ours = _on_cached(verdict.prompt_tokens + verdict.decoded_tokens - verdict.cost)
    theirs = _on_cached(verdict.baseline_prompt_tokens + verdict.baseline_decoded_tokens - verdict.baseline_cost)
    text = (
        f"{verdict.prompt_tokens:,.0f} prompt tokens{ours} and {verdict.decoded_tokens:,.0f} decoded, against "
        f"{verdict.baseline_prompt_tokens:,.0f}{theirs} and {verdict.baseline_decoded_tokens:,.0f}"
    )
    slowest = slowest_cost(verdict.cost, verdict.decoded_tokens)
    baseline_slowest = slowest_cost(verdict.baseline_cost, verdict.baseline_decoded_tokens)
    if not verdict.baseline_cost or (verdict.cost < verdict.baseline_cost and slowest > baseline_slowest):
        return text  # which is faster depends on the hardware
    return f"{text}: {verdict.cost / verdict.baseline_cost:.1f}× the tokens"


def _on_cached(tokens: float) -> str:
    return f" ({tokens:,.0f} cached)" if tokens >= 1 else ""


def interval_in_words(verdict: Verdict, simultaneous: bool) -> str:
    low, high = verdict.interval
    kind = "simultaneous CI" if simultaneous else "CI"
    return f"95% {kind} {low:+.3f} to {high:+.3f}"


def _advice(verdict: Verdict, wording: Wording, design: Design, noun: str) -> str:
    if not design.margin or (design.examples is None and not verdict.no_worse):
        return _advice_on_outcome(verdict, wording, design, noun)
    if verdict.no_worse:
        advice = f"it is no worse, within a margin of {design.margin:g}."
    elif verdict.needed:
        advice = (
            f"it is not shown to be within a margin of {design.margin:g}: about {count(verdict.needed, noun)} would do."
        )
    else:
        advice = f"it is not shown to be within a margin of {design.margin:g}: the loss that was seen is larger."
    if design.identical or verdict.outcome == "better" or (verdict.worse and not verdict.no_worse):
        return followed_by(_advice_on_outcome(verdict, wording, design, noun), advice)
    return advice


def _advice_on_outcome(verdict: Verdict, wording: Wording, design: Design, noun: str) -> str:
    if design.identical:
        return "the outputs are the same on every shared example."
    if verdict.outcome == "unconfirmed":
        return "nothing was held out, so part of any gain is luck."
    if verdict.units < FEWEST_GROUPS and verdict.outcome == "unclear":
        return f"a verdict takes at least {count(FEWEST_GROUPS, noun)}; add examples. {wording.if_unclear}"
    if verdict.outcome == "better":
        return wording.if_better
    if verdict.outcome == "unclear":
        needed = count(verdict.needed or 0, noun)
        return f"the gain could be luck; about {needed} would settle it. {wording.if_unclear}"
    if verdict.worse:
        return f"it is worse, beyond luck. {wording.if_keep}"
    return f"there is no gain. {wording.if_keep}"


def followed_by(first: str, second: str) -> str:
    """Two pieces of advice as one. Each starts in lower case, since it may follow a headline."""
    return f"{first.strip()} {second[:1].upper()}{second[1:]}".strip()
