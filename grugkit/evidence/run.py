"""Everything that a sweep found, as plain data. The store keeps it, and `Results` reads it."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from ..backends.description import HANDLER, Description, Identity
from ..backends.prompts import prompt_columns, template_fields
from ..common.fingerprints import fingerprint
from ..common.markup import TextFrame
from ..common.messages import count
from ..examples.few_shot import with_shots
from ..examples.sameness import Example, not_shown
from ..examples.splits import HOLDOUT, TUNING
from ..formats import upgraded
from ..metrics.choices import with_letters
from ..metrics.corpus import statistics_column
from ..profiles.parameters import PARAMETERS
from ..profiles.resolver import Resolver
from ..serving.handler import Setting
from ..space import PROMPT_AXES, RUN, ChangeLabels, Labels, Names, in_order, own_value, prompt_of, resolve
from . import bounds, ranking, stats
from .rows import BASELINE, COUNTS, SHARES, Row
from .scores import MetricSpec, combined, spread_statistics
from .tune_record import TuneRecord

SettingLike: TypeAlias = Mapping[str, Any] | pd.Series | int  # parameters, a row of the table, or a setting's number

STORED_AS = {  # the fields that a record holds as they are, and their keys there
    **{name: name for name in ("settings", "versions", "notes", "metric_notes", "judge_notes", "work", "names")},
    **{name: name for name in ("searched", "remarks", "model_fingerprint", "tries_under_other_metrics")},
    **{name: name for name in ("first_index", "metric_switched", "drew_pool", "input_columns", "ties_by")},
    "calibrations": "calibrations",
    "few_shot": "worked",
    "method_switched": "switched",
}


@dataclass(frozen=True)
class RunOptions:
    """Those of `sweep`."""

    holdout: float | str  # a share, or the name of the examples' own split
    group: str | None
    seed: int
    samples: int
    name: str | None
    as_served: bool = False
    require: Mapping[str, Any] | None = None
    verdict: str = "holdout"
    target: str = HANDLER


def calibration_key(setting: Setting) -> str:
    return fingerprint(prompt_of(setting), setting.get("choices"))


class ServerResult(NamedTuple):
    """A setting and the baseline, confirmed on a server."""

    on: str
    rows: list[Row]


@dataclass
class Run:
    """A setting's number is its index in `settings`. A unit is an example, or a group of them that counts as one."""

    description: Description
    resolver: Resolver
    metrics: list[MetricSpec]  # the first one ranks
    examples: list[Example]
    settings: list[Setting]
    options: RunOptions
    versions: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    metric_notes: list[str] = field(default_factory=list)  # those that hold only under these metrics
    judge_notes: list[str] = field(default_factory=list)  # written anew for each verdict, as their counts grow
    work: dict[str, Any] = field(default_factory=dict)
    tried_before: dict[int, int] = field(default_factory=dict)  # for each setting that has a verdict
    replays: dict[int, list[bool]] = field(default_factory=dict)  # for those judged in 16-bit batches: which agreed
    names: Names = field(default_factory=dict)  # of prompts and schemas
    few_shot: list[dict[str, Any]] = field(default_factory=list)  # `shots=n` stands for the first n of these
    calibrations: dict[str, Any] = field(default_factory=dict)  # what `calibrate=True` stands for, by `calibration_key`
    first_index: int | None = None  # if references are indices into options, which shots then show as letters
    drew_pool: bool = False  # whether the profile's pool is the tuning examples, and not the user's own
    input_columns: list[str] = field(default_factory=list)  # if the input is several of them, a line each
    ties_by: Sequence[str] = ("needs_examples", "cost")  # of settings with equal scores, the lowest in these wins
    tuned: TuneRecord | None = None
    method_switched: bool = False  # whether these examples have given a verdict by the other method
    metric_switched: bool = False  # whether they have judged one of its candidates by another metric
    server_results: dict[int, ServerResult] = field(default_factory=dict)  # by setting
    searched: list[str] = field(default_factory=list)  # the parameters that were given as ranges
    remarks: dict[str, str] = field(default_factory=dict)  # by setting: what else its verdict must say
    tries_under_other_metrics: int = 0  # by the runs whose generations this one scores again
    model_fingerprint: str | None = None  # the back end's, if it was recorded
    weights: dict[str, dict[str, Any]] = field(default_factory=dict)  # of merged runs: columns for each, by its name
    number: int | None = None  # in its store
    finished: str | None = None  # when it was stored, in UTC

    # Storing

    def to_record(self) -> dict[str, Any]:
        resolver = self.resolver
        return {
            **{key: getattr(self, name) for name, key in STORED_AS.items()},
            "description": self.description.to_record(),
            "options": asdict(self.options),
            "tuned": self.tuned and vars(self.tuned),
            "served": {number: result._asdict() for number, result in self.server_results.items()},
            "resolver": {"configured": resolver.configured, "seq2seq": resolver.seq2seq, "baseline": resolver.baseline},
            "scales": [metric.to_dict() for metric in self.metrics],
            "cases": [{"example": e.columns, "key": e.key, "unit": e.unit, "split": e.split} for e in self.examples],
            "rows": {name: [row.get(name) for row in self.rows] for name in self.frame},
            "tried_before": list(self.tried_before.items()),
            "replays": list(self.replays.items()),
        }

    @classmethod
    def from_record(cls, number: int, record: dict[str, Any]) -> "Run":
        record = upgraded(record)
        description = Description.from_record(record["description"])
        return cls(
            **{name: record[key] for name, key in STORED_AS.items() if key in record},
            description=description,
            options=RunOptions(**record["options"]),
            tuned=record.get("tuned") and TuneRecord(**record["tuned"]),
            resolver=Resolver(description.profile, **record["resolver"]),
            metrics=[MetricSpec(**metric) for metric in record["scales"]],
            examples=[Example(e["example"], e["key"], e["unit"], e["split"]) for e in record["cases"]],
            rows=record["rows"],
            tried_before=dict(record["tried_before"]),
            replays=dict(record.get("replays", ())),
            server_results={int(key): ServerResult(**result) for key, result in record.get("served", {}).items()},
            number=number,
            finished=record.get("finished"),
        )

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

    def drop_settings_without_rows(self) -> None:
        """Those that were included last, and whose first round was stopped."""
        del self.settings[max(row["setting"] for row in self.rows) + 1 :]
        self._clear_cache()

    def _clear_cache(self) -> None:
        for name in ("frame", "table", "labels", "critical_value"):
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
    def bounds(self) -> list[bounds.Bound]:
        return bounds.parse(self.options.require)

    @property
    def model_label(self) -> str:
        merged_runs = {setting[RUN] for setting in self.settings if RUN in setting}
        if merged_runs:
            return count(len(merged_runs), "run")
        return self.identity.label

    @property
    def variable_name(self) -> str:
        """What the user's variable is likely to be called, for advice."""
        return "comparison" if RUN in self.settings[BASELINE] else "results"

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
        if self.tuned:
            picked += self.tuned.proposed.get(setting.get("template", ""), 0)
        if not setting.get("nearest_shots", self.resolver.profile.nearest_shots):
            return picked
        pool_rows = setting.get("pool_rows", len(self.resolver.profile.pool))
        if self.drew_pool:
            return picked + pool_rows
        return picked + max(pool_rows - self.settings[BASELINE].get("pool_rows", pool_rows), 0)

    @property
    def prompt_columns(self) -> list[str]:
        return prompt_columns(self.resolver.profile) + template_fields(self.settings)

    def scorable(self, settings: Sequence[Setting]) -> list[Example]:
        """The examples that none of these settings shows in its prompt. Those that a sweep drew are gone already."""
        listed = [setting for setting in settings if not isinstance(setting.get("shots"), int)]
        shots = [shot for setting in listed for shot in self.shots_of(setting)]
        if not shots or not self.examples:
            return self.examples
        return not_shown(self.examples, shots, self.prompt_columns + template_fields(settings))

    @property
    def unit_name(self) -> str:
        inputs = len({example.key for example in self.examples})
        if self.options.group or len({example.unit for example in self.examples}) < inputs:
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
            setting = setting | {"calibrate": self.calibrations.get(calibration_key(setting), True)}
        return with_letters(with_shots(setting, self.few_shot), self.first_index, self.resolver.profile.shots)

    @property
    def origins(self) -> dict[str, str]:
        """Where each of the baseline's values came from."""
        origins = {}
        for name, value in self.settings[BASELINE].items():
            if name in PROMPT_AXES and value == own_value(name, self.resolver.profile):
                origins[name] = "profile"
            elif name != RUN:
                origins[name] = self.resolver.origins.get(name, "default")
        return origins

    @functools.cached_property
    def labels(self) -> Labels:
        if self.tuned:
            noun = "allowed label" if self.tuned.task in (None, "classification") else "allowed answer"
            return ChangeLabels(self.settings, self.names, noun)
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
    def frame(self) -> pd.DataFrame:
        frame = pd.DataFrame(self.rows)
        if frame["prompt_tokens"].hasnans:
            frame["prompt_tokens"] = frame["prompt_tokens"].astype("Int64")
        return frame.assign(seed=frame["seed"].astype("Int64"))

    def rows_of(self, split: str, number: int | None = None) -> pd.DataFrame:
        rows = self.frame[self.frame["split"] == split]
        if number is None:
            return rows
        return rows[rows["setting"] == number]

    def awaits_confirming(self, number: int) -> bool:
        """Whether the setting has not run on the held-out examples, as when another metric has made it the winner."""
        return bool(self.examples_in(HOLDOUT)) and self.for_verdict(number).rows_of(HOLDOUT, number).empty

    def outputs(self) -> pd.DataFrame:
        """Every generation with its setting's parameters. Those from a server name it in the column `on`."""
        from_servers = {}  # two confirmations on one server share the baseline's rows
        for result in self.server_results.values():
            for row in result.rows:
                from_servers[result.on, row["setting"], row["id"], row["seed"]] = {**row, "on": result.on}
        rows = self.frame
        if from_servers:
            rows = replace(self, rows=[*self.rows, *from_servers.values()]).frame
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
        """The one with this name, or the first."""
        for metric in self.metrics:
            if name in (None, metric.name):
                return metric
        names = ", ".join(metric.name for metric in self.metrics)
        raise ValueError(f"this sweep has no metric {name!r}, only {names}; results.rescore scores it by others")

    def example_means(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The means over each example's samples, indexed by setting and id."""
        rows = rows.assign(cut_off=rows["finish_reason"] == "length")
        columns = [metric.name for metric in self.metrics]
        columns += [name for name in (*COUNTS, *SHARES) if name in rows and name not in columns]
        statistics = [spread_statistics(rows, metric) for metric in self.metrics if metric.corpus]
        table = pd.concat([rows[columns], *statistics], axis=1).astype(float)
        return combined(table, [rows["setting"], rows["id"]], sort=False)

    def unit_means(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The means over each unit's examples, indexed by setting and unit."""
        by_example = self.example_means(rows)
        units = by_example.index.get_level_values("id").map({example.id: example.unit for example in self.examples})
        return combined(by_example, [by_example.index.get_level_values("setting"), units.rename("unit")])

    def score_matrix(self, metric: MetricSpec, rows: pd.DataFrame) -> pd.DataFrame:
        """[units, settings], signed so that higher is better."""
        return metric.sign * self.unit_means(rows)[metric.name].unstack("setting")

    @functools.cached_property
    def critical_value(self) -> float:
        """For simultaneous intervals: how many standard errors the luckiest setting may be from the baseline."""
        scores = self.unit_means(self.rows_of(TUNING))[self.metrics[0].name].unstack("setting")
        return stats.luckiest(scores.sub(scores[BASELINE], axis=0).fillna(0))  # a setting has no score for its shots

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        return ranking.table_of(self, TUNING)

    @property
    def best(self) -> int:
        return int(self.table["setting"].iloc[0])
