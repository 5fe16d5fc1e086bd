"""Everything that a sweep found. The store keeps it through `records`, and `Results` reads it."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeAlias

import numpy as np
import pandas as pd

from ..backends.description import Description, Identity
from ..backends.prompts import prompt_columns, template_fields
from ..common.fingerprints import fingerprint
from ..common.markup import TextFrame
from ..examples.few_shot import with_shots
from ..examples.sameness import Example, not_shown
from ..examples.splits import HOLDOUT, TUNING
from ..metrics.choices import with_letters
from ..metrics.corpus import statistics_column
from ..profiles.parameters import PARAMETERS
from ..profiles.resolver import Resolver
from ..serving.handler import Setting
from ..space import PROMPT_AXES, Labels, Names, in_order, own_value, prompt_of, resolve
from .generations import Generations
from .requirements import Requirement, parse, violations
from .rows import BASELINE, Row
from .run_parts import Notes, PromptData, RunOptions, ServerResult, Tries
from .scores import MetricSpec
from .table import RankedSetting, ranked

SettingLike: TypeAlias = Mapping[str, Any] | pd.Series | int  # parameters, a row of the table, or a setting's number


def calibration_key(setting: Setting) -> str:
    return fingerprint(prompt_of(setting), setting.get("choices"))


@dataclass
class Run:
    """A sweep's settings, examples and rows; change those only by its methods. A setting's number is its index."""

    variable_name: ClassVar[str] = "results"  # what the user's variable is likely to be called, for advice

    description: Description
    resolver: Resolver
    metrics: list[MetricSpec]  # the first one ranks
    examples: list[Example]
    settings: list[Setting]
    options: RunOptions
    versions: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)
    tries: Tries = field(default_factory=Tries)
    prompts: PromptData = field(default_factory=PromptData)
    work: dict[str, Any] = field(default_factory=dict)
    replays: dict[int, list[bool]] = field(default_factory=dict)  # for those judged in 16-bit batches: which agreed
    names: Names = field(default_factory=dict)  # of prompts and schemas
    ties_by: Sequence[str] = ("needs_examples", "cost")  # of settings with equal scores, the lowest in these wins
    server_results: dict[int, ServerResult] = field(default_factory=dict)  # by setting
    searched: list[str] = field(default_factory=list)  # the parameters that were given as ranges
    model_fingerprint: str | None = None  # the back end's, if it was recorded
    number: int | None = None  # in its store
    finished: str | None = None  # when it was stored, in UTC

    # Growing

    def add(self, rows: list[Row]) -> None:
        self.rows += rows
        self._clear_cache()

    def include(self, setting: Setting) -> int:
        """The setting's number, which is a new one if the run does not hold it yet."""
        number = self.number_of(setting)
        if number is not None:
            return number
        self.settings.append(dict(setting))
        self._clear_cache()
        return len(self.settings) - 1

    def set_examples(self, examples: list[Example]) -> None:
        self.examples = examples
        self._clear_cache()

    def drop_settings_without_rows(self) -> None:
        """Remove the last settings, if time ran out before their first round."""
        del self.settings[max(row["setting"] for row in self.rows) + 1 :]
        self._clear_cache()

    def _clear_cache(self) -> None:
        for name in ("generations", "table", "labels"):
            vars(self).pop(name, None)

    # How it was run

    @property
    def identity(self) -> Identity:
        return self.description.model

    @property
    def simultaneous(self) -> bool:
        return self.options.verdict == "simultaneous"

    @property
    def verdict_split(self) -> str:
        return HOLDOUT if self.options.holdout else TUNING

    @property
    def requirements(self) -> list[Requirement]:
        return parse(self.options.require)

    def violations(self, summary: Mapping[str, Any]) -> str:
        """The requirements that a row of the table breaks, in words."""
        return violations(self.requirements, summary)

    @property
    def model_label(self) -> str:
        return self.identity.label

    @property
    def has_tools(self) -> bool:
        return any(example.columns.get("tools") for example in self.examples)

    # Its examples

    def examples_in(self, split: str) -> list[Example]:
        return [example for example in self.examples if example.split == split]

    def shots_of(self, setting: Setting) -> list[Mapping[str, Any]]:
        return list(self.with_shots(setting).get("shots", self.resolver.profile.shots))

    def rows_picked(self, setting: Setting) -> int:
        """How many of the user's examples this setting needs, that grugkit picked and the user did not write."""
        shots = setting.get("shots")
        picked = shots if isinstance(shots, int) else 0
        picked += self.examples_quoted_by(setting.get("template"))
        if not setting.get("nearest_shots", self.resolver.profile.nearest_shots):
            return picked
        pool_rows = setting.get("pool_rows", len(self.resolver.profile.pool))
        if self.prompts.drew_pool:
            return picked + pool_rows
        return picked + max(pool_rows - self.settings[BASELINE].get("pool_rows", pool_rows), 0)

    def examples_quoted_by(self, template: Any) -> int:
        """How many of the user's examples a template may quote. Only one that the model wrote in `tune` does."""
        return 0

    @property
    def prompt_columns(self) -> list[str]:
        return prompt_columns(self.resolver.profile) + template_fields(self.settings)

    def scorable(self, settings: Sequence[Setting]) -> list[Example]:
        """The examples that none of these settings has as a shot. Those that a sweep drew are gone already."""
        listed = [setting for setting in settings if not isinstance(setting.get("shots"), int)]
        shots = [shot for setting in listed for shot in self.shots_of(setting)]
        if not shots or not self.examples:
            return self.examples
        return not_shown(self.examples, shots, self.prompt_columns + template_fields(settings))

    @property
    def group_noun(self) -> str:
        inputs = len({example.key for example in self.examples})
        if self.options.group or len({example.group for example in self.examples}) < inputs:
            return "group"
        if inputs < len(self.examples):  # some are copies
            return "input"
        return "example"

    @property
    def data_fingerprint(self) -> str:
        parts = [fingerprint(example.key, example.columns["references"]) for example in self.examples]
        return fingerprint(sorted(parts))[:16]

    # Its settings

    def number_of(self, setting: Setting) -> int | None:
        wanted = in_order(setting)
        return next((number for number, own in enumerate(self.settings) if in_order(own) == wanted), None)

    def setting(self, given: SettingLike) -> Setting:
        """The complete setting that the user means. It need not be one of this run's."""
        if isinstance(given, pd.Series) and "setting" in given:
            given = int(given["setting"])
        if isinstance(given, int | np.integer):
            if not 0 <= int(given) < len(self.settings):
                raise ValueError(f"there is no setting number {given}; they run from 0 to {len(self.settings) - 1}")
            return dict(self.settings[int(given)])
        if isinstance(given, pd.Series):
            given = given[given.index.isin([*PARAMETERS, *PROMPT_AXES])].dropna().to_dict()
        for axis, named in self.names.items():
            if isinstance(given, Mapping) and isinstance(given.get(axis), str):
                given = {**given, axis: named.get(given[axis], given[axis])}
        return resolve(given, self.resolver)

    def with_shots(self, setting: Setting) -> Setting:
        """The setting as a back end takes it: with its shots, and with the fitted map of `calibrate`."""
        if setting.get("calibrate") is True:
            setting = setting | {"calibrate": self.prompts.calibrations.get(calibration_key(setting), True)}
        return with_letters(
            with_shots(setting, self.prompts.few_shot), self.prompts.first_index, self.resolver.profile.shots
        )

    @property
    def origins(self) -> dict[str, str]:
        """Where each of the baseline's values came from."""
        origins = {}
        for name, value in self.settings[BASELINE].items():
            if name in PROMPT_AXES and value == own_value(name, self.resolver.profile):
                origins[name] = "profile"
            else:
                origins[name] = self.resolver.origins.get(name, "default")
        return origins

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels(self.settings, self.names)

    @property
    def varied(self) -> list[str]:
        """The parameters in which the settings differ."""
        return self.labels.varied

    def label(self, number: int) -> str:
        return self.labels(self.settings[number])

    def parameters(self, numbers: Iterable[int]) -> pd.DataFrame:
        return self.labels.table(self.settings).loc[list(numbers)].reset_index(drop=True)

    # Its generations

    @functools.cached_property
    def generations(self) -> Generations:
        return Generations(self.rows, self.examples, self.metrics)

    def awaits_confirming(self, number: int) -> bool:
        """Whether the setting has not run on the held-out examples, as when another metric has made it the winner."""
        return bool(self.examples_in(HOLDOUT)) and self.for_verdict(number).generations.of(HOLDOUT, number).empty

    def outputs(self) -> pd.DataFrame:
        """Every generation with its setting's parameters. Those from a server name it in the column `on`."""
        from_servers = {}  # two confirmations on one server share the baseline's rows
        for result in self.server_results.values():
            for row in result.rows:
                from_servers[result.on, row["setting"], row["id"], row["seed"]] = {**row, "on": result.on}
        rows = Generations([*self.rows, *from_servers.values()], self.examples, self.metrics).frame
        rows = rows.drop(columns=[statistics_column(metric.name) for metric in self.metrics if metric.corpus])
        return TextFrame(pd.concat([rows.iloc[:, :3], self.parameters(rows["setting"]), rows.iloc[:, 3:]], axis=1))

    def for_verdict(self, number: int) -> "Run":
        """The run whose rows judge this setting: this one, unless the setting was confirmed on a server."""
        if number not in self.server_results:
            return self
        kept = [row for row in self.rows if row["split"] != self.verdict_split]
        return replace(self, rows=kept + self.server_results[number].rows)

    # Its scores

    def metric(self, name: str | None) -> MetricSpec:
        """The metric with this name, or the first."""
        for metric in self.metrics:
            if name in (None, metric.name):
                return metric
        names = ", ".join(metric.name for metric in self.metrics)
        raise ValueError(f"this sweep has no metric {name!r}, only {names}; results.rescore scores it by others")

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        return self.table_of(TUNING)

    def table_of(self, split: str) -> pd.DataFrame:
        """A row for each setting that ran on this split, best first."""
        settings = [RankedSetting(s, bool(self.rows_picked(s)), self._own_columns(s)) for s in self.settings]
        table = ranked(self.generations, split, settings, self.requirements, self.ties_by)
        return TextFrame(pd.concat([table[["setting"]], self.parameters(table["setting"]), table.iloc[:, 1:]], axis=1))

    def _own_columns(self, setting: Setting) -> Mapping[str, Any]:
        return {}

    @property
    def best(self) -> int:
        return int(self.table["setting"].iloc[0])
