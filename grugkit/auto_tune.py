"""Tuning in one call: read the task from the examples, choose what to try, and leave the rest to a sweep's parts."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import pandas as pd

from . import space, tasks
from .backends.backend import Backend, Options
from .backends.description import HANDLER
from .backends.prompts import prompt_columns
from .builtin_profiles import as_profile
from .common.messages import count
from .evidence.run import Run
from .evidence.run_parts import RunOptions
from .evidence.tuned_run import TunedRun
from .evidence.verdict import FEWEST_GROUPS
from .examples.reading import read_for_templates
from .examples.sameness import Example
from .examples.splits import HOLDOUT, TUNING, chosen_holdout, on_own_split, split
from .examples.table import DECLARED_LABELS, INPUT_COLUMNS, REFERENCE_COLUMNS
from .metrics import Metric, as_metrics
from .model import Model, load
from .profiles.profile import Profile
from .results import Results
from .sweeps import Given, finished, started
from .tasks import TaskType
from .tuning import no_model, planning
from .tuning.clock import Clock
from .tuning.instructing import ANSWER_PREFIX, Layout, checked_instructions, instruction_templates
from .tuning.lengths import Lengths
from .tuning.pacing import within_reach
from .tuning.pools import grown_pool, tuning_pool
from .tuning.racing import shuffled_groups
from .tuning.servable import Servable, as_grid
from .tuning.staged_search import StagedSearch
from .tuning.stages import Stage, has_no_turns, stages_for
from .tuning.store import DEFAULT_PATH

FEWEST_TO_TUNE = 12  # groups
MOST_CHECKED = 250  # examples that are rendered before the search, the longest first
GROUPS_PER_SECOND = 100  # of a budget. Indexing more of a large set would use it up.
FEWEST_READ = 1000  # groups, whatever the budget


def tune(
    model: Model | str | os.PathLike | tuple[Any, Any],
    examples: Any,
    *,
    task: str | None = None,
    instruction: str | Sequence[str] | None = None,
    metric: Any = None,
    minutes: float | None = None,
    profile: Profile | str | os.PathLike | None = None,
    baseline: Mapping[str, Any] | None = None,
    holdout: float | str | None = None,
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
    """Find the prompt, the output constraint and the decoding that suit these examples, and judge the winner.

        results = gk.tune("HuggingFaceTB/SmolLM2-360M-Instruct", "tickets.csv")

    Args:
        model: What `gk.load` takes, or a model from `gk.load`, `gk.load_handler` or `gk.connect`.
        examples: As `gk.read_examples` takes them.
        task: "classification", "multi_label", "multiple_choice", "number", "json", "tool_call", "short_answer" or
            "text". None takes the only one that fits the references.
        instruction: Your own sentence on what the model is to do, or several. Each is tried before and after the input,
            beside those that grugkit writes.
        metric: As for `gk.sweep`. None takes the task's.
        minutes: A budget for the whole call, in which it searches more widely. None is a short search.
        profile: How the model is served today, as for `gk.load`.
        baseline: What you serve today, where that differs from the profile. The winner has to beat it.
        holdout: The share of the examples that is kept for the verdict, or a value of their `split` column. None takes
            their own test rows, or else 0.3.
        group: A column. Rows that share its value stay together, count as one, and are never each other's shots.
        seed: For the order of the examples, for drawing shots and for sampling.
        require: Requirements that the winner must meet, such as `{"prompt_tokens": "<= 200"}`.
        target: What will serve the result. Only what it can serve is tried.
        store: The SQLite file that keeps every generation, so that the call resumes, also with more minutes.
        name: A name for this run, by which `Results.open` finds it.
        as_served: In 16 bits, run the examples for the verdict one at a time, as requests do.
        max_rows: The most sequences in one forward call.
        progress: Whether to show the bar.
    """
    _check_minutes(minutes)
    tasks.check_name(task)
    instructions = checked_instructions(instruction)
    backend_options = Options(max_rows=max_rows)
    planning.check_options(backend_options, seed)
    group = planning.one_column(group)
    own_metrics = None if metric is None else as_metrics(metric)
    clock = Clock(minutes, progress)
    with clock.shown("Reading"):
        if isinstance(model, Model) and profile is not None:
            model = model.with_profile(profile)
        columns = model.backend.prompt_columns if isinstance(model, Model) else prompt_columns(as_profile(profile))
        table = read_for_templates(examples, [name for name in columns if name != "tools"])
        holdout = chosen_holdout(table, holdout)
        options = RunOptions(holdout, group, int(seed), 1, name, bool(as_served), require or None, target=target)
        every_example = split(table, holdout, group, columns)
        _check_size(every_example, options)
        taken = _within_budget(every_example, options.seed, clock)
        references = tasks.References(
            taken, table.attrs.get(DECLARED_LABELS, ()), table.attrs.get(REFERENCE_COLUMNS, "")
        )
        found = tasks.task_for(references, task, own_metrics[0].name if own_metrics else None)
        as_read = [_as_read_by(found, example) for example in taken]
        given = Given(table, as_read, [*found.notes, on_own_split(table, holdout, every_example)], bool(found.labels))
        metrics = own_metrics or as_metrics(found.metric)
        _check_references(found, metrics, table)

        if not isinstance(model, Model):  # loading waits until the examples have been checked
            clock.tell("Loading")
            model = load(model, profile)
        clock.tell("Planning")
        return _search(
            model.backend, found, instructions, given, metrics, baseline or {}, options, backend_options, store, clock
        )


def _search(
    backend: Backend,
    task: TaskType,
    instructions: list[str],
    given: Given,
    metrics: list[Metric],
    baseline: Mapping[str, Any],
    options: RunOptions,
    backend_options: Options,
    store: str | os.PathLike | None,
    clock: Clock,
) -> Results:
    lengths = Lengths.of(backend, baseline, task)
    baseline = dict(baseline)
    if lengths.is_added:
        baseline["max_new_tokens"] = lengths.own
    own_pool = len(backend.profile.pool)
    if own_pool and backend.builds_prompts and task.references.tuning:
        backend = _with_the_new_rows(backend, given.examples, metrics)
    pool_rows = 0
    if len(backend.profile.pool) > own_pool:
        baseline.setdefault("pool_rows", own_pool)
        pool_rows = len(backend.profile.pool)
    tuning = [example for example in given.examples if example.split == TUNING]
    if instructions and not backend.builds_prompts:
        raise ValueError(
            "this handler builds its own prompts, so it takes no instruction=; describe it as a gk.Profile"
        )
    profile = backend.profile.replace(template=baseline.get("template", backend.profile.template))
    layout = Layout.of(profile, is_base_model=has_no_turns(backend) and not backend.resolver.seq2seq)
    fields = given.table.attrs.get(INPUT_COLUMNS) or profile.fields
    written = task.instructions(fields) if task.references.tuning else []
    templates = instruction_templates(layout, instructions, written, task.answer_format() if written else "")
    servable = Servable(backend, baseline, options.target)
    stages = stages_for(task, servable, lengths, tuning, pool_rows, templates.values())
    plan = _plan(servable, stages, templates)
    metrics = planning.checked_metrics(metrics, plan.widest.settings, plan.resolver.profile, options)

    given = given._replace(notes=[_on_the_task(task, metrics[0], lengths), *given.notes])
    reachable = within_reach(given.examples, options.seed, clock)
    checked = sorted(reachable, key=lambda example: -len(str(example.columns)))[:MOST_CHECKED]
    with started(backend, plan, metrics, given, options, backend_options, store, False, checked) as (run, evaluator):
        run = TunedRun.of(run, task=task.name, allowed_labels=task.labels, public_names=sorted(task.public_names))
        run.set_the_length = lengths.is_added
        asked = within_reach(run.examples, options.seed, clock)
        asked = [example for example in asked if example.split == run.verdict_split]
        answers = no_model.answers_without_a_model(task, run, given.examples, asked)
        scorable = len(run.examples)
        search = StagedSearch(run, evaluator, servable, clock, layout)
        search.search(stages)
        run.notes.general += search.notes() + _on_the_size(run, given, scorable, clock)
        run.no_model = no_model.scored(answers, run, evaluator.scorer)
        return finished(run, evaluator)


def _check_minutes(minutes: Any) -> None:
    is_a_number = isinstance(minutes, Real) and not isinstance(minutes, bool)
    if minutes is not None and not (is_a_number and 0 < minutes < math.inf):
        raise ValueError(f"minutes must be a number above 0, or None for a short search, got {minutes!r}")


def _check_size(examples: Sequence[Example], options: RunOptions) -> None:
    groups = {part: len({each.group for each in examples if each.split == part}) for part in (TUNING, HOLDOUT)}
    if groups[TUNING] >= FEWEST_TO_TUNE and (groups[HOLDOUT] >= FEWEST_GROUPS or not options.holdout):
        return
    remedy = "Add examples: 50 are usually enough to start."
    if isinstance(options.holdout, str):
        remedy = f"It held out the rows of the split {options.holdout!r}. Add examples, or pass holdout=0.3."
    raise ValueError(
        f"tune needs {FEWEST_TO_TUNE} distinct examples or groups to tune on and {FEWEST_GROUPS} to hold out, and "
        f"these give {groups[TUNING]:,} and {groups[HOLDOUT]:,}. {remedy}"
    )


def _within_budget(examples: list[Example], seed: int, clock: Clock) -> list[Example]:
    """Of a set that is too large for the budget, the groups of each split that a search would take first."""
    most = max(GROUPS_PER_SECOND * clock.seconds, FEWEST_READ)
    if len(examples) <= most:
        return examples
    groups = shuffled_groups(examples, seed)
    kept = set()
    for part in (TUNING, HOLDOUT):
        names = [name for name, own in groups.items() if own[0].split == part]
        kept.update(names[: max(int(most * len(names) / len(groups)), FEWEST_READ // 4)])
    return [example for example in examples if example.group in kept]


def _as_read_by(task: TaskType, example: Example) -> Example:
    if not example.columns["references"]:
        return example
    try:
        references = task.read(example.columns["references"])
    except ValueError as error:
        raise ValueError(
            f"example {example.id!r}: {error}, as task={task.name!r} needs. Correct or drop that row, or name another "
            "task= (--task)."
        ) from None
    return replace(example, columns=example.columns | {"references": references})


def _check_references(task: TaskType, metrics: Sequence[Metric], table: pd.DataFrame) -> None:
    if not task.references.tuning and any(metric.needs_references for metric in metrics):
        columns = ", ".join(str(name) for name in table if name not in ("id", "input", "references"))
        raise ValueError(
            "tune reads the task from the right answers, and these examples have none. Name their column, as in "
            f"gk.read_examples(..., reference=...) or --reference; the other columns are: {columns or 'none'}. Or pass "
            "a metric= that needs no reference, such as a judge."
        )


def _with_the_new_rows(backend: Backend, examples: Sequence[Example], metrics: Sequence[Metric]) -> Backend:
    """The back end, with the tuning examples added to its profile's own pool."""
    profile = backend.profile
    first_index = planning.first_index(planning.fitted_metrics(metrics, [], examples))
    pool = grown_pool(profile, tuning_pool(examples, profile.fields, first_index))
    return backend.with_profile(profile.replace(pool=pool))


