"""One input under every setting of a space, with no metric and no store."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ..backends.backend import Backend, Options, Task
from ..backends.candidates import Outcome
from ..backends.prompts import as_example
from ..common.markup import TextFrame
from ..common.messages import warn
from ..profiles.profile import Profile
from ..profiles.values import coerce
from ..serving.handler import Setting
from ..space import Labels, Space, grids
from .evaluator import Evaluator
from .planning import plan_sweep
from .store import Store
from .trials import has_range


def explore(backend: Backend, given: Any, space: Space | None, seed: int) -> tuple[pd.DataFrame, list[str]]:
    """A row per setting, and each one's label."""
    if space is not None and any(has_range(grid) for grid in grids(space)):
        raise ValueError("explore has no scores to search a gk.Range by; list its values")
    plan = plan_sweep(backend, space)
    seed = coerce("seed", seed)
    for warning in plan.warnings:
        warn(warning)
    settings = plan.listed.settings
    _check_has_input(given, backend, settings)
    example = as_example(given)
    tasks = [Task(example, setting, seed if setting["do_sample"] else None) for setting in settings]
    evaluator = Evaluator(backend.for_sweep(Options(named=plan.named)), Store(None))
    outcomes = list(evaluator.outcomes(tasks, "Exploring").values())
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


def _other_texts(outcome: Outcome) -> list[str]:
    return [each.text for number, each in enumerate(outcome.candidates) if number != outcome.selection.number]


def _check_has_input(given: Any, backend: Backend, settings: Sequence[Setting]) -> None:
    """Refuse a dict without the input, unless no prompt reads it."""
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
