"""The number that a text gives as its answer."""

from fractions import Fraction

import regex

from .answers import final_answer, is_denied, without_lead_in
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
# 1,250; 1,00,000; 64 000. A number that begins with 0 has no groups, so the comma of 0,125 is a decimal one.
GROUPED = r"(?!0)\d{1,3}(?:(?:,\d{2})*(?:,\d{3})+|(?:\p{Zs}\d{3})+(?!-\p{L}))(?!\d)(?:\.\d+)?"
DECIMAL = rf"(?:\d+(?:\.\d+)?|(?<!{IN_A_WORD}|\.)\.\d+)(?:[eE][-+]?\d{{1,3}}(?!\d))?"
SCALES = {  # a power of ten, and the words for it. A letter counts only after a sum of money.
    2: r"hundred\b",
    3: r"thousands?\b|tausend\b|тыс\w*|千(?![克米瓦卡万萬])|(?<=\p{Sc}[\d.,]+)k\b",
    4: r"[万萬]|만(?=\s?[원명개]|\s?\d)",
    5: r"lakhs?\b",
    6: r"million(?:s|en)?\b|mill(?:ón|ones)\b|mio\b|млн\b|миллион\w*|百[万萬]|(?<=\p{Sc}[\d.,]+)mn?\b",
    7: r"crores?\b|千[万萬]",
    8: r"[亿億억]",
    9: r"billions?\b|milliard(?:s|en?)?\b|mrd\b|bn\b|млрд\b|миллиард\w*|(?<=\p{Sc}[\d.,]+)b\b",
    12: r"trillions?\b|billionen\b",
}
SCALE = rf"(?:\\text\{{)?[\p{{Zs}}-]?(?P<scale>(?i:{'|'.join(f'(?P<e{n}>{words})' for n, words in SCALES.items())}))"
NUMBER = regex.compile(
    rf"(?:(?<!{IN_A_WORD})(?P<minus>-))?\p{{Sc}}?(?:(?P<whole>\d+) +(?=\d+/[1-9]))?"
    rf"(?P<digits>{GROUPED}|\d+/[1-9]\d*|{DECIMAL})(?: ?{SCALE})*",
    regex.V1,
)
# Digits that are only a part of something: 2^3, \sqrt{2}, \frac{x}{4}, 3:45, 1,5, 2\pi, 3½.
FUNCTION = r"\\(?:sqrt|log|ln|sin|cos|tan|pi/|[dt]?frac)\s*[{(]?|\b(?:sqrt|log|ln|sin|cos|tan|exp)\("
PART_BEFORE = regex.compile(rf"(?r)(?:\d[,.:/]|\d\*\*|[\^√][{{(]?|\}}\{{|{FUNCTION})\Z")
PART_AFTER = regex.compile(r"\s*(?:\\pi|π|\\sqrt|√|\^|\*? ?(?:sqrt|pi)\b)|\p{No}|\}\{|[,.:/]\d")
AFTER_A_SCALE = regex.compile(rf"\d ?(?:{SCALE})+ ?\Z", regex.V1)  # the 5000 of 3万5000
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
        return [value_of(number) for number in NUMBER.finditer(result)] or [None]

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
            return self.at_start(sentence[equals.end() :]) or [value_of(number)]
        alternative = OR.match(sentence, number.end())
        if alternative:
            return [value_of(number), *self.at_start(sentence[alternative.end() :])]
        return [value_of(number)]

    def at_end(self, text: str) -> list[Fraction | None]:
        numbers = list(NUMBER.finditer(text))
        if not numbers or numbers[-1].end() < len(text):
            return []
        if text[: numbers[-1].start()].rstrip().endswith("="):  # "18 / 2 = 9 is correct" checks a step
            return []
        return [value_of(numbers[-1])]

    def fallback(self, text: str) -> list[Fraction | None]:
        """The last number."""
        return [value_of(number) for number in list(NUMBER.finditer(text))[-1:] if not is_denied(number)]


def value_of(number: regex.Match) -> Fraction | None:
    """The value of a matched number, or None if its digits are no plain number."""
    text = number.string
    before = text[max(number.start() - 16, 0) : number.start()]
    if len(number[0]) > MOST_DIGITS or PART_BEFORE.search(before) or PART_AFTER.match(text, number.end()):
        return None
    if AFTER_A_SCALE.search(before) or (number["scale"] and regex.match(r" ?\d", text, pos=number.end())):
        return None
    value = int(number["whole"] or 0) + Fraction(regex.sub(r"[,\p{Zs}]", "", number["digits"]))
    for power in SCALES:
        value *= 10 ** (power * len(number.captures(f"e{power}")))
    return -value if number["minus"] else value


def plainly(text: str) -> str:
    for pattern, plain in TYPESETTING:
        text = pattern.sub(plain, text)
    return text


def number_in(text: str) -> Fraction | None:
    return final_answer(plainly(text), NumberReader())
