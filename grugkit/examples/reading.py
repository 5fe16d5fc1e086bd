"""Examples from wherever they are kept, as one table: `id`, `input`, `references` and the other columns."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from .cells import as_input, as_references, as_several, as_text, is_blank, literal, plain, spoken
from .columns import KNOWN_NAMES, ORIGINAL_INPUT, Roles, roles
from .files import Row, arrow, read_rows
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
    """Read a file, a bundled set's name, a DataFrame, a list of dicts or a `datasets.Dataset`.

    `input` and `reference` name the columns where the usual names are not used. `reference` may name several.
    """
    wanted = [reference] if isinstance(reference, str) else list(reference or ())
    if not isinstance(source, str | os.PathLike):
        table = _table(_rows_in_memory(source), input, wanted)
        table.attrs |= source.attrs if isinstance(source, pd.DataFrame) and not wanted else {}
        return table
    path, bundled = Path(source).expanduser(), bundled_sets()
    if not path.is_file() and not arrow.is_saved_dataset(path):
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


def _rows_in_memory(source: Any) -> list[Row]:
    if isinstance(source, pd.DataFrame):
        if not source.columns.is_unique:
            raise ValueError(f"two columns are called {source.columns[source.columns.duplicated()][0]!r}; rename one")
        source = (source.reset_index() if source.index.name == "id" and "id" not in source else source).to_dict(
            "records"
        )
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
        rows.append(Row(f"row {number}", dict(record), padded=hasattr(source, "features")))
    return arrow.labelled(rows, getattr(source, "features", None) or {})


def _table(rows: list[Row], input: str | None, reference: list[str]) -> pd.DataFrame:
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
            ALL_TEXT(list(record.values())).encode()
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


def _one_spelling(rows: list[Row]) -> list[Row]:
    """Rows that spell a key differently (Input, input) share its first spelling."""
    first: dict[str, Any] = {}
    spelling = {
        name: first.setdefault(plain_name(name), name) for name in dict.fromkeys(n for r in rows for n in r.values)
    }
    if len(first) == len(spelling):
        return rows
    merged = [row._replace(values={spelling[name]: value for name, value in row.values.items()}) for row in rows]
    return merged if all(len(a.values) == len(b.values) for a, b in zip(rows, merged, strict=True)) else rows


def _example(row: Row, index: int, found: Roles) -> dict[str, Any]:
    values, (source, addition, columns, special) = row.values, found
    for name in (source, addition or source, *columns):
        if isinstance(values.get(name), Unreadable):
            raise ValueError(f"{name} holds {values[name]}; format the column as text and type it again")
    given = as_input(plain(values.get(source), row.padded), source)
    references = [text for name in columns for text in as_references(as_several(values.get(name), name))]
    if isinstance(given, list) and given[-1]["role"] == "assistant" and len(given) > 1:
        answer = spoken(given[-1])
        if not references or answer in references:
            given, references = given[:-1], references or [answer]
    identifier = values.get(special["id"]) if "id" in special else index
    if is_blank(identifier):
        raise ValueError("the id is empty; give every row one, or remove the column")
    used = {"id", "input", "references", addition, *special.values(), *columns}
    if isinstance(given, list) or plain_name(source) == "input":  # the messages may hold the reference
        used.add(source)
    rest = {name: plain(value, row.padded) for name, value in values.items() if name not in used}
    if addition:
        more = "" if is_blank(values.get(addition)) else as_text(values[addition])
        given, rest[ORIGINAL_INPUT] = f"{given}\n\n{more}" if more else given, more
    if "tools" in special:
        tools = plain(values.get(special["tools"]), row.padded)
        rest["tools"] = None if is_blank(tools) else literal(tools) if isinstance(tools, str) else tools
        if not isinstance(rest["tools"], list | None):
            raise ValueError(f"tools must be a list of JSON schemas, got {tools!r:.60}")
    identifier = identifier.strip() if isinstance(identifier, str) else plain(identifier)
    return {
        "id": identifier if isinstance(identifier, int) else as_text(identifier),
        "input": given,
        "references": references,
        **rest,
    }
