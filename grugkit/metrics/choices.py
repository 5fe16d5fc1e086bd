"""Which option of a multiple-choice question a text picks."""

import string
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import regex

from ..examples.cells import literal, plain
from ..examples.files.rows import plain_name
from ..examples.table import read_shot
from ..serving.handler_features.answers import final_answer, is_denied, without_lead_in
from ..serving.handler_features.words import UNSPACED
from .text import exact_match

Columns = Mapping[str, Any]
LETTERS = string.ascii_uppercase
USUAL_LETTERS = 10  # without a list of options, only A to J are looked for in running text

IN_A_WORD = rf"[[\p{{L}}\p{{N}}\p{{M}}'’-]--[{UNSPACED}\p{{Hangul}}]]"  # in "答案是C", the C stands alone
WORD_END = rf"(?:(?!{IN_A_WORD}|[.,]\d)|(?=['’](?!\p{{L}})))"
NOT_A_WORD = r"(?!(?:A|I) (?!(?:is|or|and|because|since|as)\b)[a-z])"  # as in "A cat" and "I think"
ARTICLE = r"(?:(?:the|an?) (?!(?:or|and)\b))"
NO_FORMULA = r"(?! ?(?:[=^≈+]|_[\d{]|\\(?:times|cdot|approx|propto|[lg]eq?)\b))"  # as in "A = πr²"
CAPITAL = rf"{NOT_A_WORD}[A-Z]{WORD_END}{NO_FORMULA}"
SMALL = r"[a-z](?=[*_`$]*(?:[.:)\]}](?!\w)|[ \t]*(?:\n|\Z)))"
LABEL = regex.compile(rf"{CAPITAL}|{SMALL}|\d{{1,2}}{WORD_END}", regex.V1)
ALONE = regex.compile(rf"(?<!{IN_A_WORD}){CAPITAL}", regex.V1)
LAST_LABELS = regex.compile(rf"(?<!{IN_A_WORD})(?:([A-Z]) (?:or|and) )?([A-Z]|\d{{1,2}})\Z", regex.V1)
ALSO = regex.compile(r"[*_`$)]*(?:,? (?:or|and) |[或和、/]|, ?(?=\(?[A-Z](?! (?!(?:or|and)\b)[a-z])))")
SET_OFF = regex.compile(r"[*_`$\"”]*(?:[.,:;!)\]。]|[ \t]*(?:\n|\Z))")  # from the rest of the text
LISTED = regex.compile(r"(?<![^\s(*])([A-Z]|\d{1,2})\**[.):]")  # as in a list of the options


class OptionReader:
    """Reads an option by its label or its text, and gives its position."""

    def __init__(self, example: Columns) -> None:
        own_labels, self.texts = options_of(example)
        self.labels = own_labels or list(LETTERS)
        self.positions = {letter: position for position, letter in enumerate(LETTERS)}
        self.positions |= {label.upper(): position for position, label in enumerate(own_labels)}

    def accept_indices(self, first: int) -> None:
        """Also read a number as an option's index from `first`, unless it is an option's text."""
        for position in range(len(self.texts)):
            if str(first + position) not in self.texts:
                self.positions.setdefault(str(first + position), position)

    def label(self, position: int) -> str:
        return self.labels[position] if position < len(self.labels) else LETTERS[position]

    def boxed(self, text: str) -> list[int]:
        """The options in a box, which may instead hold an intermediate result such as x."""
        return [position for position in self.at_start(text) if position < (len(self.texts) or USUAL_LETTERS)]

    def at_start(self, text: str) -> list[int]:
        position, end = self._option_at_start(text)
        if position is None:
            return []
        also = ALSO.match(text, end)
        if also:
            return [position, *self.at_start(text[also.end() :])]
        return [position]

    def at_end(self, text: str) -> list[int]:
        labels = LAST_LABELS.search(text)
        if labels and labels[2] in self.positions:
            return [self.positions[label] for label in labels.groups() if label]
        for position, option in self._longest_first():
            if regex.search(rf"(?<!{IN_A_WORD}){regex.escape(option)}\Z", text, regex.I | regex.V1):
                return [position]
        return []

    def fallback(self, text: str) -> Sequence[int | None]:
        """The option that the text is or opens with, or else all those whose letters it names."""
        if text.strip().upper() in self.positions:
            return [self.positions[text.strip().upper()]]
        if text in self.texts:
            return [self.texts.index(text)]
        equal = [position for position, option in enumerate(self.texts) if exact_match(text, option)]
        if equal:
            return equal
        position, end = self._option_at_start(text)
        if position is not None and SET_OFF.match(text, end) and not self._goes_through_the_options(text):
            return self.at_start(text)
        letters = LETTERS[: len(self.texts) or USUAL_LETTERS]
        named = [letter for letter in ALONE.finditer(text) if letter[0] in letters]
        return [None if is_denied(letter) else self.positions[letter[0]] for letter in named]

    def _option_at_start(self, text: str) -> tuple[int | None, int]:
        """Its position, and where it ends in the text. Of a label and an option's text, the longer one counts."""
        start = len(text) - len(without_lead_in(text))
        found: tuple[int | None, int] = (None, 0)
        label = LABEL.match(text, start)
        if label and label[0].upper() in self.positions:
            found = (self.positions[label[0].upper()], label.end())
        for position, option in self._longest_first():
            words = regex.escape(regex.sub(rf"\A{ARTICLE}", "", without_lead_in(option), flags=regex.I) or option)
            spelt = regex.compile(rf"{ARTICLE}?{words}{WORD_END}", regex.I | regex.V1).match(text, start)
            if spelt and spelt.end() > found[1]:
                return position, spelt.end()
        return found

    def _longest_first(self) -> list[tuple[int, str]]:
        options = [(position, text.strip().rstrip(".")) for position, text in enumerate(self.texts)]
        return sorted((option for option in options if option[1]), key=lambda option: -len(option[1]))

    def _goes_through_the_options(self, text: str) -> bool:
        """Whether the text discusses the options in turn, as "A. Too small. B. Too old." does."""
        listed = [self.positions[label] for label in LISTED.findall(text) if label in self.positions]
        return listed[:2] == [0, 1]

    def picked(self, text: str) -> int | None:
        return final_answer(unicodedata.normalize("NFKC", text), self)


