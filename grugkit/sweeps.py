"""A sweep from start to end: check everything, tune, then confirm the winner."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from numbers import Integral
from typing import Any

import pandas as pd

from . import __version__
from . import space as settings
from .backends.local.ray import Cluster
from .backends.protocol import Model
from .common.fingerprints import unit_interval
from .common.messages import count, say, warn
from .decoding.engine import ENGINES
from .evidence.run import BASELINE, SHARES, Run
from .evidence.verdict import Scale
from .examples.reading import read_examples
from .examples.splits import TUNING, Case, split
from .metrics import as_metrics
from .results import Results
from .serving.parameters import BEAMS_ONLY, PARAMETERS, Setting
from .serving.profile import Resolver
from .space import Plan, Space
from .tuning import racing, search
from .tuning.bench import Bench
from .tuning.store import DEFAULT_PATH, Store

COLUMNS = {"id", "split", "setting", "seed", "output", "finish_reason", "new_tokens", "cost", "examples", "baseline"}
LONG_REFERENCE = 80  # characters that a model is unlikely to match by skill
RECITED_SHARE = 0.02  # fewer can be luck, such as a reference that nearly copies its input


def sweep(
    model: Model,
    examples: Any,
    space: Space | None = None,
    *,
    metric: Any,
    baseline: Mapping[str, Any] | None = None,
    holdout: float = 0.3,
    group: str | None = None,
    seed: int = 0,
    samples: int = 1,
    store: str | os.PathLike | None = DEFAULT_PATH,
    engine: str = "auto",
    name: str | None = None,
    race: bool = False,
    trials: int | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    gpus_per_worker: int = 1,
    max_rows: int | None = None,
    max_settings: int = settings.MAX_SETTINGS,
    progress: bool = True,
) -> Results:
    """Rank the space's settings on the tuning examples, and judge the best against the baseline on the held-out ones.

    docs/api.md describes each option.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must come from gk.load or gk.load_handler, got a {type(model).__name__}")
    if engine not in ENGINES:
        raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINES))}, got {engine!r}")
    _check_counts(
        samples=samples,
        trials=trials,
        workers=workers,
        gpus_per_worker=gpus_per_worker,
        max_rows=max_rows,
        max_settings=max_settings,
    )
    if not isinstance(seed, Integral):
        raise ValueError(f"seed must be a whole number, got {seed!r}")
    seed, samples = int(seed), int(samples)

    own = model.resolver
    resolver = Resolver(
        own.profile, own.configured, own.seq2seq, settings.spelt_out(settings.checked(baseline or {}, own))
    )
    grids = settings.grids(model.default_space(resolver) if space is None else space, max_settings)
    ranged = [grid for grid in grids if search.has_range(grid)]
    if bool(ranged) != bool(trials) or (trials or 0) > max_settings:
        raise ValueError(
            f"a space with a gk.Range needs trials= (at most max_settings, {max_settings:,}), and trials= needs a Range"
        )
    plan = settings.plan([grid for grid in grids if not search.has_range(grid)], resolver)
    widest = settings.plan([search.corners(grid, resolver) for grid in grids], resolver) if ranged else plan
    searching = search.Search(ranged, resolver, trials, seed) if trials else None
    cautions = model.check_settings(widest.settings, [name for grid in grids for name in grid])

    metrics = as_metrics(metric)
    if taken := [m.name for m in metrics if m.name in COLUMNS | PARAMETERS | set(SHARES)]:
        raise ValueError(
            f"a metric cannot be called {taken[0]!r}, as a column is; rename it with gk.Metric(metric, name=...)"
        )
    cases = split(read_examples(examples), holdout, group)
    for each in metrics:
        each.check([case.example for case in cases])
    runner = (
        Cluster(model, engine, max_rows, workers, cluster, gpus_per_worker)
        if workers or cluster
        else model.engine(engine, max_rows)
    )
    bench = Bench(model, runner, Store(store), metrics, seed, samples, progress)
    shortened = bench.rehearse(cases, widest.settings)

    with runner.opened() if isinstance(runner, Cluster) else contextlib.nullcontext(model) as running:
        if running is not model:
            bench = Bench(running, runner, bench.store, metrics, seed, samples, progress)
        run = Run(
            bench.model.description(),
            resolver,
            [Scale(m.name, m.lower_is_better, m.kind) for m in metrics],
            cases,
            plan.settings,
            {"holdout": holdout, "group": group, "seed": seed, "samples": samples, "name": name},
            {"grugkit": __version__, "transformers": version("transformers"), "torch": version("torch")},
        )
        _tell_about_the_plan(run, plan, widest, shortened, cautions, trials)
        _tune(run, bench, list(range(len(plan.settings))), race, "Tuning")
        if searching:
            searching.run(lambda wave: _measure_wave(run, bench, plan, wave, race))
        _tell_about_memorising(run)
        results = Results(run, bench)
        results.confirm(run.best)
    return results


