"""Tuning in one call: read the task from the examples, choose what to try, and leave the rest to a sweep's parts."""

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import pandas as pd

from . import space
from .backends.backend import Backend, Options
from .backends.description import HANDLER
from .backends.prompts import prompt_columns
from .builtin_profiles import as_profile
from .common.messages import count, say
from .evidence.rows import BASELINE
from .evidence.run import RunOptions
from .evidence.verdict import FEWEST_UNITS
from .examples.reading import read_examples
from .examples.sameness import Example
from .examples.splits import HOLDOUT, TUNING, split
from .metrics import Metric, as_metrics
from .model import Model, load
from .profiles.profile import Profile
from .results import Results
from .serving.core import Setting
from .serving.parts.clamps import clamp
from .sweeps import finished, started
from .tuning import planning
from .tuning.pools import copied_answers, tuning_pool
from .tuning.servable import Servable, as_grid, name_of
from .tuning.staged_search import Clock, StagedSearch
from .tuning.stages import CUE, Stage, stages_for, token_counter
from .tuning.store import DEFAULT_PATH
from .tuning.task import METRICS, TaskType, read_task

FEWEST_TO_TUNE = 12  # units
MOST_CHECKED = 20  # examples under every prompt. Most of a large set is only looked up, and never scored.
SET_BY_THE_USER = ("profile", "baseline", "locked")


def tune(
    model: Model | str | os.PathLike | tuple[Any, Any],
    examples: Any,
    *,
    metric: Any = None,
    minutes: float | None = None,
    profile: Profile | str | os.PathLike | None = None,
    baseline: Mapping[str, Any] | None = None,
    holdout: float = 0.3,
    group: str | None = None,
    seed: int = 0,
    require: Mapping[str, Any] | None = None,
    target: str = HANDLER,
    store: str | os.PathLike | None = DEFAULT_PATH,
    name: str | None = None,
    as_served: bool = False,
    max_rows: int | None = None,
    progress: bool = True,
) -> Results:
    """Find the prompt, the form of the answer and the decoding that suit these examples, and judge the winner.

        results = gk.tune("HuggingFaceTB/SmolLM2-360M-Instruct", "tickets.csv")

    Args:
        model: What `gk.load` takes, or a model from `gk.load`, `gk.load_handler` or `gk.connect`.
        examples: As `gk.read_examples` takes them. The tuning ones' references show what the task is.
        metric: As for `gk.sweep`. None takes the one that suits the references.
        minutes: A budget for the whole call, in which it searches more widely. None is a short search.
        profile: How the model is served today, as for `gk.load`.
        baseline: What you serve today, where that differs from the profile. The winner has to beat it.
        holdout: The share of the examples that is kept for the verdict.
        group: A column. Rows that share its value stay together, count as one, and are never each other's shots.
        seed: For the order of the examples, for drawing shots and for sampling.
        require: Bounds that the winner must meet, such as `{"prompt_tokens": "<= 200"}`.
        target: What will serve the result. Only what it can serve is tried.
        store: The SQLite file that keeps every generation, so that the call resumes, also with more minutes.
        name: A name for this run, by which `Results.open` finds it.
        as_served: In 16 bits, run the examples for the verdict one at a time, as requests do.
        max_rows: The most sequences in one forward call.
        progress: Whether to show the bar.
    """
    _check_minutes(minutes)
    clock = Clock(minutes, progress)
    backend_options = Options(max_rows=max_rows)
    planning.check_options(backend_options, seed)
    group = planning.one_column(group)
    options = RunOptions(holdout, group, int(seed), 1, name, bool(as_served), require or None, target=target)
    table = read_examples(examples)
    if isinstance(model, Model):
        if profile is not None:
            model = model.with_profile(profile)
        columns = model.backend.prompt_columns
    else:  # loading waits until the examples have been checked
        columns = prompt_columns(as_profile(profile))
    tuning = _tuning_examples(table, options, columns)
    task = read_task(tuning)
    metrics = _metrics(metric, task, tuning)

    if not isinstance(model, Model):
        model = load(model, profile)
    backend = model.backend
    baseline = _with_a_length(backend, baseline or {}, task)
    servable = Servable(backend, baseline, target, tuning)
    stages = [servable.part_of(stage) for stage in stages_for(task, backend, tuning)]
    grids = [as_grid(change) for stage in stages for change in stage.changes + stage.wider]
    plan = planning.plan_sweep(backend, grids, baseline, target=target)
    plan = plan._replace(listed=space.plan([], plan.resolver))
    if any("template" in grid for grid in grids):
        plan.names["template"] = {"as is": backend.profile.template, "with a cue": backend.profile.template + CUE}
    metrics = planning.checked_metrics(metrics, plan.widest.settings, plan.resolver.profile, options)

    start = started(backend, plan, metrics, table, options, backend_options, store, False, MOST_CHECKED)
    with start as (run, evaluator):
        for note in [_on_the_plan(task, metrics[0], run.settings[BASELINE], stages), *servable.notes()]:
            run.notes.append(note)
            say(note)
        all_examples = run.examples
        StagedSearch(run, evaluator, clock).search(stages)
        if task.references:
            fields = backend.profile.fields
            pool = tuning_pool(all_examples, fields, run.first_index)
            run.floor = copied_answers(run, pool, fields, evaluator.scorer)
        return finished(run, evaluator)


