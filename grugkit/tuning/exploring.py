"""One input under every setting of a space, with no metric and no store."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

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
    backend = backend.for_sweep(Options())
    with backend.opened():
        generations = dict(backend.run(tasks))
    if len(generations) < len(tasks):
        raise MemoryError(
            "out of memory even one generation at a time; shorten the input, or use fewer beams or tokens"
        )
    labels = Labels(settings, plan.names)
    table = labels.table(settings).assign(
        baseline=[task is tasks[0] for task in tasks],
        output=[generations[task].text for task in tasks],
        finish_reason=[generations[task].finish_reason for task in tasks],
        new_tokens=[generations[task].new_tokens for task in tasks],
    )
    return TextFrame(table), [labels(setting) for setting in settings]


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
