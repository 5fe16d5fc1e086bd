"""What is read from a run's ranking: a setting's summary, the cheapest good setting, and why none wins."""

from typing import Any

import pandas as pd

from ..examples.splits import TUNING
from . import requirements
from .rows import slowest_cost
from .run import Run
from .tuned_run import TunedRun
from .verdict import ROUNDING


def summary_of(run: Run, number: int, split: str = TUNING) -> dict[str, Any]:
    table = run.table if split == TUNING else run.table_of(split)
    summary = table[table["setting"] == number].iloc[0].to_dict()
    return summary | requirements.parameter_values(run.requirements, run.settings[number])


def shortfall(run: Run) -> pd.Series:
    """How far each setting of the table is from meeting the requirements, by its number."""
    table = run.table.set_index("setting")
    required = run.requirements
    values = {number: requirements.parameter_values(required, run.settings[number]) for number in table.index}
    return requirements.shortfall(required, table.assign(**pd.DataFrame(values).T))


def cheapest(run: Run, margin: float) -> int:
    """The setting of lowest cost among those that score within `margin` of the best, and cannot be slower than it."""
    if not margin >= 0:
        raise ValueError(f"margin is how much of the score you would give up, so 0 or more, got {margin!r}")
    metric = run.metrics[0]
    scores = metric.sign * run.table[metric.name]
    is_close = scores >= scores.iloc[0] - margin - ROUNDING
    finished = run.table["examples"] == run.table["examples"].max()
    close = run.table[is_close & finished]
    if run.requirements:
        close = close[close["meets"] == close["meets"].iloc[0]]
    slowest = slowest_cost(close["cost"], close["decoded_tokens"])
    close = close[slowest <= slowest.iloc[0]]
    return close.loc[close["cost"].idxmin(), "setting"]


def why_all_tie(run: Run) -> str | None:
    """Why the tuning examples cannot tell the settings apart, or None if they can."""
    if len(run.table) == 1:
        return None
    rows = run.generations.of(TUNING)
    metric = run.metrics[0].name
    all_zero = (rows[metric] == 0).all()
    if all_zero and isinstance(run, TunedRun) and run.unfinished:
        return f"the settings that there was time for all scored 0 on {metric}, so there is no winner."
    if (rows.groupby("id")["output"].nunique() == 1).all():
        reason = "every setting gave the same outputs"
        if all_zero:
            reason += f", and scored 0 on {metric}"
        return f"{reason}, so there is no winner. Widen the space."
    if all_zero:
        return (
            f"every setting scored 0 on {metric}, so there is no winner. Read the outputs, and check the "
            "template, the references and the metric."
        )
    return None
