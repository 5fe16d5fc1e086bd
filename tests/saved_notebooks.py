"""Run notebooks in a fresh folder, and save each with its output and a digest of the code that made it.

python tests/saved_notebooks.py [notebooks/03_atmic.ipynb ...]
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"


def code_digest(notebook):
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    return hashlib.sha256(json.dumps(code).encode()).hexdigest()[:16]


def run_and_save(file):
    notebook = nbformat.read(file, 4)
    options = {"timeout": 3600, "record_timing": False, "coalesce_streams": True, "store_widget_state": False}
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, **options).execute(cwd=folder)
    for cell in notebook.cells:
        if cell.cell_type == "code":  # without a kernel, a widget would show as an error
            cell.outputs = [output for output in cell.outputs if WIDGET not in output.get("data", {})]
    notebook.metadata["code_digest"] = code_digest(notebook)
    nbformat.write(notebook, file)


if __name__ == "__main__":
    for file in sys.argv[1:] or NOTEBOOKS:
        print(Path(file).name, flush=True)
        run_and_save(file)
