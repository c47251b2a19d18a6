"""Every Python block in the README and the manual runs, in order within its page."""

import re
import runpy
from pathlib import Path

import pytest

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
