"""What a user meets in a notebook: rows as inputs, samples, slices, figures, and slips of the hand."""

import datetime
import re
import warnings

import pandas as pd
import pytest
import tiny
from test_tables_and_figures import Page

import grugkit as gk
from grugkit.backends.local.backend import LocalBackend

ROWS = [{"input": f"question {n}", "n": n} for n in range(40)]


def tokens(_, row):
    return row["new_tokens"]


def sweep(model, rows=ROWS, space=None, **options):
    return gk.sweep(model, rows, space or {"max_new_tokens": [9]}, **{"metric": tokens, "holdout": 0, **options})


def text_of(html):
    return "".join(Page(html).texts)


def test_a_row_of_the_examples_is_an_input(model):
    talk = [{"role": "user", "content": "Hi"}]
    for given in ("Hi", talk):
        row = gk.read_examples([{"input": given, "reference": "x"}]).iloc[0]
        assert model.explore(row, []).table["output"][0] == model.generate(row) == model.generate(given)
        assert model.prompt(row) == model.prompt(given)
    with pytest.raises(ValueError, match="needs the field 'input', and this dict has 'article'"):
        model.explore({"article": "Hi"})
    by_field = model.with_profile(model.profile.replace(template="{article}"))
    assert by_field.explore({"article": "Hi"}, []).table["output"][0] == model.generate("Hi")


def test_line_breaks_are_marks_and_take_no_room():
    pair = tiny.scripted(tiny.model(), tiny.tokenizer(), "a\nb" + "\n" * 30 + "c")
    model = gk.load(pair, gk.Profile(defaults={"max_new_tokens": 40}))
    exploration = model.explore("Hi", [])
    assert "a⏎b⏎×30 c" in repr(exploration) and "a⏎b⏎×30 c" in text_of(exploration._repr_html_())
    results = sweep(model, ROWS[:1], {"max_new_tokens": [39]})
    for html in (results.outputs._repr_html_(), results.browse().view.value):
        assert "a\nb⏎×30 c" in text_of(html)


def test_order_gain_and_ending_use_all_samples(model):
    results = sweep(model, space={"temperature": [2.0]}, metric=tiny.letters, samples=3)
    outputs = results.outputs
    scores = outputs.groupby(["id", "setting"])["letters"].mean().unstack()
    gains = scores[1] - scores[0]
    table = results.compare(1).set_index("id")
    assert table["gain"].to_dict() == pytest.approx(gains.to_dict())
    assert table["gain"].abs().round(9).is_monotonic_decreasing
    browser = results.browse(1)
    browser.order.value = "largest loss first"
    assert f"B gains {gains.min():+.3f}" in text_of(browser.view.value) and "means of 3" in browser.view.value
    browser.ending.value = "either cut off"
    cut = outputs.query("finish_reason == 'length'")["id"].nunique()
    assert f"1 of {cut} tuning" in text_of(browser.view.value)


def test_a_whole_value_that_this_side_lacks_picks_no_rows(model, echo):
    held_out = set(sweep(model, holdout=0.3).outputs.query("split == 'holdout'")["id"])
    rows = [{**row, "language": "en" if row["n"] in held_out else "en-GB"} for row in ROWS]
    browser = sweep(model, rows, holdout=0.3).browse()
    browser.column.value, browser.wanted.value = "language", "en"
    assert "No example passes" in browser.view.value


def test_the_browser_says_which_is_better_and_follows_a_confirm(model, echo):
    results = sweep(
        model, space={"max_new_tokens": [2, 5]}, metric=gk.Metric(tokens, lower_is_better=True), holdout=0.3
    )
    browser = results.browse()
    assert "B is better by 6.000 tokens (lower is better)" in text_of(browser.view.value)
    browser.side.value, browser.second.value = "holdout", 2
    results.confirm(2)
    assert "B is better by 3.000" in text_of(browser.view.value)
    results.confirm({"max_new_tokens": 12})
    browser.second.value = 3
    assert "A is better by 4.000" in text_of(browser.view.value)


DAY = datetime.datetime(2024, 1, 1)
QUARTERS = [
    "2024-01-01 to 2024-01-10",
    "2024-01-11 to 2024-01-20",
    "2024-01-21 to 2024-01-30",
    "2024-01-31 to 2024-02-09",
]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (lambda n: n + 1, ["1 to 10", "11 to 20", "21 to 30", "31 to 40"]),
        (lambda n: [10, 2, 1][n % 3], [1, 2, 10]),
        (lambda n: 1990 + n % 20 if n else None, [*range(1990, 2010), pd.NA]),
        (lambda n: DAY + datetime.timedelta(days=n), QUARTERS),
        (lambda n: f"00{n % 2}", ["000", "001"]),
    ],
)
@pytest.mark.parametrize("saved", [False, True])
def test_slices_of_numbers_years_and_dates(cell, expected, saved, model, echo):
    table = pd.DataFrame([{"input": row["input"], "x": cell(row["n"])} for row in ROWS])
    table.to_csv("rows.csv", index=False)
    results = sweep(model, "rows.csv" if saved else table)
    for each in (results, gk.Results.open()):
        assert list(map(str, each.slices("x")["x"])) == list(map(str, expected))
    assert results.plot("slices", x="x").png()


