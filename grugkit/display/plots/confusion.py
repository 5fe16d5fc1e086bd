"""Which labels a setting mistakes for which."""

import os
import textwrap

import numpy as np
import pandas as pd

from ...common.messages import count
from ...evidence import side_by_side
from ...evidence.run import Run
from ...evidence.scores import MetricSpec
from ...examples.splits import SPLIT_NAMES
from ...serving.handler_features.words import normalised
from .canvas import BASE, WINNER, Plot, new_figure, text

MOST_LABELS = 20
LONGEST = 28  # characters of a label
KEPT_START = 10  # of those
DIFFERING = 6  # characters that are shown on each side of where two labels part
ANOTHER = "(another label)"
NO_LABEL = "(no label)"


def confusion(run: Run, metric: MetricSpec, setting: int | None, split: str | None) -> Plot:
    number = run.best if setting is None else setting
    split = split or run.verdict_split
    paired = side_by_side.checked_pair(run, number, split)
    labels = {normalised(label): label for example in run.examples for label in example.columns["references"]}
    if not 0 < len(labels) <= len(run.examples) * 0.75:
        raise ValueError("plot('confusion') is for labels, and these references hardly repeat; use results.browse()")
    accepted = {example.id: list(map(normalised, example.columns["references"])) for example in paired.examples}
    pairs = []
    for row in paired.rows[paired.rows["setting"] == number].itertuples():
        written = normalised(row.output)
        right = written if written in accepted[row.id] else accepted[row.id][0]
        pairs.append((labels[right], labels.get(written, NO_LABEL)))
    table = pd.DataFrame(pairs, columns=["right", "written"])

    mistakes = table[table["right"] != table["written"]]
    by_mistakes = dict.fromkeys([*mistakes.value_counts().index.to_frame().to_numpy().flat, *table["right"]])
    by_mistakes.pop(NO_LABEL, None)
    shown = sorted(list(by_mistakes)[:MOST_LABELS])
    table.loc[~table["written"].isin([*shown, NO_LABEL]), "written"] = ANOTHER
    counts = pd.crosstab(table["right"], table["written"]).reindex(shown, fill_value=0)
    others = [name for name in (ANOTHER, NO_LABEL) if name in counts and counts[name].any()]
    counts = counts.reindex(columns=[*shown, *others], fill_value=0)

    source = count(len(paired.examples), f"{SPLIT_NAMES[split]} example")
    if len(shown) < len(by_mistakes):
        source += f"; the {len(shown)} labels of the commonest mistakes"
    title = textwrap.fill(f"Right and written labels under: {run.label(number)}", 70)
    size = 4.5 + 0.28 * len(counts.columns)
    figure = new_figure(run, title, size + 0.8, size, source)
    axes = figure.subplots()
    for (row, column), times in np.ndenumerate(counts.to_numpy()):
        if times:
            strength = 0.2 + 0.6 * times / counts.to_numpy().max()
            colour = WINNER if row == column else BASE
            axes.fill_between([column - 0.5, column + 0.5], row - 0.5, row + 0.5, color=colour, alpha=strength, lw=0)
            axes.text(column, row, f"{times:,}", ha="center", va="center", fontsize=9)
    names = [text(name) for name in short_labels(list(counts.columns))]
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", fontsize=9)
    axes.set_yticks(range(len(shown)), names[: len(shown)], fontsize=9)
    axes.set(xlabel="written", ylabel="right", xlim=(-0.5, len(names) - 0.5), ylim=(len(shown) - 0.5, -0.5))
    return figure


def short_labels(labels: list[str]) -> list[str]:
    """Truncate long labels, keeping the start and the place where each differs from the one most like it."""
    shortened = []
    for label in labels:
        shared = max((len(os.path.commonprefix([label, other])) for other in labels if other != label), default=0)
        start, rest = "", label
        if len(label) > LONGEST and shared > LONGEST - DIFFERING:
            word_start = max(label.rfind(separator, 0, shared) for separator in " _-/.") + 1
            start, rest = f"{label[:KEPT_START]}…", label[max(word_start, shared - DIFFERING) :]
        room = LONGEST - len(start)
        shortened.append(start + (rest if len(rest) <= room else f"{rest[:room]}…"))
    return [short if shortened.count(short) == 1 else label for short, label in zip(shortened, labels, strict=True)]
