"""The number that a text gives as its answer."""

from fractions import Fraction

import regex

from .answers import final_answer, without_lead_in
from .words import UNSPACED

# Ways to typeset a number, and what each stands for.
TYPESETTING = [
    (regex.compile(pattern), plain)
    for pattern, plain in (
        (r"\{([,.])\}", r"\1"),
        (r"(?<=\d)(?:\\[, ]|[~'’٬])(?=\d{3}(?!\d))", ","),
        (r"(?<=\d)[．٫](?=\d)", "."),
        (r"(?:\bnegative |[负負]|マイナス)(?=\d)|[−－﹣]|(?<!\d ?)–(?=\d)", "-"),
        (r"\\[!,;]|\\(?=[$%])|\^\{?\\circ\}?|(?<=\b(?:[ckm]?m|ft|in|units?)\}?)\^\{?[23]\}?", ""),
        (r"(?<=\d)(?=\\[dt]?frac)", " "),
        (r"\\[dt]?frac\s*(?|\{\s*(-?\d+)\s*\}|(\d))\s*(?|\{\s*(\d+)\s*\}|(\d))", r"\1/\2"),
    )
]
# After one of these, "-" is a hyphen or a subtraction. Some scripts put no space before a sign.
IN_A_WORD = rf"[[\w)]--[{UNSPACED}\p{{Hangul}}ー]]"
GROUPED = r"\d{1,3}(?:(?:,\d{2})*(?:,\d{3})+|(?:\p{Zs}\d{3})+(?!-\p{L}))(?!\d)(?:\.\d+)?"  # 1,250; 1,00,000; 64 000
DECIMAL = rf"(?:\d+(?:\.\d+)?|(?<!{IN_A_WORD}|\.)\.\d+)(?:[eE][-+]?\d{{1,3}}(?!\d))?"
NUMBER = regex.compile(
    rf"(?:(?<!{IN_A_WORD})(?P<minus>-))?\p{{Sc}}?(?:(?P<whole>\d+) +(?=\d+/[1-9]))?"
    rf"(?P<digits>{GROUPED}|\d+/[1-9]\d*|{DECIMAL})",
    regex.V1,
)
# Digits that are only a part of something: 2^3, \sqrt{2}, \frac{x}{4}, 3:45, 1,5, 2\pi, 3½.
PART_BEFORE = regex.compile(r"(?r)(?:\d[,.:/]|[\^√][{(]?|\}\{|\\(?:sqrt|log|ln|sin|cos|tan|pi/|[dt]?frac)\s*[{(]?)\Z")
PART_AFTER = regex.compile(r"\s*(?:\\pi|π|\\sqrt|√|\^)|\p{No}|\}\{|[,.:/]\d")
MOST_DIGITS = 1000  # a model can loop on digits, past what int() will read

SENTENCE_END = regex.compile(r"[.!?,;](?=\s|\Z)|[\n。，]")
LIST_START = regex.compile(r"[ \t:*]*\n\s*1[.)] +\S")
VARIABLE = regex.compile(r"\A\p{L}\w* *=")
# After a number and its unit.
OPERATION = regex.compile(r"(?: ?[\p{L}%]+){0,2}\)? *(?:[-+*/×÷x]|\\(?:times|cdot|div)) *[(\p{Sc}]*\d")
EQUALS = regex.compile(r"(?: ?[\p{L}%]+){0,2} *=")
OR = regex.compile(r" or \p{Sc}?(?=-?\d)")


class NumberReader:
    def boxed(self, text: str) -> list[Fraction | None]:
        _, _, result = text.rpartition("=")
        return [_value(number) for number in NUMBER.finditer(result)]

    def at_start(self, text: str) -> list[Fraction | None]:
        """A calculation stands for its result, so "6 * 7 = 42" gives 42."""
        if LIST_START.match(text):
            return []
        text = without_lead_in(VARIABLE.sub("", without_lead_in(text)))
        sentence = SENTENCE_END.split(text, maxsplit=1)[0]
        number = NUMBER.match(sentence)
        if not number:
            return []
        if OPERATION.match(sentence, number.end()):
            _, _, result = sentence.partition("=")
            return self.at_start(result)
        equals = EQUALS.match(sentence, number.end())
        if equals:
            return self.at_start(sentence[equals.end() :]) or [_value(number)]
        alternative = OR.match(sentence, number.end())
        if alternative:
            return [_value(number), *self.at_start(sentence[alternative.end() :])]
        return [_value(number)]

    def at_end(self, text: str) -> list[Fraction | None]:
        numbers = list(NUMBER.finditer(text))
        if not numbers or numbers[-1].end() < len(text):
            return []
        if text[: numbers[-1].start()].rstrip().endswith("="):  # "18 / 2 = 9 is correct" checks a step
            return []
        return [_value(numbers[-1])]

    def fallback(self, text: str) -> list[Fraction | None]:
        """The last number."""
        return [_value(number) for number in list(NUMBER.finditer(text))[-1:]]


def _value(number: regex.Match) -> Fraction | None:
    """None if the digits are no plain number."""
    text = number.string
    before = text[max(number.start() - 12, 0) : number.start()]
    if len(number[0]) > MOST_DIGITS or PART_BEFORE.search(before) or PART_AFTER.match(text, number.end()):
        return None
    value = int(number["whole"] or 0) + Fraction(regex.sub(r"[,\p{Zs}]", "", number["digits"]))
    return -value if number["minus"] else value


def number_in(text: str) -> Fraction | None:
    for pattern, plain in TYPESETTING:
        text = pattern.sub(plain, text)
    return final_answer(text, NumberReader())
