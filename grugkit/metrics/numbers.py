"""The number that a text gives as its answer."""

from fractions import Fraction

import regex

BOX = regex.compile(r"\\(?:boxed|fbox)\s*(\{(?:[^{}]++|(?1))*+\})")
# LaTeX that only typesets a number, and what it stands for.
TYPESETTING = [
    (regex.compile(pattern), plain)
    for pattern, plain in (
        (r"\{([,.])\}", r"\1"),
        (r"(?<=\d)\\,(?=\d{3})", ","),
        (r"\\[!,;]|\\(?=[$%])|\^\{?\\circ\}?|(?<=\b(?:[ckm]?m|ft|in|units?)\}?)\^\{?[23]\}?", ""),
        (r"(?<=\d)(?=\\[dt]?frac)", " "),
        (r"\\[dt]?frac\s*(?|\{\s*(-?\d+)\s*\}|(\d))\s*(?|\{\s*(\d+)\s*\}|(\d))", r"\1/\2"),
    )
]
NUMBER = regex.compile(
    r"(?:(?<![\w)])(?P<minus>[-−])\p{Sc}?)?(?:(?P<whole>\d+) +(?=\d+/[1-9]))?"
    r"(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+/[1-9]\d*|(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}\b)?)"
)
# Digits that are only a part of something: 2^3, \sqrt{2}, \frac{x}{4}, 3:45, 1,5, 2\pi, 3½.
PART_BEFORE = regex.compile(r"(?r)(?:\d[,.:/]|[\^√][{(]?|\}\{|\\(?:sqrt|log|ln|sin|cos|tan|pi/|[dt]?frac)\s*[{(]?)\Z")
PART_AFTER = regex.compile(r"\s*(?:\\pi|π|\\sqrt|√|\^)|\p{No}|\}\{")
MOST_DIGITS = 1000  # a model can loop on digits, past what int() will read


def number_match(prediction: str, reference: str) -> float:
    expected = answer(reference)
    if expected is None:
        raise ValueError(
            f"number_match needs a number in the reference, such as 1,250.5, 3/4 or 1e-3, got {reference!r:.80}; "
            "write it so, or use exact_match"
        )
    return float(answer(prediction) == expected)


def answer(text: str) -> Fraction | None:
    """What the last box holds, or else the last number. None if that is no plain number."""
    boxes = [box for box in BOX.findall(text) if box[1:-1].strip()]
    if boxes:
        _, _, text = boxes[-1][1:-1].rpartition("=")
    for pattern, plain in TYPESETTING:
        text = pattern.sub(plain, text)
    numbers = list(NUMBER.finditer(text))
    if not numbers or (boxes and len(numbers) > 1):
        return None
    last = numbers[-1]
    before = text[max(last.start() - 12, 0) : last.start()]
    if len(last[0]) > MOST_DIGITS or PART_BEFORE.search(before) or PART_AFTER.match(text, last.end()):
        return None
    value = int(last["whole"] or 0) + Fraction(last["digits"].replace(",", ""))
    return -value if last["minus"] else value
