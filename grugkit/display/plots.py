"""Figures of a run's tuning side. They are made without pyplot, so they leave no global state."""

import io
import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Rectangle

from ..common.messages import count
from ..evidence.run import BASELINE, Run
from ..evidence.verdict import Scale
from ..examples.splits import TUNING
from ..serving.profile import suggestion
from ..space import PROMPT_AXES

WINNER, BASE, OTHER, FAINT = "#0072B2", "#D55E00", "#6B7280", "#C4C9D1"
MOST_RANKED = 24
INACTIVE = "off"


class Plot(Figure):
    """A figure that shows itself in a notebook."""

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()

    _repr_png_ = png


def draw(run: Run, kind: str, metric: str | None = None, x: str | None = None, y: str | None = None) -> Plot:
    scales = {scale.name: scale for scale in run.scales}
    if metric is not None and metric not in scales:
        raise ValueError(f"this sweep has no metric {metric!r}, only {', '.join(scales)}")
    scale = scales[metric] if metric else run.scales[0]
    kinds = {"ranking": ranking, "effects": effects, "cost": cost}
    if kind == "heatmap":
        return heatmap(run, scale, x, y)
    if kind not in kinds:
        raise ValueError(f"kind must be one of {', '.join(kinds)} or heatmap, got {kind!r}{suggestion(kind, kinds)}")
    if x or y:
        raise ValueError("x and y choose the parameters of plot('heatmap'), and no other figure takes them")
    return kinds[kind](run, scale)


def _text(value: Any) -> str:
    return str(value).replace("$", r"\$")  # or matplotlib would read it as mathematics


def _figure(run: Run, title: str, width: float, height: float) -> Plot:
    figure = Plot(figsize=(width, height), layout=ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.06), facecolor="white")
    source = f"{run.model_label}, {count(len(run.side(TUNING)), 'tuning example')}"
    figure.suptitle(_text(f"{title}\n{source}"), x=0.01, ha="left", fontsize=11)
    return figure


def _tidy(axes: Any, grid: str) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, color="#E5E7EB")
    axes.set_axisbelow(True)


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
    figure = _figure(run, title, 4.5 + 0.068 * min(max(map(len, labels)), 76), 1.5 + (0.1 + 0.15 * lines) * len(table))
    axes = figure.subplots()
    colours = [FAINT if row.examples < most else _role(run, row.setting)[0] for row in table.itertuples()]
    places = range(len(table))
    axes.axvline(table.loc[table["baseline"], scale.name].item(), color=BASE, linestyle=":", linewidth=1)
    ends = table[[f"{scale.name}_low", f"{scale.name}_high"]].replace([np.inf, -np.inf], np.nan)
    axes.hlines(places, ends.iloc[:, 0], ends.iloc[:, 1], colors=colours, linewidth=1.5)
    axes.scatter(table[scale.name], places, c=colours, zorder=3)
    axes.set_yticks(places, [_text(label) for label in labels], fontsize=9)
    for label, colour in zip(axes.get_yticklabels(), colours, strict=True):
        label.set_color({OTHER: "black", FAINT: OTHER}.get(colour, colour))
    axes.set(xlabel=_text(f"{scale.label}, mean and 95% interval"), ylim=(len(table) - 0.4, -0.6))
    _tidy(axes, "x")
    return figure


def axes_of(run: Run) -> list[str]:
    """The parameters worth a panel. Temperature stands for sampling itself, since it is off without it."""
    names = ["temperature" if name == "do_sample" else name for name in run.shown]
    return list(dict.fromkeys(names))


def _levels(run: Run, name: str) -> tuple[list[str], list[str]]:
    """Each table row's value of a parameter as a label, and the labels in order. Searched ranges are binned."""
    values: list[Any] = [run.settings[number].get(name) for number in run.table["setting"]]
    values = [run.labels.short(name, value) for value in values] if name in PROMPT_AXES else values
    distinct: dict[str, Any] = {repr(value): value for value in values if value is not None}
    numeric = all(isinstance(value, int | float) for value in distinct.values())
    ordered = sorted(distinct.values(), key=None if numeric else str)
    labels = {repr(value): textwrap.fill(str(value), 14) for value in ordered}
    if numeric and len(ordered) > 8:
        parts = [[ordered[index] for index in part] for part in np.array_split(range(len(ordered)), 4)]
        labels = {
            repr(value): f"{part[0]:g}–\n{part[-1]:g}" if len(part) > 1 else f"{value:g}"
            for part in parts
            for value in part
        }
    order = [INACTIVE] * (None in values) + list(dict.fromkeys(labels.values()))
    return [labels.get(repr(value), INACTIVE) for value in values], order


