"""macro_f1 and the figure of confusions."""

import random

import pytest
from sklearn.metrics import f1_score

import grugkit as gk


@pytest.mark.parametrize("seed", range(8))
def test_it_equals_scikit_learns_over_the_labels_in_the_references(seed):
    rng = random.Random(seed)
    references = rng.choices(["x", "y", "z", "w"], weights=[8, 4, 2, 1], k=rng.choice([1, 5, 40]))
    predictions = [text if rng.random() < 0.5 else rng.choice(["x", "y", "z", "w", "none", ""]) for text in references]
    expected = f1_score(references, predictions, labels=sorted(set(references)), average="macro", zero_division=0)
    written = [f" {text.upper()}." if text else "" for text in predictions]
    assert gk.score(written, references, "macro_f1")["macro_f1"][0] == pytest.approx(expected)


def test_a_sweep_ranks_by_it_and_draws_the_mistakes(model):
    rows = [{"input": f"question {n * 37}", "reference": "xxyzx"[n % 5]} for n in range(50)]
    gk.sweep(model, rows, {"choices": ["x", "y", "z"], "temperature": [2]}, metric="macro_f1", progress=False)
    results = gk.Results.open()
    sides = dict(iter(results.outputs.query("setting == 1").merge(results.examples).groupby("split")))
    for side, score in (("tuning", results.table["macro_f1"][0]), ("holdout", results.verdict.score)):
        right = sides[side]["references"].str[0]
        assert score == pytest.approx(f1_score(right, sides[side]["output"], labels=right.unique(), average="macro"))

    (axes,) = results.plot("confusion").axes
    cells = {("xyz"[text.get_position()[1]], "xyz"[text.get_position()[0]]): text.get_text() for text in axes.texts}
    assert cells == sides["holdout"].groupby([right, "output"]).size().map(str).to_dict()
    (axes,) = results.plot("confusion", setting=0).axes
    assert axes.get_xticklabels()[-1].get_text() == "(no label)"
