"""One input under every setting of a space, with no metric and no store."""

from typing import Any

import pandas as pd

from ..backends.prompts import as_example
from ..backends.protocol import Backend, Options, Task
from ..common.markup import TextFrame
from ..common.messages import warn
from ..serving.parameters import coerce
from ..space import Labels, Space, grids
from .planning import plan_sweep
from .search import has_range


def explore(backend: Backend, given: Any, space: Space | None, seed: int) -> tuple[pd.DataFrame, list[str]]:
    """A row per setting, and each one's label."""
    if space is not None and any(has_range(grid) for grid in grids(space)):
        raise ValueError("explore has no scores to search a gk.Range by; list its values")
    plan = plan_sweep(backend, space)
    seed = coerce("seed", seed)
    for caution in plan.cautions:
        warn(caution)
    example = as_example(given)
    settings = plan.listed.settings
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
