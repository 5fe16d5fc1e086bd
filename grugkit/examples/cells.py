"""Reading a cell as a text or as references, also where a file holds a list or a dict as text."""

import ast
import json
import re
from typing import Any

import numpy as np
import pandas as pd

from ..common.messages import warn
from .files.json_rows import Written
from .files.rows import Label, plain_name

TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|,\s*dtype=[\w'<>|]+|array\(|[\w.+-]+|\S""")
WRITTEN_OUT = re.compile(r"[\[{]{1,2}['\"]")  # how a list or dict of texts begins


def as_several(value: Any, column: str) -> Any:
    """Parse a cell that holds a list of references as text, or SQuAD's answers. Any other stays as it is."""
    if isinstance(value, dict):
        parsed = plain(value)
    elif isinstance(value, str) and WRITTEN_OUT.match(value):
        parsed = literal(value)
    else:
        return value
    name = plain_name(column)
    if isinstance(parsed, dict) and isinstance(parsed.get("text"), list) and name.startswith("answer"):
        return parsed["text"]
    if isinstance(value, dict):
        return value
    items = parsed if isinstance(parsed, list) else [parsed]
    if all(map(_is_span, items)):
        return parsed
    if all(isinstance(item, dict) and "role" in item for item in items) and name in ("completion", "response"):
        return parsed
    if not isinstance(parsed, list) or not all(isinstance(item, str) for item in parsed):
        return value
    by_numpy = f"[{' '.join(map(repr, parsed))}]"  # as pandas writes an array, and repr is how it writes a list
    if name.endswith("s") or value == repr(parsed) or value.split() == by_numpy.split():
        return parsed
    warn(
        f"cells of {column!r} that hold a JSON list count as one reference; name the column 'references' if they are "
        "several"
    )
    return value


def _is_span(value: Any) -> bool:
    return isinstance(value, dict) and {"text", "answer_start"} <= value.keys()


def is_list_of_records(value: Any) -> bool:
    """Whether a cell is a list of objects, which is one JSON answer. A list of texts holds alternatives."""
    if not isinstance(value, list | tuple):
        return False
    objects = [item for item in value if isinstance(item, dict) and not _is_span(item)]
    records = [item for item in objects if not _is_turn(item)]
    return bool(records) or any(isinstance(item, list | np.ndarray) for item in value)


def _is_turn(item: dict[str, Any]) -> bool:
    """Whether a dict is a chat message. A "role" alone is not enough, since a person's record has one too."""
    return "role" in item and bool(item.keys() & {"content", "tool_calls"})


def is_record(text: str) -> bool:
    """Whether a reference is a dict, or a list of them, written out."""
    if not text.startswith(("{", "[{")):
        return False
    value = literal(text)
    if isinstance(value, list):
        value = value[0]
    return isinstance(value, dict)


def literal(text: str) -> Any:
    """The data that JSON, Python or numpy would write as this text; or else the text."""
    for parse in (json.loads, lambda text: ast.literal_eval(_as_python(text))):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def _as_python(text: str) -> str:
    """Rewrite a printed numpy array as a Python literal. Without commas, Python would read ['a' 'b'] as ['ab']."""
    tokens: list[str] = []
    for token in TOKEN.findall(text):
        if token.startswith(",") and token != ",":  # ", dtype=object"
            continue
        token = {"array(": "(", "nan": "None"}.get(token, token)
        if tokens and tokens[-1] not in "([{,:" and token not in ")]},:":
            tokens.append(",")
        tokens.append(token)
    return "".join(tokens)


def as_references(value: Any) -> list[str]:
    """Any usual way to give references, as a list of texts."""
    if isinstance(value, str):
        return [] if is_blank(value) else [str(value)]
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if is_list_of_records(value):
        return [as_text(list(value))]
    items = value if isinstance(value, list | tuple) else [value]
    references = []
    for item in items:
        if _is_span(item):  # SQuAD's answers
            references += as_references(item["text"])
        elif isinstance(item, dict) and _is_turn(item):
            references += as_references(as_reference(item))
        elif not is_blank(item):
            references.append(as_text(item))
    return references


def as_reference(message: dict[str, Any]) -> str:
    """An assistant's turn as a reference."""
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    return as_text(message.get("tool_calls") or content or "")


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Written | Label):
        return value.text
    if isinstance(value, dict | list | bool):
        return json.dumps(plain(value), ensure_ascii=False)
    return str(value)


def plain(value: Any, padded: bool = False) -> Any:
    """Python's own types in place of numpy's, and None for a gap."""
    if type(value) is str:
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Label):
        return int(value)
    if isinstance(value, dict):
        return {key: plain(item, padded) for key, item in value.items() if not (padded and item is None)}
    if isinstance(value, list | tuple):
        return [plain(item, padded) for item in value]
    if not isinstance(value, str) and is_blank(value):
        return None
    return value


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and value != value)


def transcript(given: Any) -> str:
    """An input for a person to read."""
    if isinstance(given, str):
        return given
    return "\n".join(f"{turn['role']}: {turn.get('content') or ''}" for turn in given)
