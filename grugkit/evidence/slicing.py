"""Sorting examples into slices by a column. A file's cells are texts, so numbers and dates are recognised here."""

import datetime
import re
from typing import Any

import numpy as np
import pandas as pd

from ..examples.cells import is_blank
from ..profiles.values import as_number

MOST_VALUES = 12  # a column of numbers or dates with more values than this is cut into quarters
BLANK = "(blank)"
YEARS = (1500, 2200)
DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?")


def slices_of(cells: list[Any]) -> pd.Series:
    """Each cell's slice, as values that sort in a natural order. A blank cell has none."""
    cells = [None if is_blank(cell) else cell for cell in cells]
    filled = [cell for cell in cells if cell is not None]
    if filled and all(map(_is_number, filled)):
        numbers = pd.Series([as_number(cell) for cell in cells], dtype=float)
        if (numbers.dropna() % 1 == 0).all() and numbers.abs().max() < 2**53:
            numbers = numbers.astype("Int64")
        are_years = numbers.dtype == "Int64" and numbers.dropna().between(*YEARS).all()
        if are_years or numbers.nunique() <= MOST_VALUES:
            return numbers
        return quarters(numbers.astype(float))
    if filled and all(map(_is_date, filled)):
        texts = pd.Series([cell and str(cell) for cell in cells])
        times = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
        if times.nunique() > MOST_VALUES:
            return quarters(times)
    is_one_type = len(set(map(type, filled))) == 1 and np.isscalar(filled[0])
    return pd.Series([cell if cell is None or is_one_type else str(cell) for cell in cells])


def as_text(cell: Any) -> str:
    """A cell as a reader would type it: 1.0 is 1, and a blank has a name."""
    if is_blank(cell):
        return BLANK
    if _is_number(cell) and float(cell).is_integer() and abs(float(cell)) < 2**53:
        return str(int(float(cell)))
    return str(cell)


def holding(wanted: str, texts: list[str], column: list[str]) -> list[bool]:
    """Which of these texts of a column to show. A whole value stands for itself, and other text is searched for."""
    wanted = wanted.casefold()
    if wanted.strip():
        wanted = as_text(wanted.strip()) if _is_number(wanted) else wanted
    values = {text.casefold() for text in column}
    if wanted in values or all(map(_is_number, values - {BLANK})):
        return [text.casefold() == wanted for text in texts]
    pattern = re.escape(wanted)
    if _is_number(wanted):
        pattern = rf"(?<!\d)(?<!\d[.,]){pattern}(?![.,]?\d)"
    return [text != BLANK and bool(re.search(pattern, text.casefold())) for text in texts]


def _is_number(cell: Any) -> bool:
    """A text with a leading zero, such as 007, is a code."""
    return as_number(cell) is not None and not re.match(r"\s*0\d", str(cell))


def _is_date(cell: Any) -> bool:
    return isinstance(cell, datetime.date) or (isinstance(cell, str) and bool(DATE.fullmatch(cell)))


def quarters(values: pd.Series) -> pd.Series:
    """Each value's quarter, named by the lowest and the highest value in it."""
    indices = (values.rank(method="min") - 1) * 4 // values.count()
    ends = values.groupby(indices).agg(["min", "max"])
    layout = "{:,.10g}"
    if values.dtype.kind == "M":
        days = pd.concat([ends["min"], ends["max"]]).drop_duplicates().dt.date
        layout = "{:%Y-%m-%d}" if days.is_unique else "{:%Y-%m-%d %H:%M:%S}"
    elif (values.dropna() % 1 != 0).any():
        layout = "{:,g}"
    names = {}
    for index, low, high in ends.itertuples():
        names[index] = " to ".join(dict.fromkeys([layout.format(low), layout.format(high)]))
    return pd.Series(pd.Categorical(indices.map(names), categories=list(dict.fromkeys(names.values()))))
