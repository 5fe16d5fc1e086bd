"""One input under every setting of a space, with no metric and no store."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ..backends.candidates import Outcome, candidate_tasks, outcome_of
from ..backends.prompts import as_example
from ..backends.protocol import ModelBackend, Options, Task
from ..common.markup import TextFrame
from ..common.messages import warn
from ..serving.parameters import Setting, coerce
from ..serving.profile import Profile
from ..space import Labels, Space, grids
from .planning import plan_sweep
from .search import has_range


def explore(backend: ModelBackend, given: Any, space: Space | None, seed: int) -> tuple[pd.DataFrame, list[str]]:
    """A row per setting, and each one's label."""
    if space is not None and any(has_range(grid) for grid in grids(space)):
        raise ValueError("explore has no scores to search a gk.Range by; list its values")
    plan = plan_sweep(backend, space)
    seed = coerce("seed", seed)
    for caution in plan.cautions:
        warn(caution)
    settings = plan.listed.settings
    _check_has_input(given, backend, settings)
    example = as_example(given)
    tasks = [Task(example, setting, seed if setting["do_sample"] else None) for setting in settings]
    outcomes = _outcomes(backend.for_sweep(Options()), tasks)
    served = [outcome.served for outcome in outcomes]
    labels = Labels(settings, plan.names)
    table = labels.table(settings).assign(
        baseline=[task is tasks[0] for task in tasks],
        output=[each.text for each in served],
        finish_reason=[each.finish_reason for each in served],
        new_tokens=[each.new_tokens for each in served],
    )
    if served[0].think_cut_off is not None:
        table["think"] = [each.think for each in served]
    if "select" in table:
        table["share"] = [each.selection.share if len(each.candidates) > 1 else None for each in outcomes]
        table["other_candidates"] = [_other_texts(outcome) for outcome in outcomes]
    return TextFrame(table), [labels(setting) for setting in settings]


def _outcomes(backend: ModelBackend, tasks: Sequence[Task]) -> list[Outcome]:
    """Tasks with one key, such as the first candidates of several settings, share one generation."""
    with backend.opened():
        keys = [{each: backend.key(each) for each in candidate_tasks(task)} for task in tasks]
        distinct = {key: task for candidates in keys for task, key in candidates.items()}
        by_task = dict(backend.run(list(distinct.values())))
    if len(by_task) < len(distinct):
        raise MemoryError(
            "out of memory even one generation at a time; shorten the input, or use fewer beams or tokens"
        )
    outcomes = []
    for task, candidates in zip(tasks, keys, strict=True):
        outcomes.append(outcome_of(task, [by_task[distinct[key]] for key in candidates.values()]))
    return outcomes


def _other_texts(outcome: Outcome) -> list[str]:
    return [each.text for number, each in enumerate(outcome.candidates) if number != outcome.selection.number]


def _check_has_input(given: Any, backend: ModelBackend, settings: Sequence[Setting]) -> None:
    """A dict must hold the input, unless no prompt reads it."""
    if not isinstance(given, Mapping) or given.keys() & {"input", "text", "messages"}:
        return
    if backend.builds_prompts:
        templates = {setting.get("template", backend.profile.template) for setting in settings}
        needs_input = any("input" in Profile(template=template).fields for template in templates)
    else:
        needs_input = not given.keys() & set(backend.prompt_columns)
    if needs_input:
        fields = ", ".join(map(repr, given)) or "nothing"
        raise ValueError(f"the prompt needs the field 'input', and this dict has {fields}; pass the text itself")
