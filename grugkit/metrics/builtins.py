"""The built-in metrics, by name."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..serving.handler_features.words import composed
from . import calls, choices, corpus, labels, mathematics, numbers, structured, text

SAMPLES = object()  # in an example that is scored, the key of all its texts under this setting
Columns = Mapping[Any, Any]  # of one example


class Judge(Protocol):
    """A model that scores. `tuning/judging.py` has it."""

    signature: str

    def for_run(self, store: Any, progress: bool) -> "Judge":
        """This judge, keeping its replies in the store, and with a count of its own."""

    def check(self, examples: Sequence[Columns]) -> None: ...

    def scores(self, predictions: Sequence[str], examples: Sequence[Columns]) -> list[float]: ...

    def notes(self) -> list[str]: ...


class Definition(NamedTuple):
    scores: Callable[..., list[float]]  # of a prediction and its example: one, or one for each reference
    needs_references: bool = True
    compares_text: bool = True
    lower_is_better: bool = False
    is_graded: bool = False  # it is known to give scores between right and wrong
    kind: str = "built-in"  # or "judge", which both run from 0 to 1; or "sacrebleu", "evaluate" or "function"
    answer: Callable[..., str | None] | None = None  # what it reads out of a prediction, given its example
    for_column: Callable[..., "Definition"] | None = None  # if how it reads a reference depends on all the examples
    corpus: "corpus.Corpus | None" = None
    judge: Judge | None = None
    first_index: int | None = None  # from which the references count the options, if they are indices


def _each(compare: Callable[[str, str], float], **traits: Any) -> Definition:
    return Definition(lambda prediction, example: [compare(prediction, r) for r in example["references"]], **traits)


def _alone(score: Callable[[str], float], **traits: Any) -> Definition:
    return Definition(lambda prediction, _: [score(prediction)], needs_references=False, **traits)


def _sacrebleu(name: str, prediction: str, example: Mapping[str, Any], **options: Any) -> list[float]:
    return [text.from_sacrebleu(name, prediction, example["references"], **options)]


def _choice_match(options: Mapping[str, Any], examples: Sequence[Columns] | None = None) -> Definition:
    if options not in ({}, {"first_index": 0}, {"first_index": 1}):
        raise ValueError(f"choice_match has one option, first_index, which is 0 or 1; got {options}")
    metric = choices.ChoiceMatch(examples, options.get("first_index"))
    for_column = functools.partial(_choice_match, options)
    return Definition(metric.scores, answer=metric.answer, for_column=for_column, first_index=metric.first)


def _one_field(key: str, examples: Sequence[Columns] = ()) -> Definition:
    references = [text for example in examples for text in example["references"]]
    paths = dict.fromkeys(path for text in references for path in structured.fields_of(text))
    if references and composed(key) not in paths:
        raise ValueError(f"json_fields: no reference has the field {key!r}; they have {', '.join(paths):.300}")
    compare = functools.partial(structured.json_fields, key=key)
    return _each(compare, compares_text=False, for_column=functools.partial(_one_field, key))


def _macro_f1(examples: Sequence[Columns] = ()) -> Definition:
    scorer = corpus.MacroF1(examples)
    return Definition(scorer.sentence_scores, is_graded=True, corpus=scorer, for_column=_macro_f1)


def _math_match() -> Definition:
    mathematics.library()
    return _each(mathematics.math_match, answer=lambda prediction, _: mathematics.answer_as_text(prediction))


def _rouge(kind: str, ending: str) -> Definition:
    compare = functools.partial(text.rouge, kind=kind, stem="stem" in ending, stock="stock" in ending)
    return _each(compare, is_graded=True)


def _distinct(prediction: str, example: Columns) -> list[float]:
    return [text.distinct(example.get(SAMPLES, [prediction]))]


WITHOUT_OPTIONS = {
    **{
        kind + ending: _rouge(kind, ending)
        for ending in ("", "_stem", "_stock", "_stock_stem")
        for kind in ("rouge1", "rouge2", "rougeL", "rougeLsum")
    },
    "exact_match": _each(text.exact_match),
    "exact_match_strict": _each(text.exact_match_strict),
    "f1": _each(text.f1, is_graded=True),
    "set_f1": _each(labels.set_f1, is_graded=True),
    "number_match": _each(numbers.number_match, answer=lambda prediction, _: numbers.answer_as_text(prediction)),
    "json_match": _each(structured.json_match, compares_text=False),
    "json_fields": _each(structured.json_fields, compares_text=False, is_graded=True),
    "tool_call_match": _each(calls.tool_call_match, compares_text=False),
    "repetition": _alone(text.repetition, lower_is_better=True, is_graded=True),
    "valid_json": _alone(structured.valid_json),
    "distinct": Definition(_distinct, needs_references=False, is_graded=True),
}
BUILT_IN = (*WITHOUT_OPTIONS, "choice_match", "math_match", "sentence_bleu", "sentence_chrf", *corpus.FOR_ONE_EXAMPLE)


def built_in(name: str, key: str | None, options: Mapping[str, Any]) -> Definition:
    if name in corpus.CLASSES:
        scorer = corpus.Sacrebleu(name, options)
        return Definition(scorer.sentence_scores, is_graded=True, kind="sacrebleu", corpus=scorer)
    if name in ("sentence_bleu", "sentence_chrf"):
        return Definition(functools.partial(_sacrebleu, name, **options), is_graded=True, kind="sacrebleu")
    if name == "macro_f1":
        return _macro_f1()
    if name == "choice_match":
        return _choice_match(options)
    if name == "math_match":
        return _math_match()
    if name == "json_fields" and key:
        return _one_field(key)
    return WITHOUT_OPTIONS[name]
