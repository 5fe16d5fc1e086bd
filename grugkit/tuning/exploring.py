"""One input under every setting of a space, with no metric and no store."""

from typing import Any

import pandas as pd

from ..backends.prompts import as_example
from ..backends.protocol import Backend, Options, Task
from ..common.markup import TextFrame
from ..common.messages import warn
from ..serving.parameters import coerce
from ..space import MAX_SETTINGS, Labels, Range, Space, grids
from .planning import plan_sweep


def explore(backend: Backend, given: Any, space: Space | None, seed: int) -> tuple[pd.DataFrame, list[str]]:
    """A row per setting, and each one's label."""
    if space is not None and any(isinstance(axis, Range) for grid in grids(space) for axis in grid.values()):
        raise ValueError("explore has no scores to search a gk.Range by; list its values")
    plan, seed = plan_sweep(backend, space, None, None, 0, MAX_SETTINGS), coerce("seed", seed)
    for caution in plan.cautions:
        warn(caution)
    example = as_example(given)
    settings, backend = plan.listed.settings, backend.for_sweep(Options())
    tasks = [Task(example, setting, seed if setting["do_sample"] else None) for setting in settings]
    with backend.opened():
        made = dict(backend.run(tasks))
    if len(made) < len(tasks):
        raise MemoryError(
            "out of memory even one generation at a time; shorten the input, or use fewer beams or tokens"
        )
    labels = Labels(settings, plan.names)
    found = {
        "baseline": [task is tasks[0] for task in tasks],
        "output": [made[task].text for task in tasks],
        "finish_reason": [made[task].finish_reason for task in tasks],
        "new_tokens": [made[task].new_tokens for task in tasks],
    }
    return TextFrame(labels.table(settings).assign(**found)), [labels(setting) for setting in settings]
