"""Examples from wherever they are kept, as one table: `id`, `input`, `references` and the other columns."""

import ast
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..common.messages import warn
from .files import Row, read_rows
from .files.json_rows import Written
from .files.rows import Unreadable, plain_name

# A name in an earlier group wins. Two names of one group are a question for the user.
INPUT_NAMES = (
    ("input", "inputs", "instruction"),
    ("messages", "conversations", "conversation"),
    ("prompt", "question", "article", "document", "text", "query", "dialogue", "abstract", "problem"),
    ("source", "context"),
)
REFERENCE_NAMES = (
    ("reference", "references"),
    ("answer", "answers", "summary", "target", "targets", "output", "completion", "response", "highlights", "expected"),
    ("label", "gold", "ground_truth", "expected_output", "solution"),
)
KNOWN_NAMES = {"id", *(name for group in INPUT_NAMES + REFERENCE_NAMES for name in group)}
ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's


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
        return _table(_rows_in_memory(source), input, wanted)
    path, bundled = Path(source).expanduser(), bundled_sets()
    if not path.is_file():
        if str(source) not in bundled:
            raise FileNotFoundError(f"{source} is neither a file nor a bundled set ({', '.join(bundled)})")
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
    return rows


def _table(rows: list[Row], input: str | None, reference: list[str]) -> pd.DataFrame:
    rows = [row for row in rows if not all(map(_is_blank, row.values.values()))]
    if not rows:
        raise ValueError("there are no examples in it")
    rows = _one_spelling(rows)
    columns = list(dict.fromkeys(name for row in rows for name in row.values))
    references = [_named(name, columns, "reference") for name in reference]
    others = [name for name in columns if name not in references]
    source = _named(input, columns, "input") if input else _usual(others, INPUT_NAMES, "input")
    if source is None:
        raise ValueError(
            f"no column has a usual name for the input; pass input= with one of: {', '.join(map(str, columns))}"
        )
    if not references and (found := _usual([name for name in columns if name != source], REFERENCE_NAMES, "reference")):
        references = [found]
    special = {plain_name(name): name for name in columns if plain_name(name) in ("id", "tools")}
    records = []
    places: dict[str, str] = {}
    for index, row in enumerate(rows):
        try:
            record = _example(row, index, source, references, special)
            if str(record["id"]) in places:
                raise ValueError(f"the id {record['id']!r} is used already, in {places[str(record['id'])]}")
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
    return pd.DataFrame({name: _column([record.get(name) for record in records]) for name in names})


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


def _named(name: str, columns: list[str], role: str) -> str:
    matches = [name] if name in columns else [column for column in columns if plain_name(column) == plain_name(name)]
    if len(matches) != 1:
        raise ValueError(f"{role}={name!r} names no single column; there are: {', '.join(map(str, columns))}")
    return matches[0]


def _usual(columns: list[str], groups: Sequence[Sequence[str]], role: str) -> str | None:
    if role == "input" and {"id", "input", "references"} <= set(columns):
        return "input"  # a table that this module made
    for group in groups:
        found = [column for column in columns if plain_name(column) in group]
        if len(found) > 1:
            raise ValueError(f"which column is the {role}: {' or '.join(map(repr, found))}? Say so with {role}=")
        if found:
            return found[0]
    return None


