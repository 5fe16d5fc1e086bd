"""Figures with a mark for each setting: the ranking, and quality against cost."""

import textwrap

import numpy as np
import pandas as pd

from ...evidence.run import BASELINE, Run
from ...evidence.verdict import Scale
from .canvas import BASE, FAINT, OTHER, WINNER, Plot, new_figure, text, tidy

MOST_RANKED = 24


def _role(run: Run, number: int) -> tuple[str, str]:
    """A setting's colour, and what to call it."""
    roles = ["best"] * (number == run.best) + ["baseline"] * (number == BASELINE)
    return BASE if number == BASELINE else WINNER if roles else OTHER, ", ".join(roles)


def _finishers(run: Run) -> pd.DataFrame:
    return run.table[run.table["examples"] == run.table["examples"].max()]


def ranking(run: Run, scale: Scale) -> Plot:
    table = run.table[(run.table.index < MOST_RANKED) | run.table["baseline"]]
    most = run.table["examples"].max()
    labels = []
    for row in table.itertuples():
        remark = _role(run, row.setting)[1] or (f"dropped after {row.examples}" if row.examples < most else "")
        remark = remark or "breaks a bound" * (not getattr(row, "meets", True))
        labels.append(textwrap.fill(run.label(row.setting) + (f" ({remark})" if remark else ""), 76))
    lines = max(label.count("\n") for label in labels) + 1
    title = (
        "Settings, best first"
        if len(table) == len(run.table)
        else f"The best {MOST_RANKED} of {len(run.table)} settings"
    )
    figure = new_figure(
        run, title, 4.5 + 0.068 * min(max(map(len, labels)), 76), 1.5 + (0.1 + 0.15 * lines) * len(table)
    )
    axes = figure.subplots()
    colours = [FAINT if row.examples < most else _role(run, row.setting)[0] for row in table.itertuples()]
    places = range(len(table))
    axes.axvline(table.loc[table["baseline"], scale.name].item(), color=BASE, linestyle=":", linewidth=1)
    ends = table[[f"{scale.name}_low", f"{scale.name}_high"]].replace([np.inf, -np.inf], np.nan)
    axes.hlines(places, ends.iloc[:, 0], ends.iloc[:, 1], colors=colours, linewidth=1.5)
    axes.scatter(table[scale.name], places, c=colours, zorder=3)
    axes.set_yticks(places, [text(label) for label in labels], fontsize=9)
    for label, colour in zip(axes.get_yticklabels(), colours, strict=True):
        label.set_color({OTHER: "black", FAINT: OTHER}.get(colour, colour))
    axes.set(xlabel=text(f"{scale.label}, mean and 95% interval"), ylim=(len(table) - 0.4, -0.6))
    tidy(axes, "x")
    return figure


def frontier(table: pd.DataFrame, scale: Scale) -> pd.DataFrame:
    """The settings that nothing as cheap beats, cheapest first."""
    table = table.assign(merit=scale.sign * table[scale.name]).sort_values(["cost", "merit"], ascending=[True, False])
    return table[table["merit"] > table["merit"].cummax().shift(fill_value=-np.inf)]


def cost(run: Run, scale: Scale) -> Plot:
    table = _finishers(run)
    front, base = frontier(table, scale), table[table["baseline"]]
    figure = new_figure(run, "Quality against serving cost", 8, 4.6 + 0.2 * len(front))
    axes = figure.subplots()
    axes.scatter(table["cost"], table[scale.name], color=FAINT)
    axes.step(
        [*front["cost"], table["cost"].max()],
        [*front[scale.name], front[scale.name].iloc[-1]],
        where="post",
        color=WINNER,
        linewidth=1,
    )
    for place, (_, row) in enumerate(front.iterrows(), 1):
        label = textwrap.fill(f"{place}: {run.label(row['setting'])}", 110)
        axes.scatter(row["cost"], row[scale.name], color=WINNER, zorder=3, label=text(label))
        axes.annotate(
            str(place),
            (row["cost"], row[scale.name]),
            (-5, 5 * scale.sign),
            textcoords="offset points",
            ha="right",
            color=WINNER,
        )
    label = textwrap.fill(f"baseline: {run.label(BASELINE)}", 110)
    axes.scatter(base["cost"], base[scale.name], color=BASE, marker="D", zorder=4, label=text(label))
    axes.set(xlabel="tokens decoded per request (beams × new tokens)", ylabel=text(scale.label))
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
