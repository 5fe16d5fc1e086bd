"""The notebooks, the README's example and the wheel, used as a newcomer would."""

import contextlib
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import nbformat
import pytest
from conftest import FULL_SIZE, ROOT, sized
from jupyter import CHROMIUM, lab
from jupyter_client import KernelManager
from nbclient import NotebookClient
from saved_notebooks import NOTEBOOKS, code_digest

import grugkit as gk
from grugkit.cli import main
from grugkit.examples import reading

SIZES = {"01_grug": 2, "11_json": 10}  # half of the latter's are held out, and its shots take two more
SHORT_STAND_INS = """
from grugkit.standins import STAND_INS
STAND_INS.update({name: stand_in._replace(max_new_tokens=8) for name, stand_in in STAND_INS.items()})
"""
SMALLER_STAND_INS = """
from grugkit.standins import SMOL as GRANITE
STAND_INS.update({name: STAND_INS[name]._replace(model=GRANITE) for name in ("grug", "drivethru")})
"""


def with_parameters(file, code):
    notebook = nbformat.read(file, 4)
    (top,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    top.source += f"\n{code}"
    return notebook


def at_a_small_size(file):
    """On its real models, with a few examples and short outputs."""
    code = f"SIZE = {SIZES.get(file.stem, 4)}\nOTHER = 'distilbert/distilgpt2'{SHORT_STAND_INS}"
    notebook = with_parameters(file, code + sized(SMALLER_STAND_INS, ""))
    for cell in notebook.cells:
        cell.source = re.sub(r'("max_new_tokens"[:,]) \d+', r"\1 8", cell.source)
    return notebook


def quickstart_on(model, code=""):
    """On as few examples as `tune` takes, with room for the longest label at a token for each byte."""
    return with_parameters(NOTEBOOKS[0], f"MODEL = {str(model)!r}\nSIZE = 50\nTODAY['max_new_tokens'] = 10\n{code}")


def run_to_a_verdict(notebook, **options):
    NotebookClient(notebook, timeout=600, **options).execute()
    answer = notebook.cells[-1].outputs[-1]["data"]["text/html"]
    assert re.search(r"<b>(Better|Unclear|Keep|No better than no model):", answer)
    assert "TqdmWarning" not in nbformat.writes(notebook)


@pytest.fixture(scope="session")
def kernel():
    """One for all notebooks, since importing takes as long as running one."""
    manager = KernelManager(client_class="jupyter_client.asynchronous.AsyncKernelClient")
    manager.start_kernel(env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})  # the stand-ins, also beside a large GPU
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.hub
@pytest.mark.parametrize("file", NOTEBOOKS[1:], ids=lambda file: file.stem)  # the quickstart is below
def test_a_notebook_runs_at_a_small_size(file, kernel, tmp_path):
    notebook = at_a_small_size(file)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"%reset -f\n%cd {tmp_path}"))
    run_to_a_verdict(notebook, km=kernel)