def test_titles_and_notes_are_true(model, echo):
    results = sweep(model, space={"max_new_tokens": list(range(1, 12))}, baseline={"max_new_tokens": 11}, holdout=0.3)
    assert "shows 10 of the 11 settings" in repr(results) and "shows 10 of the 11" in results._repr_html_()
    assert "the baseline won" in results.plot("verdict").get_suptitle()
    results = sweep(model, holdout=0.3)
    assert "this is the baseline" in results.plot("verdict", setting=0).get_suptitle()
    for each in (results, gk.Results.open()):
        page = each.report("r.html").read_text()
        assert "losses on the tuning examples" in page and re.search(r"20\d\d-\d\d-\d\d [\d:]+ UTC", page)


def test_the_heatmap_of_a_search_has_the_searched_axes(model, echo):
    space = {"temperature": gk.Range(0.3, 1.5), "top_p": gk.Range(0.3, 0.9), "max_new_tokens": [3, 9]}
    sweep(model, ROWS[:4], space, trials=24)
    (axes,) = gk.Results.open().plot("heatmap").axes
    assert {axes.get_xlabel(), axes.get_ylabel()} == {"temperature", "top_p"}
    assert len(axes.texts) == 9 and [text.get_text() for text in axes.texts].count("not tried") <= 1


def test_an_interrupted_sweep_gives_its_advice_and_resumes_with_a_true_bar(model, monkeypatch, capsys):
    run = LocalBackend.run

    def interrupted(backend, tasks, on_progress):
        yield from run(backend, tasks[:50], on_progress)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="50 new generations saved") as caught:
        patch.setattr(LocalBackend, "run", interrupted)
        sweep(model)
    assert "interrupted" not in [entry.name for entry in caught.traceback]
    assert "same call again" in caught.value._render_traceback_()[0]
    capsys.readouterr()
    sweep(model)
    frames = [tuple(map(int, frame)) for frame in re.findall(r"(\d+)%\|.*?\| (\d+)/80", capsys.readouterr().err)]
    assert frames[1] == (62, 50) and frames[-1] == (100, 80)
    assert all(percent > done / 0.8 - 2 for percent, done in frames)


def test_slips_of_the_hand_work_or_give_the_remedy(model, echo, monkeypatch):
    assert sweep(model, group=["n"]).verdict.units == 40
    assert gk.Results.open(run="1").number == 1
    assert model.generate("Hi", stop="e") == model.generate("Hi", stop_strings=["e"])
    with pytest.raises(TypeError, match=r"Results.open\(run=1\)"):
        gk.Results.open(1)
    with pytest.raises(ValueError, match="join them into a new one"):
        sweep(model, group=["n", "input"])
    with pytest.raises(ValueError, match="samples must be a whole number"):
        sweep(model, samples=None)

    def offline(name):
        raise RuntimeError("no connection")

    monkeypatch.setattr("evaluate.load", offline)
    with pytest.raises(ValueError, match="need no network: sentence_bleu"):
        sweep(model, metric="bleu")


def test_a_file_with_its_own_headers_and_too_few_rows(model, echo, capsys):
    rows = [{"body": f"text {n}", "headline": "a"} for n in range(20)]
    with pytest.raises(ValueError, match="pass reference= .* input= with one of: body, headline"):
        gk.read_examples(rows)
    with pytest.raises(ValueError, match="other columns are: body, headline"):
        sweep(model, gk.read_examples(rows, input="body"), metric="rougeL")
    sweep(model, gk.read_examples(rows, input="body", reference="headline"), holdout=0.3)
    said = capsys.readouterr().err
    assert said.index("too few for a verdict") < said.index("Tuning")


def test_no_false_notes_on_a_group_or_on_logged_replies(model, echo):
    with warnings.catch_warnings(action="error"):
        results = sweep(model, [{**row, "document": f"d{row['n']}"} for row in ROWS], group="document")
    assert not any("never sees" in note for note in results.notes)
    long = model.with_profile(gk.Profile(defaults={"max_new_tokens": 30}))
    logged = sweep(long, space={"max_new_tokens": [2]}).outputs.query("setting == 0")["output"].iloc[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("grugkit.tuning.notes.LONG_REFERENCE", 20)
        with pytest.warns(UserWarning, match="are the baseline's outputs"):
            sweep(long, [{**row, "reference": logged} for row in ROWS])
        with pytest.warns(UserWarning, match="may have been trained on"):
            sweep(long, [{**row, "reference": logged[:25]} for row in ROWS])
