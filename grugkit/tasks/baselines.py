"""The no-model baselines. Each is fitted on tuning rows."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..examples.cells import transcript
from ..serving.handler_features.bm25 import FewShotIndex

Fields = Mapping[str, Any]  # an input, as the values of the template's fields
MOST_CHARACTERS = 20_000  # that are read of one input
MOST_TO_FIT = 3_000  # rows, which keeps fitting to seconds
MOST_FEATURES = 20_000


class NoModelBaseline(NamedTuple):
    name: str
    answer: Callable[[FewShotIndex, Sequence[Fields]], list[str]]  # given the tuning rows, an answer to each input


def _commonest_answer(rows: FewShotIndex, inputs: Sequence[Fields]) -> list[str]:
    ((answer, _),) = Counter(row["reference"] for row in rows).most_common(1)
    return [answer] * len(inputs)


def _nearest_answer(rows: FewShotIndex, inputs: Sequence[Fields]) -> list[str]:
    answers = []
    for fields in inputs:
        nearest = rows.nearest(fields.values(), list(fields), 1, leave_out=True)
        answers.append(nearest[0]["reference"] if nearest else "")
    return answers


def _input_unchanged(rows: FewShotIndex, inputs: Sequence[Fields]) -> list[str]:
    """Answer with the input: its last turn, or the field whose words the tuning references share most."""

    def overlap(name: str) -> float:
        pairs = [(set(_last_text(row[name]).split()), set(row["reference"].split())) for row in rows[:MOST_TO_FIT]]
        return sum(len(ours & theirs) / len(ours | theirs) for ours, theirs in pairs)

    copied = max(inputs[0], key=overlap)
    return [_last_text(fields[copied]) for fields in inputs]


def _last_text(value: Any) -> str:
    if isinstance(value, list):
        value = value[-1].get("content") or ""
    return value[:MOST_CHARACTERS]


def _linear_classifier(rows: FewShotIndex, inputs: Sequence[Fields]) -> list[str]:
    """Classify by TF-IDF of character n-grams, which suit any script."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    def text_of(row: Fields) -> str:
        return "\n".join(transcript(row[name]) for name in inputs[0])[:MOST_CHARACTERS]

    training = rows[:MOST_TO_FIT]
    labels = [row["reference"] for row in training]
    if len(set(labels)) < 2:
        return _commonest_answer(rows, inputs)
    features = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, max_features=MOST_FEATURES)
    classifier = make_pipeline(features, LogisticRegression(C=10, max_iter=1000))
    classifier.fit([text_of(row) for row in training], labels)
    return classifier.predict([text_of(fields) for fields in inputs]).tolist()


COMMONEST_ANSWER = NoModelBaseline("the commonest answer", _commonest_answer)
NEAREST_ANSWER = NoModelBaseline("the nearest tuning example's answer", _nearest_answer)
INPUT_UNCHANGED = NoModelBaseline("the input unchanged", _input_unchanged)
LINEAR_CLASSIFIER = NoModelBaseline("TF-IDF and logistic regression", _linear_classifier)
