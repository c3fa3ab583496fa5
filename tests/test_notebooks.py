import re
from pathlib import Path

import nbclient
import nbformat
import pytest

import jaxreg

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
parametrize_notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def count_images(notebook):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return sum("image/png" in output.get("data", ()) for output in outputs)


@parametrize_notebooks
def test_notebook_uses_only_public_names(path):
    cells = nbformat.read(path, as_version=4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    assert set(re.findall(r"\bjaxreg\.(\w+)", code)) <= set(jaxreg.__all__)
    assert "from jaxreg" not in code


@pytest.mark.slow
@parametrize_notebooks
def test_notebook_runs_and_reproduces_its_image_count(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    stored_image_count = count_images(notebook)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    assert count_images(notebook) == stored_image_count > 0
