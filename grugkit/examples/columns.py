"""Which column is the input, and which hold the references."""

from collections.abc import Sequence
from typing import NamedTuple

from .files.rows import plain_name

CHAT_NAMES = ("messages", "conversations", "conversation")
# A name in an earlier group wins. Two names of one group are a question for the user.
INPUT_NAMES = (
    ("input", "inputs", "instruction"),
    CHAT_NAMES,
    ("prompt", "question", "article", "document", "text", "query", "dialogue", "abstract", "problem"),
    ("source", "context"),
)
REFERENCE_NAMES = (
    ("reference", "references"),
    ("answer", "answers", "summary", "target", "targets", "output", "completion", "response", "highlights", "expected"),
    ("label", "gold", "ground_truth", "expected_output", "solution"),
    ("answerkey", "answer_key"),
)
KNOWN_NAMES = {"id", *(name for group in INPUT_NAMES + REFERENCE_NAMES for name in group)}
ORIGINAL_INPUT = "original_input"  # keeps Alpaca's `input` as it was


class Roles(NamedTuple):
    source: str  # of the input
    addition: str | None  # Alpaca's `input`, which follows its instruction
    references: list[str]
    special: dict[str, str]  # the spellings of `id` and `tools`


class NoSuchColumn(ValueError):
    """A column was not found. The code that catches this adds the list of columns to its message."""


def is_our_table(columns: Sequence[str]) -> bool:
    """Whether these are the columns of a table that `read_examples` has made."""
    return {"id", "input", "references"} <= set(columns)


def has_usual_input(columns: list[str]) -> bool:
    try:
        return _usual(columns, INPUT_NAMES, "input") is not None
    except ValueError:  # several have one
        return "instruction" in map(plain_name, columns)


def roles(columns: list[str], input: str | None, reference: list[str]) -> Roles:
    """What each column is for. `input` and `reference` are those that the user named."""
    references = [named_column(name, columns, "reference") for name in reference]
    others = {plain_name(name): name for name in columns if name not in references}
    addition = None
    if "instruction" in others and not is_our_table(columns):
        addition = others.get("input") or others.get("inputs")

    source: str | None
    if input:
        source = named_column(input, columns, "input")
    elif is_our_table(columns):
        source = "input"
    else:
        source = _usual([name for name in columns if name not in (*references, addition)], INPUT_NAMES, "input")
    if source is None:
        if references or _usual(columns, REFERENCE_NAMES, "reference"):
            raise NoSuchColumn("no column has a usual name for the input; pass input=, or a list for several,")
        raise NoSuchColumn("no column has a usual name; pass reference= for the right answers, and input=")
    if plain_name(source) != "instruction":
        addition = None

    if not references:
        usual = _usual([name for name in columns if name != source], REFERENCE_NAMES, "reference")
        if usual:
            references = [usual]
    special = {plain_name(name): name for name in columns if plain_name(name) in ("id", "tools")}
    return Roles(source, addition, references, special)


def named_column(name: str, columns: list[str], role: str) -> str:
    if name in columns:
        return name
    matches = [column for column in columns if plain_name(column) == plain_name(name)]
    if len(matches) != 1:
        raise NoSuchColumn(f"{role}={name!r} names no single column; pass {role}=")
    return matches[0]


def _usual(columns: list[str], groups: Sequence[Sequence[str]], role: str) -> str | None:
    for group in groups:
        found = [column for column in columns if plain_name(column) in group]
        if len(found) > 1:
            raise ValueError(f"which column is the {role}: {' or '.join(map(repr, found))}? Say so with {role}=")
        if found:
            return found[0]
    return None
