"""The metrics that have a name."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from . import calls, choices, numbers, structured, text

SAMPLES = object()  # in an example that is scored, the key of all its texts under this setting


class Definition(NamedTuple):
    scores: Callable[..., list[float]]  # of a prediction and its example: one, or one for each reference
    needs_references: bool = True
    compares_text: bool = True
    lower_is_better: bool = False
    kind: str = "built-in"  # which runs from 0 to 1; or "sacrebleu", "evaluate" or "function"
    answer: Callable[..., str | None] | None = None  # what it reads out of a prediction, given its example
    for_column: Callable[..., "Definition"] | None = None  # if how it reads a reference depends on all the examples


def _each(compare: Callable[[str, str], float], **traits: Any) -> Definition:
    return Definition(lambda prediction, example: [compare(prediction, r) for r in example["references"]], **traits)


def _alone(score: Callable[[str], float], **traits: Any) -> Definition:
    return Definition(lambda prediction, _: [score(prediction)], needs_references=False, **traits)


def _sacrebleu(name: str, prediction: str, example: Mapping[str, Any], **options: Any) -> list[float]:
    return [text.from_sacrebleu(name, prediction, example["references"], **options)]


def _choice_match(examples: Sequence[Mapping[str, Any]] | None = None) -> Definition:
    metric = choices.ChoiceMatch(examples)
    return Definition(metric.scores, answer=metric.answer, for_column=_choice_match)


BUILT_IN = {
    **{
        kind + ending: _each(functools.partial(text.rouge, kind=kind, stem="stem" in ending, stock="stock" in ending))
        for ending in ("", "_stem", "_stock", "_stock_stem")
        for kind in ("rouge1", "rouge2", "rougeL", "rougeLsum")
    },
    "exact_match": _each(text.exact_match),
    "exact_match_strict": _each(text.exact_match_strict),
    "f1": _each(text.f1),
    "number_match": _each(numbers.number_match, answer=lambda prediction, _: numbers.answer_as_text(prediction)),
    "choice_match": _choice_match(),
    "json_match": _each(structured.json_match, compares_text=False),
    "json_fields": _each(structured.json_fields, compares_text=False),
    "tool_call_match": _each(calls.tool_call_match, compares_text=False),
    "sentence_bleu": Definition(functools.partial(_sacrebleu, "sentence_bleu"), kind="sacrebleu"),
    "sentence_chrf": Definition(functools.partial(_sacrebleu, "sentence_chrf"), kind="sacrebleu"),
    "repetition": _alone(text.repetition, lower_is_better=True),
    "valid_json": _alone(structured.valid_json),
    "distinct": Definition(lambda one, example: [text.distinct(example.get(SAMPLES, [one]))], needs_references=False),
}
