"""From rows as a source has them to one table: `id`, `input`, `references` and the other columns."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from ..common.messages import count, warn
from . import logs
from .cells import as_reference, as_references, as_several, as_text, is_blank, literal, plain
from .columns import ORIGINAL_INPUT, NoSuchColumn, Roles, has_usual_input, is_our_table, named_column, roles
from .conversations import ROLES, as_input, with_added_turns
from .files import SourceRow
from .files.rows import Unreadable, plain_name
from .references import declared_labels, reference_cell, with_empty_lists_as_answers

REFERENCE_COLUMNS = "reference_columns"  # in a table's attrs: what the user called them
INPUT_COLUMNS = "input_columns"  # in a table's attrs: those that were joined into the input, if several were
DECLARED_LABELS = "declared_labels"  # in a table's attrs: the classes of a `ClassLabel` column of references
NOTES = "notes"  # in a table's attrs: what reading it warned of


def as_table(
    rows: list[SourceRow], inputs: Sequence[str], reference: list[str], template_fields: Sequence[str] = ()
) -> pd.DataFrame:
    """Make the table. Without a named or usual input column, `template_fields` serve as the inputs."""
    rows = [row for row in rows if not all(map(is_blank, row.values.values()))]
    if not rows:
        raise ValueError("there are no examples in it")
    rows = _one_spelling(rows)
    columns = _columns_of(rows)
    if not inputs and template_fields and set(template_fields) <= set(columns) and not has_usual_input(columns):
        inputs = template_fields
    input = inputs[0] if inputs else None
    if len(inputs) > 1:
        rows = _with_joined_input(rows, inputs)
        input = "input"
    rows, found, is_log, notes = _interpreted(rows, input, reference)
    for name in found.references:
        rows = with_empty_lists_as_answers(rows, name)
    records = []
    places: dict[str, str] = {}
    for index, row in enumerate(rows):
        try:
            record = _example(row, index, found)
            _check_characters(record.values())
            if str(record["id"]) in places:
                raise ValueError(f"the id {record['id']!r} is used already, in {places[str(record['id'])]}")
        except ValueError as error:
            raise ValueError(f"{row.place}: {error}") from None
        records.append(record)
        places[str(record["id"])] = row.place
    lacking = [row.place for row, record in zip(rows, records, strict=True) if not record["references"]]
    if is_log and 0 < len(lacking) < len(rows):
        records = [record for record in records if record["references"]]
        notes.append(
            f"{count(len(lacking), 'row')} of {len(rows):,} had no reply to serve as the reference, as when a request "
            f"failed, and {'was' if len(lacking) == 1 else 'were'} left out. The first is {lacking[0]}."
        )
    elif 0 < len(lacking) < len(rows):
        raise ValueError(
            f"{lacking[0]}: the reference is empty ({len(lacking)} of {len(rows)} are); fill it in or drop the row"
        )
    names = dict.fromkeys(name for record in records for name in record)
    table = pd.DataFrame({name: _column([record.get(name) for record in records]) for name in names})
    table.attrs[REFERENCE_COLUMNS] = ", ".join(map(str, found.references))
    table.attrs[DECLARED_LABELS] = declared_labels(rows, found.references)
    table.attrs[INPUT_COLUMNS] = list(inputs) if len(inputs) > 1 else []
    if not is_our_table(list(rows[0].values)):  # whose notes were given when it was made
        notes += _notes_on_turns(records, found)
        table.attrs[NOTES] = notes
        for note in notes:
            warn(note)
    return table


def _columns_of(rows: list[SourceRow]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.values))


def _with_joined_input(rows: list[SourceRow], inputs: Sequence[str]) -> list[SourceRow]:
    """The rows, with an `input` that has a line for each of these columns, after its name."""
    for name in inputs:
        rows = logs.with_paths(rows, name, [])
    try:
        columns = [named_column(name, _columns_of(rows), "input") for name in inputs]
    except NoSuchColumn as error:
        raise ValueError(f"{error} with one of: {logs.paths_in(rows)}") from None
    joined = []
    for row in rows:
        values = [row.values.get(column) for column in columns]
        texts = ["" if is_blank(value) else as_text(value) for value in values]
        if not any(texts):
            raise ValueError(f"{row.place}: {' and '.join(inputs)} are empty; fill them in or drop the row")
        lines = [f"{name}: {text}" for name, text in zip(inputs, texts, strict=True)]
        joined.append(row._replace(values={**row.values, "input": "\n".join(lines)}))
    return joined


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


def _interpreted(
    rows: list[SourceRow], input: str | None, reference: list[str]
) -> tuple[list[SourceRow], Roles, bool, list[str]]:
    """The rows with their texts in columns, each column's role, whether rows may lack a reply, and notes on them."""
    own_columns = _columns_of(rows)
    rows = logs.with_paths(rows, input, reference)
    columns = _columns_of(rows)
    try:
        found = roles(columns, input, reference)
    except NoSuchColumn as error:
        raise ValueError(f"{error} with one of: {logs.paths_in(rows)}") from None
    if is_our_table(columns) and not reference:
        return rows, found, False, []

    notes = []
    if not reference and [plain_name(name) for name in found.references] == ["label"] and _end_in_replies(rows, found):
        notes.append(
            f"The last assistant turn of each conversation is its reference, and not the column {found.references[0]!r}"
            ". If that column rates the replies, keep only the rows with good ones. If the model should write it, pass "
            f"reference={found.references[0]!r}."
        )
        found = found._replace(references=[])
    is_log = any(name not in own_columns for name in found.references)
    for name in found.references:
        with_texts = logs.with_reply_texts(rows, name)
        if with_texts:
            rows = with_texts
            is_log = True
    return rows, found, is_log, notes + logs.note_on_parameters(rows, found.source, own_columns)


