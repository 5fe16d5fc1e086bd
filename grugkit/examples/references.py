"""Reading references where that depends on the whole column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .cells import as_references, is_list_of_records, plain
from .files import SourceRow
from .files.rows import Label


def reference_cell(row: SourceRow, column: str) -> Any:
    """The cell, less the nulls with which a columnar format pads its records."""
    value = row.values.get(column)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict) or is_list_of_records(value):
        return plain(value, row.padded)
    return value


def with_empty_lists_as_answers(rows: list[SourceRow], column: str) -> list[SourceRow]:
    """Keep [] as an answer among lists of records or labels. Among alternatives, it is a missing one."""
    cells = [reference_cell(row, column) for row in rows]
    lists = [cell for cell in cells if isinstance(cell, list)]
    if [] not in lists:
        return rows
    items = [text for cell in lists for text in set(as_references(cell))]
    are_labels = 0 < len(set(items)) <= len(items) / 2
    if not are_labels and not any(map(is_list_of_records, lists)):
        return rows
    return [
        row._replace(values={**row.values, column: "[]"}) if isinstance(cell, list) and not cell else row
        for row, cell in zip(rows, cells, strict=True)
    ]


def declared_labels(rows: Sequence[SourceRow], columns: Sequence[str]) -> list[str]:
    """The names of the classes, if the references are a `ClassLabel` column."""
    for row in rows:
        for column in columns:
            value = row.values.get(column)
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Label):
                    return list(item.declared)
    return []
