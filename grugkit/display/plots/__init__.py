"""A run's figures."""

from collections.abc import Callable

from matplotlib import rc_context

from ...common.messages import suggestion
from ...evidence.run import Run
from . import gains, parameters, settings
from .canvas import Plot, fonts

# Each kind, and the options that it takes beside the metric.
KINDS: dict[str, tuple[Callable[..., Plot], tuple[str, ...]]] = {
    "ranking": (settings.ranking, ()),
    "cost": (settings.cost, ()),
    "effects": (parameters.effects, ()),
    "heatmap": (parameters.heatmap, ("x", "y")),
    "verdict": (gains.verdict, ("setting",)),
    "slices": (gains.slices, ("x", "setting", "side")),
}


def draw(run: Run, kind: str, metric: str | None = None, **options: str | int | None) -> Plot:
    metrics = {each.name: each for each in run.metrics}
    if metric is None:
        metric = run.metrics[0].name
    if metric not in metrics:
        raise ValueError(f"this sweep has no metric {metric!r}, only {', '.join(metrics)}")
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, got {kind!r}{suggestion(kind, KINDS)}")
    function, takes = KINDS[kind]
    for name, value in options.items():
        if value is not None and name not in takes:
            kinds = " and ".join(repr(other) for other, (_, its) in KINDS.items() if name in its)
            raise ValueError(f"plot({kind!r}) takes no {name}=, which is for {kinds}")
    with rc_context({"font.family": fonts()}):
        return function(run, metrics[metric], *[options.get(name) for name in takes])
