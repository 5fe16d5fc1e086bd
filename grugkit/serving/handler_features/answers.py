"""Where a text gives its answer. `number_match` and `choice_match` share this order and these phrases.

1. The last `\\boxed{}` that holds this kind of answer.
2. The first `####` that an answer follows. A model may go on to make up further questions and answer those.
3. The last statement, such as "the answer is C" or "C is correct".
4. Whatever the metric falls back on.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import regex

BOX = regex.compile(r"\\(?:boxed|fbox)\s*(\{(?:[^{}]++|(?1))*+\})")
HASHES = regex.compile(r"(?<!#)####(?!#)(?![ \t*]*\w{1,2}[.):][ \t]+\S)")  # not a heading such as "#### 1. Add"

# A statement is a word for "answer" and a link, or else one of the whole phrases. Each entry is a regular expression.
WORDS_FOR_ANSWER = (
    r"\banswer(?: (?:choice|option))?(?: (?:to|for) [^.:\n]{1,60}?)?",
    r"\b(?:the|my|correct|right|best|final) (?:choice|option)",
    r"\bfinal (?:result|value)",
    r"\b(?:antwort|respuesta|réponse|resposta|risposta|antwoord|odpowiedź|svaret|cevap|yanıt|jawaban(?:nya)?)",
    r"\b(?:ответ|відповідь|хариулт|đáp án|câu trả lời|उत्तर|উত্তর|الإجابة|الجواب|jibu)",
    r"答案|正确选项|正確選項|答え|正解|解答|(?<!오)답|คำตอบ(?:ที่ถูกต้อง)?",
    r"(?<!\w)答",
)
CORRECT = r"here|then|correcta|correcte|correta|corretta|finale?|đúng|الصحيحة"  # these may stand before the link
LINKS = (
    r"(?:is|was|(?:would|should|must|will) be|ist|lautet|es|est|é|è|är|to|adalah|là|это|нь|бол|है|হল|هي|هو|ni)\b",
    r"(?:应该|應該|应|就)?(?:是|为|為|选|選)|は|은|คือ",
    r"""["'*]*\s*[:：=>]|[-–—](?=\s)|\**\s*\n""",  # a label, a key in JSON, a tag or a heading
)
WHOLE_PHRASES = (
    r"\bI(?:'ll|'d| will| would)? (?:choose|pick|select|go with)",
    r"(?:故|所以|因此|应|我)[选選](?:择|擇)?",
)
PHRASES_AFTER = (  # these follow the answer
    r"\bis (?:the )?(?:(?:correct|right|best|final) (?:answer|option|choice|one)|answer)\b",
    r"\b(?:is (?:correct|right)|ist richtig|es correct[ao]|est correcte?)(?=\**\s*(?:[.,;!\n]|\Z|because|since))",
    r"是正确|是正確|正确(?!\w)|が正解|[가이] 정답",
)
# After these, a phrase states nothing.
DISCLAIMERS = (
    r"\b(?:wrong|incorrect|false|tempting|another|falsche|mauvaise|неправильный|неверный) ",
    r"\b(?:if|whether|suppose|assume|assuming) (?:that )?(?:the )?(?:correct )?",
    r"错误的?|錯誤的?|如果|假设|間違った|誤った|不",
)


def _any(patterns: tuple[str, ...]) -> str:
    return f"(?:{'|'.join(patterns)})"


ANSWER_IS = rf"{_any(WORDS_FOR_ANSWER)}(?: (?:{CORRECT}))?[ \t]*{_any(LINKS)}"
BEFORE_ANSWER = regex.compile(rf"(?<!{_any(DISCLAIMERS)})(?:{ANSWER_IS}|{_any(WHOLE_PHRASES)})", regex.I)
AFTER_ANSWER = regex.compile(_any(PHRASES_AFTER), regex.I)
DOUBTED = regex.compile(r"\b(?:if|whether|neither|nor|not)\b[^.,;\n]*\Z", regex.I)
# A value that is only mentioned is no answer where these stand beside it.
DENIED_BEFORE = regex.compile(
    r"(?r)(?:(?:\b(?:not|cannot|never|neither|nor|except|anything but|rules? out|eliminate|nicht|pas|no es|não é|не)"
    r"|n['’]t)(?: (?:be|choose|pick|select|think|it|is|it's|the|answer|option|choice|equal|to))*|不是|不[选選]|排除)"
    r"[\s*_`$(\"']*\Z",
    regex.I,
)
DENIED_AFTER = regex.compile(
    r"[\s*_`$)\"']*(?:(?:is|was|would be) (?:not|wrong|incorrect|false|ruled out)\b|(?:is|was|ca)n['’]t|cannot"
    r"|ist (?:nicht|falsch)|不对|不正确|是?错|では(?:ない|ありません))",
    regex.I,
)
# What may stand between a phrase and the answer.
LEAD_IN = regex.compile(
    r"(?:[\s:：、,*_`\"'“‘「【（(\[{$]|\\(?:text\w*|math\w+)|\\[(\[]|[-–—](?=\s)|≈"
    r"|(?:about|approximately|roughly|exactly|equal to|therefore|thus|then|clearly|simply|indeed|actually|probably"
    r"|(?:most )?likely|option|choice|letter|la|die|вариант)\b|选项|選項|大?约|約|ข้อ)*",
    regex.I,
)
REACH = 300  # characters beside a phrase that are searched for its answer


class Reader(Protocol):
    """Reads one kind of answer. Each method gives the answers that it finds, with None for one that it cannot read."""

    def boxed(self, text: str) -> list[Any]: ...

    def at_start(self, text: str) -> list[Any]: ...

    def at_end(self, text: str) -> list[Any]: ...

    def fallback(self, text: str) -> Sequence[Any]: ...


def final_answer(text: str, reader: Reader) -> Any:
    """The answer that a text gives, or None if it gives none or several at once."""
    answers = set(_candidates(text, reader))
    if len(answers) != 1:
        return None
    return answers.pop()


def without_lead_in(text: str) -> str:
    return LEAD_IN.sub("", text, count=1)


def is_denied(value: regex.Match) -> bool:
    """Whether the text rejects this answer, as it does the B in "It cannot be B" and in "B is wrong"."""
    before = value.string[max(value.start() - REACH, 0) : value.start()]
    return bool(DENIED_BEFORE.search(before) or DENIED_AFTER.match(value.string, value.end()))


def _candidates(text: str, reader: Reader) -> Sequence[Any]:
    boxes = [box[1:-1] for box in BOX.findall(text) if box[1:-1].strip()]
    for box in reversed(boxes):
        answers = reader.boxed(box)
        if answers:
            return answers
    text = BOX.sub("", text)

    for marker in HASHES.finditer(text):
        answers = reader.at_start(text[marker.end() : marker.end() + REACH])
        if answers:
            return answers

    phrases = [*BEFORE_ANSWER.finditer(text), *AFTER_ANSWER.finditer(text)]
    for phrase in sorted(phrases, key=lambda phrase: phrase.end(), reverse=True):
        answers = _stated(text, phrase, reader)
        if answers:
            return answers

    return reader.fallback(text)


def _stated(text: str, phrase: regex.Match, reader: Reader) -> list[Any]:
    if phrase.re is BEFORE_ANSWER:
        return reader.at_start(text[phrase.end() : phrase.end() + REACH])
    before = text[max(phrase.start() - REACH, 0) : phrase.start()]
    if DOUBTED.search(before):
        return []
    return reader.at_end(before.rstrip(" \t*_`$)]\"'”"))
