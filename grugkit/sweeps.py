"""A sweep from start to end: check everything, tune, then confirm the winner."""

import os
from collections.abc import Mapping
from typing import Any

from .backends.prompts import template_fields
from .backends.protocol import Options
from .examples.reading import read_examples
from .examples.worked import filled
from .metrics import misfits
from .model import Model
from .results import Results
from .space import MAX_SETTINGS, Space
from .tuning import planning, remarks
from .tuning.bench import Bench
from .tuning.confirming import confirm
from .tuning.ranking import tune
from .tuning.store import DEFAULT_PATH, Store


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
    max_settings: int = MAX_SETTINGS,
    progress: bool = True,
    as_served: bool = False,
    require: Mapping[str, Any] | None = None,
    verdict: str = "holdout",
    target: str = "handler",
) -> Results:
    """Rank the space's settings on the tuning examples, and judge the best against the baseline on the held-out ones.

    docs/api.md describes each option.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must come from gk.load, gk.load_handler or gk.connect, got a {type(model).__name__}")
    options = Options(engine, max_rows, workers, cluster, gpus_per_worker)
    planning.check_options(options, seed, samples=samples, trials=trials, max_settings=max_settings)
    recorded = planning.recorded(holdout, group, int(seed), int(samples), name, as_served, require, verdict, target)
    planning.check_method(verdict, race, trials)

    plan = planning.plan_sweep(model.backend, space, baseline, trials, int(seed), max_settings, target)
    metrics = planning.checked_metrics(metric, plan, require)
    table, asked = read_examples(examples), [*model.backend.columns(), *template_fields(plan.widest.settings)]
    worked, examples = planning.divide(table, plan, asked, recorded)
    for each in metrics:
        each.check([example.columns for example in examples])
    bench = Bench(model.backend.for_sweep(options), Store(store), metrics, int(seed), int(samples), progress)
    shortened = bench.rehearse(examples, [filled(setting, worked) for setting in plan.widest.settings])

    with bench.backend.opened():
        run = planning.new_run(bench.backend, plan, metrics, (worked, examples), recorded)
        remarks.about_the_plan(run, plan, shortened)
        remarks.about_the_examples(run, asked, misfits(table, metrics), len(table))
        tune(run, bench, plan.search, race)
        remarks.about_memorising(run)
        confirm(run, bench, run.settings[run.best])
    return Results(run, bench)