def _end_in_replies(rows: list[SourceRow], found: Roles) -> bool:
    """Whether most inputs are conversations whose last turn is an assistant's, and differs from the reference."""
    replies = 0
    for row in rows:
        with contextlib.suppress(ValueError):  # reading the row will report it
            given = as_input(plain(row.values.get(found.source), row.padded), found.source)
            reply = _last_reply(given)
            replies += reply is not None and reply not in as_references(row.values.get(found.references[0]))
    return replies > len(rows) / 2


def _last_reply(given: Any) -> str | None:
    if isinstance(given, list) and len(given) > 1 and given[-1]["role"] == "assistant":
        return as_reference(given[-1])
    return None


def _notes_on_turns(records: list[dict[str, Any]], found: Roles) -> list[str]:
    notes = []
    chats = [record["input"] for record in records if isinstance(record["input"], list)]
    answered = sum(_last_reply(chat) is not None for chat in chats)
    if answered and found.references:
        notes.append(
            f"The last turn of {count(answered, 'conversation')} is the assistant's and differs from the column "
            f"{found.references[0]!r}, so it stays in the prompt. If it gives the answer away, remove that turn."
        )
    unknown = {str(turn["role"]) for chat in chats for turn in chat} - {*ROLES.values(), "developer", "ipython"}
    if unknown:
        notes.append(
            f"The roles {', '.join(map(repr, sorted(unknown)))} go to the chat template as they are, and it may drop "
            "or refuse them. The usual ones are system, user, assistant and tool."
        )
    return notes


def _check_characters(values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, str):
            try:
                value.encode()
            except UnicodeEncodeError as error:
                half = value[error.start]
                raise ValueError(f"{half!r} is half of a character, such as an emoji that was cut; remove it") from None
        elif isinstance(value, list):
            _check_characters(value)
        elif isinstance(value, dict):
            _check_characters([*value, *value.values()])


def _column(values: list[Any]) -> pd.Series:
    """A column in which a gap stays None, and does not turn whole numbers into floats."""
    return pd.Series(values, dtype=object if any(value is None for value in values) else None)


def _one_spelling(rows: list[SourceRow]) -> list[SourceRow]:
    """Give keys such as "Input" and "input" their first spelling in all rows, unless one row has both."""
    first: dict[str, Any] = {}
    spelling = {}
    for name in _columns_of(rows):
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
    references = []
    for name in found.references:
        references += as_references(as_several(reference_cell(row, name), name))
    answer = _last_reply(given)
    if answer is not None:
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
    if rest and not is_our_table(list(values)):
        given = with_added_turns(rest, given)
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
