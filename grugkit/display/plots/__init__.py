"""A run's figures."""

from matplotlib import rc_context

from ...evidence.run import Run
from ...serving.profile import suggestion
from . import gains, parameters, settings
from .canvas import Plot, fonts

# Each kind, and the options that it takes beside the metric.
KINDS = {
    "ranking": (settings.ranking, ()),
    "cost": (settings.cost, ()),
    "effects": (parameters.effects, ()),
    "heatmap": (parameters.heatmap, ("x", "y")),
    "verdict": (gains.verdict, ("setting",)),
    "slices": (gains.slices, ("x", "setting", "side")),
}


def draw(run: Run, kind: str, metric: str | None = None, **options: str | int | None) -> Plot:
    scales = {scale.name: scale for scale in run.scales}
    if metric is not None and metric not in scales:
        raise ValueError(f"this sweep has no metric {metric!r}, only {', '.join(scales)}")
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, got {kind!r}{suggestion(kind, KINDS)}")
    figure, takes = KINDS[kind]
    for name in (name for name, value in options.items() if value is not None and name not in takes):
        kinds = " and ".join(repr(other) for other, (_, its) in KINDS.items() if name in its)
        raise ValueError(f"plot({kind!r}) takes no {name}=, which is for {kinds}")
    with rc_context({"font.family": fonts()}):
        return figure(run, scales[metric] if metric else run.scales[0], *map(options.get, takes))  # type: ignore[operator]
