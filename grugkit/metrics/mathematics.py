"""Comparing answers as mathematics. `final_answer` finds the formula, and math-verify reads and compares it.

Left to itself, math-verify takes any part of a formula that it can read, and compares with an absolute tolerance.
"""

import functools
import unicodedata
from dataclasses import replace
from typing import Any

import regex

from ..common.messages import import_extra
from ..serving.handler_features.answers import BOX, final_answer, is_denied
from ..serving.handler_features.numbers import NUMBER, NumberReader, plainly, value_of
from .numbers import as_text

INLINE = r"(?<!\\)\$((?:\\.|[^$\\])+)\$(?!\d)"  # and not "$5 or $6"
DELIMITED = regex.compile(rf"(?|\$\$(.+?)\$\$|{INLINE}|\\\((.+?)\\\)|\\\[(.+?)\\\])", regex.S)
FUNCTIONS = r"(?<![\\\p{L}])(?:sqrt|(?:arc)?(?:sin|cos|tan)|log|ln|exp|pi)(?!\p{L})"
COMMAND = regex.compile(rf"\\(?:text\w*|math\w+|mbox|begin|end)\{{[^}}]*\}}|\\[a-zA-Z]+|{FUNCTIONS}")
WORD = r"(?<![\w+*/^={-])\p{L}{3,}(?![\w+*/^=({-])"  # and not the product in xyz+1
PROSE = regex.compile(WORD + r"|[^\W\d_]{2}:? \w|[^\P{L}\p{Latin}\p{Greek}]|####")
BEFORE_A_FORMULA = regex.compile(r"\A[\s:：*]*")
SENTENCE_END = regex.compile(r"\**(?:[.?;](?=\s|\Z)|[\n。，]|,? (?=\p{L}{3})(?!" + FUNCTIONS + r")|\Z)")
AND = r"\s*(?:,|,? ?(?:and|or)|\\text\{ ?(?:and|or) ?\})\s*"
NEXT_FORMULA = regex.compile(rf"\${AND}\$(?!\d+(?:[^$]|\Z)*\Z)|\\\){AND}\\\(")
NEXT_BOX = regex.compile(rf"{BOX.pattern}{AND}\\boxed\s*\{{")
FIRST_GROUPS = r"(?<![\d.]|[_^]\{?|frac *)[1-9]\d{0,2}(?:\D{1,3}\d{3})*"  # of a number's digits
# Ways to write a formula that math-verify would misread, and the LaTeX for each.
SPELLINGS = [
    (regex.compile(pattern), latex)
    for pattern, latex in (
        (rf"(?<={FIRST_GROUPS})(?:,?\\[,; !]|\{{,\}}|[~\p{{Zs}}])(?=\d{{3}}(?![\d/]))", ""),
        (r"\\(?:mathrm|text|rm|operatorname) ?\{\s*([ei])\s*\}", r" \1"),
        (r"(?<![\d.^_/])(\d+)(?:\s|\\[,; ])+(\d+)/(\d+)(?![\d.])", r"(\1+\\frac{\2}{\3})"),
        (r"(?<=\d)i\b", " i"),
        (r"(?<=[\d})] ?)(?:\\[,; ]|~)*\\(?:text\w*|mathrm|mbox) ?\{[^{}]*\}(?:\^\{?[23]\}?)?\s*\Z", ""),  # a unit
        (r"(?<=\A[^\p{L}]*\d) (?:[kcm]?[mgl]|s|h|ft|in|lb)(?:\^[23])?\Z", ""),
        (r"√", " sqrt"),
        (r"π", " pi "),
        (r"(?<!\\)sqrt *(\d+(?:\.\d+)?|\p{L}\b)", r"\\sqrt{\1}"),
        (FUNCTIONS, r"\\\g<0>"),
        (r"\*\*", "^"),
        (r"\^(-?\d+(?:\.\d+)?)", r"^{\1}"),
    )
]
IN_BRACKETS = regex.compile(r"(\\sqrt|\^) *(\((?:[^()]++|(?2))*+\))")
SIDE_BY_SIDE = regex.compile(r"(?<![_^]|\\[a-z]+ *)\b\d+(?:\s|\\[,; ])+\d")  # two numbers, which it would add
DECIMALS_WITHIN = 1e-4  # of each other's size. math-verify also wants them equal to six places.
EXACT_WITHIN = 1e-25


def library() -> Any:
    return import_extra("math_verify", "math_match", extra="math")


