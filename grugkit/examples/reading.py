"""Examples from wherever they are kept, as one table: `id`, `input`, `references` and the other columns."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from .cells import as_input, as_reference, as_references, as_several, as_text, is_blank, literal, plain
from .columns import KNOWN_NAMES, ORIGINAL_INPUT, Roles, roles
from .files import SourceRow, arrow, read_rows
from .files.rows import Unreadable, plain_name

REFERENCE_COLUMNS = "reference_columns"  # in a table's attrs: what the user called them
ALL_TEXT = json.JSONEncoder(ensure_ascii=False, default=str, skipkeys=True).encode


def bundled_sets() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "data" if (package / "data").is_dir() else package.parent / "data"  # a wheel, or a checkout
    return {file.stem: file for file in sorted(folder.glob("*.jsonl"))}


def read_examples(
    source: Any,
    *,
    input: str | None = None,
    reference: str | Sequence[str] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read examples into a table with the columns `id`, `input` and `references`, followed by any others.

        examples = gk.read_examples("tickets.csv", input="body", reference="subject")

    Args:
        source: A CSV, TSV, JSON, JSONL, xlsx or Parquet file, a bundled set's name, a DataFrame, a list of dicts, or
            a `datasets.Dataset`.
        input: The column that the model reads, unless it has a usual name such as "question" or "article".
        reference: The column with the right answer, unless it has a usual name such as "answer" or "summary". Give a
            list if several columns hold answers.
        encoding: That of a text file, such as "cp1252", if it is not detected rightly.
        sheet: Which sheet of a workbook, if several could hold the examples.
    """
    wanted = [reference] if isinstance(reference, str) else list(reference or ())
    if not isinstance(source, str | os.PathLike):
        table = _table(_rows_in_memory(source), input, wanted)
        if isinstance(source, pd.DataFrame) and not wanted:
            table.attrs |= source.attrs
        return table
    path = Path(source).expanduser()
    if not path.is_file() and not arrow.is_saved_dataset(path):
        bundled = bundled_sets()
        if str(source) not in bundled:
            raise FileNotFoundError(
                f"{source} is neither a file, a folder from save_to_disk, nor a bundled set ({', '.join(bundled)})"
            )
        path = bundled[str(source)]
    names = KNOWN_NAMES | {plain_name(name) for name in (input, *wanted) if name}
    try:
        return _table(read_rows(path, names, encoding, sheet), input, wanted)
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from None


def read_shot(shot: Mapping[str, Any]) -> dict[str, Any]:
    """A few-shot example, with the `input` and the `references` that it would have as a row of a file.

    A shot that is no such row holds only the template's fields, and stays as it is.
    """
    try:
        found = roles(list(shot), None, [])
        example = _example(SourceRow("a shot", dict(shot)), 0, found)
    except ValueError:
        return dict(shot)
    return {**shot, **example}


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


def _table(rows: list[SourceRow], input: str | None, reference: list[str]) -> pd.DataFrame:
    rows = [row for row in rows if not all(map(is_blank, row.values.values()))]
    if not rows:
        raise ValueError("there are no examples in it")
    rows = _one_spelling(rows)
    found = roles(list(dict.fromkeys(name for row in rows for name in row.values)), input, reference)
    records = []
    places: dict[str, str] = {}
    for index, row in enumerate(rows):
        try:
            record = _example(row, index, found)
            ALL_TEXT(list(record.values())).encode()  # fails on a lone surrogate
            if str(record["id"]) in places:
                raise ValueError(f"the id {record['id']!r} is used already, in {places[str(record['id'])]}")
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            raise ValueError(
                f"{row.place}: {half!r} is half of a character, such as an emoji that was cut; remove it"
            ) from None
        except ValueError as error:
            raise ValueError(f"{row.place}: {error}") from None
        records.append(record)
        places[str(record["id"])] = row.place
    lacking = [row.place for row, record in zip(rows, records, strict=True) if not record["references"]]
    if 0 < len(lacking) < len(rows):
        raise ValueError(
            f"{lacking[0]}: the reference is empty ({len(lacking)} of {len(rows)} are); fill it in or drop the row"
        )
    names = dict.fromkeys(name for record in records for name in record)
    table = pd.DataFrame({name: _column([record.get(name) for record in records]) for name in names})
    table.attrs[REFERENCE_COLUMNS] = ", ".join(map(str, found.references))
    return table


def _column(values: list[Any]) -> pd.Series:
    """A gap stays None, and does not turn a column's whole numbers into floats."""
    return pd.Series(values, dtype=object if any(value is None for value in values) else None)


def _one_spelling(rows: list[SourceRow]) -> list[SourceRow]:
    """Rows that spell a key differently (Input, input) share its first spelling, unless one row has both."""
    first: dict[str, Any] = {}
    spelling = {}
    for name in dict.fromkeys(name for row in rows for name in row.values):
        spelling[name] = first.setdefault(plain_name(name), name)
    if len(first) == len(spelling):
        return rows
    merged = []
    for row in rows:
        values = {spelling[name]: value for name, value in row.values.items()}
        if len(values) < len(row.values):
            return rows
        merged.append(row._replace(values=values))
    return merged


def _example(row: SourceRow, index: int, found: Roles) -> dict[str, Any]:
    values = row.values
    for name in (found.source, found.addition or found.source, *found.references):
        if isinstance(values.get(name), Unreadable):
            raise ValueError(f"{name} holds {values[name]}; format the column as text and type it again")
    given = as_input(plain(values.get(found.source), row.padded), found.source)
    references = [text for name in found.references for text in as_references(as_several(values.get(name), name))]
    if isinstance(given, list) and len(given) > 1 and given[-1]["role"] == "assistant":
        answer = as_reference(given[-1])
        if not references:
            references = [answer]
        if answer in references:
            given = given[:-1]
    identifier = _identifier(values.get(found.special["id"])) if "id" in found.special else index

    used = {"id", "input", "references", found.addition, *found.special.values(), *found.references}
    if isinstance(given, list) or plain_name(found.source) == "input":  # the messages may hold the reference
        used.add(found.source)
    rest = {name: plain(value, row.padded) for name, value in values.items() if name not in used}
    if found.addition:
        rest[ORIGINAL_INPUT] = ""
        if not is_blank(values.get(found.addition)):
            rest[ORIGINAL_INPUT] = as_text(values[found.addition])
            given = f"{given}\n\n{rest[ORIGINAL_INPUT]}"
    if "tools" in found.special:
        rest["tools"] = _tools(plain(values.get(found.special["tools"]), row.padded))
    return {"id": identifier, "input": given, "references": references, **rest}


def _identifier(value: Any) -> int | str:
    if is_blank(value):
        raise ValueError("the id is empty; give every row one, or remove the column")
    if isinstance(value, str):
        return value.strip()
    value = plain(value)
    if isinstance(value, int):
        return value
    return as_text(value)


def _tools(value: Any) -> list[Any] | None:
    if is_blank(value):
        return None
    tools = literal(value) if isinstance(value, str) else value
    if not isinstance(tools, list | None):
        raise ValueError(f"tools must be a list of JSON schemas, got {value!r:.60}")
    return tools
