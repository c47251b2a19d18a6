"""The manual builds without a warning, and leaves nothing out."""

import html
import inspect
import re
from pathlib import Path

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config

from .public import exports

ROOT = Path(__file__).parents[1]


def test_it_builds_strictly_with_every_public_name_in_its_reference(tmp_path):
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(tmp_path), strict=True))

    reference = "".join(page.read_text("utf-8") for page in tmp_path.glob("reference/*/index.html"))
    names = {name for name, thing in exports().items() if not inspect.ismodule(thing)} - {
        "ProjectedGradient"
    }  # an alias
    assert names - set(re.findall(r'id="jaxopt_lite\.([\w.]+)"', reference)) == set()
    assert "<blockquote>" not in reference  # what Markdown makes of an example that is not fenced
    assert "LBFGS(memory=10)" in html.unescape(re.sub(r"<[^>]+>", "", reference))


@pytest.mark.parametrize("page", sorted(page.name for page in ROOT.glob("docs/*.md")))
def test_the_readme_lists_every_page(page):
    assert f"](docs/{page}) |" in (ROOT / "README.md").read_text("utf-8")
