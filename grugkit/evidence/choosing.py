"""The ways in which a user picks one of a run's settings."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from ..serving.parameters import PARAMETERS, Setting
from ..space import PROMPT_AXES, resolve
from .run import Run

Choice: TypeAlias = Mapping[str, Any] | pd.Series | int


def setting(run: Run, choice: Choice) -> Setting:
    known = run.settings
    if isinstance(choice, pd.Series) and "setting" in choice:
        choice = int(choice["setting"])
    if isinstance(choice, int | np.integer):
        if not 0 <= int(choice) < len(known):
            raise ValueError(f"there is no setting number {choice}; they run from 0 to {len(known) - 1}")
        return dict(known[int(choice)])
    if isinstance(choice, pd.Series):
        choice = choice[choice.index.isin([*PARAMETERS, *PROMPT_AXES])].dropna().to_dict()
    for axis, named in run.names.items():
        if isinstance(choice, Mapping) and isinstance(choice.get(axis), str):
            choice = {**choice, axis: named.get(choice[axis], choice[axis])}
    return resolve(choice, run.resolver)


def cheapest(run: Run, margin: float) -> Setting:
    if not margin >= 0:
        raise ValueError(f"margin is how much of the score you would give up, so 0 or more, got {margin!r}")
    table, scale = run.table, run.scales[0]
    scores = scale.sign * table[scale.name]
    near = table[(scores >= scores.iloc[0] - margin - 1e-12) & (table["examples"] == table["examples"].max())]
    near = near[near["meets"] == near["meets"].iloc[0]] if run.bounds else near
    return dict(run.settings[near.loc[near["cost"].idxmin(), "setting"]])