def _check_counts(**counts: Any) -> None:
    for name, value in counts.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or value < 1):
            raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}")


def _tune(run: Run, bench: Bench, numbers: list[int], race: bool, label: str) -> None:
    """Measure settings on the tuning side. In a race, they are paced by the baseline or the best so far."""
    cases = run.side(TUNING)
    if not race:
        run.add(bench.measure(cases, {number: run.settings[number] for number in numbers}, label))
        return
    members: dict[str, list[Case]] = {}
    for case in sorted(cases, key=lambda case: unit_interval("race", run.options["seed"], case.key)):
        members.setdefault(case.unit, []).append(case)
    pacer, first = run.best if run.rows else BASELINE, run.scales[0]

    def measure(units: Sequence[str], alive: list[int]) -> pd.DataFrame:
        chosen = [case for unit in units for case in members[unit]]
        if todo := {number: run.settings[number] for number in alive if number in numbers}:
            run.add(bench.measure(chosen, todo, f"{label}, {count(len(todo), 'setting')} in the race"))
        rows = run.frame[run.frame["id"].isin([case.id for case in chosen])]
        return first.sign * run.by_unit(rows)[first.name].unstack("setting")

    racing.race(list(members), list(dict.fromkeys([pacer, *numbers])), pacer, measure)


def _measure_wave(run: Run, bench: Bench, plan: Plan, wave: list[Setting], race: bool) -> list[float]:
    """Each setting's paired gain over the baseline, which is fair also to those that a race dropped."""
    known = len(plan.settings)
    numbers = [plan.add(setting) for setting in wave]
    if new := list(range(known, len(plan.settings))):
        _tune(run, bench, new, race, "Searching")
    first = run.scales[0]
    scores = first.sign * run.by_unit(run.generations(TUNING))[first.name].unstack("setting")
    return [float((scores[number] - scores[BASELINE]).mean()) for number in numbers]


def _tell_about_the_plan(
    run: Run, plan: Plan, widest: Plan, shortened: list[Any], cautions: list[str], trials: int | None
) -> None:
    tuning, searched = len(run.side(TUNING)), f" and {count(trials, 'trial')}" if trials else ""
    say(
        f"{count(len(plan.settings), 'setting')}, the baseline included,{searched} on "
        f"{count(tuning, 'tuning example')}; {len(run.cases) - tuning:,} held out."
    )
    if plan.merged:
        run.notes.append(
            f"{count(plan.merged, 'setting')} merged with an equal one once inactive parameters were dropped."
        )
        say(run.notes[-1])
    cautions = cautions + [
        f"{name} is inactive in every setting, so it has no effect: it needs "
        + ("num_beams above 1." if name in BEAMS_ONLY else "sampling (do_sample=True, or a temperature).")
        for name in widest.inactive
    ]
    if "max_new_tokens" in plan.settings[BASELINE] and run.resolver.origins["max_new_tokens"] == "transformers":
        cautions.append(
            "The baseline's max_new_tokens=20 is only transformers' fallback. If your handler serves another length, "
            "put it in the profile's defaults or in baseline=."
        )
    if unreachable := sum(s.get("min_new_tokens", 0) > s.get("max_new_tokens", float("inf")) for s in widest.settings):
        cautions.append(
            f"min_new_tokens is above max_new_tokens in {count(unreachable, 'setting')}, which never end early."
        )
    if shortened:
        named = ", ".join(map(repr, shortened[:5])) + ", ..." * (len(shortened) > 5)
        cautions.append(
            f"{len(shortened):,} of {count(len(run.cases), 'input')} had to be shortened to fit the prompt ({named})."
        )
    for caution in cautions:
        run.notes.append(caution)
        warn(caution)


def _tell_about_memorising(run: Run) -> None:
    long = {
        case.id: [
            text.strip()
            for text in case.example["references"]
            if len(text) >= LONG_REFERENCE and text.strip() not in str(case.example["input"])
        ]
        for case in run.cases
    }
    recited = {row["id"] for row in run.rows if any(text in row["output"] for text in long[row["id"]])}
    if len(recited) >= RECITED_SHARE * len(run.cases):
        run.notes.append(
            f"The long reference of {count(len(recited), 'example')} came back word for word. The model may have been "
            "trained on these examples; tune on ones that it has not seen."
        )
        warn(run.notes[-1])
