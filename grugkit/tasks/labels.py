"""Tasks whose answers come from a closed set: one label, several labels, or one of a question's options."""

import itertools
import json
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..common.messages import count, listed
from ..metrics.choices import LETTERS, options_of
from ..metrics.labels import WHOLE_FLOAT, label_key, labels_in, separator_in
from ..metrics.structured import container_in
from .base import FEW_ONE_OFFS, LABEL_WORDS, References, TaskType, the_input, word_count
from .baselines import COMMONEST_ANSWER, LINEAR_CLASSIFIER, NEAREST_ANSWER
from .text import Number, fill_their_range

MOST_ONE_OFFS = 0.5  # of the examples; above that, the references are no labels
MOST_LABELS_IN_SETS = 100
MOST_LISTED = 40  # labels in an instruction
MOST_SETS = 300  # that are listed as choices


class LabelSet:
    """A task's labels, each under its commonest spelling."""

    def __init__(self, references: References, labels_of: Callable[[list[str]], Iterable[str]]) -> None:
        """`labels_of` gives the labels in one example's references."""
        in_tuning = [label.strip() for each in references.tuning for label in labels_of(each.columns["references"])]
        in_all = [label.strip() for each in references.examples for label in labels_of(each.columns["references"])]
        self.spelling = _commonest_spellings(in_all) | _commonest_spellings(in_tuning)
        if not any(_has_decimals(label) for label in self.spelling.values()):  # as when pandas made floats of them
            self.spelling = {key: WHOLE_FLOAT.sub(r"\1", label) for key, label in self.spelling.items()}
        declared = {label_key(label): label.strip() for label in references.declared_labels}
        self.spelling |= declared

        self.recurring = references.recurring(lambda texts: map(label_key, labels_of(texts)))
        if fill_their_range(in_tuning):  # a rating or a class id is nobody's private text
            self.recurring |= set(map(label_key, in_tuning))
        allowed = (self.recurring & set(map(label_key, in_tuning))) | declared.keys()
        self.allowed = sorted(self.spelling[key] for key in allowed)
        self.public = {self.spelling[key] for key in self.recurring | allowed}
        self.notes = self._notes(in_all)
        if not self.allowed:
            raise ValueError("no reference occurs twice, so there are no labels; add examples, or pass another task=")

    def spelt(self, labels: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(self.spelling[label_key(label)] for label in labels))

    def _notes(self, written: list[str]) -> list[str]:
        notes = []
        respelt = [label for label in written if label != self.spelling[label_key(label)]]
        if respelt:
            pairs = [f"{label!r} as {self.spelling[label_key(label)]!r}" for label in dict.fromkeys(respelt)]
            notes.append(f"Merged other spellings of a label in {count(len(respelt), 'reference')}: {listed(pairs)}.")
        one_offs = set(self.spelling.values()) - self.public
        if one_offs:
            texts = count(len(one_offs), "text")
            notes.append(f"A reference that occurs once is no label, since it may be private. That leaves out {texts}.")
        return notes


def _commonest_spellings(labels: list[str]) -> dict[Any, str]:
    """The commonest spelling for each `label_key`. A tie goes to the plainest."""
    times = Counter(labels)

    def preference(label: str) -> tuple:
        return times[label], unicodedata.is_normalized("NFKC", label), -len(label), label

    return {label_key(label): label for label in sorted(times, key=preference)}


def _has_decimals(label: str) -> bool:
    whole, point, decimals = label.lstrip("-").partition(".")
    return bool(point and (whole + decimals).isdecimal() and int(decimals or 0))


class Classification(TaskType):
    name = "classification"
    meaning = "the answer is one label, and a list holds alternatives"
    metric = "exact_match"
    no_model_baselines = (COMMONEST_ANSWER, NEAREST_ANSWER, LINEAR_CLASSIFIER)

    def __init__(self, references: References) -> None:
        super().__init__(references)
        self.label_set = LabelSet(references, list)
        self.labels = self.label_set.allowed
        self.public_names = self.label_set.public
        self.notes = self.label_set.notes
        self.constraint = {"choices": self.labels}

    @classmethod
    def fits(cls, references: References) -> bool:
        if references.declared_labels:
            return True
        if references.share(lambda text: container_in(text) is not None) > 0.5:
            return False
        if Number.fits(references) and not fill_their_range(references.texts):  # results of sums recur by chance
            return references.one_off_share <= FEW_ONE_OFFS
        return references.one_off_share <= MOST_ONE_OFFS

    def read(self, references: list[str]) -> list[str]:
        return self.label_set.spelt(references)

    def instructions(self, fields: Sequence[str]) -> list[str]:
        """Questions that list the labels. One leaves out the column's name, which may help or mislead."""
        subject = self.references.subject
        questions = [f"Which category fits {the_input(fields)} best?"]
        if len(fields) > 1:
            questions = [f"How do {the_input(fields)} relate?"]
        if subject:
            questions.append(f"Which {subject} fits {the_input(fields)} best?")
        order = f"Classify {the_input(fields)} by {subject or 'category'}."
        if len(self.labels) > MOST_LISTED:
            return [*questions, order]
        options = "".join(f"\n- {label}" for label in self.labels)
        return [*(f"{question}\nOptions:{options}" for question in questions), f"{order} {self.answer_format()}"]

    def answer_format(self) -> str:
        if len(self.labels) > MOST_LISTED:
            return "Answer with the label only."
        return f"Answer with one of: {', '.join(self.labels)}."


