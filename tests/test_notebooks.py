"""Every notebook runs from top to bottom, here and not in a kernel, so that it compiles quickly."""

import json
from pathlib import Path

import jax
import pytest
from matplotlib import pyplot

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.fixture(autouse=True)
def _precision():
    """In place of the shared fixture: a notebook starts from JAX's default, and may change it."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.stem)
def test_it_runs_and_labels_its_figures(notebook):
    cells = [cell for cell in json.loads(notebook.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells), "Clear the outputs before committing."

    names = {"__name__": "__main__"}
    for cell in cells:
        exec(compile("".join(cell["source"]), f"{notebook.name}, {cell['id']}", "exec"), names)

    axes = [ax for n in pyplot.get_fignums() for ax in pyplot.figure(n).axes if ax.get_label() != "<colorbar>"]
    assert axes
    for ax in axes:
        assert ax.get_xlabel() and (ax.get_ylabel() or ax.get_title())
        assert ax.get_legend() or len(ax.lines) == 1
