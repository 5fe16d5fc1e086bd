"""Seeded simulations of the verdict and its intervals."""

import numpy as np
import pandas as pd
import pytest
from conftest import sized
from scipy import stats as scipy_stats

from grugkit.evidence import stats
from grugkit.evidence.explaining import Wording, judge
from grugkit.evidence.scores import MetricSpec


def outcome(candidate, baseline, scale=None):
    tables = [
        pd.DataFrame({"m": scores, "new_tokens": 5.0, "decoded_tokens": 5.0, "cost": 14.0, "prompt_tokens": 9.0})
        for scores in (candidate, baseline)
    ]
    return judge(*tables, [scale or MetricSpec("m")], Wording("the winner"))


def equal_settings(rng, kind, size):
    """[examples, 8 settings] of equal quality, with examples of varied difficulty."""
    difficulty = rng.beta(2, 4, (size, 1))
    if kind == "graded":
        return np.clip(difficulty + rng.normal(0, 0.1, (size, 8)), 0, 1)
    draws = (rng.random((size, 8)) < difficulty).astype(float)
    return draws if kind == "binary" else np.where(rng.random((size, 8)) < 0.85, draws[:, :1], draws)


@pytest.mark.parametrize("size", [15, 50, 200])
@pytest.mark.parametrize("kind", ["graded", "binary", "binary, mostly agreeing"])
def test_equal_settings_are_rarely_called_better(kind, size):
    rng, runs, better = np.random.default_rng(size), sized(200, 600), 0
    for _ in range(runs):
        scores = equal_settings(rng, kind, size)
        better += outcome(scores[:, 1], scores[:, 0]).outcome == "better"
    print(f"{kind}, {size} held out: better in {better / runs:.1%}")
    assert better / runs <= 0.05


def test_a_true_gain_is_found():
    rng, base = np.random.default_rng(0), np.full(100, 0.4)
    found = np.mean([outcome(base + rng.normal(0.05, 0.15, 100), base).outcome == "better" for _ in range(2000)])
    print(f"better in {found:.1%}")
    assert found >= 0.85


@pytest.mark.parametrize("size", [10, 20, 50])
@pytest.mark.parametrize(("wins", "losses"), [(0.05, 0.01), (0.2, 0.1), (0.4, 0.4), (0.1, 0.0)])
def test_the_paired_interval_covers_for_0_1_scores(size, wins, losses):
    rng = np.random.default_rng(0)
    draws = rng.choice([1, -1, 0], (1500, size), p=[wins, losses, 1 - wins - losses])
    assert np.mean([low <= wins - losses <= high for low, high in map(stats.paired_interval, draws)]) >= 0.93


def test_intervals_agree_with_scipy():
    assert stats.mean_interval([0] * 12) == pytest.approx((0, 1.96**2 / (12 + 1.96**2)), abs=1e-5)  # Wilson's
    values = np.random.default_rng(0).normal(0.1, 0.2, 2000)
    student = tuple(scipy_stats.ttest_1samp(values, 0).confidence_interval())
    assert stats.mean_interval(values) == pytest.approx(student)
    assert stats.paired_interval(values) == pytest.approx(student, abs=2e-4)


def test_outcomes():
    zeros = np.zeros(20)
    assert outcome(zeros + 1, zeros).outcome == "better"
    assert outcome(zeros[:9] + 1, zeros[:9]).outcome == "unclear"
    assert outcome(zeros, zeros).outcome == "keep"
    assert outcome(zeros + 1, zeros, MetricSpec("m", lower_is_better=True)).outcome == "keep"
    assert outcome(zeros, zeros + 2, MetricSpec("m", lower_is_better=True)).gain == 2
    close = outcome(np.r_[1, 1, 1, zeros[3:]], np.r_[zeros[1:], 1])
    assert (close.outcome, close.needed) == ("unclear", 160)  # (2.8 * 0.447 / 0.1) ** 2
    assert "about 160 held-out examples" in str(close)
