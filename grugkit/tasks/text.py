"""Tasks whose answers are open: a number, a short answer, or a longer text."""

import statistics
from collections.abc import Iterable

import regex

from ..metrics.labels import WHOLE_FLOAT
from ..serving.handler import Setting
from ..serving.handler_features.numbers import NUMBER, number_in, plainly
from .base import FEW_ONE_OFFS, References, TaskType, beams, best_of, word_count
from .baselines import COMMONEST_ANSWER, INPUT_UNCHANGED, NEAREST_ANSWER

SHORT_WORDS = 6
NEARLY_ALL = 0.9  # of the references. The rest are then named as broken, and do not change the task.
DENSE = 0.75  # of the whole numbers from the least to the greatest
FINAL_NUMBER = regex.compile(r"(?:####|\\boxed\{)\s*-?\d[\d,.]*\}?\W*\Z")
CODE = regex.compile(r"0\d+")


def fill_their_range(texts: Iterable[str]) -> bool:
    """Whether these are whole numbers with few gaps between them, as ratings and class ids are."""
    spellings = {WHOLE_FLOAT.sub(r"\1", text) for text in texts}
    if not spellings or not all(regex.fullmatch(r"-?[0-9]{1,4}", text) for text in spellings):
        return False
    values = set(map(int, spellings))
    return len(values) >= DENSE * (max(values) - min(values) + 1)


class Number(TaskType):
    name = "number"
    meaning = "the answer is any number, in any spelling"
    metric = "number_match"
    fewest_tokens = 128  # to work it out
    line_stops = ("\n\n",)

    @classmethod
    def fits(cls, references: References) -> bool:
        """Codes with leading zeros are no numbers, and nor is a closed set of them."""
        if references.share(lambda text: NUMBER.fullmatch(plainly(text)) or FINAL_NUMBER.search(text)) < NEARLY_ALL:
            return False
        if references.share(CODE.fullmatch) or references.declared_labels:
            return False
        if fill_their_range(references.texts):
            return references.one_off_share > FEW_ONE_OFFS
        return references.one_off_share > 0

    def read(self, references: list[str]) -> list[str]:
        for text in references:
            if number_in(text) is None:
                raise ValueError(f"the reference {text!r:.80} is no number")
        return references

    def decodings(self) -> tuple[list[Setting], list[Setting]]:
        return [beams(2)], [beams(4), best_of(5, "vote_number")]


class ShortAnswer(TaskType):
    name = "short_answer"
    meaning = "the answer is a few words of any kind"
    metric = "f1"
    no_model_baselines = (COMMONEST_ANSWER, NEAREST_ANSWER, INPUT_UNCHANGED)

    @classmethod
    def fits(cls, references: References) -> bool:
        return _are_open(references) and _are_short(references)

    def sentence_stops(self) -> list[str]:
        stops = self.harmless([".", "。", "\n"])
        ends_sentences = "." in stops or ("。" in stops and any("。" in text for text in self.references.texts))
        return stops if ends_sentences and self.references.tuning else []


class Text(ShortAnswer):
    name = "text"
    meaning = "the answer is a sentence or more"
    metric = "rougeL"

    @classmethod
    def fits(cls, references: References) -> bool:
        return _are_open(references) and not _are_short(references)

    def decodings(self) -> tuple[list[Setting], list[Setting]]:
        usual = [beams(3), beams(1, repetition_penalty=1.1)]
        wider = [beams(3, length_penalty=0.5), beams(5), beams(1, no_repeat_ngram_size=4), best_of(8, "consensus")]
        return usual, wider


def _are_open(references: References) -> bool:
    return references.one_off_share > FEW_ONE_OFFS and not references.declared_labels


def _are_short(references: References) -> bool:
    return statistics.median(map(word_count, references.texts)) <= SHORT_WORDS
