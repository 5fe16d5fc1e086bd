"""What every task has, and the references that it is read from."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import regex

from ..examples.sameness import Example
from ..examples.splits import TUNING
from ..metrics.labels import label_key
from ..serving.handler import Setting
from ..serving.handler_features.words import UNSPACED, WORD
from .baselines import COMMONEST_ANSWER, NEAREST_ANSWER, NoModelBaseline

FEW_ONE_OFFS = 0.2  # of the examples. Their share estimates how often a new input needs an answer not seen before.
LABEL_WORDS = 12
FEWEST_TOKENS = 32  # so that a model which answers in a sentence is not cut off
USUAL_TOKENS = 128  # of an answer, where there are no references
VAGUE_WORDS = {"reference", "references", "ref", "label", "labels", "output", "outputs", "answer", "answers", "target"}
VAGUE_WORDS |= {"expected", "gold", "ground", "truth", "true", "correct"}
VAGUE_WORDS |= {"text", "completion", "response", "id", "name"}
UNSPACED_LETTER = regex.compile(rf"[{UNSPACED}]")


class References:
    """The examples' references. A task learns from the tuning ones, and uses the rest only to see what recurs."""

    def __init__(self, examples: Sequence[Example], declared_labels: Sequence[str] = (), column: str = "") -> None:
        self.subject = _subject(column)
        self.examples = [example for example in examples if example.columns["references"]]
        self.declared_labels = list(declared_labels)  # by a `ClassLabel` column
        in_order = sorted(self.examples, key=lambda example: (example.key, example.columns["references"]))
        self.tuning = list({example.key: example for example in in_order if example.split == TUNING}.values())
        self.texts = [example.columns["references"][0].strip() for example in self.tuning]

    def recurring(self, items_in: Callable[[list[str]], Iterable[Hashable]]) -> set[Any]:
        """The items, such as labels or keys, that two independent examples have. Any other may be private."""
        groups = defaultdict(set)
        for example in self.examples:
            for item in items_in(example.columns["references"]):
                groups[item].add(example.group)
        return {item for item, own in groups.items() if len(own) > 1}

    @functools.cached_property
    def recurring_labels(self) -> set[Any]:
        """The `label_key` of each label that two independent examples have."""
        return self.recurring(lambda texts: map(label_key, texts))

    @functools.cached_property
    def one_off_share(self) -> float:
        """The share of the tuning references that are too rare or too long to be labels."""
        return self.share(lambda text: word_count(text) > LABEL_WORDS or label_key(text) not in self.recurring_labels)

    def share(self, test: Callable[[str], Any]) -> float:
        return sum(bool(test(text)) for text in self.texts) / len(self.texts)

    @property
    def sample(self) -> Any:
        """A reference to quote in a message, from an example with several if there is one."""
        longest = max((example.columns["references"] for example in self.tuning), key=len)
        if len(longest) > 1:
            return longest
        return next((text for text in self.texts if "," in text), self.texts[0])


class TaskType:
    """How references are read, scored and constrained, and what answers them without a model."""

    name: str  # as `task=` takes it
    meaning: str  # of a reference, for a user who has to choose
    metric: str
    no_model_baselines: Sequence[NoModelBaseline] = (COMMONEST_ANSWER, NEAREST_ANSWER)
    fewest_tokens = FEWEST_TOKENS
    line_stops: Sequence[str] = ("\n", "\n\n")  # what a base model writes before it makes up another example

    def __init__(self, references: References) -> None:
        self.references = references
        self.constraint: Setting = {}  # for constrained decoding
        self.labels: list[str] = []  # that the constraint allows
        self.public_names: set[str] = set()  # the labels or fields that an export may name
        self.notes: list[str] = []  # on how the references were read

    @classmethod
    def fits(cls, references: References) -> bool:
        raise NotImplementedError

    def read(self, references: list[str]) -> list[str]:
        """One example's references as they are scored and shown. Raises ValueError if they do not suit the task."""
        return references

    def instructions(self, fields: Sequence[str]) -> list[str]:
        """Ways to tell a model the task, for an input of these named parts. They quote no example."""
        return []

    def answer_format(self) -> str:
        """A sentence that may follow any instruction."""
        return ""

    def sentence_stops(self) -> list[str]:
        """Stop strings that end an answer after its first sentence."""
        return []

    def decodings(self) -> tuple[list[Setting], list[Setting]]:
        """The decoding settings to try, and further ones for when there is time."""
        return [beams(3)], [beams(5), best_of(5, "vote")]

    def sufficient_length(self, count_tokens: Callable[[str], int]) -> int:
        """A `max_new_tokens` that holds the answers, so that no setting gains because another is cut off."""
        return max(16 * math.ceil(1.5 * self.answer_length(count_tokens) / 16), self.fewest_tokens)

    def answer_length(self, count_tokens: Callable[[str], int]) -> int:
        """The tokens of the longest choice, or else of all but the longest few references."""
        if "choices" in self.constraint:
            return max(map(count_tokens, self.constraint["choices"]))
        lengths = [count_tokens(text) for text in self.references.texts[:1000]]
        return math.ceil(np.quantile(lengths or [USUAL_TOKENS], 0.95))

    def harmless(self, stops: Iterable[str]) -> list[str]:
        """The stop strings that leave every tuning example a whole reference."""
        accepted = [self.read(example.columns["references"]) for example in self.references.tuning]
        return [stop for stop in stops if not any(all(_cuts(stop, text) for text in texts) for texts in accepted)]


def _subject(column: str) -> str:
    """What the references are, if the name of their column tells."""
    words = regex.findall(r"\p{L}+", regex.sub(r"(?<=\p{Ll})(?=\p{Lu})", " ", column).lower())
    return " ".join(word for word in words if word not in VAGUE_WORDS and len(word) > 1) if "," not in column else ""


def the_input(fields: Sequence[str]) -> str:
    """What an instruction calls the input, such as "the text" or "the premise and the hypothesis"."""
    return " and ".join(dict.fromkeys("the text" if name == "input" else f"the {name}" for name in fields))


def _cuts(stop: str, text: str) -> bool:
    _, _, rest = text.strip().partition(stop)
    if stop.isspace():
        return bool(rest)
    return bool(WORD.search(rest))


def beams(width: int, **more: Any) -> Setting:
    return {"do_sample": False, "num_beams": width, **more}


def best_of(samples: int, select: str) -> Setting:
    return {"do_sample": True, "num_beams": 1, "temperature": 0.5, "candidates": samples, "select": select}


def word_count(text: str) -> float:
    """About how many words a text has. Without spaces, a word counts as two letters, or four in Thai and the like."""
    letters = UNSPACED_LETTER.findall(text)
    spaced = len(UNSPACED_LETTER.sub(" ", text).split())
    return spaced + sum(0.25 if letter < "\u2e80" else 0.5 for letter in letters)
