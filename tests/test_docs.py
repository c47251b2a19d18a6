"""Every Python block in the README and the manual runs, in order within its page, and so do the scripts."""

import re
import runpy
from pathlib import Path

import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())]

pytestmark = pytest.mark.default_precision


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page):
    exec(compile("\n".join(BLOCK.findall(page.read_text())), page.name, "exec"), {"__name__": __name__})


def test_the_demo_converges(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")

    assert capsys.readouterr().out.count("CONVERGED") == 2


@pytest.mark.slow
def test_the_readmes_figure_is_the_size_that_its_script_draws(tmp_path):
    runpy.run_path(str(ROOT / "examples" / "figure.py"))["draw"](tmp_path / "figure.png")

    assert pyplot.imread(tmp_path / "figure.png").shape == pyplot.imread(ROOT / "docs" / "figure.png").shape
