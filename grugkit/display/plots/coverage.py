"""How accurate a calibrated setting is on the inputs that it is surest of."""

import numpy as np
from matplotlib.ticker import PercentFormatter

from ...common.messages import count
from ...evidence.run import Run
from ...evidence.scores import MetricSpec
from ...examples.splits import SPLIT_NAMES
from .canvas import WINNER, Plot, new_figure

MARKED = (0.5, 0.7, 0.9)  # confidences
FEWEST_SHARE = 0.1  # below which the score rests on too few examples to draw


def coverage(run: Run, metric: MetricSpec, setting: int | None, split: str | None) -> Plot:
    number = run.best if setting is None else setting
    split = split or run.verdict_split
    rows = run.generations.of(split, number)
    if "confidence" not in rows or rows.empty or rows["confidence"].hasnans:
        raise ValueError(
            f"plot('coverage') needs a setting with calibrate=True that ran on split {split!r}; pass one as setting="
        )
    rows = rows.sort_values("confidence", ascending=False)
    answered = np.arange(1, len(rows) + 1)
    shares = answered / len(rows)
    scores = rows[metric.name].cumsum().to_numpy() / answered
    shown = shares >= FEWEST_SHARE

    source = count(len(rows), f"{SPLIT_NAMES[split]} example")
    figure = new_figure(run, "The score if only the surest inputs are answered", 7, 4.2, source)
    axes = figure.subplots()
    axes.plot(shares[shown], scores[shown], color=WINNER)
    marks = {int((rows["confidence"] >= least).sum()) - 1: least for least in MARKED}
    for last, least in marks.items():
        if last >= 0 and shown[last]:
            point = (shares[last], scores[last])
            axes.plot(*point, "o", color=WINNER)
            axes.annotate(f"confidence ≥ {least}", point, (-4, -14), textcoords="offset points", ha="right", fontsize=9)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="share of the inputs that is answered", ylabel=f"{metric.label} on those", xlim=(0, 1.02))
    axes.margins(y=0.2)
    return figure
