"""Tables, figures and pages, and that users' text stays text in them."""

import csv
import re
from html.parser import HTMLParser

import openpyxl
import pandas as pd
import pytest
import tiny

import grugkit as gk
from grugkit.display.plots.settings import frontier
from grugkit.evidence.scores import MetricSpec

NASTY = "=1+1 <script>alert(1)</script> $x^$ \\(y\\)"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def results(model, examples):
    space = {"num_beams": [1, 2], "max_new_tokens": [2, 8, 12]}
    return gk.sweep(model, examples, space, metric=gk.Metric(lambda text, _: len(text), name="length"), progress=False)


@pytest.fixture
def nasty():
    model = gk.load(tiny.scripted(tiny.model(), tiny.tokenizer(), NASTY), gk.Profile(defaults={"max_new_tokens": 3}))
    space = {"max_new_tokens": [99], "stop_strings": [["$\\bad$<i>"], ["zz"]]}
    metric = gk.Metric(lambda text, _: len(text), name="<i>$\\bad$")
    return gk.sweep(
        model, [{"id": "@id", "input": NASTY, "reference": NASTY, "own": NASTY}], space, metric=metric, holdout=0
    )


def test_html_shows_text_as_text(nasty):
    quoting = [
        nasty.outputs._repr_html_(),
        nasty.outputs.tail(2)._repr_html_(),
        nasty.compare()._repr_html_(),
        nasty.slices("own")._repr_html_(),
        nasty.browse()._repr_html_(),
        nasty.browse().view.value,
        gk.load(tiny.scripted(tiny.model(), tiny.tokenizer(), NASTY))
        .explore("x", {"max_new_tokens": [99]})
        ._repr_html_(),
        nasty.report("r.html").read_text(),
    ]
    for html in [*quoting, nasty._repr_html_(), nasty.verdict._repr_html_(), nasty.table._repr_html_()]:
        page = Page(html)
        assert not page.tags & {"script", "i"}
        assert not any(re.search(r"\$.+\$|\\\(", text) for text in page.texts if not text.startswith("\nbody"))
    assert all(NASTY in "".join(Page(html).texts) for html in quoting)


def test_spreadsheets_get_no_formulas(nasty):
    with nasty.save("o.csv", "outputs").open(encoding="utf-8-sig") as stream:
        row = list(csv.DictReader(stream))[1]
    assert (row["output"], row["id"]) == ("'" + NASTY, "'@id")
    cells = [cell for row in openpyxl.load_workbook(nasty.save("o.xlsx", "outputs")).active for cell in row]
    assert NASTY in [cell.value for cell in cells] and "f" not in {cell.data_type for cell in cells}


@pytest.mark.parametrize("kind", ["ranking", "effects", "heatmap", "cost", "verdict", "slices"])
def test_figures_draw_whatever_the_labels_hold(nasty, kind):
    assert nasty.plot(kind, x="own" if kind == "slices" else None)._repr_png_().startswith(b"\x89PNG")


def test_figures_show_the_tables_numbers(results):
    table = results.table
    axes = results.plot().axes[0]
    assert axes.collections[-1].get_offsets()[:, 0].tolist() == table["length"].tolist()
    assert ["baseline" in label.get_text() for label in axes.get_yticklabels()] == table["baseline"].tolist()
    grid = results.plot("heatmap", x="num_beams", y="max_new_tokens").axes[0].images[0].get_array()
    assert grid.tolist() == table.pivot(index="max_new_tokens", columns="num_beams", values="length").values.tolist()
    with pytest.raises(ValueError, match="these vary: num_beams, max_new_tokens"):
        results.plot("heatmap", x="top_p")


def test_the_frontier():
    table = pd.DataFrame({"cost": [1, 2, 2, 3, 4], "m": [0.2, 0.1, 0.5, 0.5, 0.6]})
    assert frontier(table, MetricSpec("m")).index.tolist() == [0, 2, 4]
    assert frontier(table, MetricSpec("m", lower_is_better=True)).index.tolist() == [0, 1]


def test_the_report_needs_no_other_file(results):
    page = Page(results.report("deep/report.html").read_text())
    assert len(page.links) == 5 and all(link.startswith("data:image/png") for link in page.links)
    assert "question" in "".join(page.texts) and "question" not in "".join(
        Page(results.report("r.html", examples=0).read_text()).texts
    )


def test_a_small_loss_is_shown_beside_large_gains(model, examples):
    metric = gk.Metric(lambda text, example: -len(text) / 100 if example["id"] == "e0" else len(text), name="length")
    results = gk.sweep(model, examples, {"min_new_tokens": [30], "max_new_tokens": [30]}, metric=metric, holdout=0)
    whole, few = results.compare(), results.compare(n=4, columns="topic")
    assert whole.query("gain < 0")["id"].tolist() == ["e0"] and few["id"].tolist() == [*whole["id"][:3], "e0"]
    assert few["topic"].tolist() == [f"t{int(name[1:]) // 2}" for name in few["id"]]
    quoted = [text for text in Page(results.report("r.html", examples=4).read_text()).texts if re.match(r"e\d+$", text)]
    assert quoted == few["id"].tolist()
    with pytest.raises(ValueError, match="did you mean 'topic'"):
        results.compare(columns=["topics"])


def test_compare_puts_big_gains_and_losses_first(results):
    frame = results.compare({"max_new_tokens": 2})
    assert frame["gain"].tolist() == (frame["chosen"].str.len() - frame["baseline"].str.len()).tolist()
    assert frame["gain"].abs().is_monotonic_decreasing and len(results.compare(n=3)) == 3
    assert set(frame["id"]) == set(results.outputs.query("split == 'tuning'")["id"])


def test_the_cheapest_setting_within_a_margin(results):
    assert results.cheapest(0) == results.best
    assert (results.cheapest(100)["num_beams"], results.cheapest(100)["max_new_tokens"]) == (1, 2)


def test_latency_sends_real_requests_through_the_handler(results, model, monkeypatch):
    generate, lengths = model.model.generate, []
    monkeypatch.setattr(model.model, "generate", lambda **k: lengths.append(k["max_new_tokens"]) or generate(**k))
    frame = results.latency(requests=3)
    assert lengths == [8, 12] * 4 and frame["requests"].to_dict() == {"baseline": 3, "winner": 3}
