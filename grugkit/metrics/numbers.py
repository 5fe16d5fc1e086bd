"""Comparing the numbers that two texts give as their answers."""

from decimal import Decimal
from fractions import Fraction

from ..serving.handler_features.numbers import number_in


def answer_as_text(text: str) -> str | None:
    value = number_in(text)
    return None if value is None else as_text(value)


def as_text(value: Fraction | int) -> str:
    """As a decimal, or as a fraction if no decimal is exact."""
    decimal = Decimal(value.numerator) / value.denominator
    if decimal == value:
        return f"{decimal:f}"
    return str(value)


def number_match(prediction: str, reference: str) -> float:
    expected = number_in(reference)
    if expected is None:
        raise ValueError(
            f"number_match needs a number in the reference, such as 1,250.5, 3/4 or 1e-3, got {reference!r:.80}; "
            "write it so, or use exact_match"
        )
    return float(number_in(prediction) == expected)
