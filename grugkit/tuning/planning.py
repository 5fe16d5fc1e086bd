"""All that a sweep settles, and refuses, before any slow work."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from numbers import Integral
from typing import Any, NamedTuple

import pandas as pd

from .. import __version__, space
from ..backends.deployment import check_target
from ..backends.protocol import ENGINES, Backend, Options
from ..backends.remote import servers
from ..evidence import bounds
from ..evidence.run import BASELINE, SHARES, Run
from ..evidence.verdict import Scale
from ..examples import worked
from ..examples.splits import Example, split
from ..metrics import Metric, as_metrics
from ..serving.parameters import NUMBERS, PARAMETERS
from ..serving.profile import Resolver, suggestion
from .search import Search, corners, has_range

COLUMNS = {"id", "split", "setting", "seed", "output", "finish_reason", "new_tokens", "cost", "examples", "baseline"}
Divided = tuple[list[dict[str, Any]], list[Example]]  # the worked examples that were drawn, and the rest
METHODS = ("holdout", "simultaneous")


class SweepPlan(NamedTuple):
    resolver: Resolver  # with the user's baseline
    listed: space.Plan  # the grids without a range
    widest: space.Plan  # all grids, with each range as its two ends
    search: Search | None
    cautions: list[str]  # the back end's
    names: space.Names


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
    target: str = servers.HANDLER,
) -> SweepPlan:
    resolver = space.with_baseline(backend.resolver, baseline or {})
    if target != servers.HANDLER:
        check_target(backend.describe(), target)
    given = servers.servable(target, backend.default_space(resolver)) if given is None else given
    grids = space.grids(given, max_settings)
    resolver = space.with_baseline(backend.resolver, baseline or {}, grids)
    ranged = [grid for grid in grids if has_range(grid)]
    if bool(ranged) != bool(trials) or (trials or 0) > max_settings:
        raise ValueError(
            f"a space with a gk.Range needs trials= (at most max_settings, {max_settings:,}), and trials= needs a Range"
        )
    listed = space.plan([grid for grid in grids if not has_range(grid)], resolver)
    widest = space.plan([corners(grid, resolver) for grid in grids], resolver) if ranged else listed
    search = Search(ranged, resolver, trials, seed) if trials else None
    cautions = servers.check(target, widest.settings, resolver.profile)
    if resolver.seq2seq and target != servers.HANDLER:
        cautions.append(f"This is an encoder-decoder, which {target} is unlikely to load.")
    cautions += backend.check_settings(widest.settings, [name for grid in grids for name in grid], resolver.baseline)
    names = space.names_in(grids, listed.settings[BASELINE])
    return SweepPlan(resolver, listed, widest, search, list(dict.fromkeys(cautions)), names)


def recorded(
    holdout: float,
    group: str | None,
    seed: int,
    samples: int,
    name: str | None,
    as_served: bool,
    require: Any,
    verdict: str,
    target: str,
) -> dict[str, Any]:
    """The options that a run keeps. A simultaneous verdict holds nothing out."""
    options = {
        "holdout": holdout,
        "group": group,
        "seed": seed,
        "samples": samples,
        "name": name,
        "as_served": bool(as_served),
    }
    options |= {"require": require} if require else {}
    options |= {"holdout": 0, "verdict": verdict} if verdict == "simultaneous" else {}
    return options | ({} if target == servers.HANDLER else {"target": target})


def check_method(verdict: str, race: bool, trials: int | None) -> None:
    if verdict not in METHODS:
        raise ValueError(f"verdict must be 'holdout' or 'simultaneous', got {verdict!r}{suggestion(verdict, METHODS)}")
    if verdict == "simultaneous" and (race or trials):
        raise ValueError(
            "verdict='simultaneous' needs a fixed list of settings that all run on every example, so it cannot go "
            f"with {'race=True' if race else 'ranges'}; drop one of the two"
        )


def checked_metrics(metric: Any, plan: SweepPlan, require: Mapping[str, Any] | None) -> list[Metric]:
    """With the bounds, which may name them."""
    metrics, settings = as_metrics(metric), plan.widest.settings
    columns = {*COLUMNS, *PARAMETERS, *SHARES, *space.prompt_of(settings[BASELINE]), *["meets"] * bool(require)}
    if taken := [m.name for m in metrics if m.name in columns]:
        raise ValueError(
            f"a metric cannot be called {taken[0]!r}, as a column is; rename it with gk.Metric(metric, name=...)"
        )
    measured = [*(m.name + end for m in metrics for end in ("", "_low", "_high")), "new_tokens", "cost", "examples"]
    shares = SHARES if plan.resolver.profile.think_tags else SHARES[:1]
    numeric = dict.fromkeys(name for setting in settings for name in setting if name in NUMBERS)
    bounds.check(bounds.parse(require), [*measured, *shares, *numeric])
    return metrics


def divide(table: pd.DataFrame, plan: SweepPlan, asked: list[str], options: Mapping[str, Any]) -> Divided:
    """The examples on their sides, less any that a prompt of the sweep shows as a worked example."""
    examples = split(table, options["holdout"], options["group"], asked)
    shots = [setting.get("shots", list(plan.resolver.profile.shots)) for setting in plan.widest.settings]
    given = {repr(shot): shot for each in shots if isinstance(each, list) for shot in each}
    examples = worked.without(examples, given.values(), asked)
    most = max((each for each in shots if isinstance(each, int)), default=0)
    return worked.draw(examples, most, options["seed"])


def new_run(
    backend: Backend, plan: SweepPlan, metrics: Sequence[Metric], divided: Divided, options: dict[str, Any]
) -> Run:
    scales = [Scale(metric.name, metric.lower_is_better, metric.kind) for metric in metrics]
    settings, (shots, examples) = [dict(setting) for setting in plan.listed.settings], divided
    versions = {"grugkit": __version__, "transformers": version("transformers"), "torch": version("torch")}
    run = Run(backend.describe(), plan.resolver, scales, examples, settings, options, versions)
    run.names, run.worked = plan.names, shots
    return run
