"""The widget, by its controls and in JupyterLab. Under `echo`, 2 tokens read "bb" and the baseline's 8 "hhhhhhhh"."""

import os
import subprocess
import sys

import nbformat
import pytest
from jupyter import CHROMIUM, lab
from test_tables_and_figures import NASTY, Page

import grugkit as gk


@pytest.fixture
def results(model, echo):
    """With 9 tokens, example n gains n - 1 on the baseline."""
    rows = [{"id": f"e{n}", "input": f"{NASTY} {n}", "n": n, "kind": ["odd", "odder"][n % 2]} for n in range(6)]
    metric = gk.Metric(lambda _, row: (row["n"] - 1) * (row["new_tokens"] == 9), name="m")
    return gk.sweep(model, rows, {"max_new_tokens": [2, 9]}, metric=metric, holdout=0)


def shown(browser):
    return "".join(Page(browser.view.value).texts)


def test_ordering_stepping_and_filtering(results):
    browser = results.browse()
    assert "1 of 6 tuning examples. Id e5. B gains +4.000" in shown(browser) and browser.previous.disabled
    browser.next.click()
    assert "2 of 6 tuning examples. Id e4" in shown(browser)
    browser.order.value = "largest loss first"
    assert "1 of 6 tuning examples. Id e0. B gains -1.000" in shown(browser)
    browser.column.value, browser.wanted.value = "kind", "odd"
    assert "1 of 3 " in shown(browser) and set(browser.wanted.options) == {"odd", "odder"}
    browser.wanted.value = "DER"
    assert "1 of 3 tuning examples. Id e1" in shown(browser)
    browser.ending.value = "neither cut off"
    assert "No example passes" in shown(browser) and browser.next.disabled
    assert all(name in browser._repr_html_() for name in ("Id e5", "Id e0"))


def test_a_setting_that_did_not_run_on_the_held_out_side(model, examples, echo):
    browser = gk.sweep(model, examples, {"max_new_tokens": [2, 9]}, metric=lambda _, row: row["new_tokens"]).browse()
    browser.side.value = "holdout"
    assert "1 of 19 held-out examples" in shown(browser)
    browser.second.value = 1
    assert "Only the winner, the baseline" in shown(browser)


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH, or in GRUGKIT_CHROMIUM")
def test_in_jupyterlab(results, tmp_path):
    from playwright.sync_api import expect

    cell = nbformat.v4.new_code_cell("import grugkit as gk\ngk.Results.open().browse()")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata=kernel), "browse.ipynb")
    expect.set_options(timeout=120_000)
    with lab(tmp_path) as show:
        page = show("browse.ipynb")
        expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")
        page.locator(".jp-Notebook .cm-content").click()
        page.keyboard.press("Control+Enter")
        widget = page.locator(".widget-vbox")
        expect(widget).to_contain_text("Id e5")
        expect(page.get_by_text("Run this cell")).to_be_hidden()
        widget.get_by_label("B", exact=True).select_option(label="1: greedy, max_new_tokens 2")
        expect(widget).to_contain_text("1 of 6 tuning examples. Id e0")
        widget.get_by_role("button", name="Next").click()
        expect(widget).to_contain_text("2 of 6 tuning examples. Id e1")
        expect(widget).to_contain_text(f"{NASTY} 1")
        assert widget.locator("span[style*=underline]").all_inner_texts() == ["hhhhhhhh", "bb"]
        assert widget.locator("script, mjx-container").count() == 0


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH, or in GRUGKIT_CHROMIUM")
def test_a_saved_notebook_shows_the_static_view_alone(results, tmp_path):
    from playwright.sync_api import expect

    bundle = results.browse()._repr_mimebundle_()
    static = {"text/html": bundle.pop("text/html")}
    outputs = [nbformat.v4.new_output("display_data", data) for data in (static, bundle)]
    cell = nbformat.v4.new_code_cell("results.browse()", outputs=outputs)
    notebook = nbformat.v4.new_notebook(cells=[cell], metadata={"kernelspec": {"name": "python3", "display_name": "3"}})
    nbformat.write(notebook, "saved.ipynb")
    expect.set_options(timeout=120_000)
    with lab(tmp_path) as show:
        data = {"JUPYTER_DATA_DIR": str(tmp_path / ".jupyter" / "JUPYTER_DATA_DIR")}
        subprocess.run([sys.executable, "-m", "jupyter", "trust", "saved.ipynb"], env=os.environ | data, check=True)
        page = show("saved.ipynb")
        expect(page.get_by_text("Run this cell")).to_be_visible()
        expect(page.get_by_text("Error displaying widget")).to_have_count(1)
        expect(page.get_by_text("Error displaying widget")).to_be_hidden()
