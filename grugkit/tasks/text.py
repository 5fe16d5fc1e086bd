"""Tasks whose answers are open: a number, a short answer, or a longer text."""

import statistics
from collections.abc import Iterable, Sequence

import regex

from ..examples.cells import transcript
from ..metrics.labels import WHOLE_FLOAT
from ..serving.handler import Setting
from ..serving.handler_features.numbers import NUMBER, number_in, plainly
from .base import FEW_ONE_OFFS, References, TaskType, beams, best_of, the_input, word_count
from .baselines import COMMONEST_ANSWER, INPUT_UNCHANGED, NEAREST_ANSWER

SHORT_WORDS = 6
SUMMARY_SHARE = 0.5  # of the input's words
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
        """Whether nearly all references are numbers, and neither codes with leading zeros nor a closed set."""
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

    def instructions(self, fields: Sequence[str]) -> list[str]:
        return [f"Solve this step by step. {self.answer_format()}", "Solve this. Answer with the number only."]

    def answer_format(self) -> str:
        return "End with 'The answer is' and the number."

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

    def instructions(self, fields: Sequence[str]) -> list[str]:
        order = f"Give the {self.references.subject}" if self.references.subject else "Answer the question"
        return [f"{order}. {self.answer_format()}", f"{order} with a few words from the text."]

    def answer_format(self) -> str:
        return "Answer in a few words."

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

    def instructions(self, fields: Sequence[str]) -> list[str]:
        """Ask for a summary if the references are much shorter than the inputs, or else to rewrite or respond."""
        text = the_input(fields)
        orders = [f"Rewrite {text} correctly and fluently.", f"Describe everything in {text}.", f"Respond to {text}."]
        inputs = [word_count(transcript(example.columns["input"])) for example in self.references.tuning]
        if self._words() < SUMMARY_SHARE * statistics.median(inputs):
            orders = [f"Summarize {text}.", f"State the main point of {text}."]
        if self.references.subject:
            orders.append(f"Write the {self.references.subject} for {text}.")
        return [f"{order} {self.answer_format()}" for order in orders]

    def answer_format(self) -> str:
        return f"Use about {self._words()} words."

    def _words(self) -> int:
        return round(statistics.median(map(word_count, self.references.texts)))

    def decodings(self) -> tuple[list[Setting], list[Setting]]:
        usual = [beams(3), beams(1, repetition_penalty=1.1)]
        wider = [beams(3, length_penalty=0.5), beams(5), beams(1, no_repeat_ngram_size=4), best_of(8, "consensus")]
        return usual, wider


def _are_open(references: References) -> bool:
    return references.one_off_share > FEW_ONE_OFFS and not references.declared_labels


def _are_short(references: References) -> bool:
    return statistics.median(map(word_count, references.texts)) <= SHORT_WORDS
