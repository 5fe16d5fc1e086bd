"""Checking a sweep's arguments and listing its settings, before any slow work."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from numbers import Integral
from typing import Any, NamedTuple

from .. import __version__, space
from ..backends.backend import ENGINES, Backend, Options
from ..backends.remote import servers
from ..common.messages import check_choice, count
from ..evidence import requirements
from ..evidence.rows import BASELINE, SHARES
from ..evidence.run import Run
from ..evidence.run_parts import PromptData, RunOptions
from ..evidence.scores import MetricSpec
from ..examples import few_shot
from ..examples.sameness import Example
from ..metrics import Metric, as_metrics
from ..metrics.corpus import FOR_ONE_EXAMPLE
from ..profiles.parameters import AROUND_GENERATE, NEEDS, NUMBERS, PARAMETERS
from ..profiles.profile import Profile
from ..profiles.resolver import Resolver
from ..serving.handler import Setting
from .trials import Trials, corners, has_range

COLUMNS = {"id", "split", "setting", "seed", "output", "finish_reason", "new_tokens", "cost", "examples", "baseline"}
COLUMNS |= {"decoded_tokens"}
METHODS = ("holdout", "simultaneous")


class SweepPlan(NamedTuple):
    resolver: Resolver  # with the user's baseline
    listed: space.Plan  # the grids without a range
    widest: space.Plan  # all grids, with each range as its two ends
    search: Trials | None
    warnings: list[str]
    names: space.Names
    named: set[str]  # the parameters that the space or the baseline sets


def check_options(options: Options, seed: Any, **counts: Any) -> None:
    check_choice("engine", options.engine, ENGINES)
    counts |= {name: getattr(options, name) for name in ("workers", "gpus_per_worker", "max_rows")}
    for name, value in counts.items():
        if value is None and name in ("trials", "workers", "max_rows"):
            continue
        if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}")
    if not isinstance(seed, Integral):
        raise ValueError(f"seed must be a whole number, got {seed!r}")


def plan_sweep(
    backend: Backend,
    given: space.Space | None,
    baseline: Mapping[str, Any] | None = None,
    trials: int | None = None,
    seed: int = 0,
    max_settings: int = space.MAX_SETTINGS,
    target: str = servers.HANDLER,
) -> SweepPlan:
    """Expand the space, and refuse settings that the model or the target cannot run."""
    resolver = space.with_baseline(backend.resolver, baseline or {})
    if target != servers.HANDLER:
        servers.check_target(backend.describe(), target)
    if given is None:
        given = default_space(backend, resolver, target)
    grids = space.grids(given, max_settings)
    resolver = space.with_baseline(backend.resolver, baseline or {}, grids)

    ranged = [grid for grid in grids if has_range(grid)]
    if bool(ranged) != bool(trials) or (trials or 0) > max_settings:
        raise ValueError(
            f"a space with a gk.Range needs trials= (at most max_settings, {max_settings:,}), and trials= needs a Range"
        )
    listed = space.plan([grid for grid in grids if not has_range(grid)], resolver)
    widest = listed
    search = None
    if trials:
        widest = space.plan([corners(grid, resolver) for grid in grids], resolver)
        search = Trials(ranged, resolver, trials, seed)

    warnings = servers.check(target, widest.settings, resolver.profile)
    if target != servers.HANDLER:
        servers.refuse_what_needs_a_handler(target, widest.settings, resolver.profile)
    if resolver.seq2seq and target != servers.HANDLER:
        warnings.append(f"This is an encoder-decoder, which {target} is unlikely to load.")
    axes = [name for grid in grids for name in grid]
    warnings += backend.check_settings(widest.settings, axes, resolver.baseline)
    warnings += _on_values_without_effect(widest)
    names = space.names_in(grids, listed.settings[BASELINE])
    named = {*axes, *resolver.baseline, *space.varying(widest.settings)}
    return SweepPlan(resolver, listed, widest, search, list(dict.fromkeys(warnings)), names, named)


def _on_values_without_effect(plan: space.Plan) -> list[str]:
    warnings = []
    for name in plan.inactive:
        needs = "sampling (do_sample=True, or a temperature)"
        if NEEDS.get(name) == "beams":
            needs = "num_beams above 1, and no choices"
        elif name == "calibrate":
            needs = "choices, and greedy decoding"
        elif NEEDS.get(name) == "greedy":
            needs = "greedy decoding"
        elif name == "select":
            needs += " and candidates above 1"
        warnings.append(f"{name} is inactive in every setting, so it has no effect: it needs {needs}.")
    limited = [setting for setting in plan.settings if "max_new_tokens" in setting]
    endless = sum(setting.get("min_new_tokens", 0) > setting["max_new_tokens"] for setting in limited)
    if endless:
        warnings.append(
            f"min_new_tokens is above max_new_tokens in {count(endless, 'setting')}, which never end early."
        )
    idle = sum((setting.get("thinking_budget") or 0) >= setting["max_new_tokens"] for setting in limited)
    if idle:
        warnings.append(
            f"thinking_budget is at least max_new_tokens in {count(idle, 'setting')}, which leaves no room to answer; "
            "all tokens count towards max_new_tokens."
        )
    return warnings


def check_method(verdict: str, race: bool, trials: int | None) -> None:
    check_choice("verdict", verdict, METHODS)
    if verdict == "simultaneous" and (race or trials):
        raise ValueError(
            "verdict='simultaneous' needs a fixed list of settings that all run on every example, so it cannot go "
            f"with {'race=True' if race else 'ranges'}; drop one of the two"
        )


def one_column(group: Any) -> str | None:
    if not isinstance(group, list | tuple):
        return group
    if len(group) != 1:
        raise ValueError(f"group names one column, got {group!r}; to group by several, join them into a new one")
    return group[0]


def default_space(backend: Backend, resolver: Resolver, target: str) -> list[space.Grid]:
    """The usual grids, less the parameters that the model or the target does not take."""
    grids = space.default_space(resolver)
    tunable = servers.SERVERS[target].names if target in servers.SERVERS else backend.tunable
    if tunable is None:
        return grids
    grids = [grid for grid in grids if grid["do_sample"] == [False] or "temperature" in tunable]
    grids = [{name: values for name, values in grid.items() if name in (*tunable, "do_sample")} for grid in grids]
    if len(space.plan(grids, resolver).settings) < 2:
        raise ValueError(
            "this model ignores the usual parameters, so there is nothing to sweep. If it is a handler that makes no "
            "call of generate, make it pass `parameters` on."
        )
    return grids


def checked_metrics(
    metric: Any, settings: Sequence[Setting], profile: Profile, options: RunOptions, race: bool = False
) -> list[Metric]:
    """The metrics, after checking them against the options, the table's columns and the requirements."""
    metrics = as_metrics(metric)
    require = options.require
    if metrics[0].corpus and (race or options.verdict == "simultaneous"):
        method = "race=True" if race else "verdict='simultaneous'"
        raise ValueError(
            f"{method} needs a score for each example, and {metrics[0].name} has one only for many together; leave it "
            f"out, or rank by {FOR_ONE_EXAMPLE[metrics[0].corpus.name]} and list this metric second"
        )
    for each in metrics:
        if any(setting["do_sample"] for setting in settings):
            each.check_samples(options.samples)
    taken = {*COLUMNS, *SHARES, *(PARAMETERS - set(AROUND_GENERATE))}  # those are columns only where set
    taken.update(name for setting in settings for name in setting)
    if "calibrate" in taken:
        taken.add("confidence")
    if require:
        taken.add("meets")
    taken |= {each.answer_column for each in metrics if each.answer_column}
    numeric = []
    for each in metrics:
        if each.name in taken:
            raise ValueError(
                f"a metric cannot be called {each.name!r}, as a column is; rename it with gk.Metric(metric, name=...)"
            )
        numeric += [each.name, f"{each.name}_low", f"{each.name}_high"]
    numeric += ["new_tokens", "prompt_tokens", "decoded_tokens", "cost", "examples", "cut_off"]
    if profile.think_tags:
        numeric.append("think_cut_off")
    numeric += dict.fromkeys(
        name for setting in settings for name in setting if name in (*NUMBERS, "shots", "nearest_shots")
    )
    requirements.check(requirements.parse(require), numeric)
    return metrics


