"""Figures with a mark for each setting: the ranking, and quality against cost."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd

from ...common.messages import with_remarks
from ...evidence.rows import BASELINE
from ...evidence.run import Run
from ...evidence.scores import MetricSpec
from .canvas import BASE, FAINT, OTHER, WINNER, Plot, new_figure, text, tidy

MOST_RANKED = 24


def _colour(run: Run, number: int) -> str:
    if number == BASELINE:
        return BASE
    if number == run.best:
        return WINNER
    return OTHER


def _label(run: Run, row: Any) -> str:
    remarks = []
    if row.setting == run.best:
        remarks.append("best")
    if row.setting == BASELINE:
        remarks.append("baseline")
    if not remarks and row.examples < run.table["examples"].max():
        remarks.append(f"dropped after {row.examples}")
    if not remarks and run.requirements and not row.meets:
        remarks.append("breaks a requirement")
    return textwrap.fill(with_remarks(run.label(row.setting), remarks), 76)


def _finishers(run: Run) -> pd.DataFrame:
    return run.table[run.table["examples"] == run.table["examples"].max()]


def ranking(run: Run, metric: MetricSpec) -> Plot:
    table = run.table[(run.table.index < MOST_RANKED) | run.table["baseline"]]
    most = run.table["examples"].max()
    labels = [_label(run, row) for row in table.itertuples()]
    lines = max(label.count("\n") for label in labels) + 1
    title = "Settings, best first"
    if len(table) < len(run.table):
        title = f"The best {MOST_RANKED} of {len(run.table)} settings"
    width = 4.5 + 0.068 * min(max(map(len, labels)), 76)
    height = 1.5 + (0.1 + 0.15 * lines) * len(table)
    figure = new_figure(run, title, width, height)
    axes = figure.subplots()
    colours = [FAINT if row.examples < most else _colour(run, row.setting) for row in table.itertuples()]
    places = range(len(table))
    axes.axvline(table.loc[table["baseline"], metric.name].item(), color=BASE, linestyle=":", linewidth=1)
    ends = table[[f"{metric.name}_low", f"{metric.name}_high"]].replace([np.inf, -np.inf], np.nan)
    axes.hlines(places, ends.iloc[:, 0], ends.iloc[:, 1], colors=colours, linewidth=1.5)
    axes.scatter(table[metric.name], places, c=colours, zorder=3)
    axes.set_yticks(places, [text(label) for label in labels], fontsize=9)
    for label, colour in zip(axes.get_yticklabels(), colours, strict=True):
        label.set_color({OTHER: "black", FAINT: OTHER}.get(colour, colour))
    axes.set(xlabel=text(f"{metric.label}, with its 95% interval"), ylim=(len(table) - 0.4, -0.6))
    tidy(axes, "x")
    return figure


def frontier(table: pd.DataFrame, metric: MetricSpec) -> pd.DataFrame:
    """The settings that nothing as cheap beats, cheapest first."""
    table = table.assign(merit=metric.sign * table[metric.name]).sort_values(["cost", "merit"], ascending=[True, False])
    return table[table["merit"] > table["merit"].cummax().shift(fill_value=-np.inf)]


def cost(run: Run, metric: MetricSpec) -> Plot:
    table = _finishers(run)
    front = frontier(table, metric)
    base = table[table["baseline"]]
    figure = new_figure(run, "Quality against serving cost", 8, 4.6 + 0.2 * len(front))
    axes = figure.subplots()
    axes.scatter(table["cost"], table[metric.name], color=FAINT)
    axes.step(
        [*front["cost"], table["cost"].max()],
        [*front[metric.name], front[metric.name].iloc[-1]],
        where="post",
        color=WINNER,
        linewidth=1,
    )
    for place, (_, row) in enumerate(front.iterrows(), 1):
        label = textwrap.fill(f"{place}: {run.label(row['setting'])}", 110)
        axes.scatter(row["cost"], row[metric.name], color=WINNER, zorder=3, label=text(label))
        axes.annotate(
            str(place),
            (row["cost"], row[metric.name]),
            (-5, 5 * metric.sign),
            textcoords="offset points",
            ha="right",
            color=WINNER,
        )
    label = textwrap.fill(f"baseline: {run.label(BASELINE)}", 110)
    axes.scatter(base["cost"], base[metric.name], color=BASE, marker="D", zorder=4, label=text(label))
    axes.set(
        xlabel="tokens per request: the prompt's uncached ones, and all that are decoded", ylabel=text(metric.label)
    )
    axes.set_xlim(left=0)
    axes.margins(y=0.1)
    tidy(axes, "both")
    figure.legend(
        loc="outside lower left",
        frameon=False,
        fontsize=9,
        title="The frontier: nothing as cheap is better",
        alignment="left",
    )
    return figure