class MultiLabel(TaskType):
    name = "multi_label"
    meaning = "the answer is a set of labels, in any order"
    metric = "set_f1"
    no_model_baselines = Classification.no_model_baselines

    def __init__(self, references: References) -> None:
        super().__init__(references)
        self.label_set = LabelSet(references, _labels_of)
        self.labels = self.label_set.allowed
        self.public_names = self.label_set.public
        self.notes = self.label_set.notes
        self.separator = _separator(references)
        sets = [self.label_set.spelt(_labels_of(example.columns["references"])) for example in references.tuning]
        self.frequency = Counter(label for labels in sets for label in labels)
        self.constraint = {"choices": sorted({self._written(labels) for labels in self._sets_to_allow(sets)})}

    @classmethod
    def fits(cls, references: References) -> bool:
        """Whether a few short labels recur in different combinations."""
        sets = [_labels_of(example.columns["references"]) for example in references.tuning]
        labels = [label for own in sets for label in own]
        if not any(len(own) > 1 for own in sets) or any(word_count(label) > LABEL_WORDS for label in set(labels)):
            return False
        recurring = references.recurring(lambda texts: map(label_key, _labels_of(texts)))
        usual = [keys for keys in (frozenset(map(label_key, own)) for own in sets) if keys <= recurring]
        combinations = Counter(label for keys in set(usual) for label in keys)
        are_few = len(recurring) <= MOST_LABELS_IN_SETS and len(usual) >= (1 - FEW_ONE_OFFS) * len(sets)
        return are_few and sum(times > 1 for times in combinations.values()) > 1

    def read(self, references: list[str]) -> list[str]:
        return [self._written(self.label_set.spelt(_labels_of(references)))]

    def instructions(self, fields: Sequence[str]) -> list[str]:
        subject = self.references.subject or "labels"
        return [f"Give the {subject} of {the_input(fields)}. {self.answer_format()}"]

    def answer_format(self) -> str:
        among = f", out of: {', '.join(self.labels)}" if len(self.labels) <= MOST_LISTED else ""
        return f"List all that apply{'' if self.separator else ' as JSON'}{among}."

    def _written(self, labels: Iterable[str]) -> str:
        """A set of labels as text, in the format of the references and with the commonest label first."""
        ordered = sorted(labels, key=lambda label: (-self.frequency[label], label))
        if self.separator and ordered:
            return self.separator.join(ordered)
        return json.dumps(ordered, ensure_ascii=False)

    def _sets_to_allow(self, seen: list[list[str]]) -> list[Iterable[str]]:
        """All sets of the sizes that were seen. If those are too many, the single labels and the sets that were."""
        sizes = range(min(1, *map(len, seen)), max(map(len, seen)) + 1)
        if sum(math.comb(len(self.labels), size) for size in sizes) <= MOST_SETS:
            return [labels for size in sizes for labels in itertools.combinations(self.labels, size)]
        self.notes.append(
            "The labels have too many combinations to list, so only those of tuning examples are allowed."
        )
        allowed = set(self.labels)
        return [*([label] for label in allowed), *(labels for labels in seen if allowed.issuperset(labels))]


def _labels_of(references: list[str]) -> list[str]:
    """One example's labels. A real list was read as several references."""
    if len(references) > 1:
        return references
    return labels_in(references[0])


def _separator(references: References) -> str | None:
    """What stands between the labels of a text, or None if the references are lists."""
    if any(len(example.columns["references"]) > 1 for example in references.tuning):
        return None
    if any(container_in(text) is not None for text in references.texts):
        return None
    found = Counter(filter(None, map(separator_in, references.texts)))
    return max(found, key=found.__getitem__, default=", ")


class MultipleChoice(TaskType):
    name = "multiple_choice"
    meaning = "the answer is one of the example's own options"
    metric = "choice_match"

    def __init__(self, references: References) -> None:
        super().__init__(references)
        options = [options_of(example.columns) for example in references.tuning]
        most = max(len(texts) for _, texts in options)
        have_letters = all(labels == list(LETTERS[: len(labels)]) for labels, _ in options)
        if have_letters and 1 < most <= len(LETTERS):
            self.constraint = {"choices": list(LETTERS[:most])}

    @classmethod
    def fits(cls, references: References) -> bool:
        return all(options_of(example.columns)[1] for example in references.tuning)

    def instructions(self, fields: Sequence[str]) -> list[str]:
        return [f"Choose the right option. {self.answer_format()}"]

    def answer_format(self) -> str:
        return "Answer with its letter only." if self.constraint else "Answer with that option only."