def effects(run: Run, scale: Scale) -> Plot:
    names = axes_of(run)
    if not names:
        raise ValueError("no parameter varies in this sweep, so there are no effects to plot")
    across = min(len(names), 3 if len(names) != 4 else 2)
    down = -(-len(names) // across)
    figure = _figure(run, "The effect of each parameter", max(3.1 * across, 6), 1.2 + 2.5 * down)
    panels = figure.subplots(down, across, sharey=True, squeeze=False)
    scores = run.table[scale.name]
    for axes, name in zip(panels.flat, names, strict=False):
        labels, order = _levels(run, name)
        places = pd.Series([order.index(label) for label in labels])
        best = scale.sign * (scale.sign * scores).groupby(places).max()
        axes.scatter(places, scores, color=FAINT, s=22, label="a setting")
        axes.plot(best.index, best, "o-", color=WINNER, label="the best setting with that value")
        mask = run.table["baseline"]
        axes.scatter(places[mask], scores[mask], color=BASE, marker="D", zorder=3, label="the baseline")
        axes.set_xticks(range(len(order)), [_text(label) for label in order], fontsize=9)
        axes.set(xlabel=name, xlim=(-0.4, len(order) - 0.6))
        _tidy(axes, "y")
    for axes in panels.flat[len(names) :]:
        axes.set_visible(False)
    for axes in panels[:, 0]:
        axes.set_ylabel(_text(scale.label))
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False, fontsize=9
    )
    return figure


def heatmap(run: Run, scale: Scale, x: str | None, y: str | None) -> Plot:
    names = axes_of(run)
    spare = iter(name for name in names if name not in (x, y))
    x, y = x or next(spare, None), y or next(spare, None)
    if x is None or y is None or x == y or not {x, y} <= {*names, *run.shown}:
        raise ValueError(
            f"a heat map needs two parameters that vary, as x= and y=; here these vary: {', '.join(names) or 'none'}"
        )
    (columns, across), (rows, down) = _levels(run, x), _levels(run, y)
    best = (scale.sign * run.table[scale.name]).groupby([pd.Series(rows), pd.Series(columns)]).max()
    grid = best.unstack().reindex(index=down, columns=across).to_numpy()
    figure = _figure(
        run, f"The best {scale.label} for each pair of values", max(2 + len(across), 6), 1.7 + 0.6 * len(down)
    )
    axes = figure.subplots()
    image = axes.imshow(grid, cmap="Blues", aspect="auto", origin="lower")
    base = run.table["baseline"].idxmax()
    for (row, column), value in np.ndenumerate(grid):
        text = "not tried" if np.isnan(value) else f"{scale.sign * value:.3f}"
        axes.text(
            column,
            row,
            text,
            ha="center",
            va="center",
            fontsize=9,
            color="white" if np.asarray(image.norm(value)) > 0.6 else "black",
        )
    corner = (across.index(columns[base]) - 0.48, down.index(rows[base]) - 0.47)
    axes.add_patch(Rectangle(corner, 0.96, 0.94, fill=False, edgecolor=BASE, linewidth=2, label="the baseline's cell"))
    axes.set_xticks(range(len(across)), map(_text, across))
    axes.set_yticks(range(len(down)), map(_text, down))
    axes.set(xlabel=x, ylabel=y)
    figure.legend(loc="outside lower right", frameon=False, fontsize=9)
    return figure


def frontier(table: pd.DataFrame, scale: Scale) -> pd.DataFrame:
    """The settings that nothing as cheap beats, cheapest first."""
    table = table.assign(merit=scale.sign * table[scale.name]).sort_values(["cost", "merit"], ascending=[True, False])
    return table[table["merit"] > table["merit"].cummax().shift(fill_value=-np.inf)]


def cost(run: Run, scale: Scale) -> Plot:
    table = _finishers(run)
    front, base = frontier(table, scale), table[table["baseline"]]
    figure = _figure(run, "Quality against serving cost", 8, 4.6 + 0.2 * len(front))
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
        axes.scatter(row["cost"], row[scale.name], color=WINNER, zorder=3, label=_text(label))
        axes.annotate(
            str(place),
            (row["cost"], row[scale.name]),
            (-5, 5 * scale.sign),
            textcoords="offset points",
            ha="right",
            color=WINNER,
        )
    label = textwrap.fill(f"baseline: {run.label(BASELINE)}", 110)
    axes.scatter(base["cost"], base[scale.name], color=BASE, marker="D", zorder=4, label=_text(label))
    axes.set(xlabel="tokens decoded per request (beams × new tokens)", ylabel=_text(scale.label))
    axes.set_xlim(left=0)
    axes.margins(y=0.1)
    _tidy(axes, "both")
    figure.legend(
        loc="outside lower left",
        frameon=False,
        fontsize=9,
        title="The frontier: nothing as cheap is better",
        alignment="left",
    )
    return figure
