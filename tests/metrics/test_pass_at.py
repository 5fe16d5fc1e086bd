"""pass@k."""

import itertools

import pytest

import grugkit as gk


def has_many_letters(text, example):
    return sum(map(str.isalpha, text)) > 4


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_equals_a_count_over_all_subsets(model, examples, k):
    metrics = [gk.Metric(has_many_letters, pass_at=k), has_many_letters]
    results = gk.sweep(
        model, examples[:8], {"temperature": [1.5]}, metric=metrics, samples=5, holdout=0, progress=False
    )
    name, outputs = f"has_many_letters_pass_at_{k}", results.outputs
    expected = []
    for _, samples in outputs.query("setting == 1").groupby("id"):
        subsets = list(itertools.combinations(samples["has_many_letters"], k))
        expected.append(sum(map(any, subsets)) / len(subsets))
        assert samples[name].tolist() == pytest.approx([expected[-1]] * 5)
    assert 0 < outputs["has_many_letters"].mean() < 1
    assert results.table.set_index("setting")[name][1] == pytest.approx(sum(expected) / 8)
    greedy = outputs.query("setting == 0")
    assert greedy[name].equals(greedy["has_many_letters"])


def test_pass_at_refuses_what_it_cannot_estimate(model, examples):
    def sweep(metric):
        gk.sweep(model, examples[:2], {"temperature": [1]}, metric=metric, samples=2, progress=False)

    with pytest.raises(ValueError, match="samples=3 or more"):
        sweep(gk.Metric("exact_match", pass_at=3))
    with pytest.raises(ValueError, match="0 or 1, and half gave 0.5"):
        sweep(gk.Metric(lambda text, example: 0.5, name="half", pass_at=2))
    with pytest.raises(ValueError, match="1 for right and 0 for wrong, and rougeL"):
        gk.Metric("rougeL", pass_at=2)
    with pytest.raises(ValueError, match="whole number"):
        gk.Metric("exact_match", pass_at=0)
    with pytest.raises(ValueError, match="needs 2 samples"):
        gk.score(["a"], ["a"], gk.Metric("exact_match", pass_at=2))