class FormulaReader:
    """Gives a formula's text. Among words, that is one between delimiters, one that ends a statement, or a number."""

    def boxed(self, text: str) -> list[str]:
        return [text]

    def at_start(self, text: str) -> list[str | None]:
        text = BEFORE_A_FORMULA.sub("", text)
        delimited = DELIMITED.match(text)
        if delimited:
            return [delimited[1]]
        words = SENTENCE_END.split(text, maxsplit=1)[0]
        if _is_a_formula(words) and not NUMBER.fullmatch(words) and regex.search(r"[\d\\]|^.$", words):
            return [words]
        return _as_formulas(NumberReader().at_start(plainly(text)))

    def at_end(self, text: str) -> list[str]:
        return []

    def fallback(self, text: str) -> list[str | None]:
        delimited = list(DELIMITED.finditer(text))
        if delimited:
            return [None if is_denied(delimited[-1]) else delimited[-1][1]]
        if _is_a_formula(text):
            return [text.strip().removesuffix(".")]
        return _as_formulas(NumberReader().fallback(plainly(text)))


def _is_a_formula(text: str) -> bool:
    return bool(text.strip()) and not PROSE.search(COMMAND.sub("", text))


def _as_formulas(numbers: list[Any]) -> list[str | None]:
    """The numbers as text. A decimal stays one, since it may be rounded."""
    return [None if number is None else as_text(number) for number in numbers]


def _as_latex(formula: str) -> str:
    formula = regex.sub(r"[¼-¾⅐-⅞]", lambda sign: " " + unicodedata.normalize("NFKC", sign[0]), formula)
    formula = formula.replace("\N{FRACTION SLASH}", "/")
    formula = NUMBER.sub(lambda number: as_text(value_of(number) or 0) if number["scale"] else number[0], formula)
    for pattern, latex in SPELLINGS:
        formula = pattern.sub(latex, formula)
    while IN_BRACKETS.search(formula):
        formula = IN_BRACKETS.sub(lambda call: f"{call[1]}{{{call[2][1:-1]}}}", formula)
    return " ".join(formula.split())


@functools.lru_cache(maxsize=1024)
def _read(text: str) -> tuple[Any, str] | None:
    """The expression, and the formula that it was read from."""
    text = NEXT_FORMULA.sub(", ", text)
    while NEXT_BOX.search(text):  # several solutions
        text = NEXT_BOX.sub(lambda box: rf"\boxed{box[1][:-1]}, ", text)
    formula = final_answer(text, FormulaReader())
    if formula is None or SIDE_BY_SIDE.search(_as_latex(formula)):
        return None
    config = library().LatexExtractionConfig()
    keeping_letters = replace(config.normalization_config, units=False)  # it would take the h of 2h for hours
    config = replace(config, normalization_config=keeping_letters)
    found = library().parse(f"$${_as_latex(formula)}$$", [config], "no_fallback", "first_match")
    if not found:
        return None
    return found[0], formula.strip()


def answer_as_text(text: str) -> str | None:
    found = _read(text)
    return found[1] if found else None


def math_match(prediction: str, reference: str) -> float:
    expected = _read(reference)
    if expected is None:
        raise ValueError(
            f"math_match needs mathematics in the reference, such as \\frac{{1}}{{2}} or [0, 1), got "
            f"{reference!r:.80}; write it so, or use exact_match"
        )
    found = _read(prediction)
    if found is None:
        return 0.0
    return float(library().verify(expected[0], found[0]) and _are_close(expected[0], found[0]))


def _are_close(first: Any, second: Any) -> bool:
    """Whether two expressions that math-verify takes as equal also agree relative to their size."""
    import sympy

    if first == second or first.has(sympy.UnevaluatedExpr) or second.has(sympy.UnevaluatedExpr):  # a percentage
        return True
    within = DECIMALS_WITHIN if first.has(sympy.Float) or second.has(sympy.Float) else EXACT_WITHIN
    ours = _values(first)
    theirs = _values(second)
    if len(ours) != len(theirs):
        return True
    return all(any(abs(a - b) <= within * abs(a) for b in theirs) for a in ours)


def _values(expression: Any) -> list[Any]:
    """The finite numbers that it is made of, with a fixed value for each variable."""
    import sympy

    if isinstance(expression, sympy.Eq) and expression.lhs.is_Symbol:
        return _values(expression.rhs)
    if isinstance(expression, sympy.MatrixBase):
        return [value for part in expression for value in _values(part)]
    if isinstance(expression, sympy.Set | sympy.Tuple):
        return [value for part in expression.args for value in _values(part)]
    if not isinstance(expression, sympy.Expr):
        return []
    variables = {symbol: sympy.Rational(sum(map(ord, symbol.name.lower())), 79) for symbol in expression.free_symbols}
    try:
        value = expression.evalf(30, subs=variables, strict=True)
    except ArithmeticError:  # it cannot be told from 0
        return [0]
    return [value] if value.is_number and value.is_finite else []