def fitted_metrics(metrics: Sequence[Metric], shots: Sequence[Any], examples: Sequence[Example]) -> list[Metric]:
    """The metrics, set to read these examples' references, if they can."""
    rows = [example.columns for example in examples]
    fitted = [metric.for_column([*shots, *rows]) for metric in metrics]
    for metric in fitted:
        metric.check(rows)
    return fitted


def first_index(metrics: Sequence[Metric]) -> int | None:
    return next((metric.first_index for metric in metrics if metric.first_index is not None), None)


def check_measurable(backend: Backend, require: Mapping[str, Any] | None) -> None:
    if "prompt_tokens" in (require or {}) and not backend.knows_finish_reasons:
        raise ValueError("require names 'prompt_tokens', which this handler does not tell; leave that requirement out")
    if "cut_off" in (require or {}) and not backend.knows_finish_reasons:
        raise ValueError(
            "require names 'cut_off', which cannot be measured, since this handler does not tell why a reply ended; "
            "put a requirement on 'new_tokens' instead"
        )


def divide(
    examples: list[Example], plan: SweepPlan, prompt_columns: list[str], options: RunOptions, has_labels: bool = False
) -> tuple[list[dict[str, Any]], list[Example]]:
    """The few-shot examples that `shots=n` draws, and the examples to score.

    No example that a prompt of the sweep shows is scored.
    """
    given: dict[str, Any] = {}
    to_draw = 0
    for setting in plan.widest.settings:
        shots = setting.get("shots", plan.resolver.profile.shots)
        if isinstance(shots, int):
            to_draw = max(to_draw, shots)
        else:
            given |= {repr(shot): shot for shot in shots}
    examples = few_shot.without(examples, given.values(), prompt_columns)
    return few_shot.draw(examples, to_draw, options.seed, has_labels)


def new_run(
    backend: Backend,
    plan: SweepPlan,
    metrics: Sequence[Metric],
    shots: list[dict[str, Any]],
    examples: list[Example],
    options: RunOptions,
) -> Run:
    return Run(
        description=backend.describe(),
        resolver=plan.resolver,
        metrics=[MetricSpec.of(metric) for metric in metrics],
        examples=examples,
        settings=[dict(setting) for setting in plan.listed.settings],
        options=options,
        versions={"grugkit": __version__, "transformers": version("transformers"), "torch": version("torch")},
        names=plan.names,
        prompts=PromptData(shots, first_index=first_index(metrics)),
        searched=plan.search.names if plan.search else [],
    )
