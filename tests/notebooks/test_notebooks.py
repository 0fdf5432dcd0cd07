"""The notebooks run, use only the public API, and are committed without outputs."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))

parametrize_notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def test_notebooks_are_found():
    assert len(NOTEBOOKS) >= 3


@parametrize_notebooks
def test_is_committed_without_outputs(path):
    assert not any(cell.outputs for cell in get_code_cells(nbformat.read(path, as_version=4)))


@parametrize_notebooks
def test_uses_only_the_public_api(path):
    source = "\n".join(cell.source for cell in get_code_cells(nbformat.read(path, as_version=4)))
    assert "from reticent." not in source
    assert "import reticent." not in source


@pytest.mark.slow
@parametrize_notebooks
def test_runs_without_warnings_and_shows_its_figures(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": tmp_path}}
    NotebookClient(notebook, timeout=600, kernel_name="python3", resources=resources).execute()

    outputs = [output for cell in get_code_cells(notebook) for output in cell.outputs]
    assert not [output.text for output in outputs if "Warning:" in output.get("text", "")]
    displays = [output.data for output in outputs if "data" in output]
    figures = [data for data in displays if "Axes>" in data.get("text/plain", "")]
    assert displays
    assert all("image/png" in data for data in figures)
