"""The words of a text, in any script. Metrics and the choice among candidates both go by these."""

import unicodedata

import regex

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# A letter of a script without spaces, with its marks; or a run of any other letters, digits and marks.
WORD = regex.compile(
    rf"[[{UNSPACED}]&&[\p{{L}}\p{{Nl}}]]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--[[{UNSPACED}]&&[\p{{L}}\p{{Nl}}]]]+",
    regex.V1,
)
ANSWER_UNIT = regex.compile(rf"[{UNSPACED}]\p{{M}}*|[^\s{UNSPACED}]+")
# Punctuation that only shapes a sentence. Signs that are part of a number or a name (3.5, -5, F#, A-) stay.
PUNCTUATION = regex.compile(
    r"(?<=\d)[.,:/*](?=\d)(*SKIP)(*FAIL)|(?<!\w)\.(?=\d)(*SKIP)(*FAIL)"
    r"|[\p{P}--[#%‰&@*/\\_\-]]|`|(?<!\*)\*\*(?!\*)|(?<=\p{L}\p{M}*)-(?=\p{L})|(?<!\S)-+(?!\S)",
    regex.V1,
)
INSIDE_WORD = regex.compile(r"(?<=\p{L})['’](?=\p{L})|(?<=\b\p{L})\.(?=\p{L}\b)|(?<=\d),(?=\d{3}(?!\d))")
# An article stands right before a word. The "A" of "A, C", "A C" or "A-list" is a letter.
ARTICLE = regex.compile(
    r"(?<![\w'’.])(?:(?i:the|an)(?:\s+|-)|a(?:\s+|-)|A\s+(?!\p{Lu}(?![\w'’-])))(?=[\"'“‘(\[*`\p{Sc}#]*\w)"
)


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def folded(text: str) -> str:
    return composed(composed(text).casefold())


def answer_words(text: str) -> list[str]:
    """A short answer without case and sentence punctuation. Nothing is normalised down to nothing."""
    text = folded(text).replace("−", "-")
    return ANSWER_UNIT.findall(PUNCTUATION.sub(" ", INSIDE_WORD.sub("", text.replace("–", "-")))) or text.split()


def normalised(text: str) -> tuple[str, ...]:
    """A short answer as `exact_match` compares it: its words, without an article at the start."""
    text = composed(text)
    article = ARTICLE.search(text)
    if article and not WORD.search(text, endpos=article.start()):
        text = text[: article.start()] + text[article.end() :]
    return tuple(answer_words(text))
