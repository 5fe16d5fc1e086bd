"""The prompt, the mistakes, dropped settings, long labels and the bar, as someone new meets them."""

import html

import pytest
import tiny

import grugkit as gk
from grugkit.common import progress
from grugkit.display.plots.confusion import short_labels


def sweep(model, examples, space, **options):
    return gk.sweep(model, examples, space, **{"metric": tiny.letters, "progress": False, **options})


def test_the_winners_finished_prompt_is_shown_unless_the_report_leaves_the_data_out(model, examples, echo):
    space = {"template": ["Say <b>{input}"], "max_new_tokens": [12]}
    sweep(model, examples, space)
    results = gk.Results.open()
    shortest = min(results.examples.query("split == 'holdout'")["input"], key=len)
    prompt = html.escape(f"<bos><|user|>Say <b>{shortest}<|end|><|assistant|>")
    assert prompt in results._repr_html_()
    assert prompt in results.report("with.html").read_text()
    assert "question" not in results.report("without.html", examples=0).read_text()


def test_the_browser_lists_mistakes_and_filters_by_reference_and_output(model, echo):
    written = sweep(model, [{"input": "x"}], {"max_new_tokens": [2]}, holdout=0).outputs["output"][1]
    references = [written, "no", "no", written, "never"]
    rows = [{"id": number, "input": f"q{number}", "reference": text} for number, text in enumerate(references)]
    browser = sweep(model, rows, {"max_new_tokens": [2]}, metric="exact_match", holdout=0).browse()

    def listed():
        return sorted(example.id for example in browser._rows["example"])

    browser.order.value = "B's mistakes, worst first"
    assert listed() == [1, 2, 4]
    browser.column.value, browser.wanted.value = "references", "no"
    assert listed() == [1, 2]
    browser.order.value = "as in the data"
    browser.column.value, browser.wanted.value = "B's output", written
    assert listed() == [0, 1, 2, 3, 4]
    browser.column.value = "A's output"
    assert listed() == []


def test_a_setting_that_a_race_dropped_has_no_rank(model, examples, echo):
    text = repr(sweep(model, examples, {"max_new_tokens": [1, 12]}, metric=lambda text, _: len(text), race=True))
    ranks = [line.split()[0] for line in text.splitlines() if "[" in line and "max_new_tokens" in line]
    assert ranks == ["1", "2", "dropped"]
    assert "Dropped settings were stopped early" in text


@pytest.mark.parametrize(
    ("labels", "differences"),
    [
        (
            ["balance_not_updated_after_bank_transfer", "balance_not_updated_after_cheque_or_cash_deposit"],
            ["bank", "cheque"],
        ),
        (["x" * 60 + "a" + "y" * 60, "x" * 60 + "b" + "y" * 60], ["a", "b"]),
        (["a very long label of one kind, and more", "a very long label of one kind"], [",", "kind"]),
        (["short", "another label that is long but unlike it"], ["short", "another label"]),
    ],
)
def test_long_labels_can_be_told_apart(labels, differences):
    shown = short_labels(labels)
    assert len(set(shown)) == len(labels)
    assert max(map(len, shown)) <= 29
    assert all(difference in label for difference, label in zip(differences, shown, strict=True))


@pytest.mark.parametrize(
    ("seconds", "share", "text"),
    [(20, 0.01, ""), (2, 0.5, ""), (10, 0.25, ", about 00:30 left"), (200, 0.1, ", about 30:00 left"), (9, 1, "")],
)
def test_the_bar_estimates_only_once_that_is_sound(seconds, share, text):
    assert progress.time_left(seconds, share) == text


def test_a_bar_of_ten_hours_leaves_a_few_lines_in_a_log(capsys):
    with progress.Bar("Tuning", 36_000, show=True) as bar:
        start = bar.start_t
        for second in range(1, 36_001):
            bar._time = lambda second=second: start + second
            bar.reach(second)
    updates = [part for part in capsys.readouterr().err.split("\r") if part.strip()]
    assert 3 < len(updates) < 16
    assert "100%" in updates[-1]