def _example(row: Row, index: int, source: str, columns: list[str], special: dict[str, str]) -> dict[str, Any]:
    values = row.values
    for name in (source, *columns):
        if isinstance(values.get(name), Unreadable):
            raise ValueError(f"{name} holds {values[name]}; format the column as text and type it again")
    given = _input(_plain(values.get(source), row.padded), source)
    references = [text for name in columns for text in as_references(_several(values.get(name), name))]
    if isinstance(given, list) and given[-1]["role"] == "assistant" and len(given) > 1:
        answer = _spoken(given[-1])
        if not references or answer in references:
            given, references = given[:-1], references or [answer]
    identifier = values.get(special["id"]) if "id" in special else index
    if _is_blank(identifier):
        raise ValueError("the id is empty; give every row one, or remove the column")
    used = {"id", "input", "references", *special.values(), *columns}
    if isinstance(given, list) or plain_name(source) == "input":  # the messages may hold the reference
        used.add(source)
    rest = {name: _plain(value, row.padded) for name, value in values.items() if name not in used}
    if "tools" in special:
        tools = _plain(values.get(special["tools"]), row.padded)
        rest["tools"] = None if _is_blank(tools) else _parsed(tools) if isinstance(tools, str) else tools
        if not isinstance(rest["tools"], list | None):
            raise ValueError(f"tools must be a list of JSON schemas, got {tools!r:.60}")
    identifier = identifier.strip() if isinstance(identifier, str) else _plain(identifier)
    return {
        "id": identifier if isinstance(identifier, int) else _text(identifier),
        "input": given,
        "references": references,
        **rest,
    }


def _input(value: Any, column: str) -> str | list[dict[str, Any]]:
    if _is_blank(value):
        raise ValueError(f"{column} is empty; fill it in or drop the row")
    if (
        isinstance(value, str)
        and value.lstrip().startswith("[")
        and ("role" in value or plain_name(column) in INPUT_NAMES[1])
    ):
        parsed = _parsed(value)
        if plain_name(column) in INPUT_NAMES[1] and not isinstance(parsed, list):
            raise ValueError(f"{column} is not a valid JSON list of messages: {value!r:.60}")
        value = parsed if isinstance(parsed, list) and all(isinstance(turn, dict) for turn in parsed) else value
    if isinstance(value, dict) and "messages" in value:
        raise ValueError(f"{column} holds a dict; give its messages and tools as columns of their own")
    if not isinstance(value, list | dict):
        return _text(value)
    turns = [
        {"role": ROLES.get(turn["from"], turn["from"]), "content": turn.get("value")}
        if isinstance(turn, dict) and "from" in turn
        else turn
        for turn in value
    ]
    if not turns or not all(
        isinstance(t, dict) and "role" in t and (t.get("content") is not None or t.get("tool_calls")) for t in turns
    ):
        raise ValueError(
            f'{column} must be text, or messages like [{{"role": "user", "content": "Hi"}}], got {value!r:.60}'
        )
    return turns


def _several(value: Any, column: str) -> Any:
    """A cell that holds a written-out list of references, as that list."""
    parsed = _parsed(value) if isinstance(value, str) and value.startswith(("['", '["')) else None
    if not isinstance(parsed, list) or not all(isinstance(item, str) for item in parsed):
        return value
    if plain_name(column).endswith("s") or value == repr(parsed):  # repr is how pandas writes a list
        return parsed
    warn(
        f"cells of {column!r} that hold a JSON list count as one reference; name the column 'references' if they are "
        "several"
    )
    return value


def _parsed(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def as_references(value: Any) -> list[str]:
    """Any usual way to give references, as a list of texts."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, dict) and "text" in value and "answer_start" in value:  # SQuAD's layout
        return as_references(value["text"])
    items = value if isinstance(value, list | tuple) else [value]
    return [
        _spoken(item) if isinstance(item, dict) and "role" in item else _text(item)
        for item in items
        if not _is_blank(item)
    ]


def _spoken(message: dict[str, Any]) -> str:
    """An assistant's turn as a reference."""
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    return _text(message.get("tool_calls") or content)


def _text(value: Any) -> str:
    if isinstance(value, Written):
        return value.text
    return json.dumps(_plain(value), ensure_ascii=False) if isinstance(value, dict | list | bool) else str(value)


def _plain(value: Any, padded: bool = False) -> Any:
    """Python's own types in place of numpy's, and None for a gap."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, dict):
        return {key: _plain(item, padded) for key, item in value.items() if not (padded and item is None)}
    if isinstance(value, list | tuple):
        return [_plain(item, padded) for item in value]
    return None if not isinstance(value, str) and _is_blank(value) else value


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and value != value)
