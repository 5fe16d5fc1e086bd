"""Examples from wherever they are kept: a file, a bundled set or an object in memory."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from .columns import KNOWN_NAMES
from .files import SourceRow, arrow, read_aligned, read_rows
from .files.rows import plain_name, steps_of
from .table import INPUT_COLUMNS, as_table


def bundled_sets() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "data" if (package / "data").is_dir() else package.parent / "data"  # a wheel, or a checkout
    return {file.stem: file for file in sorted(folder.glob("*.jsonl"))}


def read_examples(
    source: Any,
    *,
    input: str | Sequence[str] | None = None,
    reference: str | os.PathLike | Sequence[str | os.PathLike] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read examples into a table with the columns `id`, `input` and `references`, followed by any others.

        examples = gk.read_examples("tickets.csv", input="body", reference="subject")

    Args:
        source: A CSV, TSV, JSON, JSONL, xlsx or Parquet file, a bundled set's name, a DataFrame, a list of dicts, or
            a `datasets.Dataset`.
        input: The column that the model reads, unless it has a usual name such as "question" or "article". A path
            such as "translation.en" or "choices.0.text" reaches into a column of JSON. With a list, such as
            ["premise", "hypothesis"], the input has a line for each, after its name.
        reference: The column with the right answer, unless it has a usual name such as "answer" or "summary". Give a
            list if several columns hold answers. A `Path` is a text file, with the answer to each line of `source`.
        encoding: That of a text file, such as "cp1252", if it is not detected rightly.
        sheet: Which sheet of a workbook, if several could hold the examples.
    """
    return read_for_templates(source, (), input=input, reference=reference, encoding=encoding, sheet=sheet)


def read_for_templates(
    source: Any,
    template_fields: Sequence[str],
    *,
    input: str | Sequence[str] | None = None,
    reference: Any = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """As `read_examples`. Examples that have these fields of a template need no other input."""
    inputs: list[Any] = list(input) if isinstance(input, list | tuple) else [input]
    inputs = [name for name in inputs if name]
    fields = [name for name in dict.fromkeys(template_fields) if name != "input"]
    given = [reference] if isinstance(reference, str | os.PathLike) else list(reference or ())
    if any(isinstance(each, os.PathLike) for each in given):
        return _aligned(source, given, inputs, encoding)
    wanted: list[Any] = given
    if not isinstance(source, str | os.PathLike):
        table = as_table(_rows_in_memory(source), inputs, wanted, fields)
        if isinstance(source, pd.DataFrame) and not wanted:
            table.attrs |= {name: value for name, value in source.attrs.items() if name != INPUT_COLUMNS or not inputs}
        return table
    path = Path(source).expanduser()
    if not path.is_file() and not arrow.is_saved_dataset(path):
        bundled = bundled_sets()
        if str(source) not in bundled:
            raise FileNotFoundError(
                f"{source} is neither a file, a folder from save_to_disk, nor a bundled set ({', '.join(bundled)})"
            )
        path = bundled[str(source)]
    named = [*inputs, *wanted, *fields]
    names = KNOWN_NAMES | {plain_name(each) for name in named for each in (name, steps_of(name)[0])}
    try:
        return as_table(read_rows(path, names, encoding, sheet), inputs, wanted, fields)
    except ValueError as error:
        files = [name for name in wanted if os.path.isfile(str(name))]
        hint = f". If {files[0]} is the file of references, pass reference=Path({files[0]!r})" if files else ""
        raise ValueError(f"{path.name}: {error}{hint}") from None


def _aligned(source: Any, references: list[Any], inputs: list[str], encoding: str | None) -> pd.DataFrame:
    if inputs or not isinstance(source, str | os.PathLike):
        raise ValueError(
            "a file of references goes with a text file of inputs, which has no columns for input= to name"
        )
    columns = [f"reference {number}" for number in range(1, len(references) + 1)]
    files = {
        name: Path(file).expanduser() for name, file in zip(["input", *columns], [source, *references], strict=True)
    }
    try:
        return as_table(read_aligned(files, encoding), [], columns)
    except ValueError as error:
        raise ValueError(f"{files['input'].name}: {error}") from None


def _rows_in_memory(source: Any) -> list[SourceRow]:
    if isinstance(source, pd.DataFrame):
        if not source.columns.is_unique:
            raise ValueError(f"two columns are called {source.columns[source.columns.duplicated()][0]!r}; rename one")
        if source.index.name == "id" and "id" not in source:
            source = source.reset_index()
        source = source.to_dict("records")
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        hint = "; from a DatasetDict, pick one split" if isinstance(source, Mapping) else ""
        raise TypeError(
            f"examples must be a path, a DataFrame, a list of dicts or a Dataset, not a {type(source).__name__}{hint}"
        )
    rows = []
    for number, record in enumerate(source, 1):
        if not isinstance(record, Mapping):
            raise TypeError(
                f"row {number} must be a dict such as {{'input': ..., 'reference': ...}}, got {record!r:.60}"
            )
        rows.append(SourceRow(f"row {number}", dict(record), padded=hasattr(source, "features")))
    return arrow.labelled(rows, getattr(source, "features", None) or {})
