"""Bounds that a winner must meet, such as {"cut_off": "<= 0.05"}."""

import operator
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from ..serving.profile import suggestion

TESTS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt, "==": operator.eq}
SPELLINGS = {"≤": "<=", "≥": ">=", "=": "=="}
FORM = re.compile(r"\s*([<>=]=?|[≤≥])\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(%?)\s*")


class Bound(NamedTuple):
    column: str
    test: str
    limit: float

    def __str__(self) -> str:
        return f"{self.column} {self.test} {self.limit:g}"

    def holds(self, line: Mapping[str, Any]) -> bool:
        """A parameter that is inactive meets any bound."""
        value: Any = line.get(self.column)
        return bool(pd.isna(value) or TESTS[self.test](round(value, 12), self.limit))


def parse(require: Mapping[str, Any] | None) -> list[Bound]:
    if not isinstance(require, Mapping | None):
        raise TypeError(f"require must be a dict such as {{'cut_off': '<= 0.05'}}, got {require!r:.80}")
    bounds = []
    for column, given in (require or {}).items():
        for text in given if isinstance(given, list | tuple) else [given]:
            if not (isinstance(text, str) and (match := FORM.fullmatch(text))):
                raise ValueError(f"the bound on {column} must be text such as '<= 0.05' or '> 10', got {text!r:.80}")
            bounds.append(Bound(column, SPELLINGS.get(match[1], match[1]), float(match[2]) / (100 if match[3] else 1)))
    return bounds


def check(bounds: Sequence[Bound], columns: Collection[str]) -> None:
    for column in (bound.column for bound in bounds if bound.column not in columns):
        hint = suggestion(column, columns) or f"; there are: {', '.join(columns)}"
        raise ValueError(f"require names {column!r}, which is no numeric column of this sweep's table{hint}")


def breaches(bounds: Sequence[Bound], line: Mapping[str, Any]) -> str:
    """The bounds that a line of the table breaks, in words."""
    return " and ".join(f"{bound} (it has {line[bound.column]:.3g})" for bound in bounds if not bound.holds(line))


def shortfall(bounds: Sequence[Bound], table: pd.DataFrame) -> pd.Series:
    """How far each line is from meeting the bounds, with each column measured by its own spread."""
    total = pd.Series(0.0, index=table.index)
    for bound in bounds:
        values = table[bound.column].astype(float)
        distance = (values - bound.limit).abs() / (values.max() - values.min() or 1.0)
        total += distance.where([not bound.holds({bound.column: value}) for value in values], 0.0)
    return total
