"""The records that a run is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..backends.description import HANDLER
from .rows import Row


@dataclass(frozen=True)
class RunOptions:
    """The options of `sweep` that a run keeps."""

    holdout: float | str  # a share, or the name of the examples' own split
    group: str | None
    seed: int
    samples: int
    name: str | None
    as_served: bool = False
    require: Mapping[str, Any] | None = None
    verdict: str = "holdout"
    target: str = HANDLER


@dataclass
class Notes:
    """What the user was told."""

    general: list[str] = field(default_factory=list)
    on_metrics: list[str] = field(default_factory=list)  # those that hold only under the run's metrics
    on_judges: list[str] = field(default_factory=list)  # written anew for each verdict, as their counts grow
    on_settings: dict[str, str] = field(default_factory=dict)  # by a setting's number: what else its verdict must say


@dataclass
class Tries:
    """How often the same examples have given a verdict before. Each try raises the odds of a lucky one."""

    earlier: dict[int, int] = field(default_factory=dict)  # for each setting that has a verdict
    method_switched: bool = False  # whether they have given one by the other method
    metric_switched: bool = False  # whether they have judged one of these settings by another metric
    under_other_metrics: int = 0  # by the runs whose generations this one scores again


@dataclass
class PromptData:
    """What the run took from the examples for its prompts."""

    few_shot: list[dict[str, Any]] = field(default_factory=list)  # `shots=n` stands for the first n of these
    calibrations: dict[str, Any] = field(default_factory=dict)  # what `calibrate=True` stands for, by `calibration_key`
    first_index: int | None = None  # if references are indices into options, which shots then show as letters
    drew_pool: bool = False  # whether the profile's pool is the tuning examples, and not the user's own
    input_columns: list[str] = field(default_factory=list)  # if the input is several of them, a line each
    samples: dict[str, str] = field(default_factory=dict)  # by a setting's number: its finished prompt for one example


class ServerResult(NamedTuple):
    """A setting and the baseline, confirmed on a server."""

    on: str
    rows: list[Row]
