"""Figures of one setting's paired gains over the baseline."""

import dataclasses
import textwrap

import numpy as np

from ...common.messages import count
from ...evidence import run_verdict, side_by_side, slicing
from ...evidence.explaining import interval_in_words
from ...evidence.rows import BASELINE
from ...evidence.run import Run
from ...evidence.scores import MetricSpec, gain_of
from ...examples.splits import SPLIT_NAMES
from .canvas import BASE, FAINT, OTHER, WINNER, Plot, new_figure, text, tidy

MOST_SLICES = 30
FEWEST_IN_A_SLICE = 5  # groups, for an interval to be drawn


def verdict(run: Run, metric: MetricSpec, setting: int | None) -> Plot:
    number = run.best if setting is None else setting
    split = run.verdict_split
    if metric != run.metrics[0]:
        raise ValueError(f"the verdict goes by {run.metrics[0].name}, so plot('verdict') takes no other metric")
    if not run.examples_in(split):
        return new_figure(run, "Unclear: there is nothing to draw. Add examples.", 8, 0.8, "no held-out example")
    scores, baseline_scores = side_by_side.checked_pair(run, number, split).by_group()
    gains = gain_of(metric, scores, baseline_scores).by_group
    found = run_verdict.verdict_on(run, number)
    subject = f"{run.label(number)} against the baseline"
    if number == BASELINE:
        subject = "the baseline won" if run.best == BASELINE else "this is the baseline"
        subject += ", so nothing differs"
    if found.above_floor is False:
        subject += f". With no model, {found.floor_name} scores as much or more"
    headline = dataclasses.replace(found, above_floor=None).headline  # of the comparison that is drawn
    title = textwrap.fill(f"{headline}: {subject}", 90)
    figure = new_figure(run, title, 8, 4.4, count(len(gains), f"{SPLIT_NAMES[split]} {run.group_noun}"))
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    limit = 1.04 * (float(np.abs(gains).max()) or 1.0)
    kinds = {"lost": gains[gains < 0], "tied": gains[gains == 0], "gained": gains[gains > 0]}
    labels = [f"{len(values):,} {name}" for name, values in kinds.items()]
    edges = np.linspace(-limit, limit, 26)
    top.hist(list(kinds.values()), edges, stacked=True, color=[BASE, FAINT, WINNER], label=labels, rwidth=0.9)
    top.yaxis.get_major_locator().set_params(integer=True)
    top.set_ylabel(f"{run.group_noun}s")
    top.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, fontsize=9, borderaxespad=0)
    low, high = found.interval
    said = f"mean gain {found.gain:+.3f}"
    if np.isfinite(low):
        bottom.hlines(0, low, high, color="black", linewidth=2)
        said += f", {interval_in_words(found, run.simultaneous)}"
    bottom.scatter([found.gain], [0], color="black", zorder=3)
    bottom.axvline(0, color=OTHER, linestyle=":", linewidth=1)
    bottom.set_title(said, fontsize=9)
    label = f"gain in {metric.name}"
    if metric.corpus:
        label = f"each {run.group_noun}'s part in the {label}, scaled so that their mean is the gain"
    bottom.set(xlabel=text(label), yticks=[])
    bottom.spines[["top", "left", "right"]].set_visible(False)
    tidy(top, "y")
    return figure


def slices(run: Run, metric: MetricSpec, by: str | None, setting: int | None, split: str | None) -> Plot:
    if by is None:
        raise ValueError("plot('slices') needs x=, which is a column of the examples or 'input_length'")
    number = run.best if setting is None else setting
    whole = side_by_side.slices(run, by, number, split, metric)
    table = whole.nlargest(MOST_SLICES, "examples").sort_index()
    split = whole["side"][0]
    source = count(whole["examples"].sum(), f"{SPLIT_NAMES[split]} example")
    if split == "tuning":
        source += ", which flatter the winner"
    if len(table) < len(whole):
        source += f"; the {len(table)} largest of {len(whole)} slices"
    title = textwrap.fill(f"Where {run.label(number)} gains on the baseline", 90)
    figure = new_figure(run, title, 8, 1.7 + 0.36 * len(table), source)
    axes = figure.subplots()
    places = range(len(table))
    ends = table[["gain_low", "gain_high"]].replace([np.inf, -np.inf], np.nan)
    too_few = (table["units"] < FEWEST_IN_A_SLICE).to_numpy()
    ends.loc[too_few] = np.nan
    colours = np.select([ends["gain_low"] > 0, ends["gain_high"] < 0], [WINNER, BASE], default=OTHER).tolist()
    axes.axvline(0, color=OTHER, linestyle=":", linewidth=1)
    axes.hlines(places, ends["gain_low"], ends["gain_high"], colors=colours, linewidth=1.5)
    faces = ["white" if is_small else colour for is_small, colour in zip(too_few, colours, strict=True)]
    axes.scatter(table["gain"], places, c=faces, edgecolors=colours, zorder=3)
    labels = []
    for value, examples, is_small in zip(table.iloc[:, 0], table["examples"], too_few, strict=True):
        name = " ".join(slicing.as_text(value).split())
        if len(name) > 40:
            name = name[:40] + "…"
        labels.append(f"{name} (n = {examples:,}{', too few' if is_small else ''})")
    left, right = axes.get_xlim()
    axes.set_xlim(max(left, -1.02 * metric.widest_gain), min(right, 1.02 * metric.widest_gain))
    axes.set_yticks(places, map(text, labels), fontsize=9)
    axes.set(xlabel=text(f"gain in {metric.name}, with its 95% interval"), ylim=(len(table) - 0.4, -0.6))
    axes.set_ylabel(text("characters" if by == "input_length" else by))
    tidy(axes, "x")
    return figure