def _check_minutes(minutes: Any) -> None:
    is_a_number = isinstance(minutes, Real) and not isinstance(minutes, bool)
    if minutes is not None and not (is_a_number and 0 < minutes < math.inf):
        raise ValueError(f"minutes must be a number above 0, or None for a short search, got {minutes!r}")


def _tuning_examples(table: pd.DataFrame, options: RunOptions, columns: list[str]) -> list[Example]:
    examples = split(table, options.holdout, options.group, columns)
    units = {side: len({each.unit for each in examples if each.split == side}) for side in (TUNING, HOLDOUT)}
    if units[TUNING] < FEWEST_TO_TUNE or (options.holdout and units[HOLDOUT] < FEWEST_UNITS):
        raise ValueError(
            f"tune needs {FEWEST_TO_TUNE} distinct examples or groups to tune on and {FEWEST_UNITS} to hold out, and "
            f"these give {units[TUNING]:,} and {units[HOLDOUT]:,}. Add examples: 50 are enough to start."
        )
    return [example for example in examples if example.split == TUNING]


def _metrics(metric: Any, task: TaskType, tuning: Sequence[Example]) -> list[Metric]:
    metrics = as_metrics(METRICS[task.kind] if metric is None else metric)
    if not task.references and any(each.needs_references for each in metrics):
        columns = ", ".join(str(name) for name in tuning[0].columns if name not in ("id", "input", "references"))
        raise ValueError(
            "tune reads the task from the right answers, and these examples have none. Name their column, as in "
            f"gk.read_examples(..., reference=...) or --reference; the other columns are: {columns or 'none'}. Or pass "
            "a metric= that needs no reference, such as a judge."
        )
    return metrics


def _with_a_length(backend: Backend, baseline: Mapping[str, Any], task: TaskType) -> dict[str, Any]:
    """The baseline, with the length that every setting gets, unless the user has set one."""
    origins = space.with_baseline(backend.resolver, baseline).origins
    if any(origins.get(name) in SET_BY_THE_USER for name in ("max_new_tokens", "max_length")):
        return dict(baseline)
    length = task.max_new_tokens(token_counter(backend), reasons=bool(backend.profile.think_tags))
    return {**baseline, "max_new_tokens": clamp(length, *backend.profile.clamps.get("max_new_tokens", (None, None)))}


def _on_the_plan(task: TaskType, metric: Metric, baseline: Setting, stages: Sequence[Stage]) -> str:
    kind = task.kind
    if kind == "labels":
        kind = count(len(task.form["choices"]), "label")
    names = dict.fromkeys(name_of(change) for stage in stages for change in stage.changes)
    text = f"The references are {kind}" if task.references else "There are no references"
    length = f"max_new_tokens={baseline['max_new_tokens']}" if "max_new_tokens" in baseline else "the model's length"
    return f"{text}. It ranks by {metric.name} under {length}, and chooses among {', '.join(names) or 'nothing'}."
