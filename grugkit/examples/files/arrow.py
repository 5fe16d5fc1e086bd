"""Rows from the columnar formats of Arrow: Parquet, Feather and the folders that `datasets` saves."""

import importlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .rows import Label, SourceRow

MODULES = {".parquet": "parquet", ".pq": "parquet", ".feather": "feather", ".arrow": "feather"}


def read(data: bytes, kind: str) -> list[SourceRow]:
    import pyarrow

    try:
        return _rows(importlib.import_module(f"pyarrow.{kind}").read_table(io.BytesIO(data)))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"it is a damaged {kind.capitalize()} file ({error})") from None


def is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def read_folder(path: Path) -> list[SourceRow]:
    import datasets

    saved = datasets.load_from_disk(str(path))
    if isinstance(saved, Mapping):
        if len(saved) != 1:
            raise ValueError(f"it holds the splits {', '.join(saved)}; name one, as in {path / next(iter(saved))}")
        (saved,) = saved.values()
    return _rows(saved.with_format("arrow")[:])


def _rows(table: Any) -> list[SourceRow]:
    rows = [SourceRow(f"row {number}", record, padded=True) for number, record in enumerate(table.to_pylist(), 1)]
    if b"ClassLabel" not in (table.schema.metadata or {}).get(b"huggingface", b""):
        return rows
    import datasets

    return labelled(rows, datasets.Features.from_arrow_schema(table.schema))


def labelled(rows: list[SourceRow], features: Mapping[str, Any]) -> list[SourceRow]:
    """The rows, with a name on each number in a `ClassLabel` column."""

    def named(value: Any, names: list[str]) -> Any:
        if isinstance(value, list):
            return [named(item, names) for item in value]
        if value is None or value < 0:  # -1 marks a row with no label
            return None
        label = Label(value)
        label.text = names[value]
        label.declared = names
        return label

    for column, feature in features.items():
        item = getattr(feature, "feature", feature)  # a column may hold lists of labels
        names = getattr(item, "names", None)
        if names:
            for row in rows:
                row.values[column] = named(row.values[column], names)
    return rows
