"""Rows from a log of requests and replies, whose texts lie inside JSON."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..common.messages import count
from ..profiles.parameters import PARAMETERS
from .cells import is_blank, literal, plain
from .files import SourceRow
from .files.rows import follow, plain_name, steps_of

REPLY_PATHS = ("generated_text", "summary_text", "translation_text", "choices.0.message", "choices.0.text")
BESIDE_MESSAGES = ("tools", "system")  # in a request, these reach the prompt too
PARAMETER_NAMES = {*PARAMETERS, "max_tokens", "max_completion_tokens", "stop"}
MOST_PATHS = 24  # in a message


def paths_in(rows: Sequence[SourceRow]) -> str:
    """List the columns, and the paths into those that hold JSON, for an error message."""
    found: dict[str, None] = {}
    for row in rows[:20]:
        for name, value in row.values.items():
            found |= dict.fromkeys(_paths(str(name), _parsed(value)))
    names = list(found)
    if len(names) > MOST_PATHS:
        names = [*names[:MOST_PATHS], "..."]
    return ", ".join(names)


def _paths(path: str, value: Any) -> list[str]:
    if isinstance(value, dict) and value and "role" not in value:
        return [inner for key, item in value.items() for inner in _paths(f"{path}.{key}", item)]
    if isinstance(value, list) and value and isinstance(value[0], dict) and not value[0].keys() & {"role", "from"}:
        return _paths(f"{path}.0", value[0])
    return [path]


def _parsed(value: Any) -> Any:
    """Parse a cell that holds JSON as text, as in a CSV file."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        return literal(value)
    return value


def _at(row: SourceRow, steps: Sequence[str]) -> Any:
    column = follow(row.values, steps[:1])
    return follow(plain(_parsed(column), row.padded), steps[1:])


def with_paths(rows: list[SourceRow], input: str | None, references: Sequence[str]) -> list[SourceRow]:
    """The rows, with a column for each name that is a path such as "body.messages" or "choices[0].text"."""
    paths = {name: steps_of(name) for name in (input, *references) if name and len(steps_of(name)) > 1}
    if not paths:
        return rows
    columns = {plain_name(name) for row in rows for name in row.values}
    paths = {name: steps for name, steps in paths.items() if plain_name(name) not in columns}
    if input in paths:
        paths |= {name: [*paths[input][:-1], name] for name in BESIDE_MESSAGES if name not in columns}
    for name, steps in paths.items():
        values = [_at(row, steps) for row in rows]
        if any(value is not None for value in values):
            rows = [row._replace(values={**row.values, name: value}) for row, value in zip(rows, values, strict=True)]
    return rows


def with_reply_texts(rows: list[SourceRow], column: str) -> list[SourceRow] | None:
    """If the column holds whole replies, the rows with each one's text there, or with None where it has none."""
    values = [_parsed(row.values.get(column)) for row in rows]
    if all(isinstance(value, str) for value in values):
        return None
    values = [plain(value, row.padded) for row, value in zip(rows, values, strict=True)]
    texts = [_reply_text(value) for value in values]
    replies = sum(text is not None for text in texts)
    plain_texts = sum(isinstance(value, str) and not is_blank(value) for value in values)
    if not replies or replies < plain_texts:
        return None
    return [row._replace(values={**row.values, column: text}) for row, text in zip(rows, texts, strict=True)]


def _reply_text(reply: Any) -> Any:
    """A text, or an assistant's turn."""
    if isinstance(reply, list) and reply:
        reply = reply[0]
    if not isinstance(reply, dict):
        return None
    reply = reply.get("body") or reply  # as OpenAI's batches wrap it
    for path in REPLY_PATHS:
        text = follow(reply, steps_of(path))
        if isinstance(text, list) and text:  # a chat pipeline gives the whole conversation
            text = text[-1]
        if isinstance(text, str) or (isinstance(text, dict) and "role" in text):
            return text
    return None


def note_on_parameters(rows: Sequence[SourceRow], source: str, columns: Collection[str]) -> list[str]:
    """Warn that the parameters which logged requests carried are not used."""
    request = [] if source in columns else steps_of(source)[:-1]  # the path to the request that holds the input
    if not request and "parameters" not in map(plain_name, columns):
        return []
    names: dict[str, None] = {}
    with_parameters = 0
    for row in rows:
        holders = [_at(row, [*request, "parameters"])]
        if request:
            holders.append(_at(row, request))
        found = [name for each in holders if isinstance(each, Mapping) for name in each if name in PARAMETER_NAMES]
        names |= dict.fromkeys(found)
        with_parameters += bool(found)
    if not names:
        return []
    return [
        f"The parameters of {count(with_parameters, 'row')} ({', '.join(names)}) are not used, since a sweep runs all "
        "rows under the same settings. Give the usual ones as baseline=."
    ]
