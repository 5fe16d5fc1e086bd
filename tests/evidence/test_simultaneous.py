"""The verdict for small sets."""

import itertools
import random

import numpy as np
import pytest
from scipy import stats as scipy_stats

import grugkit as gk
from grugkit.evidence import stats


def equal_settings(rng, kind, size, settings):
    """[examples, settings] of equal quality. The baseline is the first."""
    difficulty = rng.beta(2, 4, (size, 1))
    if kind == "graded":
        return np.clip(difficulty + rng.normal(0, 0.1, (size, settings)), 0, 1)
    if kind == "skewed":  # the baseline is steady, and the others are mostly a little better and at times much worse
        return difficulty + (0.1 - rng.gamma(4, 0.025, (size, settings))) * (np.arange(settings) > 0)
    draws = (rng.random((size, settings)) < difficulty).astype(float)
    return draws if kind == "0/1" else np.where(rng.random((size, settings)) < 0.85, draws[:, :1], draws)


@pytest.mark.parametrize("kind", ["graded", "0/1", "mostly tied", "skewed"])
def test_equal_settings_are_rarely_called_better(kind, monkeypatch):
    monkeypatch.setattr(stats, "DRAWS", 400)
    for size, settings in itertools.product([20, 60, 200], [2, 12, 100]):
        rng, runs, better = np.random.default_rng([size, settings]), 400, 0
        for _ in range(runs):
            scores = equal_settings(rng, kind, size, settings)
            gains = scores - scores[:, :1]
            winner = gains[:, gains.mean(axis=0).argmax()]
            if stats.paired_interval(winner)[0] > 0:  # or the wider interval cannot be above 0
                better += stats.paired_interval(winner, critical=stats.max_t_critical_value(gains))[0] > 0
        print(f"{kind}, {size} examples, {settings} settings: better in {better / runs:.1%}")
        assert better / runs <= 0.05


def test_independent_settings_cost_what_sidak_says_and_copies_nothing():
    values = np.random.default_rng(0).normal(0, 1, (2000, 20))
    assert stats.max_t_critical_value(values) == pytest.approx(
        scipy_stats.norm.ppf((1 + 0.95 ** (1 / 20)) / 2), abs=0.1
    )
    assert stats.max_t_critical_value(values + 3) == pytest.approx(stats.max_t_critical_value(values), abs=0.15)
    assert stats.max_t_critical_value(values[:, [0] * 20]) == pytest.approx(1.96, abs=0.1)


def noisy(gain):
    return lambda text, row: random.Random(f"{row['id']} {text}").gauss(gain * (row["new_tokens"] == 3), 0.1)


def sweep(model, examples, gain=0.12, **options):
    options = {"metric": noisy(gain), "store": "s.db", "progress": False, **options}
    return gk.sweep(model, examples, {"max_new_tokens": range(1, 9)}, **options)


def test_every_setting_runs_on_every_example_and_the_interval_is_wider_than_a_plain_one(model, examples, echo):
    results = sweep(model, examples, verdict="simultaneous")
    scores, verdict = results.outputs.pivot(index="id", columns="max_new_tokens", values="lambda"), results.verdict
    plain = scipy_stats.ttest_rel(scores[3], scores[8]).confidence_interval()
    assert scores.shape == (48, 8) and scores.notna().all(axis=None) and results.best["max_new_tokens"] == 3
    assert (verdict.outcome, verdict.units, verdict.tried_before) == ("better", 48, 0)
    assert 1.25 < np.ptp(verdict.interval) / (plain.high - plain.low) < 1.6
    assert "simultaneous CI" in str(verdict) and "held-out" not in str(verdict)
    assert gk.Results.open("s.db").verdict == verdict == sweep(model, examples, verdict="simultaneous").verdict
    assert results.confirm({"max_new_tokens": 2}).tried_before == 0


@pytest.mark.parametrize("order", [("holdout", "simultaneous"), ("simultaneous", "holdout")])
def test_switching_methods_is_a_second_try(model, examples, echo, order):
    first, second = (sweep(model, examples, verdict=method).verdict for method in order)
    assert (first.tried_before, second.tried_before) == (0, 1)
    assert "second try" in str(second) and "second try" not in str(first)


def test_it_is_a_second_try_also_after_the_baseline_won(model, examples, echo):
    sweep(model, examples, metric=lambda text, row: row["new_tokens"])
    assert "second try" in str(sweep(model, examples, verdict="simultaneous").verdict)


def test_an_unclear_verdict_points_to_it_and_races_and_ranges_refuse_it(model, examples, echo):
    assert 'verdict="simultaneous"' in str(sweep(model, examples[:20]).verdict)
    for options, message in [({"race": True}, "race=True"), ({"trials": 3}, "ranges")]:
        with pytest.raises(ValueError, match=message):
            sweep(model, examples, verdict="simultaneous", **options)
    with pytest.raises(ValueError, match="did you mean 'holdout'"):
        sweep(model, examples, verdict="heldout")


@pytest.mark.parametrize("as_served", [False, True])
def test_in_16_bits_it_says_that_it_ran_in_batches(llama, examples, as_served):
    model = gk.load(llama, gk.Profile(defaults={"max_new_tokens": 8}), dtype="bfloat16")
    results = sweep(model, examples[:4], verdict="simultaneous", as_served=as_served)
    assert ("ran in batches" in str(results.verdict), results.work["tree"] > 0) == (not as_served, not as_served)
