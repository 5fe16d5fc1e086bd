"""Everything that a sweep found, as plain data: what the store keeps and `Results` reads."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from ..backends.deployment import deployment_of
from ..backends.protocol import Deployment, Identity
from ..common.fingerprints import fingerprint
from ..common.markup import TextFrame
from ..common.messages import count
from ..examples.splits import HOLDOUT, TUNING, Example
from ..examples.worked import filled
from ..serving.parameters import Setting
from ..serving.profile import Profile, Resolver
from ..space import RUN, Labels, Names, own_value, prompt_of
from . import bounds, stats
from .verdict import Scale

BASELINE = 0  # its number among the settings
SHARES = ("cut_off", "think_cut_off")
AS_THEY_ARE = (
    "description",
    "settings",
    "options",
    "versions",
    "notes",
    "work",
    "names",
    "worked",
    "switched",
    "served",
)


@dataclass
class Run:
    description: dict[str, Any]  # from the back end: "model", "profile", "token_ids", and what else it needs to export
    resolver: Resolver
    scales: list[Scale]
    examples: list[Example]
    settings: list[Setting]
    options: dict[str, Any]  # holdout, group, seed, samples, name, as_served, and any verdict and require
    versions: dict[str, str]
    rows: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    work: dict[str, Any] = field(default_factory=dict)
    tried_before: dict[int, int] = field(default_factory=dict)  # for each setting that the held-out side has judged
    replays: dict[int, list[bool]] = field(default_factory=dict)  # if held out in 16-bit batches: which agreed
    names: Names = field(default_factory=dict)  # of the prompt axes' values
    worked: list[dict[str, Any]] = field(default_factory=list)  # the examples for which a number of shots stands
    switched: bool = False  # whether these examples have given a verdict by the other method
    served: dict[str, Any] = field(default_factory=dict)  # by setting: where it was confirmed ("on"), and the "rows"
    number: int | None = None  # in its store

    def to_record(self) -> dict[str, Any]:
        resolver = self.resolver
        return {
            **{name: getattr(self, name) for name in AS_THEY_ARE},
            "resolver": {"configured": resolver.configured, "seq2seq": resolver.seq2seq, "baseline": resolver.baseline},
            "scales": [scale._asdict() for scale in self.scales],
            "cases": [{"example": e.columns, "key": e.key, "unit": e.unit, "split": e.split} for e in self.examples],
            "rows": {name: [row[name] for row in self.rows] for name in self.rows[0]},
            "tried_before": list(self.tried_before.items()),
            "replays": list(self.replays.items()),
        }

    @classmethod
    def from_record(cls, number: int, record: dict[str, Any]) -> "Run":
        return cls(
            **{name: record[name] for name in AS_THEY_ARE if name in record},
            resolver=Resolver(Profile.from_dict(record["description"]["profile"]), **record["resolver"]),
            scales=[Scale(**scale) for scale in record["scales"]],
            examples=[Example(e["example"], e["key"], e["unit"], e["split"]) for e in record["cases"]],
            rows=[
                dict(zip(record["rows"], values, strict=True)) for values in zip(*record["rows"].values(), strict=True)
            ],
            tried_before=dict(record["tried_before"]),
            replays=dict(record.get("replays", ())),
            number=number,
        )

    def add(self, rows: list[dict[str, Any]]) -> None:
        self.rows += rows
        for derived in ("frame", "table", "labels", "critical"):
            vars(self).pop(derived, None)

    def number_of(self, setting: Setting) -> int | None:
        return self.settings.index(setting) if setting in self.settings else None

    def include(self, setting: Setting) -> int:
        """The setting's number, which is a new one if the run does not hold it yet."""
        if setting not in self.settings:
            self.settings.append(dict(setting))
        return self.settings.index(setting)

    def deployment(self, target: str | None = None) -> Deployment:
        return deployment_of(
            self.description, self.resolver.defaults, self.versions, target or self.options.get("target")
        )

    def judging(self, number: int) -> "Run":
        """The run whose rows judge this setting: this one, unless it was confirmed on a server."""
        if (served := self.served.get(str(number))) is None:
            return self
        return replace(self, rows=[*(row for row in self.rows if row["split"] != self.judging_side), *served["rows"]])

    def filled(self, setting: Setting) -> Setting:
        return filled(setting, self.worked)

    @property
    def origins(self) -> dict[str, str]:
        """Where each of the baseline's values came from."""
        baseline, known = self.settings[BASELINE], self.resolver.origins
        own = [axis for axis, value in prompt_of(baseline).items() if value == own_value(axis, self.resolver.profile)]
        return {name: "profile" if name in own else known[name] for name in baseline if name != RUN}

    @property
    def handle(self) -> str:
        """What the user's variable is likely to be called, for advice."""
        return "comparison" if RUN in self.settings[BASELINE] else "results"

    @property
    def stand_in(self) -> bool:
        return self.description.get("stand_in", False)

    @property
    def simultaneous(self) -> bool:
        return self.options.get("verdict") == "simultaneous"

    @property
    def judging_side(self) -> str:
        return HOLDOUT if self.options["holdout"] else TUNING

    @property
    def bounds(self) -> list[bounds.Bound]:
        return bounds.parse(self.options.get("require"))

    def side(self, split: str) -> list[Example]:
        return [example for example in self.examples if example.split == split]

    @property
    def model_label(self) -> str:
        runs = dict.fromkeys(setting[RUN] for setting in self.settings if RUN in setting)
        return count(len(runs), "run") if runs else Identity(**self.description["model"]).label

    @property
    def unit_name(self) -> str:
        copies = len({example.unit for example in self.examples}) < len(self.examples)
        return "group" if self.options["group"] else "input" if copies else "example"

    @property
    def data_fingerprint(self) -> str:
        return fingerprint(
            sorted(fingerprint(example.key, example.columns["references"]) for example in self.examples)
        )[:16]

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels(self.settings, self.names)

    @property
    def shown(self) -> list[str]:
        return self.labels.shown

    def label(self, number: int) -> str:
        return self.labels(self.settings[number])

    @functools.cached_property
    def frame(self) -> pd.DataFrame:
        frame = pd.DataFrame(self.rows)
        return frame.assign(seed=frame["seed"].astype("Int64"))

    def parameters(self, numbers: Iterable[int]) -> pd.DataFrame:
        return self.labels.table(self.settings).loc[list(numbers)].reset_index(drop=True)

    def outputs(self) -> pd.DataFrame:
        elsewhere = {
            (e["on"], r["setting"], r["id"], r["seed"]): {**r, "on": e["on"]}
            for e in self.served.values()
            for r in e["rows"]
        }
        rows = replace(self, rows=[*self.rows, *elsewhere.values()]).frame if elsewhere else self.frame
        return TextFrame(pd.concat([rows.iloc[:, :3], self.parameters(rows["setting"]), rows.iloc[:, 3:]], axis=1))

    def by_unit(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Means indexed by setting and unit: over an example's samples first, then over a group's examples."""
        rows = rows.assign(cut_off=rows["finish_reason"] == "length")
        columns = [*(scale.name for scale in self.scales), "new_tokens", *(name for name in SHARES if name in rows)]
        examples = rows[columns].astype(float).groupby([rows["setting"], rows["id"]], sort=False).mean()
        units = examples.index.get_level_values("id").map({example.id: example.unit for example in self.examples})
        return examples.groupby([examples.index.get_level_values("setting"), units.rename("unit")]).mean()

    def generations(self, split: str, number: int | None = None) -> pd.DataFrame:
        rows = self.frame[self.frame["split"] == split]
        return rows if number is None else rows[rows["setting"] == number]

    def units(self, split: str, number: int) -> pd.DataFrame:
        return self.by_unit(self.generations(split, number)).droplevel("setting")

    @functools.cached_property
    def critical(self) -> float:
        """For simultaneous intervals: how many standard errors the luckiest setting may be from the baseline."""
        scores = self.by_unit(self.generations(TUNING))[self.scales[0].name].unstack("setting")
        return stats.luckiest(scores.sub(scores[BASELINE], axis=0))

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        return self.summary(TUNING)

    def line(self, number: int, split: str = TUNING) -> dict[str, Any]:
        table = self.table if split == TUNING else self.summary(split)
        return table[table["setting"] == number].iloc[0].to_dict()

    def summary(self, split: str) -> pd.DataFrame:
        """A line per setting that ran on this side, best first."""
        rows, required = self.generations(split), self.bounds
        seen, means = rows.groupby("setting")["id"].nunique().to_dict(), self.by_unit(rows)
        columns, lines = {name: means[name].to_numpy() for name in means}, []
        for number, places in means.groupby("setting").indices.items():
            units = {name: values[places] for name, values in columns.items()}
            line: dict[str, Any] = {"setting": number}
            for scale in self.scales:
                low, high = stats.mean_interval(units[scale.name], bounded=scale.kind == "built-in")
                line |= {scale.name: units[scale.name].mean(), f"{scale.name}_low": low, f"{scale.name}_high": high}
            line |= {name: units[name].mean() for name in ("new_tokens", *SHARES) if name in units}
            cost = line["new_tokens"] * self.settings[number]["num_beams"]
            lines.append(line | {"cost": cost, "examples": seen[number], "baseline": number == BASELINE})
            if required:
                lines[-1]["meets"] = not bounds.breaches(required, self.settings[number] | lines[-1])
        first = self.scales[0]
        # Settings that a race dropped saw other examples, so they rank below all that finished.
        lines.sort(
            key=lambda line: (
                -line["examples"],
                not line.get("meets"),
                -round(first.sign * line[first.name], 12),
                line["cost"],
                line["setting"],
            )
        )
        table = pd.DataFrame(lines)
        return TextFrame(pd.concat([table[["setting"]], self.parameters(table["setting"]), table.iloc[:, 1:]], axis=1))

    @property
    def best(self) -> int:
        return int(self.table["setting"].iloc[0])

    def stalemate(self) -> str | None:
        """Why the tuning side cannot tell the settings apart, or None."""
        rows, first = self.generations(TUNING), self.scales[0]
        if len(self.table) == 1:
            return None
        if (rows.groupby("id")["output"].nunique() == 1).all():
            zero = f", and scored 0 on {first.name}" * bool((rows[first.name] == 0).all())
            return f"every setting gave the same outputs{zero}, so there is no winner. Widen the space."
        if (rows[first.name] == 0).all():
            return (
                f"every setting scored 0 on {first.name}, so there is no winner. Read the outputs, and check the "
                "template, the references and the metric."
            )
        return None
