"""All that a sweep settles, and refuses, before any slow work."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from numbers import Integral
from typing import Any, NamedTuple

from .. import __version__, space
from ..backends.protocol import ENGINES, Backend, Options
from ..evidence.run import SHARES, Run
from ..evidence.verdict import Scale
from ..examples.splits import Example
from ..metrics import Metric, as_metrics
from ..serving.parameters import PARAMETERS
from ..serving.profile import Resolver
from .search import Search, corners, has_range

COLUMNS = {"id", "split", "setting", "seed", "output", "finish_reason", "new_tokens", "cost", "examples", "baseline"}


class SweepPlan(NamedTuple):
    resolver: Resolver  # with the user's baseline
    listed: space.Plan  # the grids without a range
    widest: space.Plan  # all grids, with each range as its two ends
    search: Search | None
    cautions: list[str]  # the back end's


def check_options(options: Options, seed: Any, **counts: Any) -> None:
    if options.engine not in ENGINES:
        raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINES))}, got {options.engine!r}")
    counts |= {name: getattr(options, name) for name in ("workers", "gpus_per_worker", "max_rows")}
    for name, value in counts.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or value < 1):
            raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}")
    if not isinstance(seed, Integral):
        raise ValueError(f"seed must be a whole number, got {seed!r}")


def plan_sweep(
    backend: Backend,
    given: space.Space | None,
    baseline: Mapping[str, Any] | None,
    trials: int | None,
    seed: int,
    max_settings: int,
) -> SweepPlan:
    own = backend.resolver
    resolver = Resolver(own.profile, own.configured, own.seq2seq, space.spelt_out(space.checked(baseline or {}, own)))
    grids = space.grids(backend.default_space(resolver) if given is None else given, max_settings)
    ranged = [grid for grid in grids if has_range(grid)]
    if bool(ranged) != bool(trials) or (trials or 0) > max_settings:
        raise ValueError(
            f"a space with a gk.Range needs trials= (at most max_settings, {max_settings:,}), and trials= needs a Range"
        )
    listed = space.plan([grid for grid in grids if not has_range(grid)], resolver)
    widest = space.plan([corners(grid, resolver) for grid in grids], resolver) if ranged else listed
    search = Search(ranged, resolver, trials, seed) if trials else None
    cautions = backend.check_settings(widest.settings, [name for grid in grids for name in grid])
    return SweepPlan(resolver, listed, widest, search, cautions)


def checked_metrics(metric: Any) -> list[Metric]:
    metrics = as_metrics(metric)
    if taken := [m.name for m in metrics if m.name in COLUMNS | PARAMETERS | set(SHARES)]:
        raise ValueError(
            f"a metric cannot be called {taken[0]!r}, as a column is; rename it with gk.Metric(metric, name=...)"
        )
    return metrics


def new_run(
    backend: Backend, plan: SweepPlan, metrics: Sequence[Metric], examples: list[Example], options: dict[str, Any]
) -> Run:
    scales = [Scale(metric.name, metric.lower_is_better, metric.kind) for metric in metrics]
    settings = [dict(setting) for setting in plan.listed.settings]
    versions = {"grugkit": __version__, "transformers": version("transformers"), "torch": version("torch")}
    return Run(backend.describe(), plan.resolver, scales, examples, settings, options, versions)
