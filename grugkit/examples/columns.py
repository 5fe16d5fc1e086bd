"""Which column is the input, and which hold the references."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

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
)
KNOWN_NAMES = {"id", *(name for group in INPUT_NAMES + REFERENCE_NAMES for name in group)}
ORIGINAL_INPUT = "original_input"  # keeps Alpaca's `input` as it was


class Roles(NamedTuple):
    source: str  # of the input
    addition: str | None  # Alpaca's `input`, which follows its instruction
    references: list[str]
    special: dict[str, str]  # the spellings of `id` and `tools`


def roles(columns: list[str], input: str | None, reference: list[str]) -> Roles:
    references = [_named(name, columns, "reference") for name in reference]
    others = {plain_name(name): name for name in columns if name not in references}
    ours = {"id", "input", "references"} <= set(columns)  # a table that `read_examples` made
    addition = None if ours or "instruction" not in others else others.get("input") or others.get("inputs")
    if input:
        source = _named(input, columns, "input")
    else:
        usual = [name for name in columns if name not in (*references, addition)]
        if (found := "input" if ours else _usual(usual, INPUT_NAMES, "input")) is None:
            raise ValueError(
                f"no column has a usual name for the input; pass input= with one of: {', '.join(map(str, columns))}"
            )
        source = found
    if not references and (found := _usual([name for name in columns if name != source], REFERENCE_NAMES, "reference")):
        references = [found]
    special = {plain_name(name): name for name in columns if plain_name(name) in ("id", "tools")}
    return Roles(source, addition if plain_name(source) == "instruction" else None, references, special)


def for_template(example: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    """A template that places Alpaca's instruction itself means by {input} only what follows it."""
    placed = ORIGINAL_INPUT in example and any(plain_name(name) == "instruction" for name in names)
    return {**example, "input": example[ORIGINAL_INPUT] or ""} if placed else example


def _named(name: str, columns: list[str], role: str) -> str:
    matches = [name] if name in columns else [column for column in columns if plain_name(column) == plain_name(name)]
    if len(matches) != 1:
        raise ValueError(f"{role}={name!r} names no single column; there are: {', '.join(map(str, columns))}")
    return matches[0]


def _usual(columns: list[str], groups: Sequence[Sequence[str]], role: str) -> str | None:
    for group in groups:
        found = [column for column in columns if plain_name(column) in group]
        if len(found) > 1:
            raise ValueError(f"which column is the {role}: {' or '.join(map(repr, found))}? Say so with {role}=")
        if found:
            return found[0]
    return None