def options_of(example: Columns) -> tuple[list[str], list[str]]:
    """The options' own labels, if they have any, and their texts."""
    columns = {plain_name(name): value for name, value in example.items()}
    given = plain(columns.get("choices")) or plain(columns.get("options"))
    if isinstance(given, str):  # a cell of a CSV file
        given = literal(given)
    labels = []
    texts = []
    if isinstance(given, Mapping) and "text" in given:  # as ARC has them
        labels = given.get("label", [])
        texts = given["text"]
    elif isinstance(given, Mapping):
        labels = [label for label, text in given.items() if text is not None]
        texts = [given[label] for label in labels]
    elif isinstance(given, list) and all(isinstance(option, Mapping) and "text" in option for option in given):
        labels = [option["label"] for option in given if "label" in option]
        texts = [option["text"] for option in given]
    elif isinstance(given, list):
        texts = given
    return [str(label) for label in labels], [unicodedata.normalize("NFKC", str(text)) for text in texts]


def first_index(examples: Sequence[Columns]) -> int | None:
    """Whether references count the options from 0 or from 1. None if they are no indices.

    That is decided for the whole column, since on one row "1" can be either, or an option's text.
    """
    cells = [(text, OptionReader(example)) for example in examples for text in example["references"]]
    if not cells or any(text.strip() in reader.labels for text, reader in cells):
        return None
    readings: dict[int | None, list[int | None]] = {
        first: [_position(text, reader, first) for text, reader in cells] for first in (0, 1)
    }
    readings = {first: positions for first, positions in readings.items() if None not in positions}
    if not readings:
        return None
    as_texts = [reader.picked(text) for text, reader in cells]
    if None not in as_texts and as_texts not in readings.values():
        readings[None] = as_texts
    if len(readings) > 1:
        names = {0: "indices from 0", 1: "indices from 1", None: "the options' own texts"}
        raise ValueError(
            f"choice_match cannot tell whether the references are {' or '.join(names[first] for first in readings)}, "
            "since all of them fit each reading. Give them as letters, or say where they count from: "
            "gk.Metric('choice_match', options={'first_index': 0}), or 1."
        )
    return next(iter(readings))


def _position(reference: str, reader: OptionReader, first: int) -> int | None:
    digits = reference.strip().removesuffix(".0")
    if digits.isdecimal() and 0 <= int(digits) - first < len(reader.texts):
        return int(digits) - first
    return None


def with_letters(setting: Mapping[str, Any], first: int | None, own_shots: Sequence[Columns]) -> dict[str, Any]:
    """The setting, with each shot answering by a letter in place of an index. A profile's own shots stay as served."""
    if first is None or not setting.get("shots"):
        return dict(setting)
    shots = []
    for shot in setting["shots"]:
        row = read_shot(shot)
        reader = OptionReader(row)
        references = row.get("references") or [row.get("reference")]
        position = _position(str(references[0]), reader, first)
        if position is None or shot in own_shots:
            shots.append(shot)
        else:
            row.pop("reference", None)
            shots.append(row | {"references": [reader.label(position)]})
    return {**setting, "shots": shots}


class ChoiceMatch:
    """`choice_match` for one column of references. Without the column, each example is taken as all there is."""

    def __init__(self, examples: Sequence[Columns] | None, first: int | None) -> None:
        self.is_settled = examples is not None or first is not None
        self.first = first
        if examples is not None and first is None:
            self.first = first_index(examples)

    def _reader(self, example: Columns) -> tuple[OptionReader, int | None]:
        first = self.first if self.is_settled else first_index([example])
        reader = OptionReader(example)
        if first is not None:
            reader.accept_indices(first)
        return reader, first

    def scores(self, prediction: str, example: Columns) -> list[float]:
        reader, first = self._reader(example)
        picked = reader.picked(prediction)
        scores = []
        for reference in example["references"]:
            wanted = reader.picked(reference) if first is None else _position(reference, reader, first)
            if wanted is None:
                raise ValueError(
                    "choice_match needs a letter as the reference, or an option's label or text from a `choices` "
                    f"column, or on every row an index into it, all from 0 or all from 1; got {reference!r:.80}"
                )
            scores.append(float(picked == wanted))
        return scores

    def answer(self, prediction: str, example: Columns) -> str | None:
        reader, _ = self._reader(example)
        position = reader.picked(prediction)
        return None if position is None else reader.label(position)
