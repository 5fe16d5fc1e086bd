"""The requirements of `require=`, which a winner must meet, such as {"cut_off": "<= 0.05"}."""

import math
import operator
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from ..common.messages import suggestion
from ..profiles.parameters import NUMBERS, OFF, is_active
from ..serving.handler import Setting

TESTS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt, "==": operator.eq}
SPELLINGS = {"≤": "<=", "≥": ">=", "=": "=="}
FORM = re.compile(r"\s*([<>=]=?|[≤≥])\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(%?)\s*")


class Requirement(NamedTuple):
    column: str
    test: str
    limit: float

    def __str__(self) -> str:
        return f"{self.column} {self.test} {self.limit:g}"

    def holds(self, value: Any) -> bool:
        """Whether a value meets it. An inactive parameter has no value, and meets any requirement."""
        return bool(pd.isna(value) or TESTS[self.test](round(value, 12), self.limit))


def parse(require: Mapping[str, Any] | None) -> list[Requirement]:
    if not isinstance(require, Mapping | None):
        raise TypeError(f"require must be a dict such as {{'cut_off': '<= 0.05'}}, got {require!r:.80}")
    requirements = []
    for column, texts in (require or {}).items():
        if not isinstance(texts, list | tuple):
            texts = [texts]
        for text in texts:
            match = isinstance(text, str) and FORM.fullmatch(text)
            if not match:
                raise ValueError(
                    f"the requirement on {column} must be text such as '<= 0.05' or '> 10', got {text!r:.80}"
                )
            test, number, percent = match.groups()
            limit = float(number)
            if percent:
                limit /= 100
            requirements.append(Requirement(column, SPELLINGS.get(test, test), limit))
    return requirements


def check(requirements: Sequence[Requirement], columns: Collection[str]) -> None:
    for column, _, _ in requirements:
        if column not in columns:
            hint = suggestion(column, columns) or f"; there are: {', '.join(columns)}"
            raise ValueError(f"require names {column!r}, which is no numeric column of this sweep's table{hint}")


def parameter_values(requirements: Sequence[Requirement], setting: Setting) -> dict[str, Any]:
    """The number that each required parameter has in this setting, or None where it is inactive."""
    values: dict[str, Any] = {}
    for column, _, _ in requirements:
        if column == "shots":
            shots = setting.get("shots", 0)
            values[column] = shots if isinstance(shots, int) else len(shots)
        elif column == "nearest_shots":
            values[column] = setting.get(column, 0)
        elif column == "thinking_budget" and setting.get(column) is None:
            values[column] = math.inf
        elif column in NUMBERS and is_active(column, setting):
            values[column] = setting.get(column, OFF.get(column))  # a setting leaves out what is switched off
        elif column in NUMBERS:
            values[column] = None
    return values


def violations(requirements: Sequence[Requirement], row: Mapping[str, Any]) -> str:
    """The requirements that a row of the table breaks, in words."""
    broken = [requirement for requirement in requirements if not requirement.holds(row.get(requirement.column))]
    return " and ".join(f"{requirement} (it has {row[requirement.column]:.3g})" for requirement in broken)


def shortfall(requirements: Sequence[Requirement], table: pd.DataFrame) -> pd.Series:
    """How far each row is from meeting the requirements, with each column measured by its own spread."""
    total = pd.Series(0.0, index=table.index)
    for requirement in requirements:
        values = table[requirement.column].astype(float)
        finite = values[values < math.inf]  # a thinking_budget may have no limit
        values = values.replace(math.inf, 2 * max(requirement.limit, *finite, 1))
        distance = (values - requirement.limit).abs() / (values.max() - values.min() or 1.0)
        total += distance.mask(values.map(requirement.holds), 0.0)
    return total
