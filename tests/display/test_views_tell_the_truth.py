"""Blanks, small slices, second metrics, corpus scores and cut-off outputs, in every view."""

import math
import re

import pytest

import grugkit as gk

COLUMNS = {
    "note": ["no", None, "nothing", "", math.nan, "none of these"],
    "flag": [0, 1.0, None, 1, 0.0, 10],
    "cell": ["0", "1.0", "", "1", "0.0", "10"],
    "item": ["item 1", "item 10", None, "item 21", "1.5 items", "no 1."],
}


def length(text, example):
    return len(text) / 8 * (example["id"] % 2)


@pytest.fixture
def results(model, echo):
    rows = [
        {"input": f"q{n}", "answer": "a b c", **{name: cells[n] for name, cells in COLUMNS.items()}} for n in range(6)
    ]
    return gk.sweep(model, rows, {"max_new_tokens": [3]}, metric=length, holdout=0, progress=False)


@pytest.mark.parametrize(
    ("column", "wanted", "ids"),
    [
        ("note", "no", [0]),
        ("note", "none", [5]),
        ("note", "nan", []),
        ("note", "an", []),
        ("note", "(blank)", [1, 3, 4]),
        *((column, *case) for column in ("flag", "cell") for case in [("0", [0, 4]), ("1", [1, 3]), ("1.0", [1, 3])]),
        ("flag", ".", []),
        ("item", "1", [0, 5]),
        ("item", "item", [0, 1, 3, 4]),
    ],
)
def test_the_browser_filters_by_what_a_cell_holds(results, column, wanted, ids):
    browser = results.browse()
    browser.order.value = "as in the data"
    browser.column.value = column
    browser.wanted.value = wanted
    shown = []
    for place in range(1, browser.place.max + 1):
        browser.place.value = place
        shown += map(int, re.findall(r"Id (\d+)\.", browser.view.value))
        assert ">nan<" not in browser.view.value
    assert shown == ids


@pytest.mark.parametrize(("metric", "widest"), [("corpus_bleu", 100), ("sentence_chrf", 100), ("exact_match", 1)])
def test_small_and_blank_slices_are_marked_and_stay_in_the_metrics_range(model, echo, metric, widest):
    texts = gk.sweep(model, [{"input": "q"}], {"max_new_tokens": [3]}, metric=length, holdout=0).outputs["output"]
    kinds = ["one", "two", "two", None, None, *["many"] * 12]
    rows = [{"input": f"q{n}", "answer": texts[n % 2], "kind": kind} for n, kind in enumerate(kinds)]
    metric = gk.Metric(metric, options={"effective_order": True} if metric == "corpus_bleu" else {})
    results = gk.sweep(model, rows, {"max_new_tokens": [3]}, metric=metric, holdout=0)
    assert results.slices("kind", setting=1)[["gain_low", "gain_high"]].abs().max().max() <= widest
    (axes,) = results.plot("slices", x="kind", setting=1).axes
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert labels == ["many (n = 12)", "one (n = 1, too few)", "two (n = 2, too few)", "(blank) (n = 2, too few)"]
    assert max(map(abs, axes.get_xlim())) <= 1.02 * widest


def test_each_sides_share_of_cut_off_outputs_is_its_own(model, monkeypatch):
    rows = [{"input": f"q{n}"} for n in range(40)]
    sides = gk.sweep(model, rows, [], metric=length, store=None).examples
    ends = set(sides.query("split == 'tuning'")["id"][:7])
    monkeypatch.setattr(
        type(model.backend),
        "run",
        lambda _, tasks, *__: ((task, [70, 2] if task.example["id"] in ends else [70] * 8) for task in tasks),
    )
    results = gk.sweep(model, rows, [], metric=length)
    share = 1 - 7 / (sides["split"] == "tuning").sum()
    assert results.table["cut_off"].item() == pytest.approx(share)
    expected = (
        f"on the tuning examples, {share:.0%} of the baseline's; on the held-out examples, 100% of the baseline's"
    )
    assert expected in results.verdict.sentence


def test_a_second_metric_shows_in_every_view(results):
    results = gk.Results.open().rescore([length, gk.Metric(lambda text, _: -len(text), name="brevity")])
    assert results.slices("flag", setting=1, metric="brevity")["gain"].tolist() == [5] * 4
    assert results.compare(1, metric="brevity")["gain"].tolist() == [5] * 6
    browser = results.browse(1)
    assert "brevity -8.000" in browser.view.value and "brevity -3.000" in browser.view.value
    browser.metric.value = "brevity"
    assert "B gains +5.000 brevity" in browser.view.value
    assert "B gains +5.000 brevity" in results.browse(1, metric="brevity")._repr_html_()
    with pytest.raises(ValueError, match="no metric 'f1', only length, brevity"):
        results.slices("flag", metric="f1")


@pytest.mark.parametrize("name", ["bleu", "chrf"])
def test_one_example_has_a_sentence_score_and_the_report_marks_what_was_cut_off(model, echo, name):
    texts = gk.sweep(model, [{"input": "q"}], {"max_new_tokens": [3]}, metric=length, holdout=0).outputs["output"]
    rows = [{"input": f"q{n}", "answer": texts[1]} for n in range(4)]
    metric = gk.Metric(f"corpus_{name}", options={"effective_order": True} if name == "bleu" else {})
    results = gk.sweep(model, rows, {"max_new_tokens": [3]}, metric=metric, holdout=0)
    assert f"B gains +100.000 sentence_{name}" in results.browse().view.value
    page = results.report("report.html").read_text()
    assert f"tuning examples, in sentence_{name}" in page and f"{texts[1]} [cut off]" in page
    assert results.compare()["winner_cut_off"].all()