@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_a_committed_notebook_is_small_and_holds_a_clean_run(file):
    cells = [cell for cell in json.loads(file.read_text())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not [
        out for cell in cells for out in cell["outputs"] if out["output_type"] == "error" or out.get("name") == "stderr"
    ]
    assert "widget-view" not in file.read_text()  # which would show as an error where no kernel runs
    assert not re.search("every setting (scored 0|gave the same)|Warning", file.read_text())
    assert "Stand-in model" not in file.read_text() or "export the winner." not in file.read_text()
    assert file.stat().st_size < 500_000 and not re.search(r'["\s]/(home|root|tmp|work|Users)/', file.read_text())


@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_a_saved_notebooks_output_is_that_of_its_code(file):
    notebook = nbformat.read(file, 4)
    assert notebook.metadata.get("code_digest") == code_digest(notebook), f"run tests/saved_notebooks.py {file}"


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH, or in GRUGKIT_CHROMIUM")
def test_in_jupyterlab_the_quickstart_takes_other_headers_and_any_cell_runs_again(llama, tmp_path):
    from playwright.sync_api import expect

    samples = gk.read_examples("tickets")[:50]
    samples.assign(body=samples["input"], headline=samples["references"].str[0])[["body", "headline"]].to_csv("my.csv")
    notebook = quickstart_on(llama, 'DATA, INPUT, REFERENCE = "my.csv", "body", "headline"')
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in cells:
        cell.update(outputs=[], execution_count=None)
    nbformat.write(notebook, "mine.ipynb")
    expect.set_options(timeout=180_000)
    with lab(tmp_path) as show:
        page = show("mine.ipynb")
        expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.get_by_text("Run All Cells", exact=True).click()
        prompts = page.locator(".jp-CodeCell .jp-InputPrompt")
        errors = page.locator('[data-mime-type="application/vnd.jupyter.stderr"]', has_text="Traceback")
        expect(prompts.last.filter(has_text=f"[{len(cells)}]:").or_(errors).first).to_be_attached()
        assert not errors.all_inner_texts()
        for count, index in enumerate(reversed(range(len(cells))), len(cells) + 1):
            page.locator(".jp-CodeCell .cm-content").nth(index).click()
            page.keyboard.press("Control+Enter")
            expect(prompts.nth(index)).to_have_text(f"[{count}]:")
        assert "Traceback" not in page.locator(".jp-Notebook").inner_text()
        expect(page.locator(".jp-Notebook")).to_contain_text("The task is")


def first_lines(name, count, folder):
    file = folder / f"first_{name}.jsonl"
    file.write_bytes(b"".join(reading.bundled_sets()[name].read_bytes().splitlines(keepends=True)[:count]))
    return file


@pytest.mark.hub
def test_the_tutorial_the_readme_the_quickstart_and_the_demo_give_what_they_show(capsys, tmp_path, monkeypatch):
    """All four make the same call of `tune`, so one store saves the later ones from generating.

    The figures that they show are for all of the bundled examples, and so are compared only at the full size.
    """

    def assert_printed(text):
        printed = capsys.readouterr().out
        assert printed.strip()
        assert not FULL_SIZE or printed.split() == text.split()

    if not FULL_SIZE:
        fewer = {name: first_lines(name, lines, tmp_path) for name, lines in [("tickets", 50), ("summaries", 6)]}
        monkeypatch.setattr(reading, "bundled_sets", lambda: fewer)
    blocks = re.findall(r"```(python|text)\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.S)
    names = {}
    for kind, text in blocks:
        if kind == "python":
            exec(text, names)
        else:
            assert_printed(text)
    assert main(["check", "endpoint"]) == 0

    names = {}
    for kind, text in re.findall(r"```(python|text|json)\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[:5]:
        if kind == "python":
            capsys.readouterr()
            exec(text, names)
        elif kind == "text":
            assert_printed(text)
        else:
            config = json.loads(Path("summarizer/handler_config.json").read_text())
            shown = json.loads(f"{{{text}}}")["profile"]
            assert config["profile"]["template"] == shown["template"]
            assert not FULL_SIZE or config["profile"] == shown
    assert Path("classifier/handler.py").is_file()
    in_the_readme = names["results"].verdict

    names = {"display": print}
    for cell in nbformat.read(NOTEBOOKS[0], 4).cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
    assert names["results"].verdict.gain == in_the_readme.gain

    shutil.copytree(".grugkit", "grugkit-demo")
    assert main(["demo"]) == 0
    assert gk.Results.open("grugkit-demo/store.sqlite").verdict.gain == in_the_readme.gain
    for name in ("table.csv", "ranking.png", "endpoint/handler.py"):
        assert Path("grugkit-demo", name).stat().st_size


def test_the_quickstart_says_how_to_export_a_winner_that_needs_examples(model, examples, echo, capsys):
    def length(text, row):
        return len(text)

    space = {"shots": [2], "max_new_tokens": [12]}
    results = gk.sweep(model, examples, space, metric=length, progress=False)
    (cell,) = [cell for cell in nbformat.read(NOTEBOOKS[0], 4).cells if "results.export" in cell.source]
    exec(cell.source, {"results": results, "WITH_EXAMPLES": False})
    assert re.search("Not exported.*with_examples=True", capsys.readouterr().out)
    assert not Path("exports").exists()


def test_the_top_of_the_package_stays_small():
    assert len(list((ROOT / "grugkit").glob("*.py"))) <= 10


@pytest.mark.parametrize(
    "function", [gk.tune, gk.sweep, gk.load, gk.connect, gk.read_examples, gk.score, gk.Metric, gk.Results.export]
)
def test_help_describes_every_argument(function):
    arguments = set(inspect.signature(function).parameters) - {"self"}
    assert set(re.findall(r"^    (\w+): ", inspect.getdoc(function), re.M)) == arguments


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], anchor


@pytest.mark.hub
def test_a_bare_notebook_installs_the_wheel_beside_its_torch_and_runs_the_quickstart(llama, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", ".", ROOT], check=True, capture_output=True)
    venv.create("fresh", with_pip=False)
    # The dependencies come from this environment. Its editable grugkit does not, as that takes a .pth file of its own.
    (site,) = Path("fresh").glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    @contextlib.contextmanager
    def fresh_kernel():
        manager = KernelManager(client_class="jupyter_client.asynchronous.AsyncKernelClient")
        manager.kernel_spec.argv[0] = str(tmp_path / "fresh" / "bin" / "python")
        try:
            yield manager
        finally:
            manager.shutdown_kernel(now=True)

    notebook = quickstart_on(llama)
    (install,) = re.findall(r"`(%pip install .*?)`", notebook.cells[0].source)
    notebook.cells[:0] = map(nbformat.v4.new_code_cell, [install, "import grugkit\nprint(grugkit.__file__)"])
    with fresh_kernel() as manager:
        run_to_a_verdict(notebook, km=manager)
    coming_back = nbformat.v4.new_notebook(
        cells=[notebook.cells[-1], nbformat.v4.new_code_cell("results.plot('cost')")]
    )
    with fresh_kernel() as manager:
        NotebookClient(coming_back, km=manager, timeout=600).execute()
    assert all("image/png" in cell.outputs[0]["data"] for cell in coming_back.cells)
    assert Path(notebook.cells[1].outputs[0].text.strip()).is_relative_to(tmp_path)
    assert [folder.name.split("-")[0] for folder in site.glob("*.dist-info")] == ["grugkit"]
    assert subprocess.check_output(["fresh/bin/grugkit", "--version"], text=True).split() == ["grugkit", gk.__version__]
