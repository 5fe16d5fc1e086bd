"""Figures of what the parameters do. They compare only settings that are otherwise alike."""

import itertools
import math
import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.patches import Rectangle

from ...evidence.effects import ParameterSpace, axis_of
from ...evidence.rows import BASELINE
from ...evidence.run import Run
from ...evidence.scores import MetricSpec
from .canvas import BASE, FAINT, OTHER, WINNER, Plot, new_figure, text, tidy

MOST_LEVELS = 8  # a numeric parameter with more values gets a numeric axis, or bins


def _wrapped(label: str, width: int = 14) -> str:
    return text(textwrap.fill(label, width))


def effects(run: Run, metric: MetricSpec) -> Plot:
    space = ParameterSpace(run, metric)
    names = space.axes
    if not names:
        raise ValueError("no parameter varies in this sweep, so there are no effects to plot")
    across = 2 if len(names) == 4 else min(len(names), 3)
    down = math.ceil(len(names) / across)
    figure = new_figure(run, "The effect of each parameter", max(3.5 * across, 7), 1.2 + 2.7 * down)
    panels = figure.subplots(down, across, sharey=True, squeeze=False)
    for axes, name in zip(panels.flat, names, strict=False):
        _effect(axes, space, name)
        axes.axhline(0, color=OTHER, linewidth=0.8, zorder=1)
        tidy(axes, "y")
    for axes in panels.flat[len(names) :]:
        axes.set_visible(False)
    for axes in panels[:, 0]:
        axes.set_ylabel(text(f"gain in {metric.name}"))
    legend = {
        label: mark for axes in panels.flat for mark, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def _effect(axes: Any, space: ParameterSpace, name: str) -> None:
    levels = space.levels(name)
    reference, gains = space.effect(name)
    values = {label: space.points[numbers[0]][name] for label, numbers in levels.items()}
    numbers = [value for value in values.values() if isinstance(value, int | float)]
    places: dict[str, Any] = {label: place for place, label in enumerate(levels)}
    if len(numbers) > MOST_LEVELS:
        places = {label: value for label, value in values.items() if value in numbers}
    searched = not gains or len(numbers) > max(MOST_LEVELS, 2 * len(gains)) or reference not in places
    if len(numbers) <= MOST_LEVELS:
        ticks = []
        for label in levels:
            tick = _wrapped(label, 40 // len(levels))
            if not searched and label != reference and label not in gains:
                tick += "\nno pair"
            ticks.append(tick)
        axes.set_xticks(range(len(levels)), ticks, fontsize=9)
        axes.set_xlim(-0.4, len(levels) - 0.6)
    if searched:
        points = [(places[label], space.gain(number, BASELINE)) for label in places for number in levels[label]]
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


def heatmap(run: Run, metric: MetricSpec, x: str | None, y: str | None) -> Plot:
    space = ParameterSpace(run, metric)
    pairs = [
        (a, b) for a, b in itertools.permutations(space.axes, 2) if axis_of(x) in (None, a) and axis_of(y) in (None, b)
    ]
    if not pairs:
        varied = ", ".join(space.axes) or "none"
        raise ValueError(f"a heat map needs two parameters that vary, as x= and y=; here these vary: {varied}")
    planes = {pair: space.plane(*pair) for pair in pairs}
    x, y = max(planes, key=lambda pair: (len(set(pair) & set(run.searched)), *_completeness(planes[pair])))
    cells = planes[x, y]
    table = run.table.set_index("setting")
    if _is_a_grid(cells) and not {x, y} & set(run.searched):
        point = {a: v for n in cells.stack().dropna() for a, v in space.points[n].items() if v is not None}
        fixed = ", ".join(f"{axis} {value}" for axis, value in point.items() if axis not in (x, y))
        title = f"{metric.label}, with {fixed}" if fixed else metric.label
    else:
        cells = _best_in_bins(space, x, y)
        title = f"The best {metric.label} in each cell; other parameters vary too"
    seen = cells.map(table["examples"].get, na_action="ignore")
    scores = cells.map(table[metric.name].get, na_action="ignore").where(seen == table["examples"].max()).astype(float)
    figure = new_figure(run, textwrap.fill(title, 75), max(2.5 + 1.1 * cells.shape[1], 7), 1.9 + 0.65 * len(cells))
    axes = figure.subplots()
    image = axes.imshow(metric.sign * scores.to_numpy(), cmap="Blues", aspect="auto", origin="lower")
    for (row, column), score in np.ndenumerate(scores.to_numpy()):
        number = cells.iat[row, column]
        dark = np.asarray(image.norm(metric.sign * score)) > 0.6
        if np.isnan(number):
            label = "not tried"
        elif np.isnan(score):
            label = "dropped"
        else:
            label = f"{score:.3f}"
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


def _completeness(cells: pd.DataFrame) -> tuple[bool, float, int]:
    filled = cells.notna().to_numpy()
    return _is_a_grid(cells), filled.mean(), filled.sum()


def _best_in_bins(space: ParameterSpace, x: str, y: str) -> pd.DataFrame:
    """The best setting in each bin of two ranges, where no two settings are otherwise alike."""
    numbers = [n for n in space.numbers if space.points[n][x] is not None and space.points[n][y] is not None]
    if space.run.searched and len(numbers) > 1:  # the baseline may lie far from the ranges
        numbers = [number for number in numbers if number != BASELINE]
    most = int(np.clip(round(math.sqrt(len(numbers) / 3)), 2, 4))  # for about three settings in a cell
    rows = _bins(space.levels(y, numbers), most, y in space.run.searched)
    columns = _bins(space.levels(x, numbers), most, x in space.run.searched)

    def best_of(members: set[int]) -> float:
        return next((number for number in space.numbers if number in members), np.nan)

    best = [[best_of(row & column) for column in columns.values()] for row in rows.values()]
    return pd.DataFrame(best, list(rows), list(columns))


def _bins(levels: dict[str, list[int]], most: int, is_searched: bool) -> dict[str, set[int]]:
    """The settings in each level, or in each of `most` runs of levels if they were searched or are many."""
    size = len(levels)
    if is_searched or size > MOST_LEVELS:
        size = min(size, most)
    bins = {}
    for labels in np.array_split(list(levels), size):
        name = " to ".join(dict.fromkeys([labels[0], labels[-1]]))
        bins[name] = {number for label in labels for number in levels[label]}
    return bins
