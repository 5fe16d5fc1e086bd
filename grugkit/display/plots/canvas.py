"""What all figures share. They are made without pyplot, so they leave no global state."""

import io
from typing import Any

from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.layout_engine import ConstrainedLayoutEngine

from ...common.messages import count
from ...evidence.run import Run
from ...examples.splits import TUNING

WINNER = "#0072B2"  # blue
BASE = "#D55E00"  # orange
OTHER = "#6B7280"  # grey
FAINT = "#C4C9D1"
# For the scripts that matplotlib's own font lacks, as Linux, macOS and Windows name them.
WIDER_FONTS = ("Noto Sans CJK", "Noto Sans Thai", "Noto Sans Devanagari", "Arial Unicode", "Microsoft YaHei", "Nirmala")


class Plot(Figure):
    """A figure that shows itself in a notebook."""

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()

    _repr_png_ = png


def fonts() -> list[str]:
    return ["sans-serif", *sorted({font.name for font in fontManager.ttflist if font.name.startswith(WIDER_FONTS)})]


def text(value: Any) -> str:
    return str(value).replace("$", r"\$")  # or matplotlib would read it as mathematics


def new_figure(run: Run, title: str, width: float, height: float, source: str | None = None) -> Plot:
    figure = Plot(figsize=(width, height), layout=ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.06), facecolor="white")
    source = f"{run.model_label}, {source or count(len(run.examples_in(TUNING)), 'tuning example')}"
    figure.suptitle(text(f"{title}\n{source}"), x=0.01, ha="left", fontsize=11)
    return figure


def tidy(axes: Any, grid: str) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, color="#E5E7EB")
    axes.set_axisbelow(True)