def _plan(servable: Servable, stages: Sequence[Stage], templates: dict[str, str]) -> planning.SweepPlan:
    """A plan that lists only the baseline, and is prepared for every change that can be served."""
    backend = servable.backend
    changes = [change for stage in stages for change in stage.changes + stage.wider]
    grids = [as_grid(change) for change in changes if not servable.why_not(change)]
    plan = planning.plan_sweep(backend, grids, servable.baseline, target=servable.target)
    if any("template" in grid for grid in grids):
        plan.names["template"] = {
            "as is": backend.profile.template,
            "with an answer prefix": backend.profile.template + ANSWER_PREFIX,
        }
        plan.names["template"] |= templates
    return plan._replace(listed=space.plan([], plan.resolver))


def _on_the_task(task: TaskType, metric: Metric, lengths: Lengths) -> str:
    text = f"The task is {task.name!r}" if task.references.tuning else "There are no references"
    if task.labels:
        text += f", with {count(len(task.labels), 'label')}"
    text += f". It ranks by {metric.name}."
    if lengths.is_added:
        text += f" Nothing sets a length, so the baseline gets max_new_tokens={lengths.own}."
    return text


def _on_the_size(run: Run, given: Given, scorable: int, clock: Clock) -> list[str]:
    if len(run.examples) == scorable and len(given.examples) == len(given.table):
        return []
    text = f"It scored {len(run.examples):,} of {count(len(given.table), 'example')}."
    if len(given.examples) < len(given.table):
        text += f" The budget allowed for reading {len(given.examples):,}, for the task and as few-shot examples."
    return [f"{text} {'More minutes' if clock.has_budget else 'A budget in minutes='} would score more."]
