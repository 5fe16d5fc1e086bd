"""Figures of what the parameters do. They compare only settings that are otherwise alike."""

import itertools
import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.patches import Rectangle

from ...evidence.effects import Grid
from ...evidence.run import BASELINE, Run
from ...evidence.verdict import Scale
from .canvas import BASE, FAINT, OTHER, WINNER, Plot, new_figure, text, tidy

MOST_LEVELS = 8  # a numeric parameter with more values gets a numeric axis, or bins


def _wrapped(label: str, width: int = 14) -> str:
    return text(textwrap.fill(label, width))


def effects(run: Run, scale: Scale) -> Plot:
    grid = Grid(run, scale)
    if not (names := grid.axes):
        raise ValueError("no parameter varies in this sweep, so there are no effects to plot")
    across = min(len(names), 3 if len(names) != 4 else 2)
    down = -(-len(names) // across)
    figure = new_figure(run, "The effect of each parameter", max(3.5 * across, 7), 1.2 + 2.7 * down)
    panels = figure.subplots(down, across, sharey=True, squeeze=False)
    for axes, name in zip(panels.flat, names, strict=False):
        _effect(axes, grid, name)
        axes.axhline(0, color=OTHER, linewidth=0.8, zorder=1)
        tidy(axes, "y")
    for axes in panels.flat[len(names) :]:
        axes.set_visible(False)
    for axes in panels[:, 0]:
        axes.set_ylabel(text(f"gain in {scale.name}"))
    legend = {
        label: mark for axes in panels.flat for mark, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def _effect(axes: Any, grid: Grid, name: str) -> None:
    levels, (reference, gains) = grid.levels(name), grid.effect(name)
    values = {label: grid.points[numbers[0]][name] for label, numbers in levels.items()}
    numbers = [value for value in values.values() if isinstance(value, int | float)]
    places: dict[str, Any] = {label: place for place, label in enumerate(levels)}
    if len(numbers) > MOST_LEVELS:
        places = {label: value for label, value in values.items() if value in numbers}
    searched = not gains or len(numbers) > max(MOST_LEVELS, 2 * len(gains)) or reference not in places
    if len(numbers) <= MOST_LEVELS:
        lone = [not searched and label != reference and label not in gains for label in levels]
        ticks = [
            _wrapped(label, 40 // len(levels)) + "\nno pair" * alone for label, alone in zip(levels, lone, strict=True)
        ]
        axes.set_xticks(range(len(levels)), ticks, fontsize=9)
        axes.set_xlim(-0.4, len(levels) - 0.6)
    if searched:
        points = [(places[label], grid.gain(number, BASELINE)) for label in places for number in levels[label]]
        label = "a setting against the baseline; others vary too"
        axes.scatter(*zip(*points, strict=True), facecolors="none", edgecolors=OTHER, s=22, label=label)
        axes.set_xlabel(name)
        return
    points = [(places[label], gain) for label in gains if label in places for gain in gains[label]]
    axes.scatter(*zip(*points, strict=True), color=FAINT, s=22, label="two settings that differ only in this")
    drawn = [label for label in places if label in gains or label == reference]
    style = "o" if any(isinstance(value, str) for value in values.values()) else "o-"
    means = [np.mean(gains.get(label, 0.0)) for label in drawn]
    axes.plot([places[label] for label in drawn], means, style, color=WINNER, label="their mean")
    axes.set_xlabel(_wrapped(f"{name}, against {reference}", 40))


def heatmap(run: Run, scale: Scale, x: str | None, y: str | None) -> Plot:
    grid = Grid(run, scale)
    x, y = ("temperature" if name == "do_sample" else name for name in (x, y))
    pairs = [(a, b) for a, b in itertools.permutations(grid.axes, 2) if x in (None, a) and y in (None, b)]
    if not pairs:
        varied = ", ".join(grid.axes) or "none"
        raise ValueError(f"a heat map needs two parameters that vary, as x= and y=; here these vary: {varied}")
    planes = {pair: grid.plane(*pair) for pair in pairs}
    x, y = max(planes, key=lambda pair: (_is_a_grid(planes[pair]), *planes[pair].notna().stack().agg(["mean", "sum"])))
    cells, table = planes[x, y], run.table.set_index("setting")
    if _is_a_grid(cells):
        point = {a: v for n in cells.stack().dropna() for a, v in grid.points[n].items() if v is not None}
        fixed = ", ".join(f"{axis} {value}" for axis, value in point.items() if axis not in (x, y))
        title = scale.label + f", with {fixed}" * bool(fixed)
    else:
        cells, title = _best_in_bins(grid, x, y), f"The best {scale.label} in each cell; other parameters vary too"
    seen = cells.map(table["examples"].get, na_action="ignore")
    scores = cells.map(table[scale.name].get, na_action="ignore").where(seen == table["examples"].max()).astype(float)
    figure = new_figure(run, textwrap.fill(title, 75), max(2.5 + 1.1 * cells.shape[1], 7), 1.9 + 0.65 * len(cells))
    axes = figure.subplots()
    image = axes.imshow(scale.sign * scores.to_numpy(), cmap="Blues", aspect="auto", origin="lower")
    for (row, column), score in np.ndenumerate(scores.to_numpy()):
        number, dark = cells.iat[row, column], np.asarray(image.norm(scale.sign * score)) > 0.6
        label = "not tried" if np.isnan(number) else "dropped" if np.isnan(score) else f"{score:.3f}"
        axes.text(column, row, label, ha="center", va="center", fontsize=9, color="white" if dark else "black")
        if number == BASELINE:
            corner = (column - 0.48, row - 0.47)
            axes.add_patch(Rectangle(corner, 0.96, 0.94, fill=False, edgecolor=BASE, linewidth=2, label="the baseline"))
            figure.legend(loc="outside lower right", frameon=False, fontsize=9)
    axes.set_xticks(range(cells.shape[1]), map(_wrapped, cells.columns))
    axes.set_yticks(range(len(cells)), map(_wrapped, cells.index))
    axes.set(xlabel=x, ylabel=y)
    return figure


def _is_a_grid(cells: pd.DataFrame) -> bool:
    return min(cells.shape) > 1 and max(cells.shape) <= 2 * MOST_LEVELS and cells.count().sum() >= sum(cells.shape) - 1


def _best_in_bins(grid: Grid, x: str, y: str) -> pd.DataFrame:
    """For searched ranges, where no two settings are otherwise alike."""
    bins: list[dict[str, set[int]]] = []
    for levels in (grid.levels(y), grid.levels(x)):
        parts = np.array_split(list(levels), 4 if len(levels) > MOST_LEVELS else len(levels))
        names = [" to ".join(dict.fromkeys(part[[0, -1]])) for part in parts]
        bins.append(
            {name: {n for label in part for n in levels[label]} for name, part in zip(names, parts, strict=True)}
        )
    rows, columns = bins
    best = [
        [next((n for n in grid.numbers if n in r and n in c), np.nan) for c in columns.values()] for r in rows.values()
    ]
    return pd.DataFrame(best, list(rows), list(columns))
