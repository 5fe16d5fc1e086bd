"""What one cell holds: a text, a conversation or references, also where a file could only keep it written out."""

import ast
import json
import re
from typing import Any

import numpy as np
import pandas as pd

from ..common.messages import warn
from .columns import CHAT_NAMES
from .files.json_rows import Written
from .files.rows import Label, plain_name

ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's
TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|,\s*dtype=[\w'<>|]+|array\(|[\w.+-]+|\S""")


def as_input(value: Any, column: str) -> str | list[dict[str, Any]]:
    if is_blank(value):
        raise ValueError(f"{column} is empty; fill it in or drop the row")
    if (
        isinstance(value, str)
        and value.lstrip().startswith("[")
        and ("role" in value or plain_name(column) in CHAT_NAMES)
    ):
        parsed = literal(value)
        if plain_name(column) in CHAT_NAMES and not isinstance(parsed, list):
            raise ValueError(f"{column} is not a valid JSON list of messages: {value!r:.60}")
        value = parsed if isinstance(parsed, list) and all(isinstance(turn, dict) for turn in parsed) else value
    if isinstance(value, dict) and "messages" in value:
        raise ValueError(f"{column} holds a dict; give its messages and tools as columns of their own")
    if not isinstance(value, list | dict):
        return as_text(value)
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


def as_several(value: Any, column: str) -> Any:
    """A cell that holds a written-out list of references, or SQuAD's answers, as that list."""
    written = isinstance(value, str)
    if written and not re.match(r"[\[{]{1,2}['\"]", value):
        return value
    name = plain_name(column)
    parsed = literal(value) if written else plain(value) if isinstance(value, dict) else value
    if isinstance(parsed, dict) and isinstance(parsed.get("text"), list) and name.startswith("answer"):
        return parsed["text"]
    items = parsed if isinstance(parsed, list) else [parsed]
    if not written or all(map(_is_span, items)):
        return parsed if written else value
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


def is_record(text: str) -> bool:
    """Whether a reference is a dict, or a list of them, written out."""
    value = literal(text) if text.startswith(("{", "[{")) else None
    return isinstance(value[0] if isinstance(value, list) and value else value, dict)


def literal(text: str) -> Any:
    """The data that JSON, Python or numpy would write as this text; or else the text."""
    for parse in (json.loads, lambda text: ast.literal_eval(_as_python(text))):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def _as_python(text: str) -> str:
    """numpy prints no comma between items, so Python would read ['a' 'b'] as ['ab'], and it names inner arrays."""
    tokens = [
        "(" if token == "array(" else token
        for token in TOKEN.findall(text)
        if not token.startswith(",") or token == ","
    ]
    pairs = zip(["(", *tokens], tokens, strict=False)
    return "".join("," * (before not in "([{,:" and token not in ")]},:") + token for before, token in pairs)


def as_references(value: Any) -> list[str]:
    """Any usual way to give references, as a list of texts."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    items = value if isinstance(value, list | tuple) else [value]
    if any(map(_is_span, items)):  # SQuAD's answers
        return [text for item in items for text in as_references(item["text"] if _is_span(item) else item)]
    return [
        spoken(item) if isinstance(item, dict) and "role" in item else as_text(item)
        for item in items
        if not is_blank(item)
    ]


def spoken(message: dict[str, Any]) -> str:
    """An assistant's turn as a reference."""
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    return as_text(message.get("tool_calls") or content)


def as_text(value: Any) -> str:
    if isinstance(value, Written | Label):
        return value.text
    return json.dumps(plain(value), ensure_ascii=False) if isinstance(value, dict | list | bool) else str(value)


def plain(value: Any, padded: bool = False) -> Any:
    """Python's own types in place of numpy's, and None for a gap."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Label):
        return int(value)
    if isinstance(value, dict):
        return {key: plain(item, padded) for key, item in value.items() if not (padded and item is None)}
    if isinstance(value, list | tuple):
        return [plain(item, padded) for item in value]
    return None if not isinstance(value, str) and is_blank(value) else value


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and value != value)


def transcript(given: Any) -> str:
    """An input for a person to read."""
    if isinstance(given, str):
        return given
    return "\n".join(f"{turn['role']}: {turn.get('content') or ''}" for turn in given)
