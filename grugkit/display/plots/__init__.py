"""A run's figures."""

from collections.abc import Callable

from matplotlib import rc_context

from ...common.messages import suggestion
from ...evidence.run import Run
from . import confusion, coverage, gains, parameters, settings
from .canvas import Plot, fonts

# Each kind, and the options that it takes beside the metric.
KINDS: dict[str, tuple[Callable[..., Plot], tuple[str, ...]]] = {
    "ranking": (settings.ranking, ()),
    "cost": (settings.cost, ()),
    "effects": (parameters.effects, ()),
    "heatmap": (parameters.heatmap, ("x", "y")),
    "verdict": (gains.verdict, ("setting",)),
    "confusion": (confusion.confusion, ("setting", "side")),
    "coverage": (coverage.coverage, ("setting", "side")),
    "slices": (gains.slices, ("x", "setting", "side")),
}


def draw(run: Run, kind: str, metric: str | None = None, **options: str | int | None) -> Plot:
    spec = run.metric(metric)
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, got {kind!r}{suggestion(kind, KINDS)}")
    function, takes = KINDS[kind]
    for name, value in options.items():
        if value is not None and name not in takes:
            kinds = " and ".join(repr(other) for other, (_, its) in KINDS.items() if name in its)
            raise ValueError(f"plot({kind!r}) takes no {name}=, which is for {kinds}")
    with rc_context({"font.family": fonts()}):
        return function(run, spec, *[options.get(name) for name in takes])
